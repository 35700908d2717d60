"""Runs one transaction of turns for a worker, on actors that have the worker's start marker.

A *turn* is one run of an operation, and a *batch* is the turns of one actor that commit together.
The marker is a note on the actor's row that this worker is about to run it: see
`mailbox.start_markers`. If the transaction has the batches of several actors, it is a *shared
commit*: see `mailbox.sharing`. If a shared commit fails, its actors run again, each in a
transaction of its own.

Unlike a batch that a web process runs for a call, a worker's transaction has a time-out, which the
database and the worker's watchdog both enforce.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import NamedTuple

from django_actors.db.buffer import buffering_turns
from django_actors.identifiers import Address
from django_actors.mailbox import batch_size, sharing
from django_actors.mailbox.batch import (
    BatchResult,
    LockedActor,
    Progress,
    RollbackRecovery,
    TransactionLimits,
    run_batch,
)
from django_actors.mailbox.saving import save_batch
from django_actors.mailbox.start_markers import StartMarker, turn_timeout
from django_actors.mailbox.store import instances
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import Attempt, MessageRow
from django_actors.mailbox.worker_lock import LockedMailboxes, OnLock, lock_marked_actors

#: The most messages that a shared commit reads, which is twice as many as it expects to run.
_MESSAGES_TO_SHARE = 2 * batch_size.MAX_TURNS


class WorkerBatchResult(NamedTuple):
    """What a worker needs to know about a batch. A child process can pickle it."""

    progress: Progress = Progress.BUSY
    #: What keeps the next message from running, as a phrase for a log.
    held_up_by: str = ""
    #: Whether the batch stored any attempt.
    ran: bool = False
    #: Whether a turn of the transaction ran SQL, and so may have enqueued anything. In a shared
    #: commit, this field and the next are set only for the first batch that ran.
    ran_sql: bool = False
    #: The channels of the deliveries that the transaction's turns have enqueued without SQL.
    enqueued_on: frozenset[str] = frozenset()
    #: If the last turn failed: when it runs again, and whether a deadlock or the like was the
    #: cause.
    retry_at: datetime | None = None
    conflicted: bool = False
    #: The new start marker, if the batch left the actor marked for another batch.
    renewed: StartMarker | None = None

    def with_batch(
        self, batch: BatchResult, renewed: StartMarker | None = None
    ) -> "WorkerBatchResult":
        """Return the result of one batch, given this object with the facts of its transaction."""
        if not batch.attempts:
            return WorkerBatchResult(batch.progress, batch.held_up_by)
        last = batch.attempts[-1]
        return self._replace(
            progress=batch.progress,
            held_up_by=batch.held_up_by,
            ran=True,
            retry_at=last.retry_at,
            conflicted=last.conflicted,
            renewed=renewed,
        )


@dataclass(slots=True)
class CommitResult:
    """What became of the actors of one transaction. It omits those that were given back."""

    batches: dict[Address, WorkerBatchResult] = field(default_factory=dict)
    #: The attempts of each batch that has any.
    attempts: list[Sequence[Attempt]] = field(default_factory=list)


def run_marked_actors(
    recovery: RollbackRecovery,
    markers: Sequence[StartMarker],
    worker: str,
    on_lock: OnLock,
    give_back: Callable[[list[StartMarker]], None],
) -> CommitResult:
    """Lock the marked actors, and commit a batch for each, which removes or renews its marker.

    `give_back` receives the actors that are still marked, and need a later transaction. It is
    called before the turns' `on_commit` callbacks, which may be slow, or may call those actors.

    Raises `Busy` or `MarkerLost` if a single actor cannot be locked, and `TurnTimedOut` if the
    transaction takes too long. In the last case the markers stay, as they would after a crash.
    """
    db, addresses = recovery.retrier.db, [marker.address for marker in markers]
    is_shared, committed_at = len(markers) > 1, list[float]()
    expects_sql = not is_shared and sharing.last_ran_sql(markers[0])
    while True:
        size = recovery.batch_size(addresses[0], markers[0].turns)
        limit = _MESSAGES_TO_SHARE if is_shared else size + 1
        with recovery.catching_rollback():
            with lock_marked_actors(
                recovery.retrier, addresses, worker, limit, on_lock, expects_sql=expects_sql
            ) as locked:
                transaction = _Transaction(recovery, worker, locked)
                db.connection.on_commit(partial(give_back, transaction.not_run))
                # The time of the turns' callbacks is measured from this one.
                db.connection.on_commit(lambda: committed_at.append(time.monotonic()))
                result = transaction.run_and_save(markers, size)
            turns = sum(map(len, result.attempts))
            for attempts in result.attempts:
                sharing.record_batch(attempts, (time.monotonic() - committed_at[0]) / turns)
            return result
        if is_shared:
            give_back([marker.alone() for marker in markers])
            return CommitResult()


class _Transaction:
    """The batches that a worker runs on the actors that one open transaction has locked."""

    def __init__(self, recovery: RollbackRecovery, worker: str, locked: LockedMailboxes) -> None:
        self.db, self.recovery, self.worker = recovery.retrier.db, recovery, worker
        self.locked, self.is_shared = locked, locked.savepoints.is_shared
        self.limits = TransactionLimits(self.db)
        #: Each actor to save, with its batch and its renewed marker.
        self.ended: list[tuple[LockedActor, BatchResult, StartMarker | None]] = []
        #: The actors that keep their marker, for a later transaction.
        self.not_run: list[StartMarker] = []

    def run_and_save(self, markers: Sequence[StartMarker], size: int) -> CommitResult:
        """Run and save the batches. `size` is the most turns of an actor that runs alone."""
        with buffering_turns(self.db) as buffer:
            for marker in markers:
                self._run_actor(marker, marker.turns if self.is_shared else size)
            # If a turn was slow, other workers would take the old markers for a crash.
            waiting = (self.locked.instances.get(marker.address) for marker in self.not_run)
            instances.renew_markers(self.db, [instance.id for instance in waiting if instance])
            # An actor is saved even if no turn has run, because the save removes the marker.
            if self.ended:
                save_batch(*(actor for actor, _, _ in self.ended))
        result = CommitResult()
        enqueued = WorkerBatchResult(
            ran_sql=self.locked.savepoints.were_used, enqueued_on=frozenset(buffer.channels)
        )
        for actor, batch, renewed in self.ended:
            result.batches[actor.address] = enqueued.with_batch(batch, renewed)
            if batch.attempts:
                result.attempts.append(batch.attempts)
                enqueued = WorkerBatchResult()
        return result

    def _run_actor(self, marker: StartMarker, size: int) -> None:
        """Run up to `size` of the actor's messages, or leave the actor for a later transaction."""
        locked, address = self.locked, marker.address
        instance, messages = locked.instances.get(address), locked.messages.get(address)
        if instance is None or address in locked.too_long:
            self.not_run.append(marker.alone())
            return
        if messages is None or self.limits.are_reached:
            self.not_run.append(marker)
            return
        size = min(size, _count_with_timeout(messages, locked.time_limit.seconds))
        if self.is_shared:
            size = min(size, sharing.count_that_may_share(messages, marker.isolated_by))
        actor = LockedActor(
            address,
            instance,
            self.recovery,
            savepoints=locked.savepoints,
            time_limit=locked.time_limit,
        )
        batch = run_batch(actor, messages, size, limits=self.limits)
        if self.is_shared and batch.progress is Progress.MORE and not batch.attempts:
            # The first message may not share a commit.
            self.not_run.append(marker.alone())
            return
        if batch.blocked_by:
            # That message waits for a retry. Hide those behind it from the polls of workers.
            MessageStore(self.db).park(batch.blocked_by)
        # After a failed commit, some messages must each run in a transaction of their own. Until
        # they have, `save_batch` leaves the present marker on the row, so it needs no renewal.
        renewed = None if self.recovery.count_to_run_alone else _renewed(marker, batch, messages)
        if renewed:
            actor.more_columns = instances.marker_columns(self.db, self.worker, renewed.turns)
        self.ended.append((actor, batch, renewed))


def _count_with_timeout(messages: list[MessageRow], seconds: float) -> int:
    """Count the leading messages that have this time-out. Only they can share a transaction."""
    checked_operations = set[str]()
    for index, message in enumerate(messages):
        if message.operation not in checked_operations:
            if turn_timeout(*message.work) != seconds:
                return index
            checked_operations.add(message.operation)
    return len(messages)


def _renewed(
    marker: StartMarker, batch: BatchResult, messages: list[MessageRow]
) -> StartMarker | None:
    """Return the marker for the next batch, or None if the worker is to release the actor.

    Normally a marker is for one batch. But a marker from `start_markers.queue_and_mark` cost a long
    wait behind other processes, which the worker should not repeat for each batch. It is renewed
    until the messages that sort below its `renew_below_sort_key` have run.
    """
    attempts = batch.attempts
    following = messages[len(attempts) :]
    can_go_on = attempts and attempts[-1].finished and following
    if can_go_on and following[0].sort_key < marker.renew_below_sort_key:
        return marker._replace(turns=batch_size.turns_to_mark(marker.address))
    return None
