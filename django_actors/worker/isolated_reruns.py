"""Reruns suspect messages in child processes, so that the worker survives whatever they do.

A *suspect* is a message that may have been running when a worker died or hung. `mailbox.suspects`
has the rules for rerunning one. This module has the threads that hand a suspect to a child process,
and the function that the child runs (`serve`).
"""

import faulthandler
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from django.db import connections

from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.connection_state import clean_up_connections
from django_actors.identifiers import Address
from django_actors.logs import worker_logger as logger
from django_actors.mailbox.batch import Progress
from django_actors.mailbox.suspects import CrashCount, RerunResult, rerun_suspect, undo_crash_count
from django_actors.mailbox.worker_batch import WorkerBatchResult
from django_actors.registry import actor_types
from django_actors.routing import RoutingScope, routed_to
from django_actors.telemetry import telemetry
from django_actors.worker import forks
from django_actors.worker.hard_timeout import STDERR
from django_actors.worker.pool import Pool
from django_actors.worker.thread_group import (
    DATABASE_WAIT_MARGIN,
    WATCHDOG_SLACK,
    ThreadGroup,
    worker_database,
)

#: Seconds.
_PAUSE_AFTER_CRASH = 0.05


class IsolatedReruns:
    """A pool of threads, each of which has one child process rerun one actor's suspects.

    `on_result` receives the result of each rerun. Where the worker cannot fork, `forker` is None,
    and the suspects run in the worker itself, one at a time.
    """

    def __init__(
        self,
        group: ThreadGroup,
        size: int,
        forker: forks.ForkServer | None,
        on_result: Callable[[Address, WorkerBatchResult], None],
        on_idle: Callable[[], None],
    ) -> None:
        self.group, self.on_result = group, on_result
        self.pool: Pool[Address] = Pool(
            group,
            "suspects",
            self._rerun_suspects,
            # In one process, a suspect's crash would count against all that run beside it.
            size=size if forker else 1,
            max_prefetch=0,
            idle_seconds=1,
            on_idle=on_idle,
        )
        operations = (o for kind in actor_types.values() for o in kind.operations.values())
        self._longest_turn_timeout = max(
            [settings.TURN_TIMEOUT, *(o.turn_timeout for o in operations)]
        )
        #: The actors whose last rerun this worker saw crash or hang.
        self._seen_to_fail: set[Address] = set()
        self._counts_to_undo: deque[CrashCount] = deque()
        self._idle_children: deque[Connection[Any, Any]] = deque()
        self._forks = forker

    def close(self) -> None:
        self.pool.close()
        while self._idle_children:
            self._idle_children.pop().close()

    def clean_up(self, db: Database) -> None:
        """Undo the crash counts of reruns that never ran, and end idle children.

        The worker's loop calls this, because that loop keeps trying while the database is
        unreachable.
        """
        while self._counts_to_undo:
            undo_crash_count(db, self._counts_to_undo[0])
            self._counts_to_undo.popleft()
        while self._idle_children and not len(self.pool):
            self._idle_children.pop().close()

    def _rerun_suspects(self, address: Address) -> None:
        """Rerun the actor's suspects one by one, until its next message is none."""
        while not self.group.stopping:
            with self.group.under_watchdog(f"A suspect of {address}") as watch:
                what, saw_failure = f"A suspect of {address}", address in self._seen_to_fail
                if self._forks:
                    # A child that hangs ends itself before this limit, unless it is frozen.
                    watch.turn_begins(
                        what,
                        self._longest_turn_timeout
                        + settings.TURN_TIMEOUT
                        + 2 * DATABASE_WAIT_MARGIN,
                    )
                    rerun = self._in_child(self._forks, address, saw_failure=saw_failure)
                else:
                    db, start_watchdog = (
                        worker_database(long_retries=True),
                        partial(self.group.turn_begins, what),
                    )
                    rerun = rerun_suspect(
                        db, address, self.group.name, start_watchdog, saw_failure=saw_failure
                    )
                    clean_up_connections()
            if rerun is None or rerun.timed_out:
                self._seen_to_fail.add(address)
                continue
            if rerun.batch.ran:
                self._seen_to_fail.discard(address)
            if rerun.count_to_undo:
                self._counts_to_undo.append(rerun.count_to_undo)
            self.on_result(address, rerun.batch)
            if not (rerun.batch.ran and rerun.batch.progress is Progress.SUSPECT):
                return

    def _in_child(
        self, forker: forks.ForkServer, address: Address, *, saw_failure: bool
    ) -> RerunResult | None:
        """Have a child process run `rerun_suspect`. Return None if the child died."""
        try:
            child = self._idle_children.pop()
        except IndexError:
            child = forker.child()
        try:
            child.send((self.group.alias, self.group.name, address, saw_failure))
            rerun: RerunResult = child.recv()
        except (EOFError, ConnectionError):
            child.close()
            logger.warning("A process died, or hung, while it ran a suspect of %s.", address)
            time.sleep(_PAUSE_AFTER_CRASH)
            return None
        self._idle_children.append(child)
        return rerun


def serve(parent: "Connection[Any, Any]") -> None:
    """Run in a child process: rerun each suspect that the worker sends, until the pipe closes."""

    def end_after(seconds: float) -> None:
        """Make this process print its tracebacks and exit, unless cancelled in time."""
        faulthandler.dump_traceback_later(seconds + WATCHDOG_SLACK, exit=True, file=STDERR)

    with suppress(EOFError, ConnectionError):
        while True:
            alias, worker, address, saw_failure = parent.recv()
            end_after(settings.TURN_TIMEOUT + DATABASE_WAIT_MARGIN)
            with routed_to(alias, RoutingScope.LIBRARY):
                db = worker_database(long_retries=True)
                rerun = rerun_suspect(db, address, worker, end_after, saw_failure=saw_failure)
            clean_up_connections()
            db.yield_write_lock()
            telemetry().flush()
            faulthandler.cancel_dump_traceback_later()
            parent.send(rerun)
    connections.close_all()
