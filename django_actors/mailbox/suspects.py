"""Reruns a *suspect*: a message that may have been running when a worker died or hung.

A worker commits a *start marker* on an actor before it runs the actor's messages, and a marker that
is left behind makes them suspects (see `mailbox.start_markers`). The worker calls `rerun_suspect`
in a child process that runs nothing else, so that a further crash can only be that message's fault.

A crash would roll back any count that was written while the message ran. So the message's crash
count is increased and committed before the rerun, and the rerun's own commit clears the count.

The count also stays increased if something else kills the worker, and its child with it. So only a
worker that *saw the failure*, because its child died or hung on this actor, ends the message as
dead after `MAX_CRASHES`. Any other worker waits for the much higher `MAX_UNSEEN_CRASHES`.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from django_actors.db import Busy, Database, Retrier
from django_actors.exceptions import ActorBusy
from django_actors.identifiers import Address
from django_actors.mailbox import outcomes
from django_actors.mailbox.batch import (
    LockedActor,
    Progress,
    RollbackRecovery,
    TurnTimedOut,
    run_batch,
)
from django_actors.mailbox.saving import save_batch
from django_actors.mailbox.start_markers import (
    LOCK_WAIT,
    STALE_AFTER,
    TAKE_ANY_MARKER,
    mark_actors,
)
from django_actors.mailbox.store import pending
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import InstanceRow, MessageRow
from django_actors.mailbox.worker_batch import WorkerBatchResult
from django_actors.mailbox.worker_lock import MarkerLost, OnLock, lock_marked_actors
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
    #: The rerun outlasted its time-out. That counts as a crash, so the increase stays.
    timed_out: bool = False


@dataclass(slots=True)
class _Rerun:
    """One rerun's progress, which is still needed after an error has cut the rerun short."""

    address: Address
    worker: str
    on_lock: OnLock
    #: The increased crash count, once a transaction has tried to store it.
    count: CrashCount | None = None
    #: The time-out of the last transaction that locked the actor.
    time_limit: Deadline = field(default_factory=partial(Deadline, 0))

    @contextmanager
    def lock(self, retrier: Retrier) -> Iterator[tuple[InstanceRow, list[MessageRow], Deadline]]:
        """Open a transaction that has locked the actor, as `lock_marked_actors` does."""
        address = self.address
        with lock_marked_actors(
            retrier, [address], self.worker, _MESSAGES_TO_READ, self.on_lock
        ) as locked:
            self.time_limit = locked.time_limit
            yield locked.instances[address], locked.messages[address], locked.time_limit

    def has_counted(self, message: MessageRow) -> bool:
        return self.count is not None and self.count.message_id == message.id


def rerun_suspect(
    db: Database, address: Address, worker: str, on_lock: OnLock, *, saw_failure: bool
) -> RerunResult:
    """Run the actor's first message, if it is a suspect.

    If nothing ran, the worker's start marker may still be on the actor, and the worker must remove
    it.
    """
    rerun, batch = _Rerun(address, worker, on_lock), WorkerBatchResult()
    max_crashes = MAX_CRASHES if saw_failure else MAX_UNSEEN_CRASHES
    with suppress(MarkerLost, TurnTimedOut, ActorBusy), db.retrier().ignoring_transient_errors():
        if _mark(db, address, worker, saw_failure=saw_failure):
            retrier = db.retrier(LOCK_WAIT)
            retrier.run(partial(_count_crash, retrier, rerun))
            if rerun.count:
                recovery = RollbackRecovery(retrier)
                batch = retrier.run(partial(_run_alone, recovery, rerun, max_crashes))
    if batch.ran:
        return RerunResult(batch)
    if rerun.count and not rerun.time_limit.remaining:
        return RerunResult(batch, timed_out=True)
    return RerunResult(batch, rerun.count)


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


def _count_crash(retrier: Retrier, rerun: _Rerun) -> None:
    """Commit an increase of the first message's crash count, if that message is a suspect."""
    with rerun.lock(retrier) as (_, messages, _):
        if messages and (crashes := messages[0].crashes) is not None:
            # A try that lost its connection may have committed, and must not count twice.
            if rerun.count is None or not rerun.has_counted(messages[0]):
                rerun.count = CrashCount(messages[0].id, crashes + 1)
            MessageStore(retrier.db).set_crash_count(*rerun.count)


def _run_alone(recovery: RollbackRecovery, rerun: _Rerun, max_crashes: int) -> WorkerBatchResult:
    """Run only the suspect, and commit. Progress is `SUSPECT` if the next message is one too."""
    retrier, address = recovery.retrier, rerun.address
    while True:
        with (
            recovery.catching_rollback(),
            rerun.lock(retrier) as locked,
        ):
            instance, messages, time_limit = locked
            actor = LockedActor(address, instance, recovery, time_limit=time_limit)
            if messages and (crashes := messages[0].crashes or 0) > max_crashes:
                # The batch stores this failed attempt in place of running the message.
                error = WorkerCrashed(
                    f"A process died, or hung for the turn's time-out, {crashes - 1} times "
                    "while it was trying this message."
                )
                recovery.attempt_to_store = outcomes.failed(
                    retrier.db, messages[0], error, final=True
                )
            batch = run_batch(actor, messages, 1, may_run=rerun.has_counted)
            if batch.blocked_by:
                MessageStore(retrier.db).park(batch.blocked_by)
            save_batch(actor)
            result = WorkerBatchResult(ran_sql=actor.savepoints.were_used).with_batch(batch)
            if batch.progress is Progress.MORE and messages[-1].is_suspect:
                return result._replace(progress=Progress.SUSPECT)
            return result
