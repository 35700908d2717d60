"""The statements of `deliveries.delayed`, which find and lock delayed deliveries that are due.

A delivery is a row of the outbox. It is delayed if it has a fairness key (a label such as a
customer's id) and may not be due yet. All delayed rows share one queue position, the column `track`
(`positions`), within which they are indexed by due time and id. A key is *crowded* if it has so
many due rows that the search for other keys' rows reads past them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache
from typing import NamedTuple

from django_actors.db import Database
from django_actors.db.fields import read_time
from django_actors.db.ranges import Range
from django_actors.db.statements import Rows
from django_actors.db.tables import DELIVERY
from django_actors.deliveries.store import positions
from django_actors.deliveries.store.queues import DeliveryQueue

#: If a priority has more crowded fairness keys than this, all of its keys count as crowded.
MAX_CROWDED_KEYS = 100
_COLUMNS = "next_attempt_at, id, priority, fairness_key"


class IndexEntry(NamedTuple):
    """Where a delayed row stands in the index."""

    due_at: datetime
    id: int


class DelayedRow(NamedTuple):
    entry: IndexEntry
    priority: int
    fairness_key: str


def _as_delayed(rows: Rows) -> list[DelayedRow]:
    return [DelayedRow(IndexEntry(read_time(at), id_), *rest) for at, id_, *rest in rows]


def earliest_due(db: Database, queue: DeliveryQueue, now: datetime, limit: int) -> list[DelayedRow]:
    """Return the queue's first delayed rows, as far as they are due."""
    rows = positions.read_first(db, queue, positions.DELAYED_BOUNDS, _COLUMNS, limit)
    return [row for row in _as_delayed(rows) if row.entry.due_at <= now]


def due_after(db: Database, queue: DeliveryQueue, now: datetime, start: IndexEntry) -> Range:
    """Return the index range of the delayed rows that follow `start` and are due."""
    condition, params = positions.sorts_after(db, next_attempt_at=start.due_at, id=start.id)
    rows = positions.pending_rows(db, queue).narrowed(
        f"track = {positions.DELAYED:d} AND next_attempt_at <= %s AND {condition}", now, *params
    )
    return replace(rows, order="next_attempt_at, id")


def uncrowded(
    db: Database, rows: Range, cap: int, crowded: Mapping[int, Collection[str]], limit: int
) -> list[DelayedRow]:
    """Return up to `limit` of the range's first `cap` rows, whose fairness key is not crowded.

    `crowded` has the crowded keys of each priority.
    """
    tests, keys = [], list[str]()
    for priority, its_keys in crowded.items():
        tests.append(f"priority = {priority:d}")
        if len(its_keys) <= MAX_CROWDED_KEYS:
            tests[-1] += f" AND fairness_key IN ({', '.join(['%s'] * len(its_keys))})"
            keys += its_keys
    # The subquery selects no text, with which MySQL would put its result on disk.
    columns = f"next_attempt_at, id, CASE WHEN {' OR '.join(tests)} THEN 1 ELSE 0 END AS crowded"
    first_rows, params = rows.select_in_index_order(db, columns, cap)
    sql = f"SELECT id FROM ({first_rows}) capped WHERE crowded = 0 ORDER BY {rows.order}"
    ids = [id_ for (id_,) in db.rows(f"{sql} LIMIT {limit:d}", [*keys, *params])]
    if not ids:
        return []
    # A row that another claim has meanwhile woken, sent and ended has no due time.
    has_id, params = db.id_in(ids)
    found = db.rows(f"SELECT {_COLUMNS} FROM {DELIVERY}{db.BY_PRIMARY_KEY} WHERE {has_id}", params)
    return sorted(_as_delayed([row for row in found if row[0]]))


def nth(db: Database, rows: Range, number: int) -> IndexEntry | None:
    """Return the range's row with this number, counting from 1, or None if it has fewer rows."""
    sql, params = rows.select_in_index_order(db, "next_attempt_at, id", 1)
    found = db.rows(f"{sql} OFFSET {number - 1:d}", params)
    return next((IndexEntry(read_time(due_at), id_) for due_at, id_ in found), None)


def last(db: Database, rows: Range) -> IndexEntry | None:
    """Return the range's last row, or None if it is empty."""
    return nth(db, replace(rows, order="next_attempt_at DESC, id DESC"), 1)


def lock(db: Database, ids: Sequence[int]) -> dict[int, int]:
    """Lock the rows that are free and still delayed. Return each id with its ready position."""
    is_delayed = f"status = 'pending' AND track = {positions.DELAYED:d}", ()
    rows = db.lock(DELIVERY, ids, "id, priority, fairness_key", is_delayed, wait=False)
    ready_position = cache(positions.ready_position)
    return {id_: ready_position(priority, fairness_key) for id_, priority, fairness_key in rows}
