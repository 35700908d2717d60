"""Finding a message by its request id or its key."""

import uuid

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

import django_actors
from django_actors import MessageReference, find_by
from django_actors.models import Instance, Message
from tests.lookup.till import Till, finish
from tests.testapp.actors import Cart


@pytest.fixture
def sent(till):
    return till.pay.using(idempotency_key="k").enqueue()


def test_every_form_of_lookup_gives_the_message_that_was_sent(till, sent):
    found = [
        find_by(request_id=sent.request_id),
        find_by(reference=till, request_id=sent.request_id),
        find_by(reference=till, idempotency_key="k"),
        till.find_by(request_id=sent.request_id),
        till.find_by(idempotency_key="k"),
    ]
    assert found == [sent] * 5
    for reference in found:
        assert isinstance(reference, MessageReference)
        assert isinstance(reference.request_id, uuid.UUID)
        assert (reference.actor_type, reference.actor_id) == ("lookup.Till", "t1")
        assert (reference.operation, reference.idempotency_key) == ("pay", "k")


def test_the_async_twins_find_it_too(till, sent):
    async def look():
        return [
            await django_actors.afind_by(request_id=sent.request_id),
            await till.afind_by(idempotency_key="k"),
            await till.afind_by(idempotency_key="other"),
        ]

    assert async_to_sync(look)() == [sent, sent, None]


def test_the_manager_gives_the_row_which_has_the_outcome(till):
    finish(till, "k")
    row = Message.objects.find_by(reference=till, idempotency_key="k")
    assert isinstance(row, Message)
    assert Message.objects.find_by(request_id=row.request_id) == row
    assert row.outcome() == till.find_by(idempotency_key="k").outcome()
    assert row.outcome().result == 1


def test_a_message_without_a_key_is_found_by_its_request_id(till):
    assert find_by(request_id=till.pay.enqueue().request_id).idempotency_key is None


def test_a_key_is_scoped_to_its_actor(till, sent):
    neighbour = Till.ref("t2")
    assert neighbour.find_by(idempotency_key="k") is None
    assert Cart.ref("t1").find_by(idempotency_key="k") is None
    other = neighbour.pay.using(idempotency_key="k").enqueue("bob")
    assert other.request_id != sent.request_id
    assert neighbour.find_by(idempotency_key="k") == other
    assert till.find_by(idempotency_key="k") == sent


@pytest.mark.parametrize("other", [Till.ref("t2"), Till.ref("T1"), Till.ref("t1 "), Cart.ref("t1")])
def test_a_request_id_with_a_reference_matches_only_that_actor(till, sent, other):
    assert other.find_by(request_id=sent.request_id) is None
    assert Message.objects.find_by(reference=other, request_id=sent.request_id) is None
    assert till.find_by(request_id=sent.request_id) == sent


def test_keys_are_compared_exactly(till):
    keys = ["a", "A", "á", "a\u0301", "a ", " a", "%", "_", "🍵", "🍰", "%s", '"\\', "é" * 255]
    sent = [till.pay.using(idempotency_key=key).enqueue() for key in keys]
    assert len({message.request_id for message in sent}) == len(keys)
    assert [till.find_by(idempotency_key=key) for key in keys] == sent


@pytest.mark.parametrize("key", [0, 42, uuid.UUID(int=7)])
def test_a_key_is_the_same_as_its_text(till, key):
    sent = till.pay.using(idempotency_key=key).enqueue()
    assert till.find_by(idempotency_key=key) == till.find_by(idempotency_key=str(key)) == sent


def test_an_unknown_id_or_key_finds_nothing_and_writes_nothing(till):
    assert find_by(request_id=uuid.uuid4()) is None
    assert till.find_by(idempotency_key="k") is None
    assert Message.objects.find_by(request_id=uuid.uuid4()) is None
    assert not Instance.objects.exists()


@pytest.mark.parametrize("key", ["", "k" * 256, "k\0", "k\ud800"], ids=ascii)
def test_a_key_that_could_never_be_sent_finds_nothing(till, sent, key):
    assert till.find_by(idempotency_key=key) is None


@pytest.mark.parametrize("find", [find_by, Message.objects.find_by], ids=["function", "manager"])
class TestSelectors:
    def test_neither_is_a_type_error(self, till, find):
        with pytest.raises(TypeError, match="request_id"):
            find()
        with pytest.raises(TypeError, match="request_id"):
            find(reference=till)

    def test_both_are_a_type_error(self, till, sent, find):
        with pytest.raises(TypeError, match="idempotency_key"):
            find(reference=till, request_id=sent.request_id, idempotency_key="k")

    @pytest.mark.parametrize("reference", [None, Till, "t1"])
    def test_a_key_without_a_reference_is_a_type_error(self, till, sent, find, reference):
        with pytest.raises(TypeError, match="reference"):
            find(idempotency_key="k", reference=reference)
        assert find(idempotency_key="k", reference=till).request_id == sent.request_id


def test_a_request_id_is_found_in_any_usual_spelling(sent):
    rid = sent.request_id
    for text in [str(rid), rid.hex, rid.urn, f"{{{rid}}}", f" {rid}\n", f'"{rid}"']:
        assert find_by(request_id=text) == sent, text
        assert find_by(request_id=text.upper()) == sent, text


def test_text_that_is_no_uuid_finds_nothing(sent):
    rid = str(sent.request_id)
    for text in ["", " ", "k", "%", rid[:-1], rid + "0", rid + "\0", "\ud800", "g" * 32, "١" * 32]:
        assert find_by(request_id=text) is None, ascii(text)


def test_a_message_that_was_rolled_back_is_not_found(till):
    with transaction.atomic():
        sent = till.pay.using(idempotency_key="k").enqueue()
        assert till.find_by(idempotency_key="k") == sent
        transaction.set_rollback(True)
    assert till.find_by(idempotency_key="k") is None
    assert find_by(request_id=sent.request_id) is None


def test_a_lookup_runs_nothing(till, sent):
    assert till.find_by(idempotency_key="k").outcome().status == "pending"
    assert till.snapshot().payments == 0


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_found_row_has_the_values_that_a_queryset_gives(settings, sent, use_tz):
    def values(row):
        return {name: (value, type(value)) for name, value in vars(row).items() if name != "_state"}

    settings.USE_TZ = use_tz
    sent.wait()
    found = Message.objects.find_by(request_id=sent.request_id)
    assert values(found) == values(Message.objects.get(request_id=sent.request_id))
    assert (found._state.db, found._state.adding) == ("default", False)
