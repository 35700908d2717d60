"""Runs one batch of turns for a worker, on an actor that has the worker's start marker.

A *batch* is the turns, or runs of operations, that share one transaction. The marker is a note on
the actor's row that this worker is about to run it: see `mailbox.start_markers`.

Unlike a batch that a web process runs for a call, a worker's batch has a time-out, which the
database and the worker's watchdog both enforce.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple

from django_actors.conf import settings
from django_actors.db import Busy, Retrier
from django_actors.identifiers import Address
from django_actors.mailbox import batch_size
from django_actors.mailbox.batch import (
    BatchResult,
    LockedActor,
    Progress,
    RollbackRecovery,
    run_batch,
    save_batch,
)
from django_actors.mailbox.start_markers import StartMarker, turn_timeout
from django_actors.mailbox.store import instances, pending
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import InstanceRow, MessageRow
from django_actors.timing.backoff import Deadline

#: Called once the actor is locked, with the seconds that its turns may take. It sets a watchdog.
OnLock = Callable[[float], None]


class MarkerLost(Exception):
    """The worker's start marker is gone: another worker replaced it, or the mailbox was emptied."""


class WorkerBatchResult(NamedTuple):
    """What a worker needs to know about a batch. A child process can pickle it."""

    progress: Progress = Progress.BUSY
    #: What keeps the next message from running, as a phrase for a log.
    held_up_by: str = ""
    #: Whether the batch stored any attempt.
    ran: bool = False
    #: Whether a turn ran SQL of its own, and so may have enqueued a delivery.
    ran_sql: bool = False
    #: If the last turn failed: when it runs again, and whether a deadlock or the like was the
    #: cause.
    retry_at: datetime | None = None
    conflicted: bool = False
    #: The new start marker, if the batch left the actor marked for another batch.
    renewed: StartMarker | None = None

    @classmethod
    def of(cls, batch: BatchResult, *, ran_sql: bool) -> "WorkerBatchResult":
        result = cls(batch.progress, batch.held_up_by, bool(batch.attempts), ran_sql)
        if not batch.attempts:
            return result
        last = batch.attempts[-1]
        return result._replace(retry_at=last.retry_at, conflicted=last.conflicted)


def run_marked_batch(
    recovery: RollbackRecovery, marker: StartMarker, worker: str, on_lock: OnLock
) -> WorkerBatchResult:
    """Lock the marked actor, and commit one batch, which also removes or renews the marker.

    Raises `Busy` or `MarkerLost` if the actor cannot be locked, and `TurnTimedOut` if the batch
    takes too long. In the last case the marker stays, as it would after a crash.
    """
    retrier, db, address = recovery.retrier, recovery.retrier.db, marker.address
    while True:
        size = recovery.batch_size(address, marker.turns)
        with (
            recovery.catching_rollback(),
            lock_marked_actor(retrier, address, worker, size + 1, on_lock) as locked,
        ):
            instance, messages, time_limit = locked
            actor = LockedActor(address, instance, recovery, time_limit=time_limit)
            size = min(size, _count_with_timeout(messages, time_limit.seconds))
            batch = run_batch(actor, messages, size)
            if batch.blocked_by:
                # That message waits for a retry. Hide those behind it from the polls of workers.
                MessageStore(db).park(batch.blocked_by)
            # After a failed commit, some messages must each run in a transaction of their own.
            # Until they have, `save_batch` leaves the present marker on the row, so it needs no
            # renewal.
            renewed = None if recovery.count_to_run_alone else _renewed(marker, batch, messages)
            # The batch is saved even if no turn has run, because the save is what removes the
            # marker.
            save_batch(actor, renewed and instances.marker_columns(db, worker, renewed.turns))
            result = WorkerBatchResult.of(batch, ran_sql=actor.savepoints.were_used)
            return result._replace(renewed=renewed)


@contextmanager
def lock_marked_actor(
    retrier: Retrier, address: Address, worker: str, limit: int, on_lock: OnLock
) -> Iterator[tuple[InstanceRow, list[MessageRow], Deadline]]:
    """Open a transaction that has locked an actor which has this worker's start marker.

    The block receives the actor's row, up to `limit` messages, and the first message's time-out.
    """
    db = retrier.db
    statements = (
        instances.lock_existing_statement(db, address),
        pending.page_statement(db, address, limit),
    )
    with db.transaction(retrier.remaining, *statements) as (locked, page):
        if not locked and instances.marked_by(db, address) == worker:
            raise Busy(f"{address} is locked by other work.")
        if not locked or (instance := InstanceRow(*locked[0])).started_by != worker:
            raise MarkerLost
        messages = pending.in_order(db, address, page, limit)
        seconds = turn_timeout(messages[0]) if messages else settings.TURN_TIMEOUT
        if seconds != settings.TURN_TIMEOUT:
            db.set_idle_timeout(seconds)
        time_limit = Deadline(seconds)
        on_lock(seconds)
        yield instance, messages, time_limit


def _count_with_timeout(messages: list[MessageRow], seconds: float) -> int:
    """Count the leading messages that have this time-out. Only they can share a transaction."""
    checked_operations = set[str]()
    for index, message in enumerate(messages):
        if message.operation not in checked_operations:
            if turn_timeout(message) != seconds:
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
