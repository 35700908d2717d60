"""Paces a worker's rounds of expiry."""

import time
from collections.abc import Iterator, Sequence
from itertools import chain

from django_actors.db import Database
from django_actors.operating.expiry import idle

_EVERY = 60.0
#: Idle actors that must stay are looked at in every round. However many, that takes 1% of the time.
_REST_PER_WORK = 100


class Expiry:
    def __init__(self, actor_types: Sequence[str]) -> None:
        self.actor_types = actor_types
        self.next_round = 0.0
        self._round: Iterator[int] | None = None
        self._rest = self._fruitless = 0.0

    def step(self, db: Database) -> bool:
        """Look at one page of actors, if a round is on. True if there may be more."""
        began = time.monotonic()
        if self._round is None:
            if began < self.next_round:
                return False
            kinds = idle(db, self.actor_types)
            shortest = min((kind.age.total_seconds() for kind in kinds), default=_EVERY)
            self._rest, self._fruitless = max(1, min(shortest, _EVERY)), 0
            self._round = chain.from_iterable(kind.destroy() for kind in kinds)
        destroyed = next(self._round, None)
        if destroyed == 0:
            self._fruitless += time.monotonic() - began
        if destroyed is None:
            self._round = None
            self.next_round = began + max(self._rest, self._fruitless * _REST_PER_WORK)
        return destroyed is not None
