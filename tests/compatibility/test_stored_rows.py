"""After `migrate`, all that a release stored reads as it did, and its keys mean the same."""

from collections import Counter
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

import pytest

from django_actors import ErrorInfo, Rejection, outbox
from django_actors.exceptions import (
    IdempotencyConflict,
    MessageCancelled,
    MessageFailed,
    MessagePruned,
    Rejected,
)
from django_actors.models import Delivery, Instance, Message, PausedChannel, Worker
from tests.compatibility import releases
from tests.compatibility.actors import RECORDED_AT, Cabinet, Logbook
from tests.compatibility.values import PLAIN, THINGS

pytestmark = [pytest.mark.databases(*releases.DATABASES), pytest.mark.usefixtures("stored")]

OUT_OF_INK = ErrorInfo("OSError", "out of ink")


def test_no_row_is_lost_or_added():
    assert Counter(Message.objects.values_list("status", flat=True)) == {
        "scheduled": 4,
        "pending": 19,
        "completed": 14,
        "rejected": 2,
        "dead": 2,
        "cancelled": 1,
    }
    assert Counter(Delivery.objects.values_list("status", flat=True)) == {
        "pending": 10,
        "in_flight": 4,
        "success": 2,
        "suppressed": 2,
        "dead": 1,
    }
    assert list(PausedChannel.objects.values_list("channel", "paused_at")) == [
        ("email", RECORDED_AT)
    ]
    assert "Logbook" in Worker.objects.get(name="worker-1").actor_types


def test_a_workers_heartbeat_keeps_its_channels(recording):
    later_workers = Worker.objects.filter(name="worker-3").values_list("channels", flat=True)
    assert list(later_workers) == ([] if recording.release == "0.1" else [["courier"]])


@pytest.mark.parametrize(
    ("key", "status", "attempts", "detail"),
    [
        ("called", "completed", 1, 1),
        ("completed", "completed", 1, 2),
        ("things", "completed", 1, THINGS),
        ("rejected", "rejected", 1, Rejection("closed", "The book is closed.", {"until": 9})),
        ("dead", "dead", 1, OUT_OF_INK),
        ("cancelled", "cancelled", 0, None),
        ("retrying", "pending", 1, OUT_OF_INK),
        ("rejoined", "pending", 0, None),
        ("suspect", "pending", 0, None),
        ("scheduled", "scheduled", 0, None),
    ],
)
def test_a_request_id_leads_to_its_outcome(message, key, status, attempts, detail):
    outcome = message(key).outcome()
    assert (outcome.status, outcome.attempts) == (status, attempts)
    assert (outcome.result or outcome.rejection or outcome.error) == detail


def test_rows_keep_their_public_fields(held):
    row = Message.objects.get(request_id=held["message called"])
    assert (row.actor_type, row.actor_id, row.operation) == ("Logbook", "finished", "note")
    assert (row.idempotency_key, row.arguments) == ("called", {"text": "called"})
    assert row.created_at == row.finished_at == RECORDED_AT

    row = Delivery.objects.get(delivery_id=held["delivery retrying"])
    assert (row.channel, row.recipient, row.payload) == ("bulletin", "ada", "retrying")
    assert (row.error, row.next_attempt_at) == ("busy", RECORDED_AT + timedelta(hours=1))

    row = Delivery.objects.get(delivery_id=held["delivery lapsed"])
    assert (row.claimed_by, row.claimed_at) == ("sender-1", RECORDED_AT)
    assert row.claim_expires_at == RECORDED_AT + timedelta(minutes=1)

    row = Instance.objects.get(actor_type="Logbook", actor_id="pruned")
    assert (row.state, row.state_version) == ({"lines": ["long ago"]}, 1)
    assert [entry["key"] for entry in row.remembered_keys] == ["pruned", "too long to remember"]


def test_values_come_back_exactly(held, message):
    # repr() tells apart what == does not: exponents, zones, folds, 1 and 1.0, the order of keys.
    assert repr(Cabinet.ref("full").snapshot().things) == repr(THINGS)
    assert repr(message("waiting things").wait()) == repr(THINGS)
    row = Delivery.objects.get(delivery_id=held["delivery success"])
    assert repr(row.payload) == repr(row.result) == repr(PLAIN)


def test_values_are_still_stored_in_the_same_form(message):
    message("waiting things").wait()
    states = dict(Instance.objects.filter(actor_type="Cabinet").values_list("actor_id", "state"))
    assert states["new"] == states["full"]


def test_an_actor_exists_only_if_it_did():
    ids = "pruned", "u ", "U", "new", "blocked", "destroyed"
    assert [each for each in ids if Logbook.ref(each).exists()] == ["pruned", "u "]


def test_a_resent_key_gets_its_first_answer_and_stores_nothing(held):
    before, book = Message.objects.count(), Logbook.ref("finished")
    assert book.note.using(idempotency_key="called")("called") == 1
    assert Cabinet.ref("full").store.using(idempotency_key="things")(THINGS) == THINGS
    with pytest.raises(Rejected, match="closed"):
        book.refuse.using(idempotency_key="rejected")()
    with pytest.raises(MessageFailed, match="out of ink"):
        book.flaky.using(idempotency_key="failed call")("failed call")
    with pytest.raises(MessageCancelled):
        book.note.using(idempotency_key="cancelled")("cancelled")
    waiting = Logbook.ref("new").note.using(idempotency_key="waiting").enqueue("first")
    assert str(waiting.request_id) == held["message waiting"]
    assert Message.objects.count() == before


def test_a_pruned_key_is_still_remembered():
    book = Logbook.ref("pruned")
    with pytest.raises(MessagePruned):
        book.find_by(idempotency_key="pruned")
    with pytest.raises(MessagePruned):
        book.note.using(idempotency_key="pruned")("long ago")
    with pytest.raises(MessagePruned):
        book.measure.using(idempotency_key="too long to remember").enqueue("x" * 20_000)
    with pytest.raises(MessagePruned):
        Cabinet.ref("pruned").store.using(idempotency_key="pruned things")(THINGS)


def test_a_pruned_key_does_not_run_again_once_later_keys_have_pushed_it_out():
    book = Logbook.ref("pruned")
    for number in range(64):
        book.note.using(idempotency_key=number)("later")
    assert book.find_by(idempotency_key="pruned") is None
    with pytest.raises(MessagePruned):
        book.note.using(idempotency_key="pruned")("long ago")


@pytest.mark.parametrize(("actor_id", "key"), [("full", "things"), ("pruned", "pruned things")])
def test_a_key_is_refused_for_another_request(actor_id, key):
    store = Cabinet.ref(actor_id).store.using(idempotency_key=key)
    with pytest.raises(IdempotencyConflict):
        store(replace(THINGS, price=Decimal("9.91")))


def test_a_deliverys_key_gives_the_same_row_for_the_same_payload(held):
    same = {"recipient": "ada", "idempotency_key": "success"}
    again = outbox.enqueue("bulletin", payload=PLAIN, **same)
    assert str(again.delivery_id) == held["delivery success"]
    with pytest.raises(IdempotencyConflict):
        outbox.enqueue("bulletin", payload="another", **same)
