"""Choose which due deliveries a claim tries next. Nothing here locks or changes a row.

A claim is one transaction in which a worker reserves deliveries (rows of the outbox) for sending. A
reservation, also called a claim, expires, and claiming such a row again is a "takeover". A queue is
one channel's single deliveries, or its digests (deliveries that are sent together).

The highest priority goes first. Within a priority the fairness keys (labels such as a customer's
id) are served round robin, one delivery from each key in turn, and within a key the delivery that
came due first goes first.

A ready delivery is one that may be claimed once it is due. Its queue position is the indexed
integer `-priority * 2**52 + hash of the fairness key` (`store.positions`). So a HIGHER priority is
a LOWER position, and in this module a key is known by its position. The round robin is a walk up
the index that wraps round at the end of the priority. Each process remembers where its walk stopped
(`FairnessState`), and each claim carries on from there (`QueueSelector`).

A "budget" is how many sends the channel's rates and `max_in_flight` allow this claim
(`limits.Budget`). A key "can start" if it has a due row and has not used up its `rate_per_key`.
"""

import heapq
import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby, islice, zip_longest
from operator import attrgetter

from django_actors.db.statements import Statement
from django_actors.deliveries.delayed import DelayedSearch
from django_actors.deliveries.limits import Budget
from django_actors.deliveries.resuming import ResumePoints
from django_actors.deliveries.store import claims, positions
from django_actors.deliveries.store.claims import Candidate
from django_actors.deliveries.store.queues import DeliveryQueue, Due

#: Each page of the walk costs a statement. After this many pages, a claim that has found enough
#: rows stops looking for more keys, and takes several rows from each key that it has found.
_ENOUGH_PAGES = 16
#: A worker's claim stops after this many pages, even if every key so far was over its rate. The
#: same thread has other channels to serve, and claims to extend.
_MAX_PAGES_IN_WORKER = 48
#: The smallest LIMIT of a page, so that a claim of a few rows still sees several keys at a time.
_MIN_PAGE_SIZE = 20
#: After a whole round in which no key could start, a worker leaves the keys alone until a rate
#: allows a start. This pause lasts at most this many times the round's duration, or one second if
#: that is longer.
_PAUSE_FACTOR = 20

#: Seconds after which a round counts as long. A key that has just got its first delivery, called a
#: newcomer, is then served early, and need not wait for the walk to reach it.
_LONG_ROUND = 0.2
#: Newcomers are looked for among this many of the rows that came due last.
_LATEST_ROWS = 50
#: The most newcomers that one claim serves early, in each round robin.
_MAX_NEWCOMERS = 4
#: A round that has served more keys than this forgets them, to bound its memory.
_MAX_REMEMBERED_KEYS = 50_000


@dataclass(slots=True)
class _RoundRobin:
    """How far this process has got through the keys of one priority in one queue.

    A round is one pass over all the keys. Times are readings of `time.monotonic()`.
    """

    #: The position at which the walk stopped. The next claim starts just after it.
    cursor: int
    round_began: float = field(default_factory=time.monotonic)
    #: The positions that have been served in this round.
    served: set[int] = field(default_factory=set)
    #: Flips with each claim, so that only every other claim looks for newcomers.
    is_newcomers_turn: bool = False
    #: How many positions the cursor has passed since it last found a key that could start.
    skipped: int = 0
    #: When the cursor began to pass those positions.
    skipping_since: float = 0
    #: The earliest time at which a rate lets one of the skipped keys start.
    next_start: float = math.inf
    #: Until this time no walk is made, because a whole round found no key that could start.
    #: This is unrelated to an operator pausing the channel.
    paused_until: float = 0

    def move_to(self, position: int) -> None:
        """Move the cursor to a key that has had its turn. Wrapping round begins a new round."""
        if position <= self.cursor or len(self.served) > _MAX_REMEMBERED_KEYS:
            self.round_began, self.served = time.monotonic(), set()
        self.cursor = position
        self.served.add(position)

    def skip_to(self, position: int, seconds_to_next_start: float | None) -> None:
        """Move the cursor past keys that cannot start, and pause after a whole round of them."""
        now = time.monotonic()
        if not self.skipped:
            self.skipping_since, self.next_start = now, math.inf
        if seconds_to_next_start is not None:
            self.next_start = min(self.next_start, now + seconds_to_next_start)
        self.skipped += positions.distance(self.cursor, position)
        self.move_to(position)
        if self.skipped >= positions.POSITIONS_PER_PRIORITY:
            longest_pause = max(1, _PAUSE_FACTOR * (now - self.skipping_since))
            self.skipped, self.paused_until = 0, min(self.next_start, now + longest_pause)


class FairnessState:
    """What a claimer keeps in memory from one claim to the next, such as its round robins.

    With `in_worker`, a claim bounds its walk and serves newcomers early. With `repeatable`, each
    round robin begins at its first key, so that `testing.drain` always sends in the same order.
    """

    def __init__(self, *, in_worker: bool = False, repeatable: bool = False) -> None:
        self.in_worker, self.repeatable = in_worker, repeatable
        self._round_robins: dict[tuple[str, DeliveryQueue, int], _RoundRobin] = {}
        #: The mean bytes of the rows that a claim last locked, by database alias and queues. The
        #: next claim judges by this size how many candidates to choose (`byte_budget`).
        self.mean_row_sizes: dict[tuple[str, tuple[DeliveryQueue, ...]], int] = {}
        #: By database alias and queue.
        self.delayed_searches = defaultdict[tuple[str, DeliveryQueue], DelayedSearch](DelayedSearch)
        self._resume_points = defaultdict[tuple[str, DeliveryQueue], ResumePoints](ResumePoints)

    def resume_points(self, alias: str, queue: DeliveryQueue) -> ResumePoints:
        """Return what the next claim may skip. Only a worker is sure to come back for the rest."""
        return self._resume_points[alias, queue] if self.in_worker else ResumePoints()

    def round_robin(self, alias: str, queue: DeliveryQueue, position: int) -> _RoundRobin:
        """Return the round robin of the priority that a ready position belongs to."""
        first = positions.first_of_priority(position)
        key = alias, queue, first
        if key not in self._round_robins:
            # The start is random, or processes that live for only a few claims would all serve
            # the same keys.
            offset = -1 if self.repeatable else random.randrange(positions.POSITIONS_PER_PRIORITY)
            self._round_robins[key] = _RoundRobin(cursor=first + offset)
        return self._round_robins[key]


@dataclass(slots=True)
class QueueSelector:
    """Finds the candidates of one queue, for one claim.

    Several methods take a `condition` from `claims.candidate_condition`, which all rows must meet.
    """

    #: The database, and the times that decide what is due.
    due: Due
    queue: DeliveryQueue
    fairness: FairnessState
    #: None if the channel has no limits.
    budget: Budget | None
    #: The highest position (so in the lowest priority) that has a ready row, or None if none has.
    highest_position: int | None
    has_expired_claims: bool
    #: The round robins in which this claim did not get to look at every key.
    _cut_short: list[_RoundRobin] = field(default_factory=list)

    def candidates(self, count: int, condition: Statement) -> list[Candidate]:
        """Return up to `count` pending rows and expired claims, in the order in which they go."""
        budget = self.budget
        pending = self._pending(min(count, budget.left()) if budget else count, condition)
        if not self.has_expired_claims or (budget and not budget.left(takeovers=True)):
            return pending
        merged = heapq.merge(self._takeovers(condition), pending, key=_by_priority_and_age)
        return list(islice(merged, count))

    def advance_past_key(self, candidate: Candidate) -> None:
        """Move the round robin past a candidate's key, whether or not the claim got the row."""
        if candidate.advances_round:
            self._round_robin(candidate.position).move_to(candidate.position)

    def admit(self, candidate: Candidate) -> bool:
        """Count the candidate against the budget, or return False if a limit forbids its start."""
        budget = self.budget
        return not budget or budget.take(candidate.position, is_takeover=candidate.is_takeover)

    def retry_delays(self) -> Iterator[float]:
        """Yield, for each reason why rows were left, the seconds until a claim may get them."""
        if self.budget and (seconds := self.budget.seconds_to_next_start()) is not None:
            yield seconds
        now = time.monotonic()
        for round_robin in self._cut_short:
            yield round_robin.next_start - now if now < round_robin.paused_until else 0

    def _round_robin(self, position: int) -> _RoundRobin:
        return self.fairness.round_robin(self.due.db.alias, self.queue, position)

    def _takeovers(self, condition: Statement) -> list[Candidate]:
        """Return the deliveries whose claim has expired, unless their key is over its rate."""
        found = claims.takeover_candidates(self.due, self.queue, condition)
        if budget := self.budget:
            budget.load_keys(candidate.position for candidate in found)
            found = [candidate for candidate in found if budget.left_for_key(candidate.position)]
        return sorted(found, key=_by_priority_and_age)

    def _pending(self, count: int, condition: Statement) -> list[Candidate]:
        """Return up to `count` pending rows that are due, going down from the highest priority."""
        found: list[Candidate] = []
        low, highest = positions.FIRST, self.highest_position
        while highest is not None and low <= highest and (wanted := count - len(found)):
            page = self._read((low, highest), wanted, condition)
            if not page:
                break
            first = page[0].position
            if first == highest:
                # Only one key is left, so no round robin is needed. This is the usual case.
                return found + [row for rows in self._startable_by_key(page) for row in rows]
            end_of_priority = positions.last_of_priority(first)
            found += self._one_priority((first, min(end_of_priority, highest)), wanted, condition)
            low = end_of_priority + 1
        return found

    def _one_priority(
        self, bounds: tuple[int, int], count: int, condition: Statement
    ) -> list[Candidate]:
        """Return a row of each key in turn, beginning after the key that was served last."""
        round_robin = self._round_robin(bounds[0])
        is_pausing = time.monotonic() < round_robin.paused_until
        newcomers = self._newcomers(round_robin, bounds, condition, is_pausing=is_pausing)[:count]
        if is_pausing:
            self._cut_short.append(round_robin)
            return newcomers
        count -= len(newcomers)
        served_early = {candidate.position for candidate in newcomers}

        rows_by_key: list[list[Candidate]] = []
        page_count, row_count, saw_all_keys, reached = 0, 0, False, round_robin.cursor
        for page, last_position in self._walk(round_robin.cursor, bounds, count, condition):
            page_count, reached = page_count + 1, last_position
            for rows in self._startable_by_key(page):
                if rows[0].position not in served_early:
                    rows_by_key.append(rows)
                    row_count += len(rows)
            if len(rows_by_key) >= count or (page_count >= _ENOUGH_PAGES and row_count >= count):
                break
            if self.fairness.in_worker and page_count >= _MAX_PAGES_IN_WORKER:
                self._cut_short.append(round_robin)
                break
        else:
            saw_all_keys = True

        if rows_by_key or saw_all_keys:
            round_robin.skipped = 0
        else:
            round_robin.skip_to(
                reached, self.budget.seconds_to_next_start() if self.budget else None
            )
        return newcomers + list(islice(_interleave(rows_by_key, saw_all_keys), count))

    def _walk(
        self, cursor: int, bounds: tuple[int, int], count: int, condition: Statement
    ) -> Iterator[tuple[list[Candidate], int]]:
        """Go once round a priority's keys, starting after `cursor`, and yield pages of rows.

        Each page comes with the last position that it covers. A key has at most one page of rows,
        however long its backlog is.
        """
        size, (first, last) = max(count, _MIN_PAGE_SIZE), bounds
        for start, high in (max(first, cursor + 1), last), (first, min(cursor, last)):
            low = start
            while count and low <= high:
                page = self._read((low, high), size, condition)
                if len(page) < size:
                    reached = high
                elif page[0].position == page[-1].position:
                    reached = page[-1].position
                else:
                    # The LIMIT may have cut the last key short, so the next page starts with it.
                    reached = page[-1].position - 1
                yield [row for row in page if row.position <= reached], reached
                low = reached + 1

    def _newcomers(
        self,
        round_robin: _RoundRobin,
        bounds: tuple[int, int],
        condition: Statement,
        *,
        is_pausing: bool,
    ) -> list[Candidate]:
        """Return the first row of a few keys that have just got work and not yet had a turn.

        A round robin that is pausing always looks for newcomers, since their rates may be unused. A
        worker in a long round looks in every other claim, so that a stream of new keys cannot stop
        the round.
        """
        round_robin.is_newcomers_turn = not round_robin.is_newcomers_turn
        seconds = time.monotonic() - round_robin.round_began
        # Age alone does not make a round long, since the round of a quiet queue also grows old.
        is_long = seconds > _LONG_ROUND and len(round_robin.served) > 2
        is_their_turn = self.fairness.in_worker and is_long and round_robin.is_newcomers_turn
        if not (is_pausing or is_their_turn):
            return []
        low, high = bounds
        latest = claims.latest_due_positions(self.due, self.queue, _LATEST_ROWS)
        keys = [key for key in latest if low <= key <= high and key not in round_robin.served]
        if budget := self.budget:
            budget.load_keys(keys)
            keys = [key for key in keys if budget.left_for_key(key)]
        keys = keys[:_MAX_NEWCOMERS]
        # During a pause the keys are not added to `served`. No new round would remove them from it,
        # and they could not be served again until the pause ended.
        if not is_pausing:
            round_robin.served.update(keys)
        first_rows = [row for key in keys for row in self._read((key, key), 1, condition)]
        return [rows[0] for rows in self._startable_by_key(first_rows)]

    def _read(self, bounds: tuple[int, int], limit: int, condition: Statement) -> list[Candidate]:
        """Read the first ready rows within the bounds, skipping what `ResumePoints` allows."""
        db, queue, (low, high) = self.due.db, self.queue, bounds
        points, page = self.fairness.resume_points(db.alias, queue), list[Candidate]()
        resume_at = points.first_within(low, high)
        if low <= (read_up_to := resume_at.position - 1 if resume_at else high):
            began, rows = time.monotonic(), positions.index_range(db, queue, low, read_up_to)
            page = claims.ready_candidates(db, queue, rows, limit, condition)
            points.note_page(page, began, self.due.now)
        if resume_at and len(page) < limit:
            rows = claims.rows_from(db, queue, resume_at, high)
            page += claims.ready_candidates(db, queue, rows, limit - len(page), condition)
        return page

    def _startable_by_key(self, page: Sequence[Candidate]) -> Iterator[list[Candidate]]:
        """Yield each key's rows that are due and within the key's rate. Yield no empty list."""
        budget, now = self.budget, self.due.now
        if budget:
            budget.load_keys(row.position for row in page)
        for position, rows in groupby(page, attrgetter("position")):
            allowed = islice(rows, budget.left_for_key(position) if budget else None)
            if startable := [row for row in allowed if row.due_at <= now]:
                yield startable


def next_candidates(
    selectors: Sequence[QueueSelector], count: int, condition: Statement
) -> list[tuple[Candidate, QueueSelector]]:
    """Return the next `count` candidates of several queues, each with the selector of its queue.

    Each queue keeps its own order. Between queues, the candidate that came due first goes first.
    """
    offers = [
        [(candidate, selector) for candidate in selector.candidates(count, condition)]
        for selector in selectors
    ]
    merged = heapq.merge(*offers, key=lambda offer: (offer[0].due_at, offer[0].id))
    return list(islice(merged, count))


def _interleave(rows_by_key: Sequence[list[Candidate]], saw_all_keys: bool) -> Iterator[Candidate]:
    """Yield the first row of each key, then the second row of each key, and so on.

    If the walk stopped early, only the first rows move the cursor. The next claim then goes on to
    the keys that this claim did not see, instead of serving the same keys again.
    """
    for nth, rows in enumerate(zip_longest(*rows_by_key)):
        for row in rows:
            if row:
                yield row._replace(advances_round=saw_all_keys or nth == 0)


def _by_priority_and_age(candidate: Candidate) -> tuple[int, datetime, int]:
    return positions.first_of_priority(candidate.position), candidate.due_at, candidate.id
