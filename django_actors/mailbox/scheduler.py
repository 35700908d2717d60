"""Choose the actors to run next.

A higher priority always comes first. At one priority the actor types get equal time, and within a
type the actors take turns, in rounds, by their ids. So neither a flooded actor nor a fan-out
starves another.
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
from django_actors.identifiers import MAX_ID_LENGTH, MAX_PRIORITY, Address
from django_actors.mailbox.store import polls
from django_actors.mailbox.store.polls import Ready
from django_actors.mailbox.time_sharing import Charge, Costs, Shares
from django_actors.timing import clock

#: Rows that are read only to see which priority or type comes next.
GLANCE = 10
SHORTEST_PAGE = 50
LONGEST_PAGE = 1000
#: A round takes one in this many of its latecomers, so that no step reads through all of a fan-out.
STRIDE = 50

_START = Ready(-MAX_PRIORITY, "", "")
_LAST_TYPE = "\x7f"
_LAST_ID = "\U0010ffff" * MAX_ID_LENGTH
_NEVER = datetime.min.replace(tzinfo=UTC)
_entry = itemgetter(0, 1, 2)


class _Page(NamedTuple):
    start: Ready
    rows: Rows
    is_last: bool


class _Index:
    """Reads the index of ready messages by pages, and no stretch of it twice."""

    def __init__(self, db: Database, size: int) -> None:
        self.db, self.size = db, size
        self.pages: list[_Page] = []

    def after(self, entry: Ready) -> Ready | None:
        row = self._row_after(entry, GLANCE)
        return Ready(*_entry(row)) if row else None

    def _row_after(self, entry: Ready, size: int) -> tuple[Any, ...] | None:
        for start, rows, is_last in reversed(self.pages):
            if start <= entry and (is_last or entry < _entry(rows[-1])):
                break
        else:
            rows = polls.ready_after(self.db, entry, size)
            self.pages.append(_Page(entry, rows, len(rows) < size))
        index = bisect_right(rows, entry, key=_entry)
        return rows[index] if index < len(rows) else None

    def types(self, rank: int) -> Iterator[str]:
        entry = self.after(Ready(rank - 1, _LAST_TYPE, ""))
        while entry and entry.rank == rank:
            yield entry.actor_type
            entry = self.after(entry._replace(actor_id=_LAST_ID))

    def actors(
        self, rank: int, actor_type: str, after: str, through: str
    ) -> Iterator[tuple[Address, datetime | str | None]]:
        """With each, when its first message in the index was queued, as stored."""
        entry, end = Ready(rank, actor_type, after), Ready(rank, actor_type, through)
        while entry < end and (row := self._row_after(entry, self.size)) and _entry(row) <= end:
            entry = Ready(*_entry(row))
            yield Address(actor_type, entry.actor_id), row[-1]

    def last_id(self, rank: int, actor_type: str) -> str:
        end = Ready(rank, actor_type, _LAST_ID)
        for _, rows, is_last in self.pages:
            index = bisect_right(rows, end, key=_entry)
            if (index < len(rows) or is_last) and index and rows[index - 1][:2] == end[:2]:
                return str(rows[index - 1][2])
        return polls.last_ready(self.db, rank, actor_type)


class _Place(NamedTuple):
    """How far a round of one type's actors has got. Later places sort later.

    A round is for the mail that was waiting when it began. Later mail is left for the next, or a
    stream of new ids would keep this one from its end: as text, 1000 to 8999 all come before 999.
    """

    number: int = 0
    reached: str = ""
    end: str = ""
    began: datetime = _NEVER
    #: The latest mail that it has left. The next round takes that, even if its clock was ahead.
    left_until: datetime = _NEVER


class _Pick(NamedTuple):
    """What choosing an actor has changed."""

    place_before: _Place
    charge: Charge


class ActorScheduler:
    def __init__(self, actor_types: Container[str]) -> None:
        self.actor_types = actor_types
        #: Every type that it has found mail for, whether or not it is one of those.
        self.seen: set[str] = set()
        #: Until it is told, all types cost the same.
        self.costs = Costs()
        self._shares = Shares()
        self._places: dict[tuple[int, str], _Place] = defaultdict(_Place)
        self._picks: dict[Address, _Pick] = {}

    def step(
        self,
        db: Database,
        most: int,
        skip: Container[Address] = (),
        in_hand: Collection[Address] = (),
        idle_threads: int | None = None,
    ) -> list[Address]:
        """The next actors. None at all means that there is none to be had.

        While a higher priority has work, `in_hand` included, a lower one only fills idle threads.
        """
        self._picks = {address: pick for address, pick in self._picks.items() if address in in_hand}
        index = _Index(db, max(SHORTEST_PAGE, min(most * 8, LONGEST_PAGE)))
        found: dict[Address, None] = {}
        entry, outranked = index.after(_START), False
        while entry and len(found) < most:
            rank = entry.rank
            waiting = list(index.types(rank))
            self.seen.update(waiting)
            types = [name for name in waiting if name in self.actor_types]
            rounds = {name: self._round(index, rank, name) for name in types}
            while rounds and len(found) < most:
                name = self._shares.neediest(rank, rounds)
                for address in rounds[name]:
                    outranked |= address in in_hand
                    if not (address in in_hand or address in skip or address in found):
                        found[address] = None
                        self._pick(rank, address)
                        break
                else:
                    del rounds[name]
            if (found or outranked) and idle_threads is not None:
                most = min(most, idle_threads)
            entry = index.after(Ready(rank, _LAST_TYPE, ""))
        return list(found)

    def give_back(self, addresses: Iterable[Address]) -> None:
        """They were not started, so their turn is still to come."""
        for address in addresses:
            if pick := self._picks.pop(address, None):
                key = pick.charge.rank, address.actor_type
                self._places[key] = min(self._places[key], pick.place_before)
                self._shares.refund(pick.charge)

    def _pick(self, rank: int, address: Address) -> None:
        name = address.actor_type
        place = self._places[rank, name]
        self._places[rank, name] = place._replace(reached=address.actor_id)
        self._picks[address] = _Pick(place, self._shares.charge(rank, name, self.costs.of(name)))

    def _round(self, index: _Index, rank: int, actor_type: str) -> Iterator[Address]:
        """The rest of this round, and then the next."""
        places, key, latecomers = self._places, (rank, actor_type), count(1)
        _, reached, end, began, _ = places[key]
        for address, stored in index.actors(rank, actor_type, reached, end):
            queued_at = read_time(stored) if stored else _NEVER
            if queued_at <= began or next(latecomers) % STRIDE == 0:
                yield address
            elif queued_at > places[key].left_until:
                places[key] = places[key]._replace(left_until=queued_at)
        end, last = index.last_id(rank, actor_type), places[key]
        places[key] = _Place(last.number + 1, "", end, max(clock.now(), last.left_until))
        for address, _ in index.actors(rank, actor_type, "", end):
            yield address
