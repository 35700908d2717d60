"""The highest priority goes first, and at one priority the fairness keys take turns."""

from collections import Counter

import pytest

import django_actors
from django_actors import outbox, testing
from django_actors.exceptions import InvalidPayload
from django_actors.models import Delivery, Message
from tests.outbox.actors import Listener
from tests.outbox.queues import HOUR, TTL, payloads, succeed, take

pytestmark = pytest.mark.django_db


def enqueue(count, key="", **options):
    with django_actors.bulk():
        for n in range(count):
            outbox.enqueue("echo", payload=n, fairness_key=key, **options)


def keys(claimed):
    return [record.fairness_key for record in claimed]


@pytest.mark.parametrize("limit", [1, 2, 10])
def test_a_higher_priority_goes_first_and_then_the_oldest(queue, t0, limit):
    for n, priority in enumerate([0, -100, 100, 0, 7, 7]):
        queue.enqueue(payload=n, priority=priority)
    sent = [record for _ in range(6) for record in queue.claim(t0, limit=limit)]
    assert payloads(sent) == [2, 4, 5, 0, 3, 1]
    assert [record.priority for record in sent] == [100, 7, 7, 0, 0, -100]


def test_a_high_priority_that_is_not_due_holds_up_nothing(t0):
    enqueue(30, priority=9, run_after=t0 + HOUR)
    enqueue(30, "key", priority=8, run_after=t0 + HOUR)
    enqueue(1)
    assert [record.priority for record in succeeding(t0, 5)] == [0]
    assert [record.priority for record in take(t0 + HOUR, 31)] == [9] * 30 + [8]


def succeeding(now, limit):
    claimed = take(now, limit)
    succeed(claimed, now)
    return claimed


def test_a_retry_and_a_lost_claim_keep_their_priority(t0):
    enqueue(2, "key", priority=5)
    failed, _lost = take(t0)
    outbox.ack(failed, outbox.Retry("no", after=1), now=t0)
    enqueue(1, priority=4)
    enqueue(1, priority=6)
    assert [record.priority for record in take(t0 + TTL)] == [6, 5, 5, 4]


@pytest.mark.parametrize("limit", [1, 2, 3, 12])
def test_keys_take_turns_and_each_keeps_its_own_order(queue, t0, limit):
    for key in "", "a", "b":
        for n in range(25 if key == "a" else 4):
            queue.enqueue(payload=n, fairness_key=key)
    sent = [record for _ in range(12 // limit) for record in queue.claim(t0, limit=limit)]
    for turn in range(4):
        assert sorted(keys(sent[3 * turn :][:3])) == ["", "a", "b"]
        assert payloads(sent[3 * turn :][:3]) == [turn] * 3


def test_a_key_with_little_left_gives_its_share_to_the_others(t0):
    enqueue(50, "campaign")
    enqueue(1, "reset")
    assert Counter(keys(take(t0, 10))) == {"campaign": 9, "reset": 1}


def test_every_one_of_many_keys_is_served_before_any_is_served_twice(t0):
    for key in range(120):
        enqueue(3, key)
    sent = [record for _ in range(6) for record in take(t0, 20)]
    assert len(set(keys(sent))) == 120


def test_where_keys_are_both_many_and_long_each_still_gets_its_turn(t0):
    for key in range(48):
        enqueue(35, key)
    sent = [record for _ in range(4) for record in take(t0, 33)]
    assert len(set(keys(sent))) == 48


def test_priority_comes_before_turns(t0):
    enqueue(3, "a", priority=1)
    enqueue(3, "b")
    assert keys(take(t0)) == [*"aaabbb"]


def test_more_sleeping_rows_than_one_claim_wakes_all_come_due(t0):
    enqueue(1100, "a", run_after=t0 + HOUR)
    assert take(t0) == []
    assert payloads(take(t0 + HOUR, 2000) + take(t0 + HOUR, 2000)) == [*range(1100)]


def test_drain_lets_keys_take_turns():
    enqueue(3, "a")
    enqueue(3, "b")
    with testing.fake_channel("echo") as sent:
        testing.drain()
    assert keys(sent) in ([*"ababab"], [*"bababa"])


def test_a_report_has_the_priority_of_its_delivery(t0):
    outbox.enqueue("echo", priority=7, reply_to=Listener.ref("l").delivered)
    succeed(take(t0), t0)
    assert Message.objects.get().priority == 7


@pytest.mark.parametrize(
    "options",
    [
        {"priority": 101},
        {"priority": "1"},
        {"priority": True},
        {"priority": 1.0},
        {"fairness_key": "x" * 256},
        {"fairness_key": 1.5},
        {"fairness_key": "a\0"},
    ],
)
def test_a_bad_priority_or_key_is_refused_by_name(options):
    with pytest.raises(InvalidPayload, match=next(iter(options))):
        outbox.enqueue("echo", **options)
    assert not Delivery.objects.exists()
