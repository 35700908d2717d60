"""Runs one transaction of turns for a worker, on actors that have the worker's start marker.

A *turn* is one run of an operation, and a *batch* is the turns of one actor that commit together.
The marker is a note on the actor's row that this worker is about to run it: see
`mailbox.start_markers`. If the transaction has the batches of several actors, it is a *shared
commit*: see `mailbox.sharing`. Whatever goes wrong in a shared commit is not stored, and the actors
concerned run again, each in a transaction of its own.

Unlike a batch that a web process runs for a call, a worker's transaction has a time-out, which the
database and the worker's watchdog both enforce.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from django_actors.conf import settings
from django_actors.db import Busy, Database, Retrier
from django_actors.db.buffer import buffering_turns
from django_actors.db.turn_scope import Savepoints
from django_actors.identifiers import Address
from django_actors.mailbox import batch_size, sharing
from django_actors.mailbox.batch import (
    BatchResult,
    LockedActor,
    Progress,
    RollbackRecovery,
    TransactionLimits,
    run_batch,
    save_batch,
)
from django_actors.mailbox.start_markers import StartMarker, turn_timeout
from django_actors.mailbox.store import instances, pending
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import Attempt, InstanceRow, MessageRow
from django_actors.timing.backoff import Deadline

#: Called once the actor is locked, with the seconds that its turns may take. It sets a watchdog.
OnLock = Callable[[float], None]
#: The most messages that a shared commit reads, which is twice as many as it expects to run.
_MESSAGES_TO_SHARE = 2 * batch_size.MAX_TURNS


class MarkerLost(Exception):
    """The worker's start marker is gone: another worker replaced it, or the mailbox was emptied."""


class WorkerBatchResult(NamedTuple):
    """What a worker needs to know about a batch. A child process can pickle it."""

    progress: Progress = Progress.BUSY
    #: What keeps the next message from running, as a phrase for a log.
    held_up_by: str = ""
    #: Whether the batch stored any attempt.
    ran: bool = False
    #: Whether a turn of the transaction ran SQL, and so may have enqueued anything. In a shared
    #: commit, this and the next two fields are set only for the first batch that ran.
    ran_sql: bool = False
    #: What the transaction has enqueued besides: deliveries on these channels, and messages.
    enqueued_on: frozenset[str] = frozenset()
    sent_messages: bool = False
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
        enqueued = self.ran_sql, self.enqueued_on, self.sent_messages
        ended = last.retry_at, last.conflicted, renewed
        return WorkerBatchResult(batch.progress, batch.held_up_by, True, *enqueued, *ended)


@dataclass(slots=True)
class CommitResult:
    """What became of the actors of one transaction. An actor with no marker is in no field."""

    batches: dict[Address, WorkerBatchResult] = field(default_factory=dict)
    #: The attempts of each batch that has any.
    attempts: list[Sequence[Attempt]] = field(default_factory=list)
    #: The actors that are still marked, and must be run in a later transaction.
    not_run: list[StartMarker] = field(default_factory=list)


class LockedMailboxes(NamedTuple):
    """The marked actors that a transaction has locked."""

    instances: dict[Address, InstanceRow]
    #: The front of each mailbox. In a shared commit, a mailbox may be left unread.
    messages: dict[Address, list[MessageRow]]
    #: The unread mailboxes that are too long for a shared commit.
    too_long: set[Address]
    time_limit: Deadline
    savepoints: Savepoints


def run_marked_actors(
    recovery: RollbackRecovery, markers: Sequence[StartMarker], worker: str, on_lock: OnLock
) -> CommitResult:
    """Lock the marked actors, and commit a batch for each, which removes or renews its marker.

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
                db.connection.on_commit(lambda: committed_at.append(time.monotonic()))
                result = _run_and_save(recovery, markers, worker, locked, size)
            turns = sum(map(len, result.attempts))
            for attempts in result.attempts:
                sharing.record_batch(attempts, (time.monotonic() - committed_at[0]) / turns)
            return result
        if is_shared:
            return CommitResult(not_run=[marker.alone() for marker in markers])


def _run_and_save(
    recovery: RollbackRecovery,
    markers: Sequence[StartMarker],
    worker: str,
    locked: LockedMailboxes,
    size: int,
) -> CommitResult:
    """Run and save the batches. `size` is the most turns of an actor that runs alone."""
    db, is_shared = recovery.retrier.db, len(markers) > 1
    result, actors, batches = CommitResult(), [], {}
    savepoints, limits = locked.savepoints, TransactionLimits(db)
    with buffering_turns(db) as buffer:
        for marker in markers:
            address = marker.address
            instance, messages = locked.instances.get(address), locked.messages.get(address)
            if instance is None or address in locked.too_long:
                result.not_run.append(marker.alone())
                continue
            if messages is None or limits.are_reached:
                result.not_run.append(marker)
                continue
            if is_shared:
                size = min(marker.turns, sharing.count_that_may_share(messages, marker.isolated_by))
            size = min(size, _count_with_timeout(messages, locked.time_limit.seconds))
            actor = LockedActor(
                address, instance, recovery, savepoints=savepoints, time_limit=locked.time_limit
            )
            batch = run_batch(actor, messages, size, limits=limits)
            if is_shared and batch.progress is Progress.MORE and not batch.attempts:
                result.not_run.append(marker.alone())
                continue
            if batch.blocked_by:
                # That message waits for a retry. Hide those behind it from the polls of workers.
                MessageStore(db).park(batch.blocked_by)
            # After a failed commit, some messages must each run in a transaction of their own.
            # Until they have, `save_batch` leaves the present marker on the row, so it needs no
            # renewal.
            renewed = None if recovery.count_to_run_alone else _renewed(marker, batch, messages)
            if renewed:
                actor.more_columns = instances.marker_columns(db, worker, renewed.turns)
            # The actor is saved even if no turn has run, because the save removes the marker.
            actors.append(actor)
            batches[address] = batch, renewed
        # If a turn was slow, other workers would take the old markers for a crash.
        waiting = (locked.instances.get(marker.address) for marker in result.not_run)
        instances.renew_markers(db, [instance.id for instance in waiting if instance])
        if actors:
            save_batch(*actors)
    common = WorkerBatchResult(
        ran_sql=savepoints.were_used,
        enqueued_on=frozenset(buffer.channels),
        sent_messages=buffer.has_had_message,
    )
    for address, (batch, renewed) in batches.items():
        result.batches[address] = common.with_batch(batch, renewed)
        if batch.attempts:
            common = WorkerBatchResult()
    result.attempts = [actor.attempts for actor in actors if actor.attempts]
    return result


@contextmanager
def lock_marked_actors(
    retrier: Retrier,
    addresses: Sequence[Address],
    worker: str,
    limit: int,
    on_lock: OnLock,
    *,
    expects_sql: bool = False,
) -> Iterator[LockedMailboxes]:
    """Open a transaction that has locked actors which have this worker's start marker.

    Up to `limit` messages are read, and the first of them decides the time-out. Of several actors,
    any that cannot be locked is left out. With `expects_sql`, the first turn's savepoint is made in
    the same round trip.
    """
    db = retrier.db
    locks = instances.lock_existing_statements(db, addresses)
    read = pending.MailboxRead(db, addresses, limit)
    # Whether a savepoint can travel with other statements is known only once there is a connection.
    db.connection.ensure_connection()
    savepoints = Savepoints(db, lazy=True, is_shared=len(addresses) > 1)
    spare = savepoints.spare_statements() if expects_sql else []
    with db.transaction(retrier.remaining, *locks, *read.statements, *spare) as results:
        locked = instances.by_actor(results[: len(locks)])
        marked = {address: row for address, row in locked.items() if row.started_by == worker}
        if len(addresses) == 1 and not marked:
            if not locked and instances.marked_by(db, addresses[0]) == worker:
                raise Busy(f"{addresses[0]} is locked by other work.")
            raise MarkerLost
        mailboxes = read.messages(results[len(locks) : len(results) - len(spare)])
        if len(addresses) > 1:
            marked = _with_free_messages(db, marked, mailboxes)
        first = next((messages[0] for messages in mailboxes.values() if messages), None)
        seconds = turn_timeout(first) if first else settings.TURN_TIMEOUT
        if seconds != settings.TURN_TIMEOUT:
            # A rollback to the spare savepoint would undo the new time-out.
            savepoints.discard_spare()
            db.set_idle_timeout(seconds)
        time_limit = Deadline(seconds)
        on_lock(seconds)
        yield LockedMailboxes(marked, mailboxes, read.too_long, time_limit, savepoints)


def _with_free_messages(
    db: Database, actors: dict[Address, InstanceRow], mailboxes: dict[Address, list[MessageRow]]
) -> dict[Address, InstanceRow]:
    """Lock the actors' messages, and return the actors whose messages could all be locked.

    An erasure in a project's open transaction may have locked a message. A shared commit must not
    wait for that transaction when it stores the message's outcome.
    """
    ids = {address: {m.id for m in mailboxes.get(address, ())} for address in actors}
    free = pending.lock_if_free(db, [id_ for each in ids.values() for id_ in each])
    return {address: row for address, row in actors.items() if ids[address] <= free}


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
