"""What a claim does with the rows that it has chosen: lock them, and end or reserve each one.

A claim (`deliveries.claim`) is the transaction in which a worker reserves deliveries, the rows of
the outbox, for sending. A row's reservation is also called its claim. A claim that expires with no
outcome stored is "lost", and another worker may then take the row over.
"""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from django_actors.codec import loads
from django_actors.db import Database
from django_actors.db.fields import read_time
from django_actors.deliveries import outcomes
from django_actors.deliveries.byte_budget import ByteBudget
from django_actors.deliveries.store.locked_rows import DeliveryRow, as_claimed, lock_rows
from django_actors.deliveries.store.queues import IN_FLIGHT, Due
from django_actors.deliveries.store.transitions import DeliveryStore
from django_actors.models import Delivery
from django_actors.records import ClaimedDelivery, DeliveryStatus
from django_actors.telemetry import telemetry


class ClaimContext(NamedTuple):
    """What all the steps of one claim's transaction share."""

    db: Database
    #: The times that decide which rows are due and which claims have expired.
    due: Due
    #: The claimer's name.
    node_id: str
    claimed_at: datetime
    ttl: timedelta
    bytes: ByteBudget
    #: Takes a worker's name, and makes one query for each name.
    was_stopping: Callable[[str], bool]


def lock_claimable(context: ClaimContext, ids: Sequence[int]) -> list[DeliveryRow]:
    """Lock the rows that are free, and return the rows that are still due under the lock."""
    rows = lock_rows(context.db, ids, context.bytes.share_of_each(len(ids)))
    return [row for row in rows if row.is_claimable(context.due)]


def end_unsendable(context: ClaimContext, rows: Sequence[DeliveryRow]) -> list[DeliveryRow]:
    """End the locked rows that must not be sent any more, and return the remaining rows."""
    db, now = context.db, context.due.now
    sendable, stored = [], Delivery.objects.on(db)
    for row in rows:
        # `interrupted_at` is set if the delivery was cancelled during an earlier send.
        if row.interrupted_at:
            outcomes.end_unsent(db, stored.get(pk=row.id), "was cancelled", now)
        elif row.expires_at and read_time(row.expires_at) <= now:
            outcomes.end_unsent(db, stored.get(pk=row.id), "expired", now)
        elif row.lost_claims + 1 >= outcomes.MAX_LOST_CLAIMS and _has_crashed(context, row):
            error = f"Lost its claim {outcomes.MAX_LOST_CLAIMS} times running."
            outcomes.end(db, stored.get(pk=row.id), DeliveryStatus.DEAD, error, now)
        else:
            sendable.append(row)
    return sendable


def write_claim(
    context: ClaimContext, rows: Sequence[DeliveryRow], digest_id: UUID | None
) -> list[ClaimedDelivery]:
    """Put locked rows in flight, and return the records that the claimer needs to ack them."""
    db, node_id, claimed_at = context.db, context.node_id, context.claimed_at
    expires_at = claimed_at + context.ttl
    rows = [_record_lost_claim(context, row) if _has_crashed(context, row) else row for row in rows]
    DeliveryStore(db).claim([row.id for row in rows], node_id, claimed_at, expires_at, digest_id)
    recorder = telemetry()
    if recorder.is_on:
        for row in rows:
            # The metric is the wait from the due time to the first claim.
            if not row.claim_count:
                recorder.waited((row.channel,), read_time(row.next_attempt_at))
    return as_claimed(db, rows, node_id, claimed_at, expires_at, digest_id)


def _has_crashed(context: ClaimContext, row: DeliveryRow) -> bool:
    """Return True if the row is being taken over from a worker that had not been told to stop."""
    return row.status == IN_FLIGHT and not context.was_stopping(row.claimed_by)


def _record_lost_claim(context: ClaimContext, row: DeliveryRow) -> DeliveryRow:
    """Add the expired claim of a row that is being taken over to the row's list of failures."""
    cause = "Its claim expired. The worker died, hung or lost the database."
    earlier, started = loads(row.failures or "[]"), read_time(row.claimed_at)
    failures = outcomes.with_failure(earlier, cause, row.claimed_by, started, context.due.now)
    DeliveryStore(context.db).record_lost_claim(row.id, failures)
    return row._replace(failures=failures, lost_claims=row.lost_claims + 1)
