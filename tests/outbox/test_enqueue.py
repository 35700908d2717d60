"""Putting deliveries in the outbox."""

from datetime import datetime
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from django_actors import outbox, testing
from django_actors.exceptions import (
    IdempotencyConflict,
    InvalidPayload,
    PayloadTooLarge,
    QueryMutatedState,
    Rejected,
    UnknownChannel,
)
from django_actors.models import Delivery
from tests.outbox.actors import Listener
from tests.outbox.queues import columns, ids, stored

pytestmark = pytest.mark.django_db


def test_a_new_delivery_is_pending_and_is_the_row_that_was_stored():
    delivery = outbox.enqueue("echo", payload={"a": 1})
    assert (delivery.status, delivery.recipient, delivery.attempts) == ("pending", "", 0)
    assert (delivery.result, delivery.error, delivery.claimed_by) == (None, None, None)
    assert {name: getattr(delivery, name) for name in columns(delivery)} == columns(delivery)


def test_aenqueue_stores_a_delivery():
    assert stored(async_to_sync(outbox.aenqueue)("echo", payload=1)).payload == 1


def test_payloads_reach_the_claim_exactly(queue, t0):
    payloads = [None, "null", '{"a": 1}', False, 1.0, 10**30, {"z": 0.1, "a": ["😀", None]}]
    for payload in payloads:
        queue.enqueue(payload=payload)
    assert repr([claimed.payload for claimed in queue.claim(t0)]) == repr(payloads)


def test_enqueue_joins_the_callers_transaction():
    with transaction.atomic():
        kept = outbox.enqueue("echo")
    with transaction.atomic():
        outbox.enqueue("echo")
        transaction.set_rollback(True)
    assert ids(Delivery.objects.all()) == ids([kept])


def test_enqueue_joins_the_turn():
    listener = Listener.ref("l")
    with pytest.raises(Rejected):
        listener.send(fail=True)
    listener.send.enqueue(fail=True)
    listener.send.enqueue()
    testing.drain(deliveries=False)
    assert Delivery.objects.get().payload == {"from": "l"}


def test_cancel_joins_the_turn():
    kept, stopped = outbox.enqueue("echo"), outbox.enqueue("echo")
    Listener.ref("l").withdraw.enqueue(str(kept.delivery_id), fail=True)
    Listener.ref("l").withdraw.enqueue(str(stopped.delivery_id), fail=False)
    testing.drain(deliveries=False)
    assert [stored(kept).status, stored(stopped).status] == ["pending", "suppressed"]


def test_a_query_cannot_enqueue():
    with pytest.raises(QueryMutatedState):
        Listener.ref("l").peek()
    assert not Delivery.objects.exists()


def test_an_unknown_channel_is_refused_at_once(django_assert_num_queries):
    with django_assert_num_queries(0), pytest.raises(UnknownChannel, match="'Echo'"):
        outbox.enqueue("Echo")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("payload", {"price": Decimal(1)}),
        ("payload", {1: "a"}),
        ("payload", float("inf")),
        ("payload", "\0"),
        ("recipient", "x" * 256),
        ("recipient", None),
        ("idempotency_key", ""),
        ("digest_key", "\ud800"),
        ("run_after", datetime(2090, 1, 1)),
        ("expires_at", "soon"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_input_is_refused_by_name(name, value):
    with pytest.raises(InvalidPayload, match=name):
        outbox.enqueue("echo", **{name: value})
    assert not Delivery.objects.exists()


def test_a_payload_has_a_size_limit(actors_settings):
    actors_settings(MAX_PAYLOAD_BYTES=100)
    with pytest.raises(PayloadTooLarge):
        outbox.enqueue("echo", payload="é" * 60)
    assert stored(outbox.enqueue("echo", payload="x" * 90)).payload == "x" * 90


def test_the_same_key_gives_the_same_row_even_once_it_is_sent(queue, t0):
    first = queue.enqueue(payload={"a": 1, "b": 2}, idempotency_key=42)
    outbox.ack(queue.claim(t0)[0], outbox.Success("sent"), now=t0)
    again = queue.enqueue(payload={"b": 2, "a": 1}, idempotency_key="42")
    assert (again.delivery_id, again.status, again.result) == (first.delivery_id, "success", "sent")
    assert queue.claim(t0) == []


@pytest.mark.parametrize("other", [{"n": 2}, {"n": True}, {"n": "1"}, None])
def test_the_same_key_with_another_payload_conflicts_and_reveals_nothing(other):
    outbox.enqueue("echo", payload={"n": 1, "card": "secret"}, idempotency_key="k")
    with pytest.raises(IdempotencyConflict) as conflict:
        outbox.enqueue("echo", payload=other and {**other, "card": "secret"}, idempotency_key="k")
    assert "secret" not in str(conflict.value)
    assert Delivery.objects.get().payload == {"n": 1, "card": "secret"}


def test_keys_are_exact_and_belong_to_a_channel_and_a_recipient():
    for text in "a", "A", "á", "a ", "😀" * 255:
        outbox.enqueue("echo", idempotency_key=text)
        outbox.enqueue("echo", idempotency_key="a", recipient=text)
    outbox.enqueue("outbox.thrice", idempotency_key="a")
    assert Delivery.objects.count() == 11


def test_without_a_key_equal_deliveries_are_two():
    assert outbox.enqueue("echo").delivery_id != outbox.enqueue("echo").delivery_id
