"""What a claim takes, and how a delivery ends without an ack."""

from dataclasses import FrozenInstanceError
from datetime import datetime, timedelta
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
import time_machine
from django.utils import timezone

from django_actors import outbox
from django_actors.db import database
from django_actors.deliveries.claim import ENOUGH_ENDED, claim
from django_actors.deliveries.claim_request import ClaimRequest
from django_actors.deliveries.fairness import FairnessState
from django_actors.exceptions import AckError, InvalidPayload
from django_actors.models import Delivery
from tests.outbox import actors  # noqa: F401
from tests.outbox.queues import DAY, HOUR, TICK, TTL, columns, ids, stored

pytestmark = pytest.mark.django_db


def test_a_record_is_frozen_and_holds_the_rows_content_and_the_credential(queue, t0):
    delivery = queue.enqueue(recipient="ada", payload={"n": [1]})
    [claimed] = queue.claim(t0, "node")
    assert isinstance(claimed, outbox.ClaimedDelivery)
    assert isinstance(claimed.delivery_id, UUID)
    assert (claimed.id, claimed.delivery_id) == (delivery.pk, delivery.delivery_id)
    assert (claimed.channel, claimed.recipient, claimed.payload) == ("echo", "ada", {"n": [1]})
    row = stored(delivery)
    assert (claimed.claimed_by, claimed.claimed_at) == (row.claimed_by, row.claimed_at)
    assert (row.status, row.claimed_by, row.attempts) == ("in_flight", "node", 0)
    assert (row.claimed_at, row.claim_expires_at) == (t0, t0 + TTL)
    with pytest.raises(FrozenInstanceError):
        claimed.claimed_by = "other"


def test_due_rows_come_oldest_first_across_channels_up_to_the_limit(queue, t0):
    made = [queue.enqueue(channel) for channel in ["outbox.thrice", "echo"] * 3]
    assert queue.claim(t0, limit=0) == []
    assert ids(queue.claim(t0, limit=4)) == ids(made[:4])
    assert ids(queue.claim(t0, limit=4)) == ids(made[4:])


def test_channels_narrows_a_claim(queue, t0):
    other, wanted = queue.enqueue("echo"), queue.enqueue("outbox.thrice")
    assert queue.claim(t0, channels=[]) == []
    assert ids(queue.claim(t0, channels=["outbox.thrice"])) == ids([wanted])
    assert ids(queue.claim(t0)) == ids([other])


def test_a_delayed_row_waits_and_holds_up_no_other(queue, t0):
    late, prompt = queue.enqueue(run_after=t0 + HOUR), queue.enqueue()
    assert ids(queue.claim(t0 + HOUR - TICK)) == ids([prompt])
    assert ids(queue.claim(t0 + HOUR)) == ids([late])


def test_a_claim_expires_by_its_own_ttl_and_not_the_next_claimers(queue, t0):
    queue.enqueue()
    queue.claim(t0, ttl=HOUR)
    assert queue.claim(t0 + HOUR / 2, "b", ttl=timedelta(seconds=1)) == []
    assert len(queue.claim(t0 + HOUR + TICK, "b", ttl=DAY)) == 1


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_without_now_a_host_whose_clock_runs_ahead_takes_no_live_claim(queue):
    queue.enqueue()
    [claimed] = queue.claim(None, ttl=HOUR)
    with time_machine.travel(timezone.now() + DAY):
        assert queue.claim(None, "b") == []
        outbox.extend(claimed, HOUR)
    assert len(queue.claim(timezone.now() + 2 * HOUR, "b")) == 1


def test_without_now_an_expired_claim_is_taken(queue, eventually):
    queue.enqueue()
    queue.claim(None, ttl=timedelta(milliseconds=1))
    [claimed] = eventually(lambda: queue.claim(None, "b"))
    outbox.ack(claimed, outbox.Success())
    assert stored(claimed).status == "success"


def test_now_may_be_in_any_zone(queue, t0):
    queue.enqueue()
    [claimed] = queue.claim(t0.astimezone(ZoneInfo("Asia/Kathmandu")))
    assert queue.claim(t0 + TTL - TICK, "b") == []
    outbox.ack(claimed, outbox.Success(), now=t0)
    assert stored(claimed).status == "success"


def test_without_use_tz_a_claim_keeps_its_ttl_through_a_repeated_hour(queue, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Europe/Berlin"
    first_time = datetime(2090, 10, 29, 2, 30)
    queue.enqueue()
    [old] = queue.claim(first_time, ttl=HOUR / 2 + TTL)
    assert queue.claim(first_time + TTL, "b") == []
    [new] = queue.claim(first_time.replace(fold=1))
    assert outbox.ack_many([(old, outbox.Dead("late")), (new, outbox.Success())]) == [old]
    assert stored(new).status == "success"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("limit", -1),
        ("limit", "1"),
        ("ttl", timedelta(0)),
        ("ttl", -TTL),
        ("node_id", ""),
        ("now", datetime(2090, 1, 1)),
        ("now", "today"),
    ],
)
def test_a_bad_argument_is_refused_by_name(queue, t0, name, value):
    queue.enqueue()
    with pytest.raises(InvalidPayload, match=name):
        queue.claim(**{"now": t0, name: value})
    assert len(queue.claim(t0)) == 1


def lose_claims(queue, now, count):
    for _ in range(count):
        [claimed] = queue.claim(now)
        now += 2 * TTL
    return claimed, now


def test_a_row_that_loses_ten_claims_running_is_dead_with_no_attempt(queue, t0):
    delivery = queue.enqueue()
    last, now = lose_claims(queue, t0, 10)
    behind = queue.enqueue()
    assert ids(queue.claim(now, limit=1)) == ids([behind])
    assert (stored(delivery).status, stored(delivery).attempts) == ("dead", 0)
    assert stored(delivery).claimed_by is None
    with pytest.raises(AckError):
        outbox.ack(last, outbox.Success(), now=now)


def test_an_ack_starts_the_count_of_lost_claims_again(queue, t0):
    queue.enqueue()
    claimed, now = lose_claims(queue, t0, 10)
    outbox.ack(claimed, outbox.Retry("busy", after=0), now=now)
    claimed, now = lose_claims(queue, now, 10)
    outbox.ack(claimed, outbox.Success(), now=now)
    assert (stored(claimed).status, stored(claimed).attempts) == ("success", 2)


def test_cancelling_a_row_that_was_never_claimed_suppresses_it(queue, t0):
    delivery = queue.enqueue()
    assert outbox.cancel(str(delivery.delivery_id).upper()) is True
    assert (stored(delivery).status, stored(delivery).attempts) == ("suppressed", 0)
    assert outbox.cancel(delivery.delivery_id) is False
    assert queue.claim(t0) == []


def test_cancelling_a_row_that_was_once_claimed_makes_it_dead(queue, t0):
    delivery = queue.enqueue()
    outbox.ack(queue.claim(t0)[0], outbox.Retry("timed out"), now=t0)
    assert outbox.cancel(delivery.delivery_id) is True
    assert (stored(delivery).status, stored(delivery).attempts) == ("dead", 1)


def test_cancel_leaves_a_row_in_flight_or_finished_alone(queue, t0):
    delivery = queue.enqueue()
    [claimed] = queue.claim(t0)
    assert outbox.cancel(delivery.delivery_id) is False
    outbox.ack(claimed, outbox.Success(), now=t0)
    before = columns(delivery)
    assert outbox.cancel(delivery.delivery_id) is False
    assert outbox.cancel(uuid4()) is False
    assert columns(delivery) == before


def test_a_row_that_expires_unclaimed_is_suppressed_and_holds_up_no_other(queue, t0):
    expired = [queue.enqueue(expires_at=t0 - TICK) for _ in range(3)]
    fresh = queue.enqueue(expires_at=t0 + TICK)
    assert ids(queue.claim(t0, limit=1)) == ids([fresh])
    assert {stored(row).status for row in expired} == {"suppressed"}


def test_a_backlog_of_expired_rows_hides_no_due_row(queue, t0):
    for _ in range(ENOUGH_ENDED + 10):
        queue.enqueue(expires_at=t0 - TICK)
    fresh = queue.enqueue()
    assert ids(queue.claim(t0)) == ids([fresh])


def test_a_workers_claim_comes_back_before_a_backlog_of_expired_rows_is_ended(queue, t0):
    for _ in range(ENOUGH_ENDED + 10):
        queue.enqueue(expires_at=t0 - TICK)
    request = ClaimRequest(
        node_id="worker",
        limit=10,
        ttl=TTL,
        channels=None,
        fairness=FairnessState(),
        digests=queue.method == "claim_digest",
        now=t0,
    )
    for left in 10, 0:
        assert claim(database(), request).claimed == []
        assert Delivery.objects.filter(status="pending").count() == left


def test_a_row_that_expires_before_it_is_due_is_suppressed_then(queue, t0):
    delivery = queue.enqueue(run_after=t0 + DAY, expires_at=t0 + HOUR)
    assert queue.claim(t0 + HOUR - TICK) == []
    assert stored(delivery).status == "pending"
    assert queue.claim(t0 + HOUR + TICK) == []
    assert stored(delivery).status == "suppressed"


@pytest.mark.parametrize("retried", [True, False], ids=["retried", "claim lost"])
def test_a_row_that_expires_after_a_claim_is_dead(queue, t0, retried):
    delivery = queue.enqueue(expires_at=t0 + HOUR)
    [claimed] = queue.claim(t0)
    if retried:
        outbox.ack(claimed, outbox.Retry("busy", after=DAY), now=t0)
    assert queue.claim(t0 + HOUR + TICK) == []
    assert (stored(delivery).status, stored(delivery).attempts) == ("dead", int(retried))


def test_a_send_under_way_at_expires_at_may_still_succeed(queue, t0):
    queue.enqueue(expires_at=t0 + HOUR)
    [claimed] = queue.claim(t0, ttl=DAY)
    assert queue.claim(t0 + 2 * HOUR, "b") == []
    outbox.ack(claimed, outbox.Success(), now=t0 + 2 * HOUR)
    assert stored(claimed).status == "success"
