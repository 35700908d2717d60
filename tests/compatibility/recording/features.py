"""Leave the kinds of row that 0.1 cannot store."""

from datetime import timedelta
from decimal import Decimal

import time_machine
from django.core.management import call_command
from pydantic import SecretStr

from django_actors import outbox, tasks
from django_actors.models import Delivery
from django_actors.testing import drain
from tests.compatibility import office
from tests.compatibility.actors import RECORDED_AT, Logbook
from tests.compatibility.office import Desk, Form, divide


def stage():
    """Return the id of each task."""
    with office.configured():
        # In this order, since `drain` would run whatever a later step leaves waiting.
        sent_long_ago()
        office.declare_schedules()
        held = finished_tasks()
        forms()
        order_keys()
        priorities()
        rates()
        return held | {"task waiting": tasks.using(divide, idempotency_key=1).enqueue(8, by=2).id}


def sent_long_ago():
    with time_machine.travel(RECORDED_AT - timedelta(days=40), tick=False):
        Desk.ref("sender").tell("receiver", "long ago")
        drain()
    call_command("actors_prune")
    Desk.ref("sender").tell("receiver", "today")


def finished_tasks():
    held = {"task done": divide.enqueue(6, by=3).id, "task failed": divide.enqueue(1, by=0).id}
    drain()
    return held


def forms():
    form = Form(amount=Decimal("9.90"), pin=SecretStr("1234"))
    with office.serving("acme"):
        Desk.ref("filed").file.using(idempotency_key="filed")(form)
        Desk.ref("filed").pay(7)
        Desk.ref("waiting").file.using(idempotency_key="waiting").enqueue(form)


def claim(channel):
    return Delivery.objects.claim(node_id="sender-1", channels=[channel], now=RECORDED_AT)


def order_keys():
    """One key's first delivery waits for a retry, another's has gone, and a third is unseen."""

    def order_group(key):
        return [outbox.enqueue("conveyor", payload=f"{key} {n}", order_key=key) for n in (1, 2, 3)]

    order_group("stuck")
    gone, _, _ = order_group("cancelled")
    for claimed in claim("conveyor"):
        outbox.ack(claimed, outbox.Retry("busy", after="1h"))
    claim("conveyor")
    outbox.cancel(gone.delivery_id)
    order_group("new")


def priorities():
    for priority in -1, 0, 1:
        Logbook.ref(f"priority {priority}").note.using(priority=priority).enqueue("ran")
        outbox.enqueue("courier", payload=priority, priority=priority)
    for key in "aaabbb":
        outbox.enqueue("bulletin", payload=key, fairness_key=key)


def rates():
    for _ in range(2):
        outbox.enqueue("turnstile", fairness_key="spent")
    [claimed] = claim("turnstile")
    outbox.ack(claimed, outbox.Success())
