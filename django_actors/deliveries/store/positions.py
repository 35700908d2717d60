"""Where a pending delivery stands, as one number that an index sorts.

Those that compete have a track for each priority and fairness key, the highest priority first, and
so a claim can step from one key to the next however many rows lie between. With neither it is 0,
which is also what a row gets from an earlier release. The others are set aside, beyond them all.
"""

from __future__ import annotations

from hashlib import blake2b
from typing import TYPE_CHECKING

from django_actors.db.database import Database
from django_actors.db.ranges import Range
from django_actors.db.statements import SQL, Rows, Statement
from django_actors.db.tables import DELIVERY
from django_actors.identifiers import MAX_PRIORITY

if TYPE_CHECKING:
    from django_actors.deliveries.store.queues import DeliveryQueue

SHARES = 1 << 52
FIRST = -MAX_PRIORITY * SHARES
#: It has a fairness key, and may not be due. Keys with nothing due would each cost claims a step.
ASLEEP = 1 << 60
#: It waits for an earlier delivery with its order key.
HELD = ASLEEP + 1
#: Added to a track: it has an order key, and no claim has yet looked whether it is the first.
UNSORTED = 1 << 61
LAST = 2 * UNSORTED

#: For a row that competes again. The next claim wakes one with a key, once it is due.
COMPETING = SQL(f"CASE WHEN fairness_key = '' THEN priority * {-SHARES} ELSE {ASLEEP} END")


def hashed(text: str) -> int:
    """60 bits."""
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) >> 4


def of(priority: int, fairness_key: str) -> int:
    return -priority * SHARES + (hashed(fairness_key) % SHARES if fairness_key else 0)


def unsorted(priority: int, convoy: int) -> int:
    return UNSORTED - priority * SHARES + convoy % SHARES


def level(track: int) -> int:
    """The first track of its priority."""
    return track - track % SHARES


def rows(db: Database, lane: DeliveryQueue, low: int, high: int) -> Range:
    # With no word on the time, which would let a planner take the index that ignores tracks.
    source = db.by_index(DELIVERY, "actors_delivery_track")
    # Open bounds, since MariaDB sorts every row of a range whose two ends are equal.
    where = "status = 'pending' AND channel = %s AND digested = %s AND track > %s AND track < %s"
    params = lane.channel, lane.digested, low - 1, high + 1
    return Range(source, "track, next_attempt_at, id", where, params)


def _between(db: Database, lane: DeliveryQueue, low: int, high: int) -> Statement:
    found = rows(db, lane, low, high)
    return f"{found.table} WHERE {found.where}", found.params


def selecting(
    db: Database,
    lane: DeliveryQueue,
    tracks: tuple[int, int],
    columns: str,
    limit: int = 1,
    where: Statement = ("1 = 1", ()),
) -> Statement:
    """The first rows of these tracks and of those between, each track's oldest first."""
    source, params = _between(db, lane, *tracks)
    order = f"ORDER BY track, next_attempt_at, id {db.first_rows(limit)}"
    return f"SELECT {columns} FROM {source} AND {where[0]} {order}", [*params, *where[1]]


def page(
    db: Database, lane: DeliveryQueue, tracks: tuple[int, int], columns: str, limit: int
) -> Rows:
    return db.rows(*selecting(db, lane, tracks, columns, limit))


def selecting_last(db: Database, lane: DeliveryQueue, high: int = LAST) -> Statement:
    source, params = _between(db, lane, FIRST, high)
    return f"SELECT track FROM {source} ORDER BY track DESC LIMIT 1", params
