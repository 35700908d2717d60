"""The statements of `deliveries.limits`: rate-limit rows (model `Gate`), and sends in flight.

A channel is a named function that sends deliveries, the rows of the outbox. It has one rate-limit
row for itself, and one for each fairness key (a label such as a customer's id) that `rate_per_key`
has counted. The column `share` holds the key's hash, or `Gate.WHOLE_CHANNEL`. `last_start` is when
the latest send was scheduled to start, in nanoseconds since 1970.

The channel's own row is also the channel lock. A claim, the transaction in which a worker reserves
deliveries, takes that lock for two jobs that only one claim at a time may do. One is counting sends
against the channel's limits. The other is deciding which of the deliveries that share an order key
goes first, and marking the rest as blocked (`deliveries.ordering`).
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from django_actors.db import Database
from django_actors.db.fields import read_time
from django_actors.db.statements import adapt, by_id_cases, id_list
from django_actors.db.tables import DELIVERY, GATE
from django_actors.models.deliveries import Gate

#: Seconds for which a frozen worker can keep a channel lock, before the server ends its session.
LONGEST_CHANNEL_LOCK = 5


class RateLimitRow(NamedTuple):
    """A stored rate-limit row. The defaults stand for a fairness key that has no row yet."""

    id: int | None = None
    last_start: int = 0


class ChannelLock(NamedTuple):
    """A channel's own rate-limit row, which the current transaction has locked."""

    row_id: int
    last_start: int
    #: The database's time in the statement that took the lock.
    locked_at: datetime


def lock_channel(db: Database, channel: str) -> ChannelLock | None:
    """Lock the channel's own row, creating it if need be. Return None if another claim has it."""
    # Only a worker's connection has this time-out, after which the server ends an idle transaction.
    if db.idle_timeout:
        db.set_idle_timeout(min(db.idle_timeout, LONGEST_CHANNEL_LOCK))
    its_row = f"channel = %s AND share = {Gate.WHOLE_CHANNEL:d}"
    lock = f"SELECT id, last_start, {db.NOW} FROM {GATE} WHERE {its_row} {db.SKIP_LOCKED}"
    found = db.rows(lock, [channel])
    # SKIP LOCKED returns nothing both for a locked row and for a missing row. A plain read tells
    # which.
    if not found and not db.rows(f"SELECT id FROM {GATE} WHERE {its_row}", [channel]):
        columns = {"channel": channel, "share": Gate.WHOLE_CHANNEL, "last_start": 0}
        db.insert(GATE, columns, unique=True)
        found = db.rows(lock, [channel])
    if not found:
        return None
    [(row_id, last_start, locked_at)] = found
    return ChannelLock(row_id, last_start, read_time(locked_at))


def touch_channel_lock(db: Database, lock: ChannelLock) -> None:
    """On Galera, write the locked row, so that a claim on another node conflicts with this one.

    Galera is a cluster of MySQL or MariaDB nodes, which do not see each other's locks. On other
    databases this sends no statement.
    """
    db.touch_locked_rows(GATE, [lock.row_id])


def rows_of_keys(db: Database, channel: str, key_hashes: Sequence[int]) -> dict[int, RateLimitRow]:
    """Return the rows that exist for these fairness keys, by the key's hash."""
    rows = db.rows(
        f"SELECT share, id, last_start FROM {GATE} "
        f"WHERE channel = %s AND share IN ({id_list(key_hashes)})",
        [channel],
    )
    return {key_hash: RateLimitRow(id_, last_start) for key_hash, id_, last_start in rows}


def save(db: Database, channel: str, rows: Mapping[int, RateLimitRow]) -> None:
    """Update the rows that have an id, and insert the rest. `rows` is keyed by `share`."""
    last_starts = {row.id: row.last_start for row in rows.values() if row.id}
    db.update(GATE, [*last_starts], {"last_start": by_id_cases(last_starts)})
    new = [
        {"channel": channel, "share": share, "last_start": row.last_start}
        for share, row in rows.items()
        if not row.id
    ]
    db.insert_many(GATE, new)


def sends_in_flight(db: Database, channel: str, claim_time: datetime) -> tuple[int, int]:
    """Count a channel's sends in flight: all, and those whose reservation has not expired.

    `claim_time` is the current time. A digest, which is several deliveries that go out together,
    counts as one send.
    """
    # The LIMIT is never reached. With the ORDER BY, it makes the planner read the queue's index.
    # That index is partial, which is the only reason for the test of `next_attempt_at`.
    [(total, unexpired)] = db.rows(
        "SELECT COUNT(DISTINCT send), COUNT(DISTINCT CASE WHEN expires > %s THEN send END) FROM ("
        "SELECT COALESCE(digest_id, delivery_id) AS send, claim_expires_at AS expires "
        f"FROM {DELIVERY} WHERE status = 'in_flight' AND channel = %s "
        "AND next_attempt_at IS NOT NULL "
        f"ORDER BY digested, next_attempt_at {db.limit_clause(1 << 30)}) sends",
        [adapt(claim_time), channel],
    )
    return total, unexpired
