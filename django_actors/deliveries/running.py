"""What a channel's function can ask and do while it runs: the methods of `ClaimedDelivery`.

A send is one call of that function, for a delivery (a row of the outbox) that has been claimed. A
worker tells its running sends when they should end, so such a send needs no query to find out. A
project may also claim deliveries by hand, and those ask the database.
"""

import asyncio
from contextvars import ContextVar
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from django_actors.codec import encode_plain
from django_actors.conf import settings
from django_actors.db import Database, database
from django_actors.deliveries.ack import lost
from django_actors.deliveries.store.transitions import DeliveryStore, Records
from django_actors.models import Delivery
from django_actors.records import ClaimedDelivery

if TYPE_CHECKING:
    from django_actors.deliveries.send import Send

#: A worker cannot extend a claim while `save_progress` has the row locked. So each save makes the
#: claim last at least these seconds, which are as few as the claims of a stopping worker last.
_CLAIM_TTL_AFTER_SAVE = 3.0

#: The send whose function is running in this context.
current_send: ContextVar["Send | None"] = ContextVar("django_actors_send", default=None)
#: The sends that are running in this process, by the `claim_key` of each delivery. A thread that a
#: send starts has no context of the send's, but can still find the send here.
_running_sends: dict[tuple[str, int, int], "Send"] = {}


def claim_key(claimed: ClaimedDelivery) -> tuple[str, int, int]:
    """Return what tells this claim from every other, even from a later claim on the same row."""
    return claimed._database, claimed.id, claimed.claim_count


def register(send: "Send") -> None:
    """Have a send answer the questions about its deliveries, until `unregister`."""
    for record in send.records:
        _running_sends[claim_key(record)] = send


def unregister(send: "Send") -> None:
    for record in send.records:
        _running_sends.pop(claim_key(record), None)


def is_interrupted(claimed: ClaimedDelivery) -> bool:
    """Return True if the send of a claimed delivery has been asked to end."""
    send = _running_sends.get(claim_key(claimed))
    # Under `testing.drain` only the database knows of a cancel, and a coroutine may not query it.
    if send and (send.host or _is_in_coroutine()):
        return send.should_end
    rows = Delivery.objects.on(database(claimed._database))
    return rows.filter(pk=claimed.id, interrupted_at__isnull=False).exists()


def _is_in_coroutine() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


def is_stopping(claimed: ClaimedDelivery) -> bool:
    """Return True if the worker that is sending a claimed delivery is stopping."""
    send = _running_sends.get(claim_key(claimed))
    return bool(send and send.host and send.host.is_stopping)


def with_saved_progress(db: Database, records: Records) -> Records:
    """Return the records with the progress that is stored now, for a second run under one claim."""
    rows = Delivery.objects.on(db).filter(pk__in=[record.id for record in records])
    saved = dict(rows.values_list("pk", "progress"))
    return [replace(record, progress=saved.get(record.id)) for record in records]


def save_progress(claimed: ClaimedDelivery, value: Any) -> None:
    """Store a value for the delivery's later attempts, or raise `AckError` if the claim is lost."""
    text = encode_plain(value, place="progress", limit=settings.MAX_PAYLOAD_BYTES)
    db, send = database(claimed._database), _running_sends.get(claim_key(claimed))
    ttl = timedelta(seconds=min(settings.CLAIM_TTL, _CLAIM_TTL_AFTER_SAVE))

    def save() -> int:
        claim_until = db.now() + ttl if send and send.host else None
        return DeliveryStore(db).save_progress(claimed, text, claim_until)

    if not db.retrier().commit(save):
        raise lost(claimed)
