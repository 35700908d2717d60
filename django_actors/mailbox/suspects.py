"""Reruns a *suspect*: a message that may have been running when a worker died or hung.

`mailbox.start_markers` flags the suspects. The worker calls `rerun_suspect` in a child process that
runs nothing else, so that a further crash can only be that message's fault.

A crash would roll back any count that the turn wrote. So the message's crash count is increased
and committed before the rerun, and the turn's own commit clears the count.

The count also stays increased if something else kills the worker, and its child with it. So only a
worker that *saw the failure*, because its child died or hung on this actor, ends the message as
dead after `MAX_CRASHES`. Any other worker waits for the much higher `MAX_UNSEEN_CRASHES`.
"""

import time
from contextlib import suppress
from typing import NamedTuple

from django_actors.db import Busy, Database
from django_actors.exceptions import ActorBusy
from django_actors.identifiers import Address
from django_actors.mailbox import outcomes
from django_actors.mailbox.batch import (
    LockedActor,
    Progress,
    RollbackRecovery,
    TurnTimedOut,
    run_batch,
    save_batch,
)
from django_actors.mailbox.start_markers import (
    LOCK_WAIT,
    STALE_AFTER,
    TAKE_ANY_MARKER,
    mark_actors,
)
from django_actors.mailbox.store import pending
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import MessageRow
from django_actors.mailbox.worker_batch import (
    MarkerLost,
    OnLock,
    WorkerBatchResult,
    lock_marked_actor,
)
from django_actors.timing.backoff import Deadline

MAX_CRASHES = 3
#: The limit if no worker sees the failure, as when the suspect takes its whole machine down.
MAX_UNSEEN_CRASHES = 12
#: Seconds for which other workers leave a suspect that has reached `MAX_CRASHES` to the worker that
#: saw it fail. A hung child loses its database lock a little before its worker learns of the hang.
_GRACE_SECONDS = 2.0
#: The suspect is read with the message after it, to learn whether that is a suspect too.
_MESSAGES_TO_READ = 2


class WorkerCrashed(Exception):
    """The stored error of a message that kept killing or hanging its process."""


class CrashCount(NamedTuple):
    """A crash count that was increased before a rerun."""

    message_id: int
    #: The count after the increase.
    crashes: int


class RerunResult(NamedTuple):
    batch: WorkerBatchResult = WorkerBatchResult()
    #: Set if the count was increased, but the message then did not run. See `undo_crash_count`.
    count_to_undo: CrashCount | None = None
    timed_out: bool = False


def rerun_suspect(
    db: Database, address: Address, worker: str, on_lock: OnLock, *, saw_failure: bool
) -> RerunResult:
    """Run the actor's first message, if it is a suspect.

    If nothing ran, the worker's start marker may still be on the actor.
    """
    count: CrashCount | None = None
    batch, time_limit = WorkerBatchResult(), Deadline(0)
    max_crashes = MAX_CRASHES if saw_failure else MAX_UNSEEN_CRASHES

    def start_clock(seconds: float) -> None:
        nonlocal time_limit
        time_limit = Deadline(seconds)
        on_lock(seconds)

    def count_crash() -> None:
        nonlocal count
        locking = lock_marked_actor(retrier, address, worker, _MESSAGES_TO_READ, start_clock)
        with locking as (_, messages, _):
            if messages and (crashes := messages[0].crashes) is not None:
                # A try that lost its connection may have committed, and must not count twice.
                if count is None or count.message_id != messages[0].id:
                    count = CrashCount(messages[0].id, crashes + 1)
                MessageStore(db).set_crash_count(*count)

    with suppress(MarkerLost, TurnTimedOut, ActorBusy), db.retrier().ignoring_transient_errors():
        if _mark(db, address, worker, saw_failure=saw_failure):
            retrier = db.retrier(LOCK_WAIT)
            retrier.run(count_crash)
            if count:
                suspect = _Suspect(address, count.message_id, max_crashes)
                recovery = RollbackRecovery(retrier)
                batch = retrier.run(lambda: _run_alone(recovery, suspect, worker, start_clock))
    if batch.ran:
        return RerunResult(batch)
    if count and not time_limit.remaining:
        return RerunResult(batch, timed_out=True)
    return RerunResult(batch, count)


def undo_crash_count(db: Database, count: CrashCount) -> None:
    """Undo the increase that was made for a rerun, which then neither crashed nor committed."""
    db.retrying(lambda: MessageStore(db).undo_crash_count(*count))


def _mark(db: Database, address: Address, worker: str, *, saw_failure: bool) -> bool:
    """Put this worker's start marker on the actor, and return whether that worked."""

    def mark(stale_after: float, *, retry_if_locked: bool = False) -> bool:
        result = mark_actors(db, [address], worker, stale_after)
        if retry_if_locked and result.contended:
            raise Busy(f"{address} is locked by other work.")
        return bool(result.markers)

    first = db.retrier(LOCK_WAIT).run(lambda: pending.first_messages(db, address, 1))
    is_at_limit = any(MAX_CRASHES <= (head.crashes or 0) < MAX_UNSEEN_CRASHES for head in first)
    if is_at_limit and saw_failure:
        # Any other worker that has marked the actor is in the sleep below, waiting for this one.
        return db.retrier(_GRACE_SECONDS).run(lambda: mark(TAKE_ANY_MARKER, retry_if_locked=True))
    is_marked = db.retrier(LOCK_WAIT).run(lambda: mark(STALE_AFTER))
    if not (is_marked and is_at_limit):
        return is_marked
    # The grace period starts only now. Another worker's child may have kept the actor locked until
    # this worker could mark it, and that worker must get time to notice its child's failure.
    time.sleep(_GRACE_SECONDS)
    return db.retrier(LOCK_WAIT).run(lambda: mark(TAKE_ANY_MARKER))


class _Suspect(NamedTuple):
    address: Address
    message_id: int
    #: With a higher crash count, the message ends as dead and does not run.
    max_crashes: int

    def matches(self, message: MessageRow) -> bool:
        return message.id == self.message_id


def _run_alone(
    recovery: RollbackRecovery, suspect: _Suspect, worker: str, on_lock: OnLock
) -> WorkerBatchResult:
    """Commit a batch that holds only the suspect. Progress is `SUSPECT` if another one follows."""
    retrier, address = recovery.retrier, suspect.address
    while True:
        with (
            recovery.catching_rollback(),
            lock_marked_actor(retrier, address, worker, _MESSAGES_TO_READ, on_lock) as locked,
        ):
            instance, messages, time_limit = locked
            actor = LockedActor(address, instance, recovery, time_limit=time_limit)
            if messages and (crashes := messages[0].crashes or 0) > suspect.max_crashes:
                error = WorkerCrashed(
                    f"A process died, or hung for the turn's time-out, {crashes - 1} times "
                    "while it was trying this message."
                )
                recovery.attempt_to_store = outcomes.failed(
                    retrier.db, messages[0], error, final=True
                )
            batch = run_batch(actor, messages, 1, may_run=suspect.matches)
            if batch.blocked_by:
                MessageStore(retrier.db).park(batch.blocked_by)
            save_batch(actor)
            result = WorkerBatchResult.of(batch, ran_sql=actor.savepoints.were_used)
            if batch.progress is Progress.MORE and messages[-1].is_suspect:
                return result._replace(progress=Progress.SUSPECT)
            return result
