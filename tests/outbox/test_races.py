"""Claimers, ackers and senders on connections of their own."""

import threading
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
from django.db import transaction

from django_actors import outbox
from django_actors.exceptions import AckError
from django_actors.models import Delivery, Message
from tests.outbox.actors import Listener
from tests.outbox.queues import TTL, QueueDriver, ids, stored

row_locks = pytest.mark.databases("postgres", "mariadb", "mysql")


def claim_all(queue, now, node_id):
    batches = []
    while batch := queue.claim(now, node_id, limit=2):
        batches.append(batch)
    return batches


def race_claimers(race, queue, now):
    results = race(*(partial(claim_all, queue, now, node) for node in "abcd"))
    assert all(isinstance(result, list) for result in results), results
    return [batch for batches in results for batch in batches]


def test_racing_claimers_share_no_row_whether_it_is_new_or_expired(race, queue, t0):
    with transaction.atomic():
        made = [queue.enqueue() for _ in range(24)]
    for now in t0, t0 + 2 * TTL:
        taken = [record for batch in race_claimers(race, queue, now) for record in batch]
        assert Counter(ids(taken)) == Counter(ids(made))


def test_racing_claimers_split_no_digest(race, t0):
    with transaction.atomic():
        for n in range(60):
            outbox.enqueue("echo", digest_key=n % 12)
    for now in t0, t0 + 2 * TTL:
        batches = race_claimers(race, QueueDriver("claim_digest"), now)
        sizes = [n for batch in batches for n in Counter(r.digest_id for r in batch).values()]
        assert sizes == [5] * 12
        assert len({record.id for batch in batches for record in batch}) == 60


def test_racing_acks_land_once_and_report_once(race, queue, t0):
    queue.enqueue(reply_to=Listener.ref("l").delivered)
    [claimed] = queue.claim(t0)
    results = race(*(partial(outbox.ack, claimed, outbox.Success(n), now=t0) for n in range(4)))
    assert Counter(map(type, results)) == {type(None): 1, AckError: 3}, results
    assert (stored(claimed).result, stored(claimed).attempts) == (results.index(None), 1)
    assert Message.objects.count() == 1


def test_batches_acked_in_opposite_orders_land_each_row_once(race, queue, t0, database_name):
    for _ in range(6):
        queue.enqueue()
    pairs = [(queue.claim(t0, node, limit=1)[0], outbox.Success()) for node in "abcdef"]

    def ack(batch):
        # In the caller's transaction a deadlock is raised, where our own would be tried again.
        # In memory, SQLite never waits for a lock, so there only our own transaction can.
        with nullcontext() if database_name == "sqlite-memory" else transaction.atomic():
            return outbox.ack_many(batch, now=t0)

    one, other = race(partial(ack, pairs), partial(ack, pairs[::-1]))
    assert len(one + other) == 6
    assert list(Delivery.objects.values_list("status", "attempts")) == [("success", 1)] * 6


def test_an_ack_racing_a_new_claim_lands_or_is_refused_but_never_both(race, queue, t0):
    later = t0 + 2 * TTL
    for _ in range(8):
        queue.enqueue()
        [old] = queue.claim(t0)
        acked, taken = race(
            partial(outbox.ack, old, outbox.Success("a"), now=later),
            partial(queue.claim, later, "b"),
        )
        if acked is not None:
            assert isinstance(acked, AckError)
            [new] = taken
            outbox.ack(new, outbox.Success("b"), now=later)
        else:
            assert taken == []
        assert (stored(old).result, stored(old).attempts) == ("b" if taken else "a", 1)


def test_a_cancel_racing_a_claim_stops_the_row_or_says_that_it_did_not(race, queue, t0):
    for _ in range(8):
        delivery = queue.enqueue()
        cancelled, taken = race(
            partial(outbox.cancel, delivery.delivery_id), partial(queue.claim, t0)
        )
        outcome = cancelled, len(taken), stored(delivery).status
        assert outcome in [(True, 0, "suppressed"), (False, 1, "in_flight")]


def test_racing_enqueues_of_one_key_give_one_row(race):
    results = race(*[partial(outbox.enqueue, "echo", payload=1, idempotency_key="k")] * 4)
    assert results == [Delivery.objects.get()] * 4


def while_uncommitted(race, first, second):
    """Run `second` while the transaction of `first` is open, and so holds its locks."""
    written, done = threading.Event(), threading.Event()

    def hold():
        with transaction.atomic():
            result = first()
            written.set()
            assert done.wait(20)
        return result

    def meanwhile():
        assert written.wait(20)
        try:
            return second()
        finally:
            done.set()

    return race(hold, meanwhile)


@row_locks
def test_a_claim_passes_over_a_row_whose_ack_is_being_committed(race, queue, t0):
    queue.enqueue()
    [old] = queue.claim(t0)
    other = queue.enqueue()
    acked, taken = while_uncommitted(
        race,
        lambda: outbox.ack(old, outbox.Success(), now=t0 + 2 * TTL),
        lambda: queue.claim(t0 + 2 * TTL, "b", limit=1),
    )
    assert (acked, ids(taken), stored(old).status) == (None, ids([other]), "success")


@row_locks
@pytest.mark.parametrize("locked", [0, 1])
def test_a_digest_with_one_locked_row_is_passed_over_whole(race, t0, locked):
    claim_digest = QueueDriver("claim_digest").claim
    group = [outbox.enqueue("echo", digest_key="busy") for _ in range(3)]
    other = outbox.enqueue("echo", digest_key="free")
    cancelled, taken = while_uncommitted(
        race, lambda: outbox.cancel(group.pop(locked).delivery_id), lambda: claim_digest(t0)
    )
    assert (cancelled, ids(taken)) == (True, ids([other]))
    assert ids(claim_digest(t0)) == ids(group)
