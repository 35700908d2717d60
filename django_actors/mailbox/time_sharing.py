"""Actor types that have mail share a worker's threads by time.

By visits, a type whose turns take a millisecond would get no more of them than one whose turns take
a minute, and would fall behind for as long as the other had a backlog.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from django_actors.mailbox.pace import BATCH_SECONDS

#: No visit counts for more seconds, so that a type never waits long because of an earlier one.
HIGHEST_COST = 1.0


class Costs:
    """The seconds that a visit to an actor of each type has lately taken."""

    def __init__(self) -> None:
        self._of_type: dict[str, float] = {}

    def record(self, actor_type: str, seconds: float) -> None:
        seconds = min(seconds, HIGHEST_COST)
        self._of_type[actor_type] = (2 * self._of_type.get(actor_type, seconds) + seconds) / 3

    def of(self, actor_type: str) -> float:
        return self._of_type.get(actor_type, BATCH_SECONDS)


class Charge(NamedTuple):
    rank: int
    actor_type: str
    turn_before: int


class Shares:
    """At each priority, the seconds by which a type is ahead of the one that was chosen last.

    That is at most the cost of one visit, and never below zero: an idle type saves up nothing.
    """

    def __init__(self) -> None:
        self._leads: dict[int, dict[str, float]] = defaultdict(dict)
        self._last_turn: dict[str, int] = defaultdict(int)
        self._turns = count(1)

    def neediest(self, rank: int, actor_types: Iterable[str]) -> str:
        leads = self._leads[rank]
        return min(actor_types, key=lambda name: (leads.get(name, 0), self._last_turn[name]))

    def charge(self, rank: int, actor_type: str, seconds: float) -> Charge:
        leads, turn_before = self._leads[rank], self._last_turn[actor_type]
        own = leads.get(actor_type, 0)
        self._leads[rank] = {name: lead - own for name, lead in leads.items() if lead > own}
        self._leads[rank][actor_type], self._last_turn[actor_type] = seconds, next(self._turns)
        return Charge(rank, actor_type, turn_before)

    def refund(self, charge: Charge) -> None:
        rank, actor_type, turn_before = charge
        self._leads[rank].pop(actor_type, None)
        self._last_turn[actor_type] = min(self._last_turn[actor_type], turn_before)
