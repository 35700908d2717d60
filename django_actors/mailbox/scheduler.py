"""Chooses the actors that a worker runs next, from the index of ready messages.

Three rules apply, in this order:

1. A higher priority comes first. The index stores a priority as a *rank*, and lower ranks go first.
2. At one rank, the actor types get equal shares of the worker's time (`TimeShares`). A type
   whose turn has come gets a *slice*: as many actors as should take the time of one full batch.
3. Within one type, the actors go in rounds, in the order of their ids (`_RoundPosition`).

So neither one actor with a flood of messages, nor one type with very many actors, starves the rest.
The scheduler only reads (`ready_index.py`). The worker then marks and runs the chosen actors.

A *batch* is the messages of one actor that a worker runs in one transaction.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from datetime import UTC, datetime
from itertools import count, islice
from typing import NamedTuple

from django_actors.db import Database
from django_actors.db.fields import read_time
from django_actors.identifiers import Address
from django_actors.mailbox import batch_size
from django_actors.mailbox.ready_index import Backlogs, IndexReader
from django_actors.timing import clock

#: A round skips the actors whose messages came after it began, but takes one in this many of them.
#: If it took none, finding one older actor could mean reading past thousands of new ones.
NEW_ACTOR_STRIDE = 50
#: No batch counts as more seconds, so that one slow batch cannot keep its type waiting for long.
MAX_BATCH_COST = 1.0

_LONG_AGO = datetime.min.replace(tzinfo=UTC)


class BatchCosts:
    """For each actor type, a moving average of the seconds that one batch takes."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    def record(self, actor_type: str, seconds: float, batches: int = 1) -> None:
        """Note that this many batches took `seconds` each."""
        seconds = min(seconds, MAX_BATCH_COST)
        difference = self._seconds.get(actor_type, seconds) - seconds
        self._seconds[actor_type] = seconds + difference * (2 / 3) ** batches

    def of(self, actor_type: str) -> float:
        return self._seconds.get(actor_type, batch_size.MAX_SECONDS)

    def slice_size(self, actor_type: str) -> int:
        """Return how many of the type's actors should together take as long as a full batch."""
        return max(1, int(batch_size.MAX_SECONDS / max(self.of(actor_type), 1e-6)))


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
        """Count a slice of this length for the type. Return the value that `undo` needs."""
        leads, previous_choice = self._leads[rank], self._last_choice[actor_type]
        own = leads.get(actor_type, 0)
        self._leads[rank] = {name: lead - own for name, lead in leads.items() if lead > own}
        self._leads[rank][actor_type], self._last_choice[actor_type] = seconds, next(self._choices)
        return previous_choice

    def undo(self, rank: int, actor_type: str, previous_choice: int) -> None:
        """Undo `give_time` for a slice that did not all start."""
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


class _Slice(NamedTuple):
    """Actors of one type that were chosen together, and what is needed to undo that choice."""

    rank: int
    previous_choice: int
    #: For each actor, the position of the round just before the actor was chosen.
    previous_positions: dict[Address, _RoundPosition]


class _Search:
    """The actors that one call of `ActorScheduler.next_actors` has found so far."""

    def __init__(
        self, limit: int, skip: Container[Address], in_progress: Container[Address]
    ) -> None:
        self.limit, self._skip, self._in_progress = limit, skip, in_progress
        self.found: dict[Address, None] = {}
        self.saw_in_progress = False

    @property
    def room(self) -> int:
        return self.limit - len(self.found)

    def take(self, addresses: Iterable[Address]) -> Iterator[Address]:
        """Yield the actors that are available, and add each one to `found`."""
        for address in addresses:
            if address in self._in_progress:
                self.saw_in_progress = True
            elif not (address in self._skip or address in self.found):
                self.found[address] = None
                yield address


class ActorScheduler:
    """One worker's progress through the actors of the types that it serves."""

    def __init__(self, actor_types: Collection[str]) -> None:
        self.actor_types = actor_types
        #: Every type that has been seen with a ready message, including those that are not served.
        self.seen_types: set[str] = set()
        #: The worker records each batch here. Until it does, all types cost the same.
        self.costs = BatchCosts()
        self._shares = TimeShares()
        self._backlogs = Backlogs(actor_types)
        self._positions: dict[tuple[int, str], _RoundPosition] = defaultdict(_RoundPosition)
        self._chosen: dict[Address, _Slice] = {}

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
        search = _Search(limit, skip, in_progress)
        index = IndexReader(db, self._backlogs, limit + len(in_progress))
        rank = index.first_rank()
        while rank is not None:
            is_complete = self._search_rank(search, index, rank)
            if search.room > 0 and not is_complete:
                continue
            if (search.found or search.saw_in_progress) and idle_threads is not None:
                search.limit = min(search.limit, idle_threads)
            rank = index.rank_after(rank) if search.room > 0 else None
        return list(search.found)

    def give_back(self, addresses: Iterable[Address]) -> None:
        """Undo the choice of actors that never started, so they keep their place in the round."""
        for address in addresses:
            if chosen := self._chosen.pop(address, None):
                key = chosen.rank, address.actor_type
                self._positions[key] = min(self._positions[key], chosen.previous_positions[address])
                self._shares.undo(*key, chosen.previous_choice)

    def _search_rank(self, search: _Search, index: IndexReader, rank: int) -> bool:
        """Choose actors at one rank. Return False if some types of that rank were not looked at.

        That happens only while types are remembered as having a backlog (`ready_index.Backlogs`).
        A call that leaves room forgets those types, so the next call looks at every type.
        """
        waiting, is_complete = index.actor_types(rank)
        self.seen_types |= waiting
        served = sorted(name for name in waiting if name in self.actor_types)
        rounds = {name: self._actors_in_turn(index, rank, name) for name in served}
        while rounds and search.room > 0:
            actor_type = self._shares.next_type(rank, rounds)
            size = min(self.costs.slice_size(actor_type), search.room)
            index.actors_wanted = max(size, search.room // len(rounds))
            if self._choose(rank, actor_type, islice(search.take(rounds[actor_type]), size)) < size:
                del rounds[actor_type]
                waiting.remove(actor_type)
        self._backlogs.remember(rank, waiting if rounds else ())
        return is_complete

    def _choose(self, rank: int, actor_type: str, addresses: Iterable[Address]) -> int:
        """Move the type's round past these actors, and count their time. Return their number."""
        positions, key, previous_positions = self._positions, (rank, actor_type), {}
        for address in addresses:
            number, _, last_id, began, skipped = previous_positions[address] = positions[key]
            positions[key] = _RoundPosition(number, address.actor_id, last_id, began, skipped)
        if previous_positions:
            seconds = len(previous_positions) * self.costs.of(actor_type)
            chosen = _Slice(rank, self._shares.give_time(*key, seconds), previous_positions)
            self._chosen.update(dict.fromkeys(previous_positions, chosen))
        return len(previous_positions)

    def _actors_in_turn(self, index: IndexReader, rank: int, actor_type: str) -> Iterator[Address]:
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
