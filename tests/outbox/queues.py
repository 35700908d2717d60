"""One way to drive single deliveries and digests, so that each test covers both."""

from datetime import timedelta
from uuid import uuid4

from django_actors import outbox
from django_actors.models import Delivery

TTL = timedelta(seconds=60)
TICK = timedelta(microseconds=1)
HOUR = timedelta(hours=1)
DAY = timedelta(days=1)


class QueueDriver:
    def __init__(self, method):
        self.method = method

    def enqueue(self, channel="echo", **options):
        """In the digest queue, each row is a digest of its own."""
        if self.method == "claim_digest":
            options.setdefault("digest_key", uuid4())
        return outbox.enqueue(channel, **options)

    def claim(self, now, node_id="a", **options):
        claim = getattr(Delivery.objects, self.method)
        return claim(node_id=node_id, now=now, **{"ttl": TTL, **options})


def stored(delivery):
    return Delivery.objects.get(delivery_id=delivery.delivery_id)


def columns(delivery):
    return Delivery.objects.values().get(delivery_id=delivery.delivery_id)


def ids(deliveries):
    return [delivery.delivery_id for delivery in deliveries]


def take(now, limit=100, channel="echo", **options):
    """Claim single deliveries."""
    return QueueDriver("claim").claim(now, limit=limit, channels=[channel], **options)


def payloads(deliveries):
    return [delivery.payload for delivery in deliveries]


def succeed(claimed, now):
    assert outbox.ack_many([(record, outbox.Success()) for record in claimed], now=now) == []
    return payloads(claimed)
