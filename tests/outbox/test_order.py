"""Deliveries with one `order_key` go one at a time, in the order enqueued."""

import threading
from io import StringIO

import pytest
from django.core.management import call_command
from django.db import transaction
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import django_actors
from django_actors import outbox, testing
from django_actors.exceptions import InvalidPayload
from django_actors.models import Delivery
from tests.outbox.queues import DAY, HOUR, TTL, payloads, stored, succeed, take

pytestmark = pytest.mark.django_db


def enqueue(*names, key="k", **options):
    return [outbox.enqueue("echo", payload=name, order_key=key, **options) for name in names]


def retry(delivery):
    call_command("actors_retry", str(delivery.delivery_id), stdout=StringIO())


def test_only_the_first_of_each_key_is_claimed(t0):
    enqueue("a1", "a2", key="a")
    enqueue("b1", "b2", key="b")
    outbox.enqueue("echo", payload="plain")
    claimed = take(t0)
    assert payloads(claimed) == ["a1", "b1", "plain"]
    assert [record.order_key for record in claimed] == ["a", "b", None]
    assert take(t0) == []
    succeed(claimed[1:], t0)
    assert payloads(take(t0)) == ["b2"]


def test_a_key_is_exact_and_belongs_to_its_channel(t0):
    for key in "k", "K", "k ":
        enqueue(key, key=key)
    outbox.enqueue("outbox.thrice", order_key="k")
    assert len(take(t0) + take(t0, channel="outbox.thrice")) == 4


@pytest.mark.parametrize("verdict", [outbox.Success(), outbox.Dead("no"), outbox.Suppressed("no")])
def test_however_the_first_ends_the_next_goes(t0, verdict):
    enqueue(1, 2, 3)
    outbox.ack(take(t0)[0], verdict)
    assert payloads(take(t0)) == [2]


@pytest.mark.parametrize("verdict", [outbox.Retry("no", after=HOUR), outbox.Snooze(HOUR)])
def test_one_that_waits_to_be_tried_again_holds_back_the_rest(t0, verdict):
    enqueue(1, 2)
    outbox.ack(take(t0)[0], verdict, now=t0)
    enqueue(3)
    assert take(t0) == []
    assert [succeed(take(t0 + HOUR), t0) for _ in range(3)] == [[1], [2], [3]]


def test_one_that_waits_for_its_time_holds_back_the_rest_and_none_goes_early(t0):
    enqueue(1, run_after=t0 + HOUR)
    enqueue(2, run_after=t0 + DAY, fairness_key="f")
    enqueue(3)
    assert take(t0) == []
    assert succeed(take(t0 + HOUR), t0) == [1]
    assert take(t0 + HOUR) == []
    assert [succeed(take(t0 + DAY), t0) for _ in range(2)] == [[2], [3]]


def test_a_lost_claim_is_taken_over_before_the_next_goes(t0):
    enqueue(1, 2)
    take(t0)
    assert payloads(take(t0 + TTL)) == [1]


def test_the_first_competes_at_its_own_priority(t0):
    enqueue("low", priority=-1)
    enqueue("behind it", priority=9)
    outbox.enqueue("echo", payload="plain")
    assert [succeed(take(t0, 1), t0) for _ in range(3)] == [["plain"], ["low"], ["behind it"]]


@pytest.mark.parametrize("sorted_first", [False, True])
@pytest.mark.parametrize("cancelled", [0, 1, 2])
def test_cancelling_any_of_them_lets_the_others_go(t0, sorted_first, cancelled):
    with django_actors.bulk():
        rows = enqueue(0, 1, 2, run_after=t0 + HOUR)
    if sorted_first:
        assert take(t0) == []
    assert outbox.cancel(rows[cancelled].delivery_id)
    sent = [succeed(take(t0 + HOUR), t0) for _ in range(3)]
    assert sent == [*([n] for n in range(3) if n != cancelled), []]


def test_those_that_have_expired_end_when_their_turn_comes(t0):
    expired = enqueue(1, 2, expires_at=60)
    enqueue(3)
    assert payloads(take(t0)) == [3]
    assert [stored(row).status for row in expired] == ["suppressed"] * 2


def test_a_retried_one_waits_for_the_send_under_way_and_then_goes_first(t0):
    dead, *_ = enqueue(1, 2, 3)
    outbox.ack(take(t0)[0], outbox.Dead("no"))
    running = take(t0)
    retry(dead)
    assert take(t0) == []
    assert succeed(running, t0) == [2]
    assert [succeed(take(t0), t0) for _ in range(2)] == [[1], [3]]


def test_a_retried_one_goes_before_a_later_one_that_has_not_started(t0):
    dead, _ = enqueue(1, 2)
    outbox.ack(take(t0)[0], outbox.Dead("no"))
    retry(dead)
    assert [succeed(take(t0), t0) for _ in range(2)] == [[1], [2]]


def test_a_retried_one_does_not_wait_for_further_attempts_of_the_send_under_way(t0):
    dead, _ = enqueue(1, 2)
    outbox.ack(take(t0)[0], outbox.Dead("no"))
    [running] = take(t0)
    retry(dead)
    assert take(t0) == []
    outbox.ack(running, outbox.Retry("no", after=HOUR), now=t0)
    assert payloads(take(t0)) == [1]


@pytest.mark.databases("postgres", "mariadb", "mysql")
@pytest.mark.parametrize(("commits", "next_"), [(True, 3), (False, 2)])
def test_an_open_transaction_that_cancels_the_next_holds_up_no_ack(race, t0, commits, next_):
    _, second, _ = enqueue(1, 2, 3)
    running = take(t0)
    with transaction.atomic():
        assert outbox.cancel(second.delivery_id)
        assert race(lambda: (succeed(running, t0), take(t0)), timeout=10) == [([1], [])]
        transaction.set_rollback(not commits)
    assert succeed(take(t0), t0) == [next_]


def test_a_long_key_delays_no_other_in_the_first_claim(t0):
    enqueue(*range(300), key="long")
    enqueue("other", key="short")
    assert set(payloads(take(t0))) == {0, "other"}


def test_order_and_digest_keys_are_refused_together():
    with pytest.raises(InvalidPayload, match="order_key cannot be combined with digest_key"):
        enqueue(1, digest_key="d")
    with pytest.raises(InvalidPayload, match="order_key has 0 characters"):
        enqueue(1, key="")
    assert not Delivery.objects.exists()


def test_drain_keeps_the_order():
    enqueue(1)
    enqueue(2, priority=5)
    outbox.enqueue("echo", payload="urgent", priority=1)
    with testing.fake_channel("echo") as sent:
        testing.drain()
    assert payloads(sent) == ["urgent", 1, 2]


STEPS = st.tuples(
    st.sampled_from(["add", "bulk", "claim", "succeed", "fail", "snooze", "cancel", "retry"]),
    st.integers(0, 5),
)


@settings(suppress_health_check=list(HealthCheck), max_examples=30)
@given(steps=st.lists(STEPS, min_size=10, max_size=30))
def test_whatever_happens_a_claim_gets_exactly_the_first_of_each_idle_key(t0, steps):
    with transaction.atomic():
        rows, running = [], []
        for step, n in steps:
            if step in ("add", "bulk"):
                with django_actors.bulk() if step == "bulk" else transaction.atomic():
                    rows += enqueue(1, 2, key=n % 2, fairness_key=n // 2, priority=n % 3)
            elif step == "claim":
                first = dict(unfinished().order_by("-pk").values_list("order_key", "pk"))
                idle = {
                    pk for key, pk in first.items() if key not in [r.order_key for r in running]
                }
                claimed = take(t0)
                assert {record.id for record in claimed} == idle
                running += claimed
            elif step == "cancel" and rows:
                outbox.cancel(rows[n % len(rows)].delivery_id)
            elif step == "retry":
                for dead in Delivery.objects.filter(status="dead")[:1]:
                    retry(dead)
            elif step in VERDICTS and running:
                outbox.ack(running.pop(n % len(running)), VERDICTS[step], now=t0)
        transaction.set_rollback(True)


VERDICTS = {"succeed": outbox.Success(), "fail": outbox.Dead("no"), "snooze": outbox.Snooze(0)}


def unfinished():
    return Delivery.objects.filter(finished_at=None)


@pytest.mark.databases("postgres", "mariadb", "mysql")
@pytest.mark.parametrize("others", [[], [3]])
def test_an_open_transaction_that_enqueued_holds_up_no_ack_and_strands_nothing(race, t0, others):
    enqueue(1)
    running, enqueued, acked = take(t0), threading.Event(), threading.Event()

    def sender():
        with transaction.atomic():
            enqueue(2)
            enqueued.set()
            assert acked.wait(10)

    def acker():
        assert enqueued.wait(10)
        enqueue(*others)
        succeed(running, t0)
        later = take(t0)
        acked.set()
        return later

    failure, later = race(sender, acker)
    assert (failure, payloads(later)) == (None, others)
    if later:
        assert take(t0) == []
        succeed(later, t0)
    assert payloads(take(t0)) == [2]


def test_real_workers_keep_each_key_in_order(worker, tmp_path, eventually, database_name):
    log, troubles = tmp_path / "log", [None, "fail", None, "snooze"]
    children = [worker() for _ in range(1 if database_name == "sqlite" else 2)]
    for child in children:
        child.wait_for_output("started")
    for n in range(12):
        for key in "abcd":
            payload = {"log": str(log), "n": n, "seconds": 0.002, "trouble": troubles[n % 4]}
            outbox.enqueue("outbox.logged", payload=payload, order_key=key)
    eventually(lambda: not unfinished().exists(), 40)
    lines = [line.split() for line in log.read_text().splitlines()]
    for key in "abcd":
        events = [(event, int(n)) for event, of, n in lines if of == key]
        started = [n for _, n in events[::2]]
        assert events == [(event, n) for n in started for event in ("start", "end")]
        assert started == sorted(started)
        assert set(started) == set(range(12))
