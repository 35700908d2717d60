"""`rate`, `rate_per_key` and `max_in_flight`."""

import random
from bisect import bisect_left
from collections import Counter
from datetime import timedelta

import pytest
from django.db import transaction

import django_actors
from django_actors import channels, outbox, testing
from django_actors.exceptions import InvalidPayload
from django_actors.models import Delivery
from django_actors.registry import get_channel
from tests.outbox.queues import HOUR, TICK, TTL, QueueDriver, payloads, succeed, take
from tests.outbox.test_worker import Gates

pytestmark = pytest.mark.django_db

SECOND = timedelta(seconds=1)


def enqueue(count, channel="work", **options):
    with django_actors.bulk():
        return [outbox.enqueue(channel, payload=n, **options) for n in range(count)]


def work(now, limit=100):
    return take(now, limit, "work")


def test_starts_are_spread_evenly_and_waiting_costs_no_attempt(declare, queue, t0):
    declare(rate="10/s")
    for _ in range(3):
        queue.enqueue("work")
    moments = [t0, t0 + SECOND / 10 - TICK, t0 + SECOND / 10, t0 + 30 * SECOND]
    assert [len(queue.claim(moment)) for moment in moments] == [1, 0, 1, 1]
    assert set(Delivery.objects.values_list("attempts", "claim_count")) == {(0, 1)}


@pytest.mark.parametrize("count", [10, 1000])
def test_with_uneven_claims_no_second_holds_a_tenth_more_nor_a_tenth_less(declare, t0, count):
    declare(rate=f"{count}/s")
    enqueue(count * 3)
    now, starts, gaps = t0, [], random.Random(count)
    while now < t0 + 2.5 * SECOND:
        starts += [now] * len(work(now, 5000))
        now += SECOND * gaps.uniform(0.01, 0.04)
    windows = [bisect_left(starts, at + SECOND) - bisect_left(starts, at) for at in set(starts)]
    assert max(windows) <= count * 1.1
    assert len(starts) >= 2.5 * count * 0.9


def test_each_key_has_its_own_rate_and_one_that_waits_holds_up_no_other(declare, t0):
    declare(rate_per_key="1/m")
    enqueue(60, fairness_key="a", priority=1)
    enqueue(2, fairness_key="b")
    enqueue(2)
    assert Counter(r.fairness_key for r in work(t0)) == {"a": 1, "b": 1, "": 1}
    enqueue(2, fairness_key="c")
    assert [r.fairness_key for r in work(t0 + 30 * SECOND)] == ["c"]
    assert Counter(r.fairness_key for r in work(t0 + 60 * SECOND)) == {"a": 1, "b": 1, "": 1}


def test_a_key_is_found_behind_many_that_wait_for_their_rate(declare, t0):
    declare(rate_per_key="1/h")
    for key in range(60):
        enqueue(21, fairness_key=key)
    assert len(work(t0)) == 60
    enqueue(1, fairness_key="new")
    assert [record.fairness_key for record in work(t0, 1)] == ["new"]


def test_both_rates_hold_together(declare, t0):
    declare(rate="1/s", rate_per_key="1/10s")
    enqueue(3, fairness_key="a")
    enqueue(3, fairness_key="b")
    assert [len(work(t0 + n * SECOND)) for n in (0, 0.5, 1, 2, 10)] == [1, 0, 1, 0, 1]


def test_taking_over_a_lost_claim_is_a_start_too(declare, t0):
    declare(rate="1/h")
    enqueue(1)
    assert [len(work(moment)) for moment in (t0, t0 + TTL, t0 + HOUR)] == [1, 0, 1]


def test_a_new_rate_applies_at_once(declare, t0):
    declare(rate="1/d")
    enqueue(2)
    work(t0)
    channels.configure("work", rate="1/s")
    assert len(work(t0 + SECOND)) == 1


def test_live_claims_never_pass_the_cap_and_an_expired_one_leaks_no_slot(declare, queue, t0):
    declare(max_in_flight=2)
    for n in range(5):
        queue.enqueue("work", payload=n)
    claimed = queue.claim(t0)
    assert (payloads(claimed), queue.claim(t0)) == ([0, 1], [])
    succeed(claimed[:1], t0)
    assert payloads(queue.claim(t0)) == [2]
    assert succeed(queue.claim(t0 + TTL), t0) == [1, 2]
    assert payloads(queue.claim(t0 + TTL)) == [3, 4]


def test_a_digest_takes_one_slot_which_it_shares_with_single_deliveries(declare, t0):
    declare(max_in_flight=2)
    enqueue(3, digest_key="d")
    enqueue(3)
    assert len(QueueDriver("claim_digest").claim(t0)) == 3
    assert len(work(t0)) == 1


@pytest.mark.parametrize("limit", [{"max_in_flight": 3}, {"rate": "50/h"}])
def test_claims_that_race_share_one_limit(declare, race, t0, limit):
    declare(**limit)
    enqueue(20)
    assert sum(map(len, race(*[lambda: work(t0, 2)] * 6))) == 3


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_a_claim_that_stalls_at_one_channels_gate_holds_up_no_other(declare, race, t0):
    declare(max_in_flight=5)
    enqueue(2)
    work(t0, 1)
    outbox.enqueue("echo")
    with transaction.atomic():
        work(t0, 0)
        [claimed] = race(lambda: QueueDriver("claim").claim(t0))
    assert [record.channel for record in claimed] == ["echo"]


def test_drain_does_not_wait_for_a_rate(declare):
    declare(rate="1/h", rate_per_key="1/h", max_in_flight=1)
    enqueue(3)
    assert testing.drain() == 3


@pytest.mark.parametrize(
    ("text", "count", "seconds"),
    [
        ("10/s", 10, 1),
        (" 500 / 5m ", 500, 300),
        ("1,000/Hour", 1000, 3600),
        ("3 per minute", 3, 60),
        ("2/1h30m", 2, 5400),
    ],
)
def test_a_rate_is_read_as_people_type_it(declare, text, count, seconds):
    rate = declare(rate=text).limits.rate
    assert (rate.count, rate.period) == (count, seconds * SECOND)


@pytest.mark.parametrize("name", ["rate", "rate_per_key"])
@pytest.mark.parametrize(
    "text", [10, "", "10", "0/s", "-1/s", "0.5/s", "10/0s", "10/5", "10/M", "1/month", "1/32d"]
)
def test_a_bad_rate_is_refused_where_it_is_declared(name, text):
    with pytest.raises(InvalidPayload, match=name):
        outbox.channel("work", **{name: text})
    with pytest.raises(InvalidPayload, match=name):
        channels.configure("email", **{name: text})


@pytest.mark.parametrize("cap", [0, True, "2"])
def test_a_bad_cap_is_refused(cap):
    with pytest.raises(InvalidPayload, match="max_in_flight"):
        outbox.channel("work", max_in_flight=cap)


def test_a_copy_of_a_built_in_channel_has_its_checks_and_limits_of_its_own(declare, mailoutbox):
    channels.copy("email", "campaigns", rate="1/h")
    with pytest.raises(InvalidPayload, match="subject"):
        outbox.enqueue("campaigns", recipient="ada@example.com", payload={})
    outbox.enqueue("campaigns", recipient="ada@example.com", payload={"subject": "S", "body": "B"})
    testing.drain(raise_errors=True)
    assert [mail.subject for mail in mailoutbox] == ["S"]
    assert [str(get_channel(n).limits.rate) for n in ("campaigns", "email")] == ["1/h", "None"]
    for taken in "campaigns", "webhook", "echo":
        with pytest.raises(TypeError, match="already registered"):
            channels.copy("email", taken)


def test_workers_share_a_cap_and_a_killed_one_leaks_no_slot(worker, tmp_path, eventually):
    gates = Gates(tmp_path)
    rows = [gates.enqueue(QueueDriver("claim"), channel="outbox.capped") for _ in range(5)]
    first = worker(CLAIM_TTL=1)
    eventually(lambda: sum(gates.starts(*rows)) == 2)
    second = worker(CLAIM_TTL=1)
    passing = outbox.enqueue("echo")
    second.wait_for_output("started")
    outbox.wait(passing.delivery_id, 15)
    assert gates.starts(*rows) == [1, 1, 0, 0, 0]
    first.kill()
    eventually(lambda: gates.starts(*rows) == [2, 2, 0, 0, 0])
    gates.open()
    assert [outbox.wait(row.delivery_id, 15).status for row in rows] == ["success"] * 5


def test_a_burst_waits_for_a_quick_rate_and_not_for_a_slow_one(worker):
    enqueue(8, "outbox.paced")
    enqueue(2, "outbox.hourly")
    assert worker("--burst").wait() == 0
    sent = Delivery.objects.filter(status="success").order_by("attempted_at")
    assert Counter(row.channel for row in sent) == {"outbox.paced": 8, "outbox.hourly": 1}
    claims = [row.attempted_at for row in sent if row.channel == "outbox.paced"]
    assert claims[-1] - claims[0] >= SECOND * 0.25


def test_with_many_keys_that_wait_a_worker_rests_but_still_finds_a_new_one(worker):
    for key in range(110):
        enqueue(21, "outbox.keyed", fairness_key=key)
    assert worker("--burst").wait() == 0
    assert Delivery.objects.filter(status="success").count() == 110
    worker().wait_for_output("started")
    for key in "new", "newer":
        assert outbox.wait(enqueue(1, "outbox.keyed", fairness_key=key)[0].delivery_id, 15)
