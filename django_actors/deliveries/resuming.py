"""Let a worker's claims skip the parts of an index that have just proved slow to read.

A claim is the transaction in which a worker reserves deliveries (rows of the outbox) for sending.
Each delivery that is sent leaves old entries in the indexes of unfinished rows. The database cannot
remove them while any transaction holds an older snapshot, as a backup or a long report does. Every
claim would then read past all of those entries: to find the first pending row of a fairness key,
and to find that no claim has expired. A fairness key is a label such as a customer's id, and a
queue is one channel's single deliveries or its digests.

So after a slow read, the next claims resume at the row that was found, and do not look for expired
claims. That lasts only for a moment, and only while claims get all the rows that they ask for. A
row that is missed meanwhile, such as one that was given back, is found by the next full read.
"""

import time
from collections.abc import Sequence
from datetime import datetime

from django_actors.deliveries.store.claims import Candidate

#: A read is slow if it takes more seconds than this.
_SLOW = 0.01
#: A slow read is not repeated for this many times its duration, and at most for these seconds.
_REST_FACTOR, _LONGEST_REST = 10, 1.0


def _rest_until(began: float) -> float:
    """Return the `time.monotonic()` until which a read that has just ended is not repeated."""
    now = time.monotonic()
    seconds = now - began
    return now + min(_REST_FACTOR * seconds, _LONGEST_REST) if seconds > _SLOW else 0


class ResumePoints:
    """What one worker may skip in one queue. `began` is a read's start, by `time.monotonic()`."""

    def __init__(self) -> None:
        #: For a queue position, which stands for a priority and a fairness key: the first row that
        #: a slow read found there, and until when reads resume at that row.
        self._first_rows: dict[int, tuple[Candidate, float]] = {}
        self._no_expired_claims_until = 0.0

    def forget(self) -> None:
        """Have the next claim skip nothing."""
        self._first_rows.clear()
        self._no_expired_claims_until = 0

    def note_page(self, page: Sequence[Candidate], began: float, now: datetime) -> None:
        """Take note of a read of ready rows that skipped nothing. `now` decides what is due."""
        # Rows are sorted by due time, so resuming at a row that is not due would skip new rows.
        if page and page[0].due_at <= now and (until := _rest_until(began)):
            self._first_rows[page[0].position] = page[0], until

    def first_within(self, low: int, high: int) -> Candidate | None:
        """Return the row at which to resume in the lowest of these positions that has one."""
        now = time.monotonic()
        self._first_rows = {key: each for key, each in self._first_rows.items() if each[1] > now}
        position = min((key for key in self._first_rows if low <= key <= high), default=None)
        return None if position is None else self._first_rows[position][0]

    def note_no_expired_claims(self, began: float) -> None:
        self._no_expired_claims_until = _rest_until(began)

    @property
    def skips_expired_claims(self) -> bool:
        return time.monotonic() < self._no_expired_claims_until
