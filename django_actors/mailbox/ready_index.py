"""Reads the index of ready messages for the scheduler, with few statements and few rows.

The index is sorted by rank, actor type and actor id. A *rank* is a number that is lower for a
higher priority. A *search* is one request of a worker for actors to run (`scheduler.py`).

When little is waiting, a search reads the whole index as one page. A *backlog* is a type that had
more actors at some rank than the last search took. The next search does not look for that type
again: it reads on from where the scheduler had got to, and looks for other types only in the *gaps*
between the backlogs. So a search needs no statement for each busy type. Nor does it read the
entries of the messages that have just run, which PostgreSQL keeps while any older snapshot is open.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from django_actors.db import Database
from django_actors.db.statements import Rows
from django_actors.identifiers import MAX_ID_LENGTH, Address
from django_actors.mailbox.store import polls
from django_actors.mailbox.store.polls import IndexEntry

#: The numbers of rows that a page may have. There are few, since each is a statement to prepare.
PAGE_SIZES = 10, 25, 50, 100, 150, 250, 400, 650, 1000
#: If a page has too few actors, as when each has many messages, the next is this many times longer.
_PAGE_GROWTH = 4
#: The most gaps that one search looks in at one rank. The next search goes on with the other gaps.
GAPS_PER_SEARCH = 8
#: The rows that one statement reads in a gap.
_GAP_PAGE_SIZE = 100

# Values that sort after every stored value.
_AFTER_ALL_TYPES = "\x7f"
_AFTER_ALL_IDS = "\U0010ffff" * MAX_ID_LENGTH
#: Returns the `IndexEntry` fields of a row from `polls.ready_after`.
_entry_of = itemgetter(0, 1, 2)


class Backlogs:
    """What a worker remembers of the index from one search to the next."""

    def __init__(self, served_types: Collection[str]) -> None:
        self._served_types = served_types
        #: By rank: the sorted names of the types that have a backlog. No list is empty.
        self.types: dict[int, list[str]] = {}
        #: By rank: the end of the gap that was looked in last.
        self._looked_until: dict[int, str] = {}

    def remember(self, rank: int, actor_types: Iterable[str]) -> None:
        """Replace the backlogs at this rank."""
        self.types[rank] = sorted(actor_types)
        if not self.types[rank]:
            del self.types[rank]

    def next_gaps(self, rank: int) -> tuple[list[tuple[str, str]], bool]:
        """Return the gaps to look in now, and whether they are all that may hold a served type.

        A gap is given as the names of the backlogs before it and after it.
        """
        names, looked_until = self.types[rank], self._looked_until.get(rank, "")
        bounds = ["", *names, _AFTER_ALL_TYPES]
        # The gap number `place` lies between `bounds[place]` and `bounds[place + 1]`.
        places = {bisect_right(names, name) for name in {*self._served_types}.difference(names)}
        gaps = [(bounds[place], bounds[place + 1]) for place in sorted(places)]
        if len(gaps) <= GAPS_PER_SEARCH:
            return gaps, True
        # The gaps after the one that was looked in last go first, so that each has its turn.
        gaps = sorted(gaps, key=lambda gap: gap[1] <= looked_until)[:GAPS_PER_SEARCH]
        self._looked_until[rank] = gaps[-1][1]
        return gaps, False


class _Page(NamedTuple):
    """Rows of the index that follow the entry `start`. `is_last` if the index ends with them."""

    start: IndexEntry
    rows: Rows
    is_last: bool


class IndexReader:
    """Reads the index for one search, and keeps the pages so that no row is read twice."""

    def __init__(self, db: Database, backlogs: Backlogs, actors_wanted: int) -> None:
        self._db, self._backlogs = db, backlogs
        #: How many actors the next page should hold.
        self.actors_wanted = actors_wanted
        self._pages: list[_Page] = []

    def first_rank(self) -> int | None:
        return self.rank_after(polls.ALL_RANKS[0] - 1)

    def rank_after(self, rank: int) -> int | None:
        """Return the next rank that has a ready message or a backlog, or None if none has."""
        if later := [other for other in self._backlogs.types if other > rank]:
            between = polls.first_rank_between(self._db, rank, min(later))
            return min(later) if between is None else between
        entry = self._entry_after(IndexEntry(rank, _AFTER_ALL_TYPES, ""))
        return entry.rank if entry else None

    def actor_types(self, rank: int) -> tuple[set[str], bool]:
        """Return the types that have messages or a backlog at this rank, and whether that is all.

        The answer is always complete at a rank with no backlog.
        """
        if rank not in self._backlogs.types:
            return set(self._all_types(rank)), True
        found = set(self._backlogs.types[rank])
        gaps, is_complete = self._backlogs.next_gaps(rank)
        for after, before in gaps:
            found.update(self._types_in_gap(rank, after, before))
        return found, is_complete

    def actors(
        self, rank: int, actor_type: str, after_id: str, last_id: str
    ) -> Iterator[tuple[Address, Any]]:
        """Yield each actor in a range of ids, with the stored `queued_at` of its first entry."""
        end, page_size = IndexEntry(rank, actor_type, last_id), 0
        while after_id < last_id:
            page_size = max(self.actors_wanted, _PAGE_GROWTH * page_size)
            rows = self._rows_after(IndexEntry(rank, actor_type, after_id), page_size)
            in_range = bisect_right(rows, end, key=_entry_of)
            for _, _, actor_id, queued_at in rows[:in_range]:
                if actor_id != after_id:
                    after_id = actor_id
                    yield Address(actor_type, actor_id), queued_at
            if in_range < len(rows) or not rows:
                return

    def last_id(self, rank: int, actor_type: str) -> str:
        """Return the highest actor id at this rank and type, from a kept page if one shows it."""
        end = IndexEntry(rank, actor_type, _AFTER_ALL_IDS)
        for _, rows, is_last in self._pages:
            index = bisect_right(rows, end, key=_entry_of)
            reaches_end = index < len(rows) or is_last
            if reaches_end and index and rows[index - 1][:2] == (rank, actor_type):
                return IndexEntry(*_entry_of(rows[index - 1])).actor_id
        return polls.last_ready(self._db, rank, actor_type)

    def _all_types(self, rank: int) -> Iterator[str]:
        entry = self._entry_after(IndexEntry(rank - 1, _AFTER_ALL_TYPES, ""))
        while entry and entry.rank == rank:
            yield entry.actor_type
            entry = self._entry_after(entry._replace(actor_id=_AFTER_ALL_IDS))

    def _types_in_gap(self, rank: int, after: str, before: str) -> Iterator[str]:
        while True:
            names = polls.types_between(self._db, rank, after, before, _GAP_PAGE_SIZE)
            yield from names
            if len(names) < _GAP_PAGE_SIZE:
                return
            after = names[-1]

    def _entry_after(self, entry: IndexEntry) -> IndexEntry | None:
        # The first page is long, because it may well hold the whole index.
        rows = self._rows_after(entry, 1 if self._pages else self.actors_wanted)
        return IndexEntry(*_entry_of(rows[0])) if rows else None

    def _rows_after(self, entry: IndexEntry, wanted: int) -> Rows:
        """Return the rest of a kept page, or else a new page of about `wanted` rows or more."""
        for start, rows, is_last in reversed(self._pages):
            if start <= entry and (is_last or entry < _entry_of(rows[-1])):
                return rows[bisect_right(rows, entry, key=_entry_of) :]
        size = next((size for size in PAGE_SIZES if size > wanted), PAGE_SIZES[-1])
        rows = polls.ready_after(self._db, entry, size)
        self._pages.append(_Page(entry, rows, len(rows) < size))
        return rows
