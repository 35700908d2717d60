"""A pending delivery's queue position: the number in the column `track`, and the index on it.

A delivery is a row of the outbox, and a claim is the transaction in which a worker reserves rows
for sending. Fairness keys (labels such as a customer's id) are served in turn. Deliveries with one
channel and order key are an order group, and are sent one at a time. A queue is a channel's single
deliveries, or those that are sent together in digests (the column `digested`).

The position packs a delivery's state, priority and fairness key into one integer, so that one index
(`actors_delivery_track`) sorts a queue in the order in which claims read it. From low to high:

    state    position                              meaning
    ready    -priority * 2**52 + hash of the key   A claim may take the delivery once it is due.
    delayed  2**60                                 It has a fairness key, and may not be due yet.
    blocked  2**60 + 1                             An earlier delivery with its order key is
                                                   unfinished.
    new      2**61 - priority * 2**52              It has an order key, and no claim has checked yet
             + hash of the order group             whether it is the first with that key.

So the highest priority sorts first, and all ready deliveries with one priority and fairness key
share a position. A claim can step from one key to the next however many rows each key has. With no
priority and no key the position is 0, which is also the column's default.

The delayed state keeps fairness keys that have nothing due out of the ready range, where each of
those keys would cost every claim a step. `deliveries.delayed` moves rows out of the delayed state,
and `deliveries.ordering` out of the new state. Existing rows hold these numbers, so the way of
computing them must never change.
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

#: How many positions each priority has: one for each possible hash of a fairness key.
POSITIONS_PER_PRIORITY = 1 << 52
#: The lowest possible position.
FIRST = -MAX_PRIORITY * POSITIONS_PER_PRIORITY
#: The position of every delayed delivery.
DELAYED = 1 << 60
#: The bounds of a range that holds only the delayed deliveries.
DELAYED_BOUNDS = DELAYED, DELAYED
#: The position of every blocked delivery.
BLOCKED = DELAYED + 1
_NEW_BASE = 1 << 61
#: No position is higher than this.
LAST = 2 * _NEW_BASE
#: The ready positions run from `FIRST` to this position.
LAST_READY = DELAYED - 1
#: The new positions run from this position to `LAST`.
FIRST_NEW = BLOCKED + 1

#: For an UPDATE that lets a row be claimed again. SQL cannot hash a fairness key, so a row that has
#: one becomes delayed, and the first claim after the row is due computes its ready position.
READY_OR_DELAYED = SQL(
    f"CASE WHEN fairness_key = '' THEN priority * {-POSITIONS_PER_PRIORITY} ELSE {DELAYED} END"
)


def hash_60_bits(text: str) -> int:
    """Return a hash that is the same in every process and release."""
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) >> 4


def hash_fairness_key(fairness_key: str) -> int:
    """Return the part of a ready position that stands for the key. The empty key has 0."""
    return hash_60_bits(fairness_key) % POSITIONS_PER_PRIORITY if fairness_key else 0


def ready_position(priority: int, fairness_key: str) -> int:
    """Return the position of a ready delivery."""
    return -priority * POSITIONS_PER_PRIORITY + hash_fairness_key(fairness_key)


def new_position(priority: int, order_group: int) -> int:
    """Return the position of a new delivery. One group's rows of one priority stand together."""
    return _NEW_BASE - priority * POSITIONS_PER_PRIORITY + order_group % POSITIONS_PER_PRIORITY


def is_ready(position: int) -> bool:
    return position <= LAST_READY


def is_new(position: int) -> bool:
    return position >= FIRST_NEW


def is_ready_or_delayed(position: int) -> bool:
    """Return True unless an order key keeps the delivery from being claimed."""
    return position <= DELAYED


def key_hash_in(position: int) -> int:
    """Return the hash of the fairness key that a ready position contains."""
    return position % POSITIONS_PER_PRIORITY


def first_of_priority(position: int) -> int:
    """Return the lowest position with the same priority as this ready position."""
    return position - key_hash_in(position)


def last_of_priority(position: int) -> int:
    """Return the highest position with the same priority as this ready position."""
    return first_of_priority(position) + POSITIONS_PER_PRIORITY - 1


def distance(start: int, end: int) -> int:
    """Return how far `end` lies after `start` in one priority, wrapping round at its end."""
    return (end - start) % POSITIONS_PER_PRIORITY


def pending_rows(db: Database, queue: DeliveryQueue) -> Range:
    """Return the index range of all the queue's pending rows, by position and due time."""
    # There is no condition on the due time, which would let a planner choose the index by due time
    # (`actors_delivery_queue`) instead. `by_index` adds FORCE INDEX where that is needed.
    source = db.by_index(DELIVERY, "actors_delivery_track")
    where = "status = 'pending' AND channel = %s AND digested = %s"
    return Range(source, "track, next_attempt_at, id", where, (queue.channel, queue.digested))


def index_range(db: Database, queue: DeliveryQueue, low: int, high: int) -> Range:
    """Return the index range of the queue's pending rows from position `low` to `high`."""
    # The bounds are exclusive, since MariaDB sorts every row of a range whose two ends are equal.
    return pending_rows(db, queue).narrowed("track > %s AND track < %s", low - 1, high + 1)


def sorts_after(db: Database, **values: object) -> Statement:
    """Return the condition that a row follows these values of adjacent columns of an index."""
    if db.connection.vendor != "mysql":
        return f"({', '.join(values)}) > ({', '.join(['%s'] * len(values))})", [*values.values()]
    # MySQL cannot start an index scan at a comparison of rows.
    *outer, (last_name, last_value) = values.items()
    sql, params = f"{last_name} > %s", [last_value]
    for name, value in reversed(outer):
        sql, params = f"({name} > %s OR ({name} = %s AND {sql}))", [value, value, *params]
    return sql, params


def select_first(
    db: Database, queue: DeliveryQueue, bounds: tuple[int, int], columns: str, limit: int = 1
) -> Statement:
    """Return a SELECT of the first rows within the inclusive bounds, by position and due time."""
    return index_range(db, queue, *bounds).select_in_index_order(db, columns, limit)


def read_first(
    db: Database, queue: DeliveryQueue, bounds: tuple[int, int], columns: str, limit: int
) -> Rows:
    """Read the first rows within the inclusive bounds, by position and due time."""
    return db.rows(*select_first(db, queue, bounds, columns, limit))


def select_highest(db: Database, queue: DeliveryQueue, up_to: int = LAST) -> Statement:
    """Return a SELECT of the highest position, no higher than `up_to`, that has a pending row."""
    found = index_range(db, queue, FIRST, up_to)
    sql = f"SELECT track FROM {found.table} WHERE {found.where} ORDER BY track DESC LIMIT 1"
    return sql, found.params
