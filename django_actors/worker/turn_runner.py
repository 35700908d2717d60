"""The worker's threads for turns, which run the actors that `turns.py` has marked and queued.

A *turn* is one run of an operation, and a *batch* is the turns of one actor that commit together. A
thread takes the first queued actor, and any others that may share its commit (`mailbox.sharing`).

A marked actor has a *start marker* on its row, which keeps other processes from running it, and by
which they notice a crash (`mailbox.start_markers`). A batch's commit removes the marker.
"""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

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
    """A pool in which a thread's job can take queued jobs along, as its *companions*.

    Companions count as jobs of the pool until the thread's own job ends, or they are released.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        #: By thread. The base class's lock, `_changed`, guards it.
        self._companions: dict[object, list[StartMarker]] = {}

    def __len__(self) -> int:
        with self._changed:
            return super().__len__() + sum(map(len, self._companions.values()))

    def jobs(self) -> list[StartMarker]:
        with self._changed:
            return [*chain(*self._companions.values()), *super().jobs()]

    def take_companions(self, first: StartMarker) -> list[StartMarker]:
        """Remove and return the queued actors that share a commit with this thread's actor."""
        commit, companions, passed_over = SharedCommit(first), [], []
        with self._changed:
            while self._queue and commit.has_room:
                marker, added_at = self._queue.popleft()
                if commit.admit(marker):
                    companions.append(marker)
                else:
                    passed_over.append((marker, added_at))
            self._queue.extendleft(reversed(passed_over))
            self._companions[threading.current_thread()] = companions
        return companions

    def release_companions(self, markers: list[StartMarker]) -> None:
        """Stop counting these actors, which have not run, among this thread's companions."""
        thread, released = threading.current_thread(), {marker.address for marker in markers}
        with self._changed:
            kept = [each for each in self._companions[thread] if each.address not in released]
            self._companions[thread] = kept

    def _job_ended(self, thread_or_task: object) -> None:
        with self._changed:
            for _ in self._companions.pop(thread_or_task, ()):
                self.throughput.record()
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
        self._queue_again(renewed, self.pool.add)
        with self.group.under_watchdog("A turn thread"):
            clean_up_connections()
            db.yield_write_lock()

    def _give_back(self, markers: list[StartMarker]) -> None:
        """Put actors that a shared commit has not run at the front of the queue."""
        self._queue_again(markers, self.pool.put_back)
        self.pool.release_companions(markers)

    def _queue_again(
        self, markers: list[StartMarker], queue: Callable[[list[StartMarker]], None]
    ) -> None:
        if self.group.stopping:
            # If they were queued, a free thread would start them before the loop withdrew them.
            self.to_unmark.extend(marker.address for marker in markers)
        elif markers:
            queue(markers)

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
                    result = run_marked_actors(
                        recovery, markers, self.group.name, start_watchdog, self._give_back
                    )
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
