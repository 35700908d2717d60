"""Snoozes, the failures that a delivery keeps, interrupts, and waiting for its end."""

import asyncio
import json
from dataclasses import asdict
from datetime import datetime, timedelta

import pytest
import time_machine
from asgiref.sync import async_to_sync
from django.core.serializers.json import DjangoJSONEncoder
from django.db import transaction
from django.utils import timezone

from django_actors import Actor, operation, outbox, testing
from django_actors.exceptions import CallInsideTurn, DeliveryGone, InvalidPayload, MessageFailed
from django_actors.models import Delivery
from tests.outbox.queues import HOUR, TICK, TTL, QueueDriver, stored, take
from tests.outbox.test_order import retry
from tests.outbox.test_worker import Gates

pytestmark = pytest.mark.django_db


def test_a_snooze_costs_no_attempt_and_is_no_failure(queue, t0):
    delivery = queue.enqueue("outbox.thrice")
    for n in range(5):
        [claimed] = queue.claim(t0 + n * HOUR)
        outbox.ack(claimed, outbox.Snooze("1h"), now=t0 + n * HOUR)
        assert queue.claim(t0 + (n + 1) * HOUR - TICK) == []
    row = stored(delivery)
    assert (row.status, row.attempts, row.error, row.failures) == ("pending", 0, None, None)


def test_a_snooze_does_not_outlast_the_expiry(t0):
    delivery = outbox.enqueue("echo", expires_at=t0 + HOUR)
    outbox.ack(take(t0)[0], outbox.Snooze("7d"), now=t0)
    assert take(t0 + HOUR) == []
    assert stored(delivery).status == "dead"


@pytest.mark.parametrize("after", [None, -1, "soon"])
def test_a_snooze_needs_a_duration(after):
    with pytest.raises(InvalidPayload, match="Snooze: after"):
        outbox.Snooze(after)


def test_a_delivery_keeps_its_last_ten_failures_through_a_retry_and_a_success(declare):
    def send(delivery):
        if delivery.claim_count <= 12:
            raise ValueError(f"failure {delivery.claim_count}")
        return len(delivery.failures)

    delivery = declare(send, max_attempts=12, backoff=0).enqueue()
    testing.drain()
    assert stored(delivery).status == "dead"
    retry(delivery)
    testing.drain()
    row = stored(delivery)
    assert (row.status, row.result) == ("success", 10)
    assert [f["error"] for f in row.failures] == [f"ValueError: failure {n}" for n in range(3, 13)]
    last = row.failures[-1]
    assert (last["exception"], last["by"]) == ("builtins.ValueError", "drain")
    assert "in send" in last["traceback"]
    assert row.created_at <= datetime.fromisoformat(last["at"]) <= row.finished_at


def test_a_lost_claim_is_among_the_failures(t0):
    outbox.enqueue("echo")
    take(t0, node_id="crashed")
    [failure] = take(t0 + TTL)[0].failures
    assert (failure["by"], failure["traceback"]) == ("crashed", None)


@pytest.mark.parametrize(
    ("verdict", "status"),
    [
        (outbox.Retry("stopped"), "dead"),
        (outbox.Snooze(1), "dead"),
        (outbox.Success(), "success"),
        (outbox.Suppressed("stopped"), "suppressed"),
    ],
)
def test_an_interrupted_send_is_dead_unless_it_answers_otherwise(queue, t0, verdict, status):
    delivery = queue.enqueue()
    [claimed] = queue.claim(t0)
    assert not outbox.cancel(delivery.delivery_id)
    assert not claimed.interrupted()
    assert outbox.cancel(delivery.delivery_id, interrupt=True)
    assert claimed.interrupted()
    outbox.ack(claimed, verdict)
    assert stored(delivery).status == status
    assert not outbox.cancel(delivery.delivery_id, interrupt=True)


def test_an_interrupted_send_whose_worker_died_is_not_tried_again_unless_retried(t0):
    delivery = outbox.enqueue("echo")
    take(t0)
    outbox.cancel(delivery.delivery_id, interrupt=True)
    assert take(t0 + TTL) == []
    assert stored(delivery).status == "dead"
    retry(delivery)
    assert not take(t0)[0].interrupted()


def test_interrupting_one_that_is_pending_cancels_it():
    delivery = outbox.enqueue("echo")
    assert outbox.cancel(delivery.delivery_id, interrupt=True)
    assert stored(delivery).status == "suppressed"


def test_a_plain_send_in_a_worker_sees_its_interrupt(worker, tmp_path, eventually):
    delivery = outbox.enqueue("outbox.watchful", payload=str(tmp_path / "started"))
    worker()
    eventually((tmp_path / "started").exists)
    assert outbox.cancel(delivery.delivery_id, interrupt=True)
    assert outbox.wait(delivery.delivery_id, 15).error == "stopped as asked"


def test_a_claim_is_plain_data_that_can_travel_as_json(t0):
    delivery = outbox.enqueue("echo")
    [claimed] = take(t0)
    as_json = json.loads(json.dumps(asdict(claimed), cls=DjangoJSONEncoder))
    outbox.cancel(delivery.delivery_id, interrupt=True)
    assert outbox.ClaimedDelivery(**as_json).interrupted()


def test_a_workers_claim_is_plain_data_too(worker):
    delivery = outbox.enqueue("outbox.serialized", payload="tea")
    assert worker("--burst").wait() == 0
    assert json.loads(stored(delivery).result)["payload"] == "tea"


def test_one_that_was_claimed_ahead_and_given_back_is_suppressed_by_a_cancel(
    worker, tmp_path, eventually
):
    gates, queue = Gates(tmp_path), QueueDriver("claim")
    for _ in range(30):
        gates.enqueue(queue, gate=None)
    slow = [gates.enqueue(queue) for _ in range(20)]
    worker()
    given_back = eventually(Delivery.objects.filter(status="pending", claim_count__gt=0).last)
    assert gates.starts(given_back) == [0]
    assert outbox.cancel(given_back.delivery_id)
    assert stored(given_back).status == "suppressed"
    assert sum(gates.starts(*slow)) == 3


def test_a_digest_that_nothing_can_send_still_expires(declare, t0):
    channel = declare()
    expiring, lasting = (
        channel.enqueue(digest_key="d", expires_at=60),
        channel.enqueue(digest_key="d"),
    )
    testing.drain()
    assert stored(expiring).status == "pending"
    with time_machine.travel(t0):
        testing.drain()
    assert [stored(row).status for row in (expiring, lasting)] == ["suppressed", "pending"]


def test_a_burst_expires_such_a_digest_and_does_not_wait_for_a_half_acked_one(worker):
    expired = outbox.enqueue("outbox.logged", digest_key="d", expires_at=0)
    for _ in range(2):
        outbox.enqueue("echo", digest_key="d")
    acked, _held = Delivery.objects.claim_digest(node_id="n", ttl=HOUR, channels=["echo"])
    outbox.ack(acked, outbox.Retry("again", after=0))
    assert worker("--burst").wait() == 0
    assert [stored(row).status for row in (expired, acked)] == ["suppressed", "pending"]


@pytest.mark.parametrize("wait", [outbox.wait, async_to_sync(outbox.await_)])
def test_wait_gives_the_report_or_times_out(wait):
    delivery = outbox.enqueue("echo", payload={"n": 1})
    with pytest.raises(TimeoutError, match="open transaction"):
        wait(delivery.delivery_id, timeout=0.05)
    testing.drain()
    report = wait(f" {delivery.delivery_id.hex.upper()} ", timeout=0)
    assert report == outbox.DeliveryReport(
        delivery.delivery_id, "success", {"n": 1}, None, {"n": 1}
    )
    for unknown in "0" * 32, "not an id":
        with pytest.raises(DeliveryGone):
            wait(unknown)


def test_an_await_can_be_cancelled():
    delivery = outbox.enqueue("echo")

    async def give_up():
        waiting = asyncio.create_task(outbox.await_(delivery.delivery_id, timeout=3600))
        await asyncio.sleep(0.05)
        waiting.cancel()
        return await asyncio.gather(waiting, return_exceptions=True)

    assert [type(end) for end in async_to_sync(give_up)()] == [asyncio.CancelledError]


class Awaiter(Actor):
    @operation
    def send_and_wait(self) -> None:
        outbox.wait(outbox.enqueue("echo").delivery_id)


def test_a_turn_cannot_wait_for_a_delivery():
    with pytest.raises(MessageFailed) as failure:
        Awaiter.ref("i").send_and_wait()
    assert isinstance(failure.value.__cause__, CallInsideTurn)


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_an_open_transaction_that_interrupts_a_send_holds_up_no_other_ack(
    worker, tmp_path, eventually
):
    gates = Gates(tmp_path)
    held, other = (gates.enqueue(QueueDriver("claim")) for _ in range(2))
    worker(CLAIM_TTL=1)
    eventually(lambda: gates.starts(held, other) == [1, 1])
    with transaction.atomic():
        assert outbox.cancel(held.delivery_id, interrupt=True)
        expiry = stored(other).claim_expires_at
        eventually(lambda: stored(other).claim_expires_at > expiry)
        gates.open()
        assert outbox.wait(other.delivery_id, 15).status == "success"
        assert stored(held).status == "in_flight"
    assert outbox.wait(held.delivery_id, 15).status in ("success", "dead")
    assert gates.starts(held, other) == [1, 1]


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_nor_does_one_that_has_a_send_locked_as_it_times_out(worker, tmp_path, eventually):
    gates, queue = Gates(tmp_path), QueueDriver("claim")
    worker().wait_for_output("started")
    slow = gates.enqueue(queue, gate="never", channel="outbox.impatient")
    other = gates.enqueue(queue)
    with transaction.atomic():
        eventually(lambda: gates.starts(slow, other) == [1, 1])
        Delivery.objects.select_for_update().get(pk=slow.pk)
        overdue = stored(slow).claimed_at + timedelta(seconds=1.3)
        eventually(lambda: timezone.now() > overdue)
        gates.open()
        assert outbox.wait(other.delivery_id, 15).status == "success"
        assert stored(slow).timed_out_at is None
    eventually(lambda: stored(slow).timed_out_at)
