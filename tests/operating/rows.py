"""Store rows as another process, or another release, would have left them."""

from datetime import timedelta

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


def worker(name="w", *, silent=0, actor_types=(), channels=()):
    """Store a worker whose last heartbeat was `silent` seconds ago."""
    beat = database().now() - timedelta(seconds=silent)
    serves = {"actor_types": list(actor_types), "channels": list(channels)}
    Worker.objects.create(name=name, started_at=beat, heartbeat_at=beat, **serves)


def ago(**units):
    return timezone.now() - timedelta(**units)
