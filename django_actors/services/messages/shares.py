"""Actor types that have mail share a worker's threads by time.

By visits, a type whose turns take a millisecond would get no more of them than one whose turns take
a minute, and would fall behind for as long as the other had a backlog.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from django_actors.services.messages.pace import BATCH_SECONDS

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
    actor_type: str
    level: float
    seconds: float


@dataclass(slots=True)
class Shares:
    """The seconds that each type has had."""

    used: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    #: What the last type to be chosen had had. One that was idle starts here, with nothing saved.
    level: float = 0

    def neediest(self, actor_types: Iterable[str]) -> str:
        return min(actor_types, key=self.used.__getitem__)

    def charge(self, actor_type: str, seconds: float) -> Charge:
        self.level = max(self.level, self.used[actor_type])
        self.used[actor_type] = self.level + seconds
        return Charge(actor_type, self.level, seconds)

    def refund(self, charge: Charge) -> None:
        self.level = min(self.level, charge.level)
        self.used[charge.actor_type] -= charge.seconds
