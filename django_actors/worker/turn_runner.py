"""The worker's threads for turns, which run the actors that `turns.py` has marked and queued."""

import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from django_actors.conf import settings
from django_actors.db.connection_state import clean_up_connections
from django_actors.identifiers import Address
from django_actors.logs import worker_logger as logger
from django_actors.mailbox import start_markers
from django_actors.mailbox.batch import Progress, RollbackRecovery, TurnTimedOut
from django_actors.mailbox.scheduler import BatchCosts
from django_actors.mailbox.start_markers import StartMarker
from django_actors.mailbox.worker_batch import MarkerLost, WorkerBatchResult, run_marked_batch
from django_actors.worker.isolated_reruns import IsolatedReruns
from django_actors.worker.pool import Pool
from django_actors.worker.thread_group import ThreadGroup, turn_timeout_name, worker_database

#: The most marked actors that may wait for a thread.
MAX_QUEUED = 200
#: Seconds for which to skip an actor if this process lacks the code for its next message.
UNRUNNABLE_WAIT = 10.0


class TurnRunner:
    """Runs the start markers that are added to `pool`. All times are `time.monotonic()`.

    `after_commit` is called with each batch that has stored an attempt, and `on_idle` when the
    threads have run out of work. Both are called on the runner's threads.
    """

    def __init__(
        self,
        group: ThreadGroup,
        threads: int,
        costs: BatchCosts,
        after_commit: Callable[[WorkerBatchResult], None],
        on_idle: Callable[[], None],
    ) -> None:
        self.group, self.costs, self.after_commit = group, costs, after_commit
        self.pool: Pool[StartMarker] = Pool(
            group,
            "turns",
            self._run_actor,
            size=threads,
            max_prefetch=MAX_QUEUED,
            idle_seconds=settings.TURN_TIMEOUT / 2,
            on_idle=on_idle,
        )
        self.reruns = IsolatedReruns(group, threads, self._after_rerun, on_idle)
        #: The actors whose start marker the worker's loop must remove.
        self.to_unmark: deque[Address] = deque()
        #: The actors whose next message this process has no code for, and until when to skip them.
        self.unrunnable: dict[Address, float] = {}

    def _run_actor(self, marker: StartMarker) -> None:
        """Run a batch of a marked actor or, after a failed commit, each of its messages alone."""
        db, address = worker_database(long_retries=True), marker.address
        recovery = RollbackRecovery(db.retrier(start_markers.LOCK_WAIT))
        result = self._run_batch(marker, recovery)
        while result.progress is Progress.MORE and recovery.count_to_run_alone:
            result = self._run_batch(marker, recovery)
        if result.renewed and self.group.stopping:
            # If it were queued, a free thread would start it before `step` could withdraw it.
            self.to_unmark.append(address)
        elif result.renewed:
            self.pool.add([result.renewed])
        # The actor may be in `reruns` already, if `contended_actors` marked it between two reruns.
        elif result.progress is Progress.SUSPECT and address not in self.reruns.pool.jobs():
            self.reruns.pool.add([address])
        with self.group.under_watchdog("A turn thread"):
            clean_up_connections()
            db.yield_write_lock()

    def _run_batch(self, marker: StartMarker, recovery: RollbackRecovery) -> WorkerBatchResult:
        address, retrier = marker.address, recovery.retrier
        what = f"A turn of {address}"
        # The turn's time-out starts only with the lock, and so excludes any wait for a connection.
        start_watchdog = partial(self.group.turn_begins, what)
        try:
            while True:
                with self.group.under_watchdog(what), retrier.ignoring_transient_errors():
                    began = time.monotonic()
                    result = run_marked_batch(recovery, marker, self.group.name, start_watchdog)
                    self.costs.record(address.actor_type, time.monotonic() - began)
                    break
                if not retrier.pause(retrier.db.longest_retry_pause):
                    self.to_unmark.append(address)
                    return WorkerBatchResult()
        except MarkerLost:
            return WorkerBatchResult()
        except TurnTimedOut as turn:
            limit = turn_timeout_name(turn.seconds)
            # The marker stays, and only a worker of another name takes it for a crash. A group that
            # has failed, as when its database hung, is already being replaced under another name.
            if not self.group.failure:
                self.group.process.retire(f"The turn {turn} overran {limit}, and was rolled back.")
            self.unrunnable[address] = math.inf
            return WorkerBatchResult()
        self._after_batch(address, result)
        return result

    def _after_rerun(self, address: Address, result: WorkerBatchResult) -> None:
        if not result.ran:
            self.to_unmark.append(address)
        self._after_batch(address, result)

    def _after_batch(self, address: Address, result: WorkerBatchResult) -> None:
        if result.progress is Progress.UNRUNNABLE:
            logger.warning("%s is left for another process: %s.", address, result.held_up_by)
            wait = math.inf if self.group.burst else UNRUNNABLE_WAIT
            self.unrunnable[address] = time.monotonic() + wait
        if result.ran:
            self.after_commit(result)
