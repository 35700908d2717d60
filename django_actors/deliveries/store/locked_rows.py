"""Lock and read the deliveries that a claim has chosen, and turn them into public records.

A claim is the transaction in which a worker reserves deliveries (rows of the outbox) for sending.
It may lock more rows than it has memory for. So the statement that locks returns each row's size,
but the payload only of a small row. The large rows that the claim keeps take a second statement.

An ack, which stores a send's outcome, reads the rows that it has ended with `read_ended`.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django_actors.codec import loads
from django_actors.db import Database
from django_actors.db.fields import read_time
from django_actors.db.statements import as_uuid
from django_actors.db.tables import DELIVERY
from django_actors.deliveries.store import positions
from django_actors.deliveries.store.inserts import as_model
from django_actors.deliveries.store.queues import PENDING, Due
from django_actors.models import Delivery
from django_actors.records import ClaimedDelivery
from django_actors.timing import clock


class DeliveryRow(NamedTuple):
    """The columns of a delivery that a claim has locked, as the driver returns them.

    JSON is still text. Times and UUIDs are `Any`, since their type depends on the driver.
    """

    id: int
    delivery_id: Any
    channel: str
    recipient: str
    payload: str
    fields_set: str | None
    idempotency_key: str | None
    digest_key: str | None
    digest_id: Any
    priority: int
    order_key: str | None
    fairness_key: str
    track: int
    status: str
    attempts: int
    failures: str | None
    progress: str | None
    created_at: Any
    next_attempt_at: Any
    expires_at: Any
    interrupted_at: Any
    claimed_by: Any
    claimed_at: Any
    claim_expires_at: Any
    claim_count: int
    lost_claims: int
    carried: str | None
    trace: str | None
    #: The stored bytes of the columns that can be large, whether or not those were read.
    size: int
    #: True if the columns that can be large may hold None in place of their text. `read_in_full`
    #: fetches the text.
    is_partial: bool

    def is_claimable(self, due: Due) -> bool:
        """Return True if the row is pending, due and not blocked or new, or if its claim expired.

        If `due.claim_time` is None, no claim counts as expired.
        """
        if self.status == PENDING:
            is_unblocked = positions.is_ready_or_delayed(self.track)
            return is_unblocked and read_time(self.next_attempt_at) <= due.now
        expiry = self.claim_expires_at
        return bool(expiry and due.claim_time and read_time(expiry) <= due.claim_time)


#: The fields of `DeliveryRow` that are columns.
_COLUMNS = DeliveryRow._fields[: DeliveryRow._fields.index("size")]
_LARGE_COLUMNS = "payload", "fields_set", "failures", "progress"


def lock_rows(db: Database, ids: Sequence[int], max_size: int | None) -> list[DeliveryRow]:
    """Lock and read these deliveries, lowest id first, skipping rows that are locked elsewhere.

    A row whose `size` is more than `max_size` is returned with `is_partial` set. None is no limit.
    """
    rows = db.lock(DELIVERY, ids, _select_list(db, max_size), ("1 = 1", ()), wait=False)
    return [DeliveryRow._make((*row, max_size is not None and row[-1] > max_size)) for row in rows]


def _select_list(db: Database, max_size: int | None) -> str:
    """Return the SQL for the fields of a `DeliveryRow`, up to and including `size`."""
    columns = [
        f"CASE WHEN {db.byte_length(name)} <= {max_size:d} THEN {name} END"
        if max_size is not None and name in _LARGE_COLUMNS
        else name
        for name in _COLUMNS
    ]
    size = " + ".join(f"COALESCE({db.byte_length(name)}, 0)" for name in _LARGE_COLUMNS)
    return ", ".join([*columns, size])


def read_in_full(db: Database, rows: Sequence[DeliveryRow]) -> list[DeliveryRow]:
    """Return the locked rows in the same order, with each partial row read again in full."""
    partial_ids = [row.id for row in rows if row.is_partial]
    full = {row.id: row for row in lock_rows(db, partial_ids, max_size=None)}
    return [full[row.id] if row.is_partial else row for row in rows]


#: The columns from which a delivery's end is announced: those with JSON, with a UUID, and all.
_ENDED_JSON = "payload", "fields_set", "result", "result_fields_set", "reply_arguments", "carried"
_ENDED_UUIDS = "delivery_id", "sender"
_ENDED_COLUMNS = (
    *("id", "channel", "recipient", "priority", "status", "error", "attempts", "isolated_by"),
    *("trace", "reply_type", "reply_id", "reply_operation", *_ENDED_JSON, *_ENDED_UUIDS),
)


def read_ended(db: Database, ids: Sequence[int]) -> list[Delivery]:
    """Return deliveries that this transaction has ended, lowest id first, to announce their ends.

    Other fields than `_ENDED_COLUMNS` are deferred. A queryset would take several times as long.
    """
    rows = []
    for row in db.lock(DELIVERY, ids, ", ".join(_ENDED_COLUMNS), ("1 = 1", ())):
        values = dict(zip(_ENDED_COLUMNS, row, strict=True))
        for names, convert in (_ENDED_JSON, loads), (_ENDED_UUIDS, as_uuid):
            for name in names:
                values[name] = values[name] and convert(values[name])
        rows.append(as_model(db, values))
    return rows


def as_claimed(
    db: Database,
    rows: Sequence[DeliveryRow],
    node_id: str,
    claimed_at: datetime,
    claim_expires_at: datetime,
    digest_id: UUID | None,
) -> list[ClaimedDelivery]:
    """Return the public records of rows that were read just before this claim was written."""
    claimed_at, claim_expires_at = map(clock.for_project, (claimed_at, claim_expires_at))
    return [
        ClaimedDelivery(
            id=row.id,
            delivery_id=as_uuid(row.delivery_id),
            channel=row.channel,
            recipient=row.recipient,
            payload=loads(row.payload),
            idempotency_key=row.idempotency_key,
            digest_key=row.digest_key,
            digest_id=digest_id,
            attempts=row.attempts,
            created_at=clock.for_project(read_time(row.created_at)),
            expires_at=row.expires_at and clock.for_project(read_time(row.expires_at)),
            claimed_by=node_id,
            claimed_at=claimed_at,
            claim_expires_at=claim_expires_at,
            claim_count=row.claim_count + 1,
            carried=loads(row.carried) if row.carried else {},
            trace=row.trace,
            priority=row.priority,
            order_key=row.order_key,
            fairness_key=row.fairness_key,
            failures=loads(row.failures) if row.failures else (),
            progress=loads(row.progress) if row.progress else None,
            _lost_claims=row.lost_claims,
            _fields_set=row.fields_set and loads(row.fields_set),
            _database=db.alias,
        )
        for row in rows
    ]
