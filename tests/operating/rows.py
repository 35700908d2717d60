"""Store rows as another process, or another release, would have left them."""

from datetime import timedelta

from django.db.models import F
from django.utils import timezone

from django_actors import outbox
from django_actors.db import database
from django_actors.models import Delivery, Message, Worker
from tests.testapp.actors import Cart


def message(**columns):
    """Enqueue a message, and then overwrite these columns."""
    request_id = Cart.ref("c").add.enqueue("tea").request_id
    Message.objects.filter(request_id=request_id).update(**columns)


def delivery(**columns):
    """Enqueue a delivery, and then overwrite these columns."""
    delivery_id = outbox.enqueue("echo", payload={}).delivery_id
    Delivery.objects.filter(delivery_id=delivery_id).update(**columns)


def worker(name="w", *, silent=0, actor_types=(), channels=(), stopping=False):
    """Store a worker whose last heartbeat was `silent` seconds ago."""
    beat = database().now() - timedelta(seconds=silent)
    serves = {"actor_types": list(actor_types), "channels": list(channels)}
    Worker.objects.create(
        name=name,
        started_at=beat,
        heartbeat_at=beat,
        stopping_at=beat if stopping else None,
        **serves,
    )


def overrun(delivery_id):
    """Claim a delivery for its channel, and note that its send has passed its time-out."""
    row = Delivery.objects.filter(delivery_id=delivery_id)
    [claimed] = Delivery.objects.claim(node_id="node", limit=1, channels=[row.get().channel])
    assert row.get().pk == claimed.id
    row.update(timed_out_at=F("claimed_at"))
    return claimed


def give_back(delivery_id, cause, wait=60):
    """Leave a delivery as a worker does that cannot load its code."""
    Delivery.objects.filter(delivery_id=delivery_id).update(
        error=f"Waiting for a worker that can run it: {cause}",
        next_attempt_at=ago(seconds=-wait),
        claim_count=F("claim_count") + 1,
        unsent_claims=F("unsent_claims") + 1,
    )


def ago(**units):
    return timezone.now() - timedelta(**units)
