"""The same key again: the same message, or a conflict."""

from datetime import timedelta
from decimal import Decimal

import pytest

from django_actors.exceptions import (
    IdempotencyConflict,
    MessageCancelled,
    MessageFailed,
    MessagePruned,
    Rejected,
)
from django_actors.models import Message
from tests.lookup.till import finish, prune, starts

either_way = pytest.mark.parametrize("how", ["call", "enqueue"])


@either_way
def test_a_resent_key_gives_the_first_result_and_runs_nothing(till, how):
    finish(till, "k", how)
    till.pay()
    pay = till.pay.using(idempotency_key="k")
    assert pay() == pay.enqueue().wait() == 1
    assert pay.enqueue().request_id == starts[0]
    assert (len(starts), Message.objects.count()) == (2, 2)


def test_calling_a_key_that_is_still_enqueued_runs_that_message(till):
    pay = till.pay.using(idempotency_key="k")
    sent = pay.enqueue()
    assert pay() == 1
    assert starts == [sent.request_id]
    assert Message.objects.count() == 1


@either_way
@pytest.mark.parametrize(("ending", "error"), [("rejected", Rejected), ("dead", MessageFailed)])
def test_a_failure_is_replayed_like_a_result(till, how, ending, error):
    finish(till, "k", how, ending=ending)
    pay = till.pay.using(idempotency_key="k", max_attempts=5)
    with pytest.raises(error, match=r"declined|jammed"):
        pay(ending=ending)
    assert pay.enqueue(ending=ending).outcome().status == ending
    assert len(starts) == 1


def test_a_cancelled_key_stays_cancelled(till):
    pay = till.pay.using(idempotency_key="k")
    pay.enqueue().cancel()
    with pytest.raises(MessageCancelled):
        pay()
    assert starts == []


def test_a_query_with_a_key_is_replayed(till):
    balance = till.balance.using(idempotency_key="k")
    assert balance() == 0
    till.pay()
    assert (balance(), till.balance()) == (0, 1)


def test_options_are_no_part_of_what_a_key_stands_for(till):
    first = till.pay.using(idempotency_key="k", run_after=timedelta(hours=1)).enqueue()
    assert till.pay.using(idempotency_key="k", max_attempts=2).enqueue() == first
    assert first.outcome().status == "scheduled"


def test_arguments_are_the_same_however_they_are_passed(till):
    pay = till.pay.using(idempotency_key="k")
    assert pay() == pay("ada") == pay(memo="", owner="ada") == pay("ada", "completed", "") == 1


def test_arguments_are_compared_decoded(till):
    weigh = till.weigh.using(idempotency_key="k")
    first = weigh.enqueue(Decimal("1.0"), {"a", "b", "c"}, {"x": 1, "y": 2.5})
    equal = Decimal("1.00"), {"c", "b", "a"}, {"y": 2.5, "x": 1.0}
    assert weigh.enqueue(*equal) == first
    first.wait()
    prune()
    with pytest.raises(MessagePruned):
        weigh(*equal)
    with pytest.raises(IdempotencyConflict):
        weigh(Decimal("1.01"), *equal[1:])


def test_a_parameter_added_since_is_compared_at_its_default(till):
    finish(till, "k")
    Message.objects.update(arguments={"owner": "ada", "ending": "completed"})
    pay = till.pay.using(idempotency_key="k")
    assert pay() == 1
    with pytest.raises(IdempotencyConflict):
        pay(memo="new")


@pytest.mark.parametrize("stored", [{"owner": 7}, {"owner": "ada", "tip": 1}])
def test_stored_arguments_that_no_longer_decode_are_a_conflict(till, stored):
    finish(till, "k")
    Message.objects.update(arguments=stored)
    with pytest.raises(IdempotencyConflict):
        till.pay.using(idempotency_key="k")()


@pytest.mark.parametrize("stage", ["pending", "finished", "pruned"])
def test_anything_else_is_a_conflict_that_reveals_nothing_stored(till, stage):
    sent = till.refund.using(idempotency_key="k").enqueue("secret-owner")
    if stage != "pending":
        sent.wait()
    if stage == "pruned":
        prune()
    rows = Message.objects.count()
    refund, pay = till.refund.using(idempotency_key="k"), till.pay.using(idempotency_key="k")
    told = set()
    for send, owner in [
        (refund, "bob"),
        (refund.enqueue, "Secret-owner"),
        (pay, "secret-owner"),
        (pay.enqueue, "secret-owner"),
    ]:
        with pytest.raises(IdempotencyConflict) as conflict:
            send(owner)
        error = conflict.value
        told.add(repr([error, vars(error), error.__cause__, error.__context__]))
    [text] = told
    assert not [word for word in ["secret", "refund", str(sent.request_id)] if word in text]
    assert (starts, Message.objects.count()) == ([], rows)
