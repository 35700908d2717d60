"""Knowing an id or a key grants nothing."""

import uuid

import pytest
from django.db import connection, transaction

from django_actors import SYSTEM, find_by
from django_actors.exceptions import IdempotencyConflict, MessagePruned, Unauthorized
from django_actors.models import Instance, Message
from tests.lookup.till import ENDINGS, Till, finish, prune


def is_owner(request):
    return request.arguments["owner"] == request.context


def till_of(context):
    return Till.ref("t", authorization_context=context)


@pytest.fixture
def live(hooks):
    """Ada has a pruned key, "old", and a stored one, "live", whose request id is returned."""
    hooks.policy = is_owner
    finish(till_of("ada"), "old")
    prune()
    finish(till_of("ada"), "live")
    hooks.take()
    return Message.objects.get().request_id


def all_that_is_seen_by(context, request_id):
    till = till_of(context)
    selectors = [{"idempotency_key": key} for key in ["live", "old", "unused"]]
    selectors += [{"request_id": request_id}, {"request_id": uuid.uuid4()}]
    finders = [find_by, Message.objects.find_by]
    return {find(reference=till, **selector) for find in finders for selector in selectors}


@pytest.mark.parametrize(("operation", "hook"), [("refund", "message"), ("balance", "query")])
def test_a_lookup_asks_the_hook_of_the_send_about_what_is_stored(hooks, operation, hook):
    sent = getattr(till_of("ada"), operation).using(idempotency_key="k").enqueue("carol")
    sent.wait()
    arguments = Message.objects.get().arguments
    assert arguments["owner"] == "carol"
    hooks.take()
    find_by(request_id=sent.request_id, authorization_context="bob")
    till_of("bob").find_by(idempotency_key="k")
    prune()
    with pytest.raises(MessagePruned):
        till_of("bob").find_by(idempotency_key="k")
    assert hooks.take() == [(hook, "read", "lookup.Till", "t", operation, arguments, "bob")] * 3


def test_a_message_that_has_since_become_a_query_is_guarded_as_it_was_sent(hooks):
    sent = till_of("ada").pay.enqueue()
    Message.objects.update(operation="balance")
    hooks.take()
    find_by(request_id=sent.request_id)
    assert [asked[0] for asked in hooks.take()] == ["message"]


def test_the_owner_tells_present_pruned_and_absent_apart(live):
    till = till_of("ada")
    assert till.find_by(idempotency_key="live").request_id == live
    with pytest.raises(MessagePruned):
        till.find_by(idempotency_key="old")
    assert till.find_by(idempotency_key="unused") is None


@pytest.mark.parametrize("context", ["bob", None])
def test_a_refused_caller_cannot(live, context):
    assert all_that_is_seen_by(context, live) == {None}


@pytest.mark.parametrize("answer", [None, 1, "ada"])
def test_only_true_finds(live, hooks, answer):
    hooks.policy = lambda request: answer
    assert all_that_is_seen_by("ada", live) == {None}


def test_an_unset_hook_finds_nothing(live, settings):
    settings.DJANGO_ACTORS = {}
    assert all_that_is_seen_by("ada", live) == {None}


@pytest.mark.parametrize("error", [KeyError("boom"), Unauthorized("no"), MessagePruned("old")])
def test_a_hook_that_raises_is_logged_and_finds_nothing(live, hooks, caplog, error):
    def policy(request):
        raise error

    hooks.policy = policy
    assert all_that_is_seen_by("ada", live) == {None}
    assert {record.exc_info[1] for record in caplog.records} == {error}


def test_a_hook_whose_query_fails_leaves_the_callers_transaction_as_an_absent_key_would(
    live, hooks
):
    def policy(request):
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1 FROM no_such_table")

    hooks.policy = policy
    with transaction.atomic():
        assert till_of("bob").find_by(idempotency_key="live") is None
        assert Message.objects.count() == 1


def test_a_stranger_who_resends_a_key_learns_nothing_of_its_outcome(live):
    for key in ["live", "old"]:
        pay = till_of("bob").pay.using(idempotency_key=key)
        with pytest.raises(Unauthorized):
            pay("ada")
        with pytest.raises(IdempotencyConflict):
            pay("bob")


@pytest.mark.parametrize("ending", ENDINGS)
def test_callers_allowed_the_same_arguments_read_each_others_outcomes(hooks, ending):
    finish(till_of("ada"), "k", ending=ending)
    assert till_of("bob").find_by(idempotency_key="k").outcome().status == ending


def test_the_references_context_is_used_unless_another_is_given(live):
    ada, bob = till_of("ada"), till_of("bob")
    for find in [find_by, Message.objects.find_by]:
        assert find(reference=ada, request_id=live)
        assert find(reference=bob, idempotency_key="live", authorization_context="ada")
        assert find(reference=ada, idempotency_key="live", authorization_context="bob") is None
        assert find(request_id=live) is None


def test_a_context_of_none_does_not_fall_back_to_the_references(live):
    assert till_of(SYSTEM).find_by(idempotency_key="live")
    assert till_of(SYSTEM).find_by(idempotency_key="live", authorization_context=None) is None


def test_a_found_reference_carries_the_context_that_found_it(live, hooks):
    found = till_of(SYSTEM).find_by(idempotency_key="live", authorization_context="ada")
    assert found.outcome().result == 2
    hooks.refuse()
    with pytest.raises(Unauthorized):
        found.outcome()


def test_the_system_context_finds_everything_unasked(live, hooks):
    assert find_by(request_id=live, authorization_context=SYSTEM).wait() == 2
    with pytest.raises(MessagePruned):
        till_of(SYSTEM).find_by(idempotency_key="old")
    assert hooks.asked == []


@pytest.mark.parametrize("column", ["actor_type", "operation"])
def test_only_the_system_context_finds_a_row_whose_code_is_gone(live, column):
    held = find_by(request_id=live, authorization_context="ada")
    Message.objects.update(**{column: "retired"})
    assert find_by(request_id=live, authorization_context="ada") is None
    with pytest.raises(Unauthorized):
        held.outcome()
    found = find_by(request_id=live, authorization_context=SYSTEM)
    assert found.outcome().result == found.wait() == 2


def test_only_the_system_context_hears_of_a_pruned_key_whose_code_is_gone(live):
    entry = {"key": "old", "operation": "retired", "arguments": {"owner": "ada"}}
    Instance.objects.update(remembered_keys=[entry])
    assert till_of("ada").find_by(idempotency_key="old") is None
    with pytest.raises(MessagePruned):
        till_of(SYSTEM).find_by(idempotency_key="old")
