"""What a channel's function can ask and do while it runs: the methods of `ClaimedDelivery`."""

from typing import Any

from django_actors.codec import encode_plain
from django_actors.conf import settings
from django_actors.db import database
from django_actors.deliveries.ack import lost
from django_actors.deliveries.lifecycle import is_interrupted
from django_actors.deliveries.store.transitions import DeliveryStore
from django_actors.records import ClaimedDelivery

__all__ = ["is_interrupted"]


def is_stopping(claimed: ClaimedDelivery) -> bool:
    return False


def save_progress(claimed: ClaimedDelivery, value: Any) -> None:
    """Store a value for the delivery's later attempts, or raise `AckError` if the claim is lost."""
    text = encode_plain(value, place="progress", limit=settings.MAX_PAYLOAD_BYTES)
    db = database(claimed._database)
    if not db.retrier().commit(lambda: DeliveryStore(db).save_progress(claimed, text)):
        raise lost(claimed)
