"""Stands in line for actors that callers never leave alone.

A worker gives way to waiting callers, who run the mail themselves. But callers whose transactions
roll back undo it every time.
"""

import time
from collections.abc import Callable, Collection

from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.tidying import tidy_connections
from django_actors.identifiers import Address
from django_actors.services.messages import marks
from django_actors.worker.crew import Crew, worker_database
from django_actors.worker.pool import Pool

#: An actor that is refused to the worker in two such spans in a row is worth standing in line for.
_SPAN = 0.25


class Lines:
    def __init__(self, crew: Crew, size: int, start: Callable[[list[marks.Mark]], None]) -> None:
        self.crew, self.start = crew, start
        self.pool: Pool[Address] = Pool(
            crew,
            "lines",
            self._stand,
            size=size,
            most_ahead=0,
            keep_connections=1,
            on_idle=lambda: None,
        )
        self._earlier: set[Address] = set()
        self._refused: set[Address] = set()
        self._span_ends = 0.0

    def refused(self, db: Database, addresses: Collection[Address]) -> None:
        """The worker wanted these actors, and others had them."""
        self._refused.update(addresses)
        if time.monotonic() < self._span_ends:
            return
        again = self._refused & self._earlier - {*self.pool.jobs()}
        self._earlier, self._refused = self._refused, set()
        self._span_ends = time.monotonic() + _SPAN
        for address in again:
            if self.pool.room() > 0 and db.is_awaited(address):
                self.pool.add([address])

    def _stand(self, address: Address) -> None:
        tries = worker_database(patient=True).tries(settings.TURN_TIMEOUT)
        with self.crew.watching("A thread in an actor's line"), tries.passing_over_trouble():
            self.start(marks.reserve_in_line(tries, address, self.crew.name, self._is_wanted))
        tidy_connections()

    def _is_wanted(self) -> bool:
        return not self.crew.stopping
