"""Chooses the actors that a worker runs next, from the index of ready messages.

Three rules apply, in this order:

1. A higher priority comes first. The index stores a priority as a *rank*, and lower ranks go first.
2. At one rank, the actor types get equal shares of the worker's time (`TimeShares`).
3. Within one type, the actors go in rounds, in the order of their ids (`_RoundPosition`).

So neither one actor with a flood of messages, nor one type with very many actors, starves the rest.
The scheduler only reads. The worker then marks and runs the chosen actors.

A *batch* is the messages of one actor that a worker runs in one transaction.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from datetime import UTC, datetime
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

from django_actors.db import Database
from django_actors.db.fields import read_time
from django_actors.db.statements import Rows
from django_actors.identifiers import MAX_ID_LENGTH, Address
from django_actors.mailbox import batch_size
from django_actors.mailbox.store import polls
from django_actors.mailbox.store.polls import IndexEntry
from django_actors.timing import clock

#: Rows in a page that is read only to see which rank or actor type comes next.
LOOKAHEAD_PAGE = 10
#: The limits on the rows in a page that is read to find actors.
SHORTEST_PAGE, LONGEST_PAGE = 50, 1000
#: A round skips the actors whose messages came after it began, but takes one in this many of them.
#: If it took none, finding one older actor could mean reading past thousands of new ones.
NEW_ACTOR_STRIDE = 50
#: No batch counts as more seconds, so that one slow batch cannot keep its type waiting for long.
MAX_BATCH_COST = 1.0

# Values that sort before or after every stored value.
_BEFORE_ALL = IndexEntry(polls.ALL_RANKS[0] - 1, "", "")
_AFTER_ALL_TYPES = "\x7f"
_AFTER_ALL_IDS = "\U0010ffff" * MAX_ID_LENGTH
_LONG_AGO = datetime.min.replace(tzinfo=UTC)
#: Returns the `IndexEntry` fields of a row from `polls.ready_after`.
_entry_of = itemgetter(0, 1, 2)


class _Page(NamedTuple):
    """Rows of the index that follow the entry `start`. `is_last` if the index ends with them."""

    start: IndexEntry
    rows: Rows
    is_last: bool


class _IndexReader:
    """Reads the index of ready messages in pages, and keeps them so that no row is read twice."""

    def __init__(self, db: Database, page_size: int) -> None:
        self.db, self.page_size = db, page_size
        self.pages: list[_Page] = []

    def entry_after(self, entry: IndexEntry) -> IndexEntry | None:
        row = self._row_after(entry, LOOKAHEAD_PAGE)
        return IndexEntry(*_entry_of(row)) if row else None

    def actor_types(self, rank: int) -> Iterator[str]:
        """Yield each actor type that has a ready message at this rank."""
        entry = self.entry_after(IndexEntry(rank - 1, _AFTER_ALL_TYPES, ""))
        while entry and entry.rank == rank:
            yield entry.actor_type
            entry = self.entry_after(entry._replace(actor_id=_AFTER_ALL_IDS))

    def actors(
        self, rank: int, actor_type: str, after_id: str, last_id: str
    ) -> Iterator[tuple[Address, Any]]:
        """Yield each actor in a range of ids, with the stored `queued_at` of its first entry."""
        entry, end = IndexEntry(rank, actor_type, after_id), IndexEntry(rank, actor_type, last_id)
        while entry < end:
            row = self._row_after(entry, self.page_size)
            if row is None or _entry_of(row) > end:
                return
            entry = IndexEntry(*_entry_of(row))
            yield Address(actor_type, entry.actor_id), row[-1]

    def last_id(self, rank: int, actor_type: str) -> str:
        """Return the highest actor id at this rank and type, from a kept page if one shows it."""
        end = IndexEntry(rank, actor_type, _AFTER_ALL_IDS)
        for _, rows, is_last in self.pages:
            index = bisect_right(rows, end, key=_entry_of)
            reaches_end = index < len(rows) or is_last
            if reaches_end and index and rows[index - 1][:2] == (rank, actor_type):
                return IndexEntry(*_entry_of(rows[index - 1])).actor_id
        return polls.last_ready(self.db, rank, actor_type)

    def _row_after(self, entry: IndexEntry, page_size: int) -> tuple[Any, ...] | None:
        for start, rows, is_last in reversed(self.pages):
            if start <= entry and (is_last or entry < _entry_of(rows[-1])):
                break
        else:
            rows = polls.ready_after(self.db, entry, page_size)
            self.pages.append(_Page(entry, rows, len(rows) < page_size))
        index = bisect_right(rows, entry, key=_entry_of)
        return rows[index] if index < len(rows) else None


class BatchCosts:
    """For each actor type, a moving average of the seconds that one batch takes."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    def record(self, actor_type: str, seconds: float) -> None:
        seconds = min(seconds, MAX_BATCH_COST)
        self._seconds[actor_type] = (2 * self._seconds.get(actor_type, seconds) + seconds) / 3

    def of(self, actor_type: str) -> float:
        return self._seconds.get(actor_type, batch_size.MAX_SECONDS)


class TimeShares:
    """Shares a worker's time equally between the actor types at one rank.

    With an equal number of batches each, a type whose turns take a millisecond would be held to the
    speed of a type whose turns take a minute.

    A type's *lead* is how many more seconds it has been given than the type that was chosen last.
    A lead is never negative, so a type cannot save up time while it is idle.
    """

    def __init__(self) -> None:
        self._leads: dict[int, dict[str, float]] = defaultdict(dict)
        #: The choices are numbered. Among equal leads, the type that was chosen longest ago wins.
        self._last_choice: dict[str, int] = defaultdict(int)
        self._choices = count(1)

    def next_type(self, rank: int, actor_types: Iterable[str]) -> str:
        """Return the type that has had the least time."""
        leads = self._leads[rank]
        return min(actor_types, key=lambda name: (leads.get(name, 0), self._last_choice[name]))

    def give_time(self, rank: int, actor_type: str, seconds: float) -> int:
        """Count a batch of this length for the type. Return the value that `undo` needs."""
        leads, previous_choice = self._leads[rank], self._last_choice[actor_type]
        own = leads.get(actor_type, 0)
        self._leads[rank] = {name: lead - own for name, lead in leads.items() if lead > own}
        self._leads[rank][actor_type], self._last_choice[actor_type] = seconds, next(self._choices)
        return previous_choice

    def undo(self, rank: int, actor_type: str, previous_choice: int) -> None:
        """Undo `give_time` for a batch that never started."""
        self._leads[rank].pop(actor_type, None)
        self._last_choice[actor_type] = min(self._last_choice[actor_type], previous_choice)


class _RoundPosition(NamedTuple):
    """How far the round over the actors of one type and rank has got. Later positions sort later.

    A round covers the messages that were waiting when it began, and leaves newer ones for the next
    round. Otherwise a stream of new actors could keep the round from ending, even with a fixed last
    id: ids are compared as text, so "1000" to "8999" all come before "999".
    """

    number: int = 0
    #: The id of the actor that was chosen last, and the id with which the round ends.
    reached_id: str = ""
    last_id: str = ""
    began: datetime = _LONG_AGO
    #: When the newest skipped message was queued. The next round begins no earlier than this, and
    #: so takes that message even if its sender's clock is ahead.
    newest_skipped: datetime = _LONG_AGO


class _Chosen(NamedTuple):
    """What is needed to undo the choice of an actor."""

    rank: int
    previous_position: _RoundPosition
    previous_choice: int


class ActorScheduler:
    """One worker's progress through the actors of the types that it serves."""

    def __init__(self, actor_types: Container[str]) -> None:
        self.actor_types = actor_types
        #: Every type that has been seen with a ready message, including those that are not served.
        self.seen_types: set[str] = set()
        #: The worker records each batch here. Until it does, all types cost the same.
        self.costs = BatchCosts()
        self._shares = TimeShares()
        self._positions: dict[tuple[int, str], _RoundPosition] = defaultdict(_RoundPosition)
        self._chosen: dict[Address, _Chosen] = {}

    def next_actors(
        self,
        db: Database,
        limit: int,
        skip: Container[Address] = (),
        in_progress: Collection[Address] = (),
        idle_threads: int | None = None,
    ) -> list[Address]:
        """Return up to `limit` actors to run. The list is empty only if no actor is available.

        `in_progress` are the actors that the worker is running or has queued. While a higher
        priority has work, in progress or not, a lower priority only fills the `idle_threads`.
        """
        self._chosen = {a: choice for a, choice in self._chosen.items() if a in in_progress}
        index = _IndexReader(db, max(SHORTEST_PAGE, min(limit * 8, LONGEST_PAGE)))
        found: dict[Address, None] = {}
        entry, saw_in_progress = index.entry_after(_BEFORE_ALL), False
        while entry and len(found) < limit:
            rank = entry.rank
            waiting_types = list(index.actor_types(rank))
            self.seen_types.update(waiting_types)
            served = [name for name in waiting_types if name in self.actor_types]
            rounds = {name: self._actors_in_turn(index, rank, name) for name in served}
            while rounds and len(found) < limit:
                actor_type = self._shares.next_type(rank, rounds)
                for address in rounds[actor_type]:
                    saw_in_progress |= address in in_progress
                    if not (address in in_progress or address in skip or address in found):
                        found[address] = None
                        self._choose(rank, address)
                        break
                else:
                    del rounds[actor_type]
            if (found or saw_in_progress) and idle_threads is not None:
                limit = min(limit, idle_threads)
            entry = index.entry_after(IndexEntry(rank, _AFTER_ALL_TYPES, ""))
        return list(found)

    def give_back(self, addresses: Iterable[Address]) -> None:
        """Undo the choice of actors that never started, so they keep their place in the round."""
        for address in addresses:
            if chosen := self._chosen.pop(address, None):
                key = chosen.rank, address.actor_type
                self._positions[key] = min(self._positions[key], chosen.previous_position)
                self._shares.undo(*key, chosen.previous_choice)

    def _choose(self, rank: int, address: Address) -> None:
        actor_type = address.actor_type
        position = self._positions[rank, actor_type]
        self._positions[rank, actor_type] = position._replace(reached_id=address.actor_id)
        previous_choice = self._shares.give_time(rank, actor_type, self.costs.of(actor_type))
        self._chosen[address] = _Chosen(rank, position, previous_choice)

    def _actors_in_turn(self, index: _IndexReader, rank: int, actor_type: str) -> Iterator[Address]:
        """Yield the actors that are left in the type's round, and then those of the next round."""
        positions, key, new_actors = self._positions, (rank, actor_type), count(1)
        _, reached_id, last_id, began, _ = positions[key]
        for address, stored in index.actors(rank, actor_type, reached_id, last_id):
            queued_at = read_time(stored)
            if queued_at <= began or next(new_actors) % NEW_ACTOR_STRIDE == 0:
                yield address
            elif queued_at > positions[key].newest_skipped:
                positions[key] = positions[key]._replace(newest_skipped=queued_at)
        last_id, ended = index.last_id(rank, actor_type), positions[key]
        began = max(clock.now(), ended.newest_skipped)
        positions[key] = _RoundPosition(ended.number + 1, "", last_id, began)
        for address, _ in index.actors(rank, actor_type, "", last_id):
            yield address
