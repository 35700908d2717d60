"""Actors and channels of the outbox tests. A worker knows them once `tests.outbox` is installed."""

import asyncio
import json
import threading
import time
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from uuid import uuid4

from asgiref.sync import sync_to_async
from django.core.serializers.json import DjangoJSONEncoder
from django.db import connection

from django_actors import Actor, MessageReport, operation, outbox, query
from django_actors.exceptions import NonRetryableError, Rejected
from tests.testapp.models import Note

#: The reports that reached a `Listener` in this process, as the objects that it was given.
heard = []


class Listener(Actor):
    actor_type = "outbox.Listener"
    max_mailbox_length = 2

    reports: int = 0

    @operation
    def delivered(self, report: outbox.DeliveryReport) -> None:
        self.reports += 1
        heard.append(report)

    @operation
    def answered(self, report: MessageReport) -> None:
        self.reports += 1
        heard.append(report)

    @operation
    def idle(self) -> None:
        pass

    @operation
    def send(self, fail: bool = False) -> None:
        outbox.enqueue("echo", payload={"from": self.actor_id}, reply_to=self.delivered)
        if fail:
            raise Rejected("no", "Changed my mind.")

    @operation
    def withdraw(self, delivery_id: str, fail: bool) -> None:
        outbox.cancel(delivery_id)
        if fail:
            raise Rejected("no", "Changed my mind.")

    @operation
    def ask(self) -> None:
        Clerk.ref("c").price.using(reply_to=self.answered).enqueue()

    @query
    def peek(self) -> None:
        outbox.enqueue("echo")


class Clerk(Actor):
    actor_type = "outbox.Clerk"

    @operation
    def price(self) -> dict[int, Decimal]:
        return {1: Decimal("9.90")}

    @operation
    def text(self, length: int) -> str:
        return "x" * length

    @operation
    def refuse(self) -> None:
        raise Rejected("closed", "We are closed.", details={"until": 9})

    @operation
    def fail(self) -> None:
        raise ValueError("broken")

    @operation
    def give_up(self) -> None:
        raise NonRetryableError("never")

    @operation
    def count_down(self, left: int) -> None:
        if left > 1:
            Clerk.ref(self.actor_id).count_down.enqueue(left - 1)


def register(name, send, **options):
    """A channel that treats a digest as it would its first row."""
    channel = outbox.channel(name, **options)(send)
    channel.digest(lambda digest: send(digest.deliveries[0]))
    return channel


class Script:
    """What the `outbox.scripted` channel does in this process."""

    act = None


def follow_script(delivery):
    return Script.act(delivery)


def write_note(delivery):
    return Note.objects.create(text=delivery.payload).text


def wait_at_gate(delivery):
    """Leaves a file for each start, and then waits for the file that the payload names."""
    folder = Path(delivery.payload["folder"])
    (folder / f"start.{delivery.delivery_id}.{uuid4()}").touch()
    while (gate := delivery.payload["gate"]) and not (folder / gate).exists():
        time.sleep(0.02)
    return {"in_transaction": connection.in_atomic_block or not connection.get_autocommit()}


register("outbox.scripted", follow_script)
register("outbox.note", write_note)
register("outbox.thrice", lambda delivery: None, max_attempts=3, backoff=100)
register("outbox.linear", lambda delivery: None, backoff=lambda attempts: attempts * 7)
register("outbox.bad-backoff", lambda delivery: None, backoff=lambda attempts: 1 / 0)
register("outbox.gated", wait_at_gate, concurrency=3)
register("outbox.impatient", wait_at_gate, concurrency=2, timeout=1, backoff=3600)


def log_run(delivery):
    """Appends its start and its end to a file, and fails or snoozes first if the payload says."""
    payload = delivery.payload
    with Path(payload["log"]).open("a", buffering=1) as log:
        log.write(f"start {delivery.order_key} {payload['n']}\n")
        time.sleep(payload.get("seconds", 0))
        log.write(f"end {delivery.order_key} {payload['n']}\n")
    if payload.get("trouble") and delivery.claim_count == 1:
        return outbox.Snooze(0.05) if payload["trouble"] == "snooze" else outbox.Retry("no", 0.05)
    return None


outbox.channel("outbox.logged")(log_run)
outbox.channel("outbox.capped", max_in_flight=2)(wait_at_gate)
outbox.channel("outbox.paced", rate="20/s")(lambda delivery: None)
outbox.channel("outbox.keyed", rate_per_key="1/h")(lambda delivery: None)
outbox.channel("outbox.hourly", rate="1/h")(lambda delivery: None)


@outbox.channel("outbox.watchful")
def watchful(delivery):
    Path(delivery.payload).touch()
    while not delivery.interrupted():
        time.sleep(0.02)
    return outbox.Suppressed("stopped as asked")


@outbox.channel("outbox.serialized")
def serialized(delivery):
    return json.dumps(asdict(delivery), cls=DjangoJSONEncoder)


crowd = set()


async def wait_on_the_loop(delivery):
    payload = delivery.payload
    if "note" in payload:
        return (await Note.objects.acreate(text=payload["note"])).text
    if "block" in payload:
        await sync_to_async(time.sleep)(payload["block"])
    if "together" in payload:
        crowd.add(delivery.delivery_id)
        while len(crowd) < payload["together"]:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return threading.active_count()
    try:
        await asyncio.to_thread(Path(payload["started"]).touch)
        await asyncio.sleep(3600)
    finally:
        Path(payload["started"]).write_text("wound up")  # noqa: ASYNC240


outbox.channel("outbox.async", concurrency=500)(wait_on_the_loop)
outbox.channel("outbox.async-impatient", timeout=0.3, backoff=3600)(wait_on_the_loop)
