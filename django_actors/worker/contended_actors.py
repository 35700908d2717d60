"""Makes a worker queue for the actors that callers keep busy all the time.

Normally a worker skips an actor that has a waiting caller, because the caller runs the pending
messages itself. But if the callers' transactions keep rolling back, those messages never finish.
So a worker that keeps finding an actor busy queues for it too, on a thread of its own.
"""

import time
from collections.abc import Callable, Collection

from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.connection_state import clean_up_connections
from django_actors.identifiers import Address
from django_actors.mailbox.start_markers import StartMarker, queue_and_mark
from django_actors.mailbox.store import instances
from django_actors.worker.pool import Pool
from django_actors.worker.thread_group import ThreadGroup, worker_database

#: Seconds. The worker queues for an actor that it has found busy in two such periods in a row.
_PERIOD = 0.25


class ContendedActors:
    """The actors that the worker could not mark, and the threads that queue for them.

    `on_marked` receives the start marker of an actor that a thread has got, and has it run.
    """

    def __init__(
        self, group: ThreadGroup, threads: int, on_marked: Callable[[list[StartMarker]], None]
    ) -> None:
        self.group, self.on_marked = group, on_marked
        self.pool: Pool[Address] = Pool(
            group,
            "contended",
            self._queue_for,
            size=threads,
            max_prefetch=0,
            idle_seconds=1,
            on_idle=lambda: None,
        )
        self._busy_last_period: set[Address] = set()
        self._busy_this_period: set[Address] = set()
        self._period_ends = 0.0

    def record(self, db: Database, addresses: Collection[Address]) -> None:
        """Note that these actors were busy, and queue for any that has stayed busy."""
        self._busy_this_period.update(addresses)
        if time.monotonic() < self._period_ends:
            return
        still_busy = (self._busy_this_period & self._busy_last_period) - {*self.pool.jobs()}
        self._busy_last_period, self._busy_this_period = self._busy_this_period, set()
        self._period_ends = time.monotonic() + _PERIOD
        for address in still_busy:
            if self.pool.free_slots() > 0 and instances.has_waiters(db, address):
                self.pool.add([address])

    def _queue_for(self, address: Address) -> None:
        group, retrier = (
            self.group,
            worker_database(long_retries=True).retrier(settings.TURN_TIMEOUT),
        )
        with (
            group.under_watchdog("A thread waiting for an actor"),
            retrier.ignoring_transient_errors(),
        ):
            self.on_marked(queue_and_mark(retrier, address, group.name, lambda: not group.stopping))
        clean_up_connections()
