"""Reruns suspect messages in child processes, so that the worker survives whatever they do.

A *suspect* is a message that may have been running when a worker died or hung. `mailbox.suspects`
has the rules for rerunning one. This module has the threads that hand a suspect to a child process,
and the function that the child runs (`_rerun_as_child`).
"""

import faulthandler
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.connection_pools import stop_pooling
from django_actors.db.connection_state import clean_up_connections
from django_actors.identifiers import Address
from django_actors.logs import worker_logger as logger
from django_actors.mailbox.batch import Progress
from django_actors.mailbox.suspects import CrashCount, RerunResult, rerun_suspect, undo_crash_count
from django_actors.mailbox.worker_batch import WorkerBatchResult
from django_actors.mailbox.worker_lock import OnLock
from django_actors.registry import actor_types
from django_actors.routing import RoutingScope, routed_to
from django_actors.telemetry import telemetry
from django_actors.timing.backoff import Deadline
from django_actors.worker.child_main import Parent
from django_actors.worker.child_pool import CannotStart, ChildPool
from django_actors.worker.children import ChildEnded
from django_actors.worker.hard_timeout import STDERR
from django_actors.worker.pool import Pool
from django_actors.worker.thread_group import (
    DATABASE_WAIT_MARGIN,
    WATCHDOG_SLACK,
    ThreadGroup,
    worker_database,
)

#: Seconds before an actor is tried again, if no child process could be started for it.
_PAUSE_AFTER_FAILED_START = 0.5


class IsolatedReruns:
    """A pool of threads, each of which has one child process rerun one actor's suspects.

    `on_result` receives the result of each rerun. In a worker that has no child processes, the
    suspects run in the worker itself, one at a time.
    """

    def __init__(
        self,
        group: ThreadGroup,
        size: int,
        on_result: Callable[[Address, WorkerBatchResult], None],
        on_idle: Callable[[], None],
    ) -> None:
        self.group, self.on_result = group, on_result
        self._children = group.process.children_for_messages
        self.pool: Pool[Address] = Pool(
            group,
            "suspects",
            self._rerun_suspects,
            # In one process, a suspect's crash would count against all that run beside it.
            size=1 if self._children is None else size,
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

    def undo_crash_counts(self, db: Database) -> None:
        """Undo the crash counts of reruns that never ran.

        The worker's loop calls this, because that loop keeps trying while the database is
        unreachable.
        """
        while self._counts_to_undo:
            undo_crash_count(db, self._counts_to_undo[0])
            self._counts_to_undo.popleft()

    def _rerun_suspects(self, address: Address) -> None:
        """Rerun the actor's suspects one by one, until its next message is none."""
        while not self.group.stopping:
            saw_failure = address in self._seen_to_fail
            if self._children is None:
                rerun: RerunResult | None = self._in_this_process(address, saw_failure)
            else:
                rerun = self._in_child(self._children, address, saw_failure)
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

    def _in_this_process(self, address: Address, saw_failure: bool) -> RerunResult:
        group, what = self.group, f"A suspect of {address}"
        with group.under_watchdog(what):
            return _rerun(address, group.name, partial(group.turn_begins, what), saw_failure)

    def _in_child(
        self, children: ChildPool, address: Address, saw_failure: bool
    ) -> RerunResult | None:
        """Have a child process run `rerun_suspect`. Return None if the child died."""
        group = self.group
        try:
            child = children.borrow(lambda: group.stopping)
        except CannotStart:
            child = None
            time.sleep(_PAUSE_AFTER_FAILED_START)
        if child is None:
            return RerunResult()
        rerun: RerunResult | None = None
        # A child that hangs ends itself before this limit, unless it is frozen.
        limit = self._longest_turn_timeout + settings.TURN_TIMEOUT + 2 * DATABASE_WAIT_MARGIN
        deadline, ending = Deadline(limit), "hung"
        try:
            child.call(partial(_rerun_as_child, group.alias, group.name, address, saw_failure))
            while rerun is None and deadline.remaining:
                rerun = child.receive(1)
        except ChildEnded as ended:
            ending = str(ended)
        finally:
            if rerun is None:
                child.kill()
                logger.warning("A child process %s while it ran a suspect of %s.", ending, address)
            children.give_back(child, is_reusable=rerun is not None)
        return rerun


def _rerun_as_child(
    alias: str, worker: str, address: Address, saw_failure: bool, parent: Parent
) -> RerunResult:
    """Rerun one suspect, in a child process."""

    def end_after(seconds: float) -> None:
        """Make this process print its tracebacks and exit, unless cancelled in time."""
        faulthandler.dump_traceback_later(seconds + WATCHDOG_SLACK, exit=True, file=STDERR)

    stop_pooling()
    end_after(settings.TURN_TIMEOUT + DATABASE_WAIT_MARGIN)
    with routed_to(alias, RoutingScope.LIBRARY):
        rerun = _rerun(address, worker, end_after, saw_failure)
    # The next suspect may crash this process.
    telemetry().flush()
    faulthandler.cancel_dump_traceback_later()
    return rerun


def _rerun(address: Address, worker: str, on_lock: OnLock, saw_failure: bool) -> RerunResult:
    db = worker_database(long_retries=True)
    rerun = rerun_suspect(db, address, worker, on_lock, saw_failure=saw_failure)
    clean_up_connections()
    db.yield_write_lock()
    return rerun
