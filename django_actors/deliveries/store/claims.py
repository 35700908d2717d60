"""The statements with which a claim finds deliveries. None of them changes a row.

A claim is the transaction in which a worker reserves deliveries (rows of the outbox) for sending.
Each row's reservation, also called its claim, expires, and the row can then be taken over. A queue
is one channel's single deliveries, or its digests (deliveries that are sent together).

A claim first reads candidates with no lock, then locks the chosen rows by primary key, and then
checks each locked row again (`locked_rows`). A locking read of an index range would save a
statement, but on MySQL it locks more rows than it returns.

The column `convoy` holds the number of a row's order group: the unfinished deliveries with one
channel and order key. Only the group's first row, its head, may be sent. The column `track` is the
queue position, by which pending rows are indexed (`positions`). From low to high, a row is ready
(sorted by priority and fairness key), delayed (perhaps not due yet), blocked (behind its group's
head) or new (no claim has checked yet whether it is the head).

A `Due` holds the database and two times: `due.now` decides whether a pending row is due, and
`due.claim_time`, read directly from the database's clock, decides whether a claim has expired.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django_actors.db import Database, ranges
from django_actors.db.fields import read_time
from django_actors.db.ranges import Range
from django_actors.db.statements import Preparable, Rows, Statement, adapt, as_uuid, id_list
from django_actors.db.tables import DELIVERY, PAUSED_CHANNEL, VACANCY
from django_actors.deliveries.store import positions
from django_actors.deliveries.store.queues import (
    IN_FLIGHT,
    PENDING,
    UNFINISHED,
    DeliveryQueue,
    Due,
    carriers_condition,
)

#: The most deliveries that one digest holds. Further deliveries go into a later digest.
MAX_DIGEST_ROWS = 500
#: The most expired claims of one queue that a claim reads at a time.
_MAX_EXPIRED_CLAIMS = 10_000


# What a queue holds


class QueueSummary(NamedTuple):
    """What a claim needs to know of a queue before it reads any of the queue's rows."""

    #: The database's time when the summary was read.
    read_at: datetime
    is_paused: bool
    #: The highest queue position that has a pending row, or None if no row is pending.
    highest_position: int | None
    has_expired_claims: bool

    @classmethod
    def of(cls, rows: Rows) -> "QueueSummary":
        [(read_at, pause_id, highest_position, expired_id)] = rows
        return cls(read_time(read_at), bool(pause_id), highest_position, bool(expired_id))


def summary_statement(due: Due, queue: DeliveryQueue, *, skips_expired: bool) -> Statement:
    """Return the query for a queue's summary. Pass its rows to `QueueSummary.of`.

    With `skips_expired`, the summary says that no claim has expired.
    """
    selects = [
        (f"SELECT id FROM {PAUSED_CHANNEL} WHERE channel = %s", [queue.channel]),
        positions.select_highest(due.db, queue),
        ("SELECT NULL", ()) if skips_expired else due.due_rows(queue, IN_FLIGHT).select("id"),
    ]
    values = ", ".join(f"({sql})" for sql, _ in selects)
    params = [value for _, some in selects for value in some]
    return Preparable(f"SELECT {due.db.NOW}, {values}"), params


class OrderingSummary(NamedTuple):
    """The work that `deliveries.ordering` has on a queue, and how far its ready rows reach."""

    #: True if the table `VACANCY` has a row for the channel. Such a row, a pending promotion, notes
    #: that an order group may have lost its head and needs a new one.
    has_pending_promotions: bool
    has_due_delayed_rows: bool
    #: The highest queue position that has a ready row, or None if no row is ready.
    highest_ready_position: int | None


def summarize_ordering(db: Database, queue: DeliveryQueue, now: datetime) -> OrderingSummary:
    """Return the queue's `OrderingSummary`, read in one SELECT."""
    selects = [
        (f"SELECT id FROM {VACANCY} WHERE channel = %s LIMIT 1", [queue.channel]),
        positions.select_first(db, queue, positions.DELAYED_BOUNDS, "next_attempt_at"),
        positions.select_highest(db, queue, positions.LAST_READY),
    ]
    promotion_id, first_due_at, highest = ranges.values(db, dict(enumerate(selects))).values()
    has_due_delayed_rows = bool(first_due_at) and read_time(first_due_at) <= now
    return OrderingSummary(bool(promotion_id), has_due_delayed_rows, highest)


# Rows that are not ready yet


class NewRow(NamedTuple):
    """A delivery with an order key. No claim has checked yet whether it is first in its group."""

    id: int
    order_group: int
    position: int


def new_rows(db: Database, queue: DeliveryQueue, from_position: int, limit: int) -> list[NewRow]:
    """Read the queue's first new rows, from a position on."""
    bounds = from_position, positions.LAST
    return [
        NewRow(*row) for row in positions.read_first(db, queue, bounds, "id, convoy, track", limit)
    ]


# Candidates


class Candidate(NamedTuple):
    """A delivery that a claim may take. It was read with no lock, so it may have changed since."""

    due_at: datetime
    id: int
    #: The ready queue position, which stands for the delivery's priority and fairness key.
    position: int
    #: In a queue of digests, the stored values of the fields of `DigestGroup`. Otherwise empty.
    digest_columns: Sequence[Any]
    #: True if the delivery is in flight under a claim that has expired.
    is_takeover: bool = False
    #: Fairness keys (labels such as a customer's id) are served in turn. True if the next claim
    #: should go on to the following key after this delivery. It is False for a key's further
    #: deliveries that only fill up a claim which has not looked at every key.
    advances_round: bool = False


class DigestGroup(NamedTuple):
    """What the deliveries of one digest have in common. The fields are named after columns."""

    channel: str
    recipient: str
    digest_key: str
    #: Identifies the tenant (customer) for which the row was enqueued, so that no digest mixes the
    #: deliveries of two tenants.
    isolated_by: str | None
    #: None until the first claim gives the digest its id. No delivery can join it after that.
    digest_id: UUID | None

    @classmethod
    def of(cls, candidate: Candidate) -> "DigestGroup":
        channel, recipient, digest_key, isolated_by, digest_id = candidate.digest_columns
        return cls(channel, recipient, digest_key, isolated_by, optional_uuid(digest_id))

    def rows(self) -> Range:
        """Return the index range of the group's unfinished rows, whether due or not."""
        if self.digest_id:
            where = "digest_id IS NOT NULL AND digest_id = %s AND status IN (%s, %s)"
            return Range(DELIVERY, "next_attempt_at, id", where, (self.digest_id, *UNFINISHED))
        where = (
            "channel = %s AND recipient = %s AND digest_key = %s AND digest_id IS NULL "
            "AND status = 'pending' AND COALESCE(isolated_by, '') = %s"
        )
        params = self.channel, self.recipient, self.digest_key, self.isolated_by or ""
        return Range(DELIVERY, "next_attempt_at, id", where, params)


def optional_uuid(stored: Any) -> UUID | None:
    return as_uuid(stored) if stored else None


def digest_ids(db: Database, group: DigestGroup) -> list[int]:
    """Return the ids of the rows that make up a group's next digest, lowest first."""
    return sorted(id_ for (id_,) in db.rows(*group.rows().select("id", MAX_DIGEST_ROWS)))


def candidate_condition(
    due: Due,
    skipped_ids: Iterable[int],
    skipped_groups: Iterable[DigestGroup],
    *,
    waits_for_host_clock: bool,
) -> Statement:
    """Return the condition for rows that this process may send and this claim has not skipped.

    A process may send a row only if it has the row's carriers: the plug-ins that restore the tenant
    of the enqueue around the send.

    Due times follow the database's clock, and this host's clock may lag behind. With
    `waits_for_host_clock`, a row also waits for the host's clock, so that a channel's function
    never sees `timezone.now()` before the row's `run_after`.
    """
    has_carriers, names = carriers_condition()
    # No row has the id 0, which only keeps the list from being empty.
    conditions, params = [has_carriers, f"id NOT IN ({id_list([0, *skipped_ids])})"], [*names]
    for group in skipped_groups:
        rows = group.rows()
        conditions.append(f"NOT ({rows.where})")
        params += map(adapt, rows.params)
    if waits_for_host_clock:
        is_due_on_host, times = due.host_clock_condition()
        conditions.append(is_due_on_host)
        params += times
    return " AND ".join(conditions), params


def _candidate_columns(queue: DeliveryQueue, columns: str) -> str:
    return ", ".join([columns, *DigestGroup._fields]) if queue.digested else columns


def ready_candidates(
    db: Database, queue: DeliveryQueue, rows: Range, limit: int, condition: Statement
) -> list[Candidate]:
    """Read the first rows of a range of ready positions. Some may not be due yet."""
    columns = _candidate_columns(queue, "next_attempt_at, id, track")
    # The LIMIT is part of the text. With a power of two, few texts have to be prepared.
    rounded_limit = 1 << (limit - 1).bit_length()
    wanted = rows.narrowed(condition[0], *condition[1])
    sql, params = wanted.select_in_index_order(db, columns, rounded_limit)
    return [
        Candidate(read_time(due_at), id_, position, digest_columns)
        for due_at, id_, position, *digest_columns in db.rows(Preparable(sql), params)[:limit]
    ]


def rows_from(db: Database, queue: DeliveryQueue, first: Candidate, high: int) -> Range:
    """Return the index range of the queue's pending rows from `first` to the position `high`."""
    is_from_first, params = positions.sorts_after(
        db, track=first.position, next_attempt_at=first.due_at, id=first.id - 1
    )
    rows = positions.pending_rows(db, queue)
    return rows.narrowed(f"{is_from_first} AND track < %s", *params, high + 1)


def takeover_candidates(due: Due, queue: DeliveryQueue, condition: Statement) -> list[Candidate]:
    """Read the queue's deliveries whose claim has expired."""
    columns = _candidate_columns(queue, "next_attempt_at, id, priority, fairness_key")
    sql, params = condition
    expired = due.due_rows(queue, IN_FLIGHT).narrowed(sql, *params)
    select = expired.select(columns, _MAX_EXPIRED_CLAIMS)
    return [
        Candidate(
            read_time(due_at),
            id_,
            positions.ready_position(priority, key),
            digest,
            is_takeover=True,
        )
        for due_at, id_, priority, key, *digest in due.db.rows(*select)
    ]


def latest_due_positions(due: Due, queue: DeliveryQueue, limit: int) -> list[int]:
    """Return the distinct positions of the `limit` rows that came due last, the latest first."""
    latest = replace(due.due_rows(queue, PENDING), order="next_attempt_at DESC, id DESC")
    rows = due.db.rows(*latest.select("track", limit))
    return list(dict.fromkeys(position for (position,) in rows))


def expired_digest_ids(due: Due, channel: str, limit: int) -> list[int]:
    """Return the ids of a channel's pending digest rows that are past their `expires_at`."""
    expired = due.due_rows(DeliveryQueue(channel, True, only_expired=True), PENDING)
    return [id_ for (id_,) in due.db.rows(*expired.select("id", limit))]
