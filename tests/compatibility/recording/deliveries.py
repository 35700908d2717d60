"""Leave deliveries in every state. Each has what it shows as its key."""

from dataclasses import asdict
from datetime import timedelta

from django.core.management import call_command

from django_actors import outbox
from django_actors.models import Delivery
from tests.compatibility.actors import RECORDED_AT, Logbook
from tests.compatibility.values import PLAIN


def stage():
    """Return the id of each delivery that has a key, and the claims that were never acked."""
    # In this order, since a claim would take whatever a later step leaves waiting.
    acked()
    claims = in_flight()
    waiting()
    keyed = Delivery.objects.exclude(idempotency_key=None).order_by("pk")
    return {f"delivery {row.idempotency_key}": row.delivery_id for row in keyed} | {
        f"claim {name}": asdict(claim) for name, claim in claims.items()
    }


def enqueue(name, **options):
    options = {"recipient": "ada", "payload": name, **options}
    return outbox.enqueue("bulletin", idempotency_key=name, **options)


def claim(take=Delivery.objects.claim, *, ttl=60, now=RECORDED_AT):
    """With `now`, since a claim otherwise goes by the database's clock, which cannot be stopped."""
    return take(node_id="sender-1", channels=["bulletin"], ttl=ttl, now=now)


def answer(verdict, claims):
    for claimed in claims:
        outbox.ack(claimed, verdict)


def acked():
    told = Logbook.ref("told").delivered
    enqueue("success", payload=PLAIN)
    answer(outbox.Success(PLAIN), claim())
    enqueue("reported", reply_to=told)
    answer(outbox.Success("by hand"), claim())
    enqueue("dead", reply_to=told)
    answer(outbox.Dead("refused"), claim())
    enqueue("suppressed")
    answer(outbox.Suppressed("opted out"), claim())
    outbox.cancel(enqueue("cancelled").delivery_id)
    enqueue("retrying")
    answer(outbox.Retry("busy", after="1h"), claim())
    enqueue("sealed 1", digest_key="news")
    enqueue("sealed 2", digest_key="news")
    answer(outbox.Retry("busy", after="1h"), claim(Delivery.objects.claim_digest))


def in_flight():
    enqueue("held", reply_to=Logbook.ref("owed").delivered)
    [stale] = claim(ttl=1)
    # By the same node, and for as long as a claim can last.
    [held] = claim(ttl="36500d", now=RECORDED_AT + timedelta(seconds=1))
    enqueue("lapsed")
    [lapsed] = claim()
    enqueue("lapsed digest 1", digest_key="alerts")
    enqueue("lapsed digest 2", digest_key="alerts")
    [in_digest, _] = claim(Delivery.objects.claim_digest)
    return {"stale": stale, "held": held, "lapsed": lapsed, "in digest": in_digest}


def waiting():
    enqueue("waiting")
    Logbook.ref("posting").post("posted")
    enqueue("scheduled", run_after="3h")
    enqueue("expiring", run_after="3h", expires_at="2h")
    enqueue("unsealed 1", digest_key="news", run_after="2h")
    enqueue("unsealed 2", digest_key="news", run_after="9d")
    mail = {"subject": "Tickets", "body": "Seat A1.", "cc": ["box@example.com"]}
    outbox.enqueue("email", recipient="ada@example.com", payload=mail, idempotency_key="paused")
    call_command("actors_pause", "email")
