"""Hold a channel back. Its deliveries wait, and sends that are under way finish."""

from __future__ import annotations

from django_actors.db import database
from django_actors.db.rows import DELIVERY, PAUSED_CHANNEL
from django_actors.models import PausedChannel
from django_actors.timing import clock


def pause_channel(name: str) -> bool:
    """True if it was not paused already."""
    db, columns = database(), {"channel": name, "paused_at": clock.now()}
    return bool(db.in_own_transaction(lambda: db.insert(PAUSED_CHANNEL, columns, unique=True)))


def resume_channel(name: str) -> bool:
    """True if it was paused."""
    db, paused = database(), PausedChannel.objects.filter(channel=name)

    def resume() -> bool:
        db.hint(DELIVERY)
        return bool(db.delete(PAUSED_CHANNEL, list(paused.values_list("pk", flat=True))))

    return db.in_own_transaction(resume)
