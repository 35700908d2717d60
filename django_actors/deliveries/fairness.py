"""Which due deliveries go next: the highest priority, whose fairness keys take turns."""

import heapq
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import groupby, islice, zip_longest
from operator import itemgetter
from typing import Any, NamedTuple

from django_actors.db.fields import read_time
from django_actors.db.statements import Rows, Statement
from django_actors.deliveries.limits import Allowance
from django_actors.deliveries.store import positions
from django_actors.deliveries.store.queues import DeliveryQueue, Due
from django_actors.records import DeliveryStatus

#: Each step to other keys is a statement. Past this many, those found take several rows each.
STEPS = 16
#: A worker has other things to do than to step past keys that are waiting for their rate.
MOST_STEPS = 48
_SMALLEST_PAGE = 20
#: After a round in which every key had to wait, it rests for up to this many times as long.
_REST = 20

# While a round of the keys takes long, one that has just arrived need not wait for its end.
_LONG_ROUND = 0.2
_LATEST_ARRIVALS = 50
_NEWCOMERS = 4
_MOST_REMEMBERED = 50_000


class Candidate(NamedTuple):
    due_at: datetime
    id: int
    track: int
    #: The columns that the claim asked for.
    more: tuple[Any, ...]
    is_takeover: bool = False
    #: Once it has been had, the next turn is the following key's.
    ends_turn: bool = False


@dataclass(slots=True)
class Round:
    """How far a process has got through the keys of one priority."""

    last: int
    began: float = field(default_factory=time.monotonic)
    served: set[int] = field(default_factory=set)
    favoured_newcomers: bool = False
    #: How far it has walked past keys that must wait for their rate, and since when.
    walked: int = 0
    walking_since: float = 0
    #: When the first of those may start.
    next_start: float = math.inf
    rests_until: float = 0

    def walk_past(self, track: int, wait: float | None) -> None:
        now = time.monotonic()
        if not self.walked:
            self.walking_since, self.next_start = now, math.inf
        self.next_start = min(self.next_start, math.inf if wait is None else now + wait)
        self.walked += (track - self.last) % positions.SHARES
        self.move_to(track)
        if self.walked >= positions.SHARES:
            rested = now + max(1, _REST * (now - self.walking_since))
            self.walked, self.rests_until = 0, min(self.next_start, rested)

    def move_to(self, track: int) -> None:
        if track <= self.last or len(self.served) > _MOST_REMEMBERED:
            self.began, self.served = time.monotonic(), set()
        self.last = track
        self.served.add(track)


class FairnessState:
    """What a process remembers of one lane from claim to claim."""

    def __init__(self, *, in_worker: bool = False, repeatable: bool = False) -> None:
        self.in_worker, self.repeatable = in_worker, repeatable
        self._rounds: dict[int, Round] = {}

    def round(self, level: int) -> Round:
        if level not in self._rounds:
            # Processes that live for only a few claims must not all serve the same keys.
            start = -1 if self.repeatable else random.randrange(positions.SHARES)
            self._rounds[level] = Round(level + start)
        return self._rounds[level]


@dataclass(slots=True)
class Contest:
    """One lane's due rows, in one claim. It reads them with no lock."""

    due: Due
    lane: DeliveryQueue
    rota: FairnessState
    allowance: Allowance | None
    #: No competing row is on a later track. None if there is no such row.
    last_track: int | None
    has_expired_claims: bool
    columns: tuple[str, ...] = ()
    #: In which it did not look at every key.
    _unfinished: list[Round] = field(default_factory=list)
    _where: Statement = ("", ())

    def candidates(self, count: int, where: Statement) -> list[Candidate]:
        """The next rows that meet the condition, in the order in which they should go."""
        ours, params = self.due.has_carriers()
        self._where = f"{ours} AND {where[0]}", [*params, *where[1]]
        allowance = self.allowance
        pending = self._pending(min(count, allowance.left()) if allowance else count)
        if not self.has_expired_claims or (allowance and not allowance.left(takeovers=True)):
            return pending
        return list(islice(heapq.merge(self._takeovers(), pending, key=_urgency), count))

    def admit(self, candidate: Candidate) -> bool:
        """Count it as a start, if the limits allow."""
        allowance = self.allowance
        return not allowance or allowance.take(candidate.track, is_takeover=candidate.is_takeover)

    def passed(self, candidate: Candidate) -> None:
        """It has had its turn, whatever came of that."""
        if candidate.ends_turn:
            self.rota.round(positions.level(candidate.track)).move_to(candidate.track)

    def waits(self) -> Iterator[float]:
        """For each rate that held rows back, the seconds until another claim may get more."""
        if self.allowance and (wait := self.allowance.wait()) is not None:
            yield wait
        now = time.monotonic()
        for round_ in self._unfinished:
            yield round_.next_start - now if now < round_.rests_until else 0

    def _takeovers(self) -> list[Candidate]:
        expired = self.due.due(self.lane, DeliveryStatus.IN_FLIGHT.value)
        columns = ", ".join(["next_attempt_at, id, priority, fairness_key", *self.columns])
        rows = expired.narrowed(self._where[0], *self._where[1]).select(columns, 10_000)
        found = [
            Candidate(
                read_time(due_at), id_, positions.of(priority, key), (*more,), is_takeover=True
            )
            for due_at, id_, priority, key, *more in self.due.db.rows(*rows)
        ]
        if allowance := self.allowance:
            allowance.read_keys(candidate.track for candidate in found)
            found = [candidate for candidate in found if allowance.left_for(candidate.track)]
        return sorted(found, key=_urgency)

    def _pending(self, count: int) -> list[Candidate]:
        found: list[Candidate] = []
        low, last = positions.FIRST, self.last_track
        while last is not None and low <= last and (wanted := count - len(found)):
            page = self._page(low, last, wanted)
            if not page:
                break
            first = page[0][2]
            level, low = positions.level(first), positions.level(first) + positions.SHARES
            if first == last:
                return found + [each for key in self._by_key(page) for each in key]
            found += self._deal(level, (first, min(low - 1, last)), wanted)
        return found

    def _deal(self, level: int, span: tuple[int, int], count: int) -> list[Candidate]:
        """A row of each key in turn, beginning after the key that went last."""
        round_ = self.rota.round(level)
        is_resting = time.monotonic() < round_.rests_until
        early = self._newcomers(round_, span, is_resting=is_resting)[:count]
        if is_resting:
            self._unfinished.append(round_)
            return early
        count -= len(early)
        keys, rows, is_whole, reached = list[list[Candidate]](), 0, False, round_.last
        taken = {candidate.track for candidate in early}
        for steps, (page, reached) in enumerate(self._walk(round_.last, span, count), 1):  # noqa: B007
            found = [key for key in self._by_key(page) if key[0].track not in taken]
            keys += found
            rows += sum(map(len, found))
            if len(keys) >= count or (steps >= STEPS and rows >= count):
                break
            if self.rota.in_worker and steps >= MOST_STEPS:
                self._unfinished.append(round_)
                break
        else:
            is_whole = True
        if keys or is_whole:
            round_.walked = 0
        else:
            round_.walk_past(reached, self.allowance.wait() if self.allowance else None)
        # Where keys are left unseen, the next claim goes on to those, and not round these again.
        dealt = (
            each._replace(ends_turn=is_whole or not turn)
            for turn, one_of_each in enumerate(zip_longest(*keys))
            for each in one_of_each
            if each
        )
        return early + list(islice(dealt, count))

    def _walk(self, after: int, span: tuple[int, int], count: int) -> Iterator[tuple[Rows, int]]:
        """Pages with the first rows of each key, once round. With each, the last track covered."""
        size, (first, last) = max(count, _SMALLEST_PAGE), span
        for low, high in (max(first, after + 1), last), (first, min(after, last)):
            while count and low <= high:
                page, reached = self._page(low, high, size), high
                if len(page) == size:
                    # The end of the page may have cut its last key short.
                    reached = page[-1][2] - (page[0][2] != page[-1][2])
                yield [row for row in page if row[2] <= reached], reached
                low = reached + 1  # noqa: PLW2901

    def _newcomers(
        self, round_: Round, span: tuple[int, int], *, is_resting: bool
    ) -> list[Candidate]:
        """In every other claim, so that a stream of them cannot stop the round."""
        round_.favoured_newcomers ^= True
        is_long = time.monotonic() - round_.began > _LONG_ROUND and len(round_.served) > 2
        if not (is_resting or (self.rota.in_worker and is_long and round_.favoured_newcomers)):
            return []
        due = self.due.due(self.lane, DeliveryStatus.PENDING.value)
        latest = replace(due, order="next_attempt_at DESC, id DESC")
        arrived = dict.fromkeys(self.due.db.rows(*latest.select("track", _LATEST_ARRIVALS)))
        new = [t for (t,) in arrived if span[0] <= t <= span[1] and t not in round_.served]
        if allowance := self.allowance:
            allowance.read_keys(new)
            new = [track for track in new if allowance.left_for(track)]
        round_.served.update(() if is_resting else new[:_NEWCOMERS])
        firsts = [row for track in new[:_NEWCOMERS] for row in self._page(track, track, 1)]
        return [key[0] for key in self._by_key(firsts)]

    def _page(self, low: int, high: int, size: int) -> Rows:
        db, columns = self.due.db, ", ".join(["next_attempt_at, id, track", *self.columns])
        return db.rows(*positions.selecting(db, self.lane, (low, high), columns, size, self._where))

    def _by_key(self, page: Rows) -> Iterator[list[Candidate]]:
        """For each key that has any, its rows that are due and that its rate allows."""
        allowance, now = self.allowance, self.due.now
        if allowance:
            allowance.read_keys(row[2] for row in page)
        for track, rows in groupby(page, itemgetter(2)):
            allowed = islice(rows, allowance.left_for(track) if allowance else None)
            found = (Candidate(read_time(row[0]), row[1], track, row[3:]) for row in allowed)
            if due := [candidate for candidate in found if candidate.due_at <= now]:
                yield due


def _urgency(candidate: Candidate) -> tuple[int, datetime, int]:
    return positions.level(candidate.track), candidate.due_at, candidate.id
