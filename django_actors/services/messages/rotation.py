"""Find the actors that have mail."""

from collections.abc import Callable

from django_actors.db import Database, polls
from django_actors.identifiers import MAX_ID_LENGTH, Address
from django_actors.registry import actor_types

SHORTEST_PAGE = 50
LONGEST_PAGE = 1000

_START = Address("", "")
_LAST_ID = "\U0010ffff" * MAX_ID_LENGTH


class Rotation:
    """Visits them in the order of their addresses, round after round.

    Each step starts after the last actor seen, so a flooded actor costs one page a round, however
    long its mailbox is, and starves no other.
    """

    def __init__(self) -> None:
        self.last = _START

    @property
    def at_start(self) -> bool:
        return self.last == _START

    def step(
        self, db: Database, most: int, skip: Callable[[Address], bool] = lambda _: False
    ) -> list[Address]:
        """The next actors, of the types that this process knows."""
        page = max(SHORTEST_PAGE, min(most * 8, LONGEST_PAGE))
        rows = polls.ready_actors(db, self.last, page)
        found = [a for a in dict.fromkeys(rows) if a.actor_type in actor_types and not skip(a)]
        if len(found) > most:
            self.last = found[most - 1]
        elif len(rows) < page:
            self.last = _START
        elif rows[-1].actor_type in actor_types:
            self.last = rows[-1]
        else:
            self.last = Address(rows[-1].actor_type, _LAST_ID)
        return found[:most]
