"""Wake delayed deliveries (rows of the outbox): make them ready to be claimed once they are due.

A claim is the transaction in which a worker reserves rows for sending. Claims step through the
fairness keys (labels such as a customer's id) in turn, and a key with nothing due would waste a
step. So a delivery with a fairness key is *delayed*: it waits outside the ready part of the queue's
index until it is due, and a claim then moves it there.

Delayed rows are indexed only by due time, and each claim wakes a page of the earliest. If more are
due, then one key's flood could keep other keys and priorities waiting for many claims. So claims
then also *search* the rest. The search reads past the rows of *crowded* keys, which is many
times quicker than waking those rows. A key is crowded at a priority once it has had at least an
average share of a full page, so a key with only a few rows among the flood's is still found.
"""

import time
from collections import Counter, defaultdict
from datetime import datetime

from django_actors.db import Database
from django_actors.deliveries.store import delayed_rows
from django_actors.deliveries.store.delayed_rows import DelayedRow, IndexEntry
from django_actors.deliveries.store.queues import DeliveryQueue
from django_actors.deliveries.store.transitions import DeliveryStore

#: How many of the earliest rows one claim wakes, and how many that its search has found.
_PAGE_SIZE = 1000
#: How many rows one claim's search reads.
_ROWS_SEARCHED = 100_000
#: A search that has reached its end begins again after this many times the seconds that it took.
_REST_FACTOR = 5


class DelayedSearch:
    """How far one claimer has searched the due, delayed rows of one queue."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        #: The last row that the search has read, or None if it has not begun.
        self._reached: IndexEntry | None = None
        #: The crowded fairness keys of each priority.
        self._crowded: dict[int, set[str]] = defaultdict(set)
        self._seconds_spent = 0.0
        #: The `time.monotonic()` at which to begin again, once the search has reached its end.
        self._restart_at: float | None = None

    def wake_due_rows(self, db: Database, queue: DeliveryQueue, now: datetime) -> bool:
        """Make some rows that have come due ready. Return True if another claim should follow."""
        rows = delayed_rows.earliest_due(db, queue, now, _PAGE_SIZE)
        is_flood = len(rows) == _PAGE_SIZE
        if not is_flood or (self._restart_at and time.monotonic() >= self._restart_at):
            self._forget()
        if is_flood:
            rows += self._search(db, queue, now, rows)
        position_by_id = delayed_rows.lock(db, [*{row.entry.id for row in rows}])
        DeliveryStore(db).make_ready(position_by_id)
        return is_flood and bool(position_by_id)

    def _search(
        self, db: Database, queue: DeliveryQueue, now: datetime, earliest: list[DelayedRow]
    ) -> list[DelayedRow]:
        """Carry on from the last row that was read, and return rows of keys that are not crowded.

        At its end, the search still finds the rows that come due later.
        """
        began, start = time.monotonic(), self._reached or earliest[-1].entry
        self._note_crowded(earliest)
        rest = delayed_rows.due_after(db, queue, now, start)
        found = delayed_rows.uncrowded(db, rest, _ROWS_SEARCHED, self._crowded, _PAGE_SIZE)
        is_at_end = False
        if len(found) == _PAGE_SIZE:
            self._note_crowded(found)
            self._reached = found[-1].entry
        elif last := delayed_rows.nth(db, rest, _ROWS_SEARCHED):
            self._reached = last
        else:
            self._reached, is_at_end = delayed_rows.last(db, rest) or start, True
        ended = time.monotonic()
        self._seconds_spent += ended - began
        if is_at_end and not self._restart_at:
            self._restart_at = ended + _REST_FACTOR * self._seconds_spent
        return found

    def _note_crowded(self, page: list[DelayedRow]) -> None:
        counts = Counter((row.priority, row.fairness_key) for row in page)
        for (priority, key), count in counts.items():
            if count >= len(page) / len(counts):
                keys = self._crowded[priority]
                if len(keys) <= delayed_rows.MAX_CROWDED_KEYS:
                    keys.add(key)
