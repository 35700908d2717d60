"""The worker's threads for turns, which run the actors that `turns.py` has marked and queued.

A *turn* is one run of an operation, and a *batch* is the turns of one actor that commit together. A
thread takes the first queued actor, and any others that may share its commit (`mailbox.sharing`).
"""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from itertools import count

from django_actors.conf import settings
from django_actors.db.connection_state import clean_up_connections
from django_actors.identifiers import Address
from django_actors.logs import worker_logger as logger
from django_actors.mailbox import start_markers
from django_actors.mailbox.batch import Progress, RollbackRecovery, TurnTimedOut
from django_actors.mailbox.scheduler import BatchCosts
from django_actors.mailbox.sharing import SharedCommit
from django_actors.mailbox.start_markers import StartMarker
from django_actors.mailbox.worker_batch import (
    CommitResult,
    WorkerBatchResult,
    run_marked_actors,
)
from django_actors.mailbox.worker_lock import MarkerLost
from django_actors.worker.isolated_reruns import IsolatedReruns
from django_actors.worker.pool import Pool
from django_actors.worker.thread_group import ThreadGroup, turn_timeout_name, worker_database

#: The most marked actors that may wait for a thread.
MAX_QUEUED = 200
#: Seconds for which to skip an actor if this process lacks the code for its next message.
UNRUNNABLE_WAIT = 10.0


class _MarkerPool(Pool[StartMarker]):
    """A pool in which a thread's job can take queued jobs along, as its *companions*."""

    def take_companions(self, first: StartMarker) -> list[StartMarker]:
        """Remove and return the queued actors that share a commit with this thread's actor.

        The companions count as running until the thread's own job ends.
        """
        commit = SharedCommit(first)
        companions, passed_over = (
            list[tuple[StartMarker, float]](),
            list[tuple[StartMarker, float]](),
        )
        with self._changed:
            while self._queue and commit.has_room:
                entry = self._queue.popleft()
                (companions if commit.admit(entry[0]) else passed_over).append(entry)
            self._queue.extendleft(reversed(passed_over))
            thread, now = threading.current_thread(), time.monotonic()
            for number, (marker, _) in enumerate(companions):
                self._running[thread, number] = marker, now
        return [marker for marker, _ in companions]

    def record_finished(self, companions: int) -> None:
        """Count companions that have run towards the pool's throughput."""
        for _ in range(companions):
            self.throughput.record()

    def unstuck_jobs(self) -> list[StartMarker]:
        """Leave out the companions, which end with their thread's own job."""
        with self._changed:
            companions = [job for key, (job, _) in self._running.items() if isinstance(key, tuple)]
        return [job for job in super().unstuck_jobs() if job not in companions]

    def _job_ended(self, thread_or_task: object) -> None:
        with self._changed:
            for number in count():
                if not self._running.pop((thread_or_task, number), None):
                    break
        super()._job_ended(thread_or_task)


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
        self.pool = _MarkerPool(
            group,
            "turns",
            self._run_from,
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

    def _run_from(self, first: StartMarker) -> None:
        """Commit a batch of this actor, and of the queued actors that may share the commit."""
        markers, db = [first, *self.pool.take_companions(first)], worker_database(long_retries=True)
        recovery = RollbackRecovery(db.retrier(start_markers.LOCK_WAIT))
        result = self._commit(markers, recovery)
        # After a failed commit, each of an actor's messages gets a transaction of its own.
        while recovery.count_to_run_alone and (batch := result.batches.get(first.address)):
            if batch.progress is not Progress.MORE:
                break
            result = self._commit(markers, recovery)
        renewed = []
        for address, batch in result.batches.items():
            if batch.renewed:
                renewed.append(batch.renewed)
            # The actor may be in `reruns` already, if `contended_actors` marked it between reruns.
            elif batch.progress is Progress.SUSPECT and address not in self.reruns.pool.jobs():
                self.reruns.pool.add([address])
        if self.group.stopping:
            # If they were queued, a free thread would start them before the loop withdrew them.
            self.to_unmark.extend(marker.address for marker in result.not_run + renewed)
        elif result.not_run or renewed:
            self.pool.put_back(result.not_run)
            self.pool.add(renewed)
        self.pool.record_finished(len(markers) - len(result.not_run) - 1)
        with self.group.under_watchdog("A turn thread"):
            clean_up_connections()
            db.yield_write_lock()

    def _commit(self, markers: list[StartMarker], recovery: RollbackRecovery) -> CommitResult:
        """Run one transaction of turns under the watchdog, and try again if that is possible."""
        addresses, retrier = [marker.address for marker in markers], recovery.retrier
        what = f"A turn of {addresses[0]}"
        if len(markers) > 1:
            what += f", or of {len(markers) - 1} other actors in its commit,"
        # The turn's time-out starts only with the lock, and so excludes any wait for a connection.
        start_watchdog = partial(self.group.turn_begins, what)
        try:
            while True:
                with self.group.under_watchdog(what), retrier.ignoring_transient_errors():
                    began = time.monotonic()
                    result = run_marked_actors(recovery, markers, self.group.name, start_watchdog)
                    self._record_costs(result, time.monotonic() - began)
                    break
                if not retrier.pause(retrier.db.longest_retry_pause):
                    self.to_unmark.extend(addresses)
                    return CommitResult()
        except MarkerLost:
            return CommitResult()
        except TurnTimedOut as turn:
            limit = turn_timeout_name(turn.seconds)
            # The marker stays, and only a worker of another name takes it for a crash. A group that
            # has failed, as when its database hung, is already being replaced under another name.
            self.unrunnable[turn.address] = math.inf
            self.to_unmark.extend(address for address in addresses if address != turn.address)
            if not self.group.failure:
                self.group.process.retire(f"The turn {turn} overran {limit}, and was rolled back.")
            return CommitResult()
        for address, batch in result.batches.items():
            self._after_batch(address, batch)
        return result

    def _record_costs(self, result: CommitResult, seconds: float) -> None:
        """Tell the scheduler how much of the transaction's time one actor of each type took."""
        turn_seconds = defaultdict(list)
        for attempts in result.attempts:
            actor_type = attempts[0].message.address.actor_type
            turn_seconds[actor_type].append(sum(attempt.seconds for attempt in attempts))
        overhead = seconds - sum(map(sum, turn_seconds.values()))
        for actor_type, each in turn_seconds.items():
            average = sum(each) / len(each) + overhead / len(result.attempts)
            self.costs.record(actor_type, average, len(each))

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
