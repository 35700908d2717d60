"""Stands in line for actors that callers never leave alone.

A worker gives way to waiting callers, who run the mail themselves. But callers whose transactions
roll back undo it every time.
"""

import time
from collections.abc import Callable, Collection

from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.connection_state import close_old_connections
from django_actors.identifiers import Address
from django_actors.mailbox import start_markers
from django_actors.worker.pool import Pool
from django_actors.worker.thread_group import ThreadGroup, worker_database

#: An actor that is refused to the worker in two such spans in a row is worth standing in line for.
_SPAN = 0.25


class Lines:
    def __init__(
        self, group: ThreadGroup, size: int, start: Callable[[list[start_markers.Mark]], None]
    ) -> None:
        self.group, self.start = group, start
        self.pool: Pool[Address] = Pool(
            group,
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
        retrier = worker_database(patient=True).retrier(settings.TURN_TIMEOUT)
        with (
            self.group.watching("A thread in an actor's line"),
            retrier.ignoring_transient_errors(),
        ):
            self.start(
                start_markers.reserve_in_line(retrier, address, self.group.name, self._is_wanted)
            )
        close_old_connections()

    def _is_wanted(self) -> bool:
        return not self.group.stopping
