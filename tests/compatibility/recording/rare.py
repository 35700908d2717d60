"""Leave the kinds of row that only failures, erasures and the passing of time produce."""

from datetime import timedelta
from decimal import Decimal

import time_machine
from django.conf import settings
from django.core.management import call_command
from django.test import override_settings
from pydantic import SecretStr

from django_actors import bulk, outbox
from django_actors.models import Delivery
from django_actors.testing import drain
from tests.compatibility import office
from tests.compatibility.actors import RECORDED_AT, Logbook
from tests.compatibility.office import Clerk, Desk, Form, Visitor


def stage():
    """Return the id of each delivery that has a key, and the id of the recorded trace.

    The schedules that `features.stage` declared are still declared.
    """
    with office.configured():
        # In this order, since `drain` or a claim would take whatever a later step leaves waiting.
        actor_checked_by_expiry()
        schedules_that_have_run()
        failed_messages()
        purged_senders()
        erased_recipient()
        claimed_deliveries()
        claim_given_back()
        order_group_without_a_head()
        waiting_work()
        trace = traced_work()
    keyed = Delivery.objects.exclude(idempotency_key=None).order_by("pk")
    return {f"delivery {row.idempotency_key}": row.delivery_id for row in keyed} | {"trace": trace}


def earlier(**by):
    return time_machine.travel(RECORDED_AT - timedelta(**by), tick=False)


def actor_checked_by_expiry():
    for days in 40, 10:
        with earlier(days=days):
            Visitor.ref("regular").visit()
    call_command("actors_prune")


def schedules_that_have_run():
    for hours in 8, 2:
        with earlier(hours=hours):
            drain()


def failed_messages():
    with earlier(seconds=1):
        Clerk.ref("dead reminder").plan()
    Clerk.ref("conflicted").lose_connection.enqueue()
    drain()


def purged_senders():
    Desk.ref("purged").tell("remembering", "private")
    drain()
    Desk.ref("purged").destroy(purge=True)
    reporting = Logbook.ref("purged")
    reporting.note.using(reply_to=Logbook.ref("told of a message").heard)("private")
    reporting.destroy(purge=True)


def erased_recipient():
    reply_to = Logbook.ref("told of a delivery").delivered
    outbox.enqueue("courier", recipient="erased", payload="private", reply_to=reply_to)
    outbox.erase("erased")


def enqueue(channel, name, **options):
    return outbox.enqueue(channel, payload=name, idempotency_key=name, **options)


def claim(channel, take=Delivery.objects.claim):
    return take(node_id="sender-1", channels=[channel], now=RECORDED_AT)


def claimed_deliveries():
    enqueue("courier", "snoozed")
    outbox.ack(*claim("courier"), outbox.Snooze("1h"))

    interrupted = enqueue("courier", "interrupted")
    claim("courier")
    outbox.cancel(interrupted.delivery_id, interrupt=True)

    for name in "dead digest 1", "dead digest 2":
        enqueue("bulletin", name, digest_key="news")
    for claimed in claim("bulletin", Delivery.objects.claim_digest):
        outbox.ack(claimed, outbox.Dead("refused"))

    for name in "within the rate", "over the rate":
        enqueue("ferry", name)
    outbox.ack(*claim("ferry"), outbox.Success())


def claim_given_back():
    """A process that lacks the encryption key gives its claim back, without an attempt."""
    form = Form(amount=Decimal(1), pin=SecretStr("1234"))
    office.teller.enqueue(payload=form, idempotency_key="given back")
    with override_settings(DJANGO_ACTORS=settings.DJANGO_ACTORS | {"ENCRYPTION_KEYS": []}):
        assert claim("teller") == []


def order_group_without_a_head():
    """`bulk` blocks the later deliveries at once, so only a `Vacancy` row gets them going."""
    with bulk():
        first, _, _ = [outbox.enqueue("conveyor", payload=n, order_key="o") for n in (1, 2, 3)]
    outbox.cancel(first.delivery_id)


def waiting_work():
    enqueue("courier", "delayed", fairness_key="key", run_after="2h")
    Clerk.ref("asking").ask("asked", "weather")
    webhook = {"type": "order.paid", "data": {"order": 7}}
    outbox.enqueue("webhook", recipient="shop", payload=webhook, idempotency_key="webhook")
    call_command("actors_pause", "webhook")


def traced_work():
    with office.tracing() as provider, provider.get_tracer("web").start_as_current_span("") as span:
        Logbook.ref("traced").note.enqueue("traced")
        enqueue("bulletin", "traced")
    return f"{span.get_span_context().trace_id:032x}"
