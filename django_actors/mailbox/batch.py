"""Runs turns on a locked actor. `mailbox.saving` then stores the results, in the same transaction.

A *turn* is one run of an operation, and a *batch* is the turns of one actor that commit together.
Batches are run by workers, by `testing.drain`, and by any process that needs a result now: a *call*
sends a message and runs it at once, and a *wait* runs the mailbox up to a stored message. Each
locks the actor in its own way, and then does the same:

    recovery = RollbackRecovery(retrier)
    while True:
        with recovery.catching_rollback(), <a transaction that locks the actor> as instance:
            actor = LockedActor(address, instance, recovery)
            result = run_batch(actor, messages, size)
            save_batch(actor)
            return result

A turn that raises is undone by a savepoint, and the batch stores the error. The loop is for errors
that roll back the whole transaction, such as a deadlock or a failed COMMIT.
"""

import enum
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from uuid import UUID

from django.db import Error

from django_actors import tenants
from django_actors.db import Database, Retrier
from django_actors.db.statements import Columns
from django_actors.db.turn_scope import NeedsOwnTransaction, Savepoints
from django_actors.exceptions import Unauthorized
from django_actors.identifiers import Address
from django_actors.mailbox import (
    batch_size,
    outcomes,
    ownership,
    sharing,
)
from django_actors.mailbox.state import State
from django_actors.mailbox.store import pending
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import Attempt, InstanceRow, MessageRow
from django_actors.mailbox.turn import PreparedTurn, TransactionLost
from django_actors.registry import Unrunnable
from django_actors.timing import clock
from django_actors.timing.backoff import Deadline

#: A batch takes no further turn once its arguments and results add up to this size.
MAX_BATCH_BYTES = 1024 * 1024
#: PostgreSQL slows down for everyone once a transaction has more than 64 savepoints that wrote.
MAX_BATCH_SAVEPOINTS = 50


class Progress(enum.Enum):
    """Why a batch stopped."""

    EMPTY = "every message that was read has finished"
    MORE = "the batch is full, and there is more to run"
    BLOCKED = "the next message has failed, and waits to be tried again"
    SUSPECT = "the next message is suspected of crashing a worker"
    UNRUNNABLE = "this process lacks the code for the next message"
    OWN_UNRUNNABLE = "this process lacks the code for the caller's own message"
    BUSY = "the actor could not be locked"


@dataclass(frozen=True, slots=True)
class BatchResult:
    """The turns that one transaction ran, and why it ran no more."""

    progress: Progress = Progress.BUSY
    attempts: Sequence[Attempt] = ()
    #: What keeps the next message from running, as a phrase for an error or a log.
    held_up_by: str = ""
    #: The message that blocks the mailbox, if an earlier batch stored its failure.
    blocked_by: MessageRow | None = None

    @property
    def can_continue(self) -> bool:
        """Whether another batch can follow without a pause."""
        return self.progress in (Progress.MORE, Progress.EMPTY)


class TurnTimedOut(Exception):
    """A worker's transaction has outlasted the turns' time-out, and must not commit."""

    def __init__(self, message: MessageRow, seconds: float) -> None:
        super().__init__(f"{message.address}.{message.operation} ({message.request_id})")
        self.address, self.seconds = message.address, seconds


class RollbackRecovery:
    """Finds the message that made a whole transaction roll back, so that its failure is stored.

    A rollback also undoes any record of its cause, so the cause is kept here for the next
    transaction. If several turns had run, their messages run again, one in each transaction. If one
    turn had run, the next transaction stores a failed attempt for it, and does not run it.
    """

    def __init__(self, retrier: Retrier) -> None:
        self.retrier = retrier
        #: How many more messages must each have a transaction to themselves.
        self.count_to_run_alone = 0
        #: A failed attempt to store when its message comes up, in place of running a turn.
        self.attempt_to_store: Attempt | None = None
        #: The messages that the open transaction has started, each with its turn if it has one.
        self.started: list[tuple[MessageRow, PreparedTurn | None]] = []

    def batch_size(self, address: Address, limit: int = batch_size.MAX_TURNS) -> int:
        """Return the most turns that the next batch may hold."""
        return 1 if self.count_to_run_alone else min(limit, batch_size.turns_to_read(address))

    @contextmanager
    def catching_rollback(self) -> Iterator[None]:
        """Wrap one transaction. If a turn caused its rollback, note that and raise nothing."""
        retrier, db = self.retrier, self.retrier.db
        self.started = []
        try:
            yield
        except TransactionLost as lost:
            if not retrier.recover(lost.error):
                raise lost.error from lost.error.__cause__
            self._note_rollback(lost.error, is_transient=True)
        except Error as error:
            # On SQLite, readers can make a COMMIT time out, which is no fault of the turn.
            is_held_up_by_readers = db.has_single_writer and db.is_lock_failure(error)
            if not self.started or retrier.in_callers_transaction or is_held_up_by_readers:
                raise
            self._note_rollback(error, is_transient=retrier.recover(error))

    def _note_rollback(self, error: BaseException, *, is_transient: bool) -> None:
        if len(self.started) > 1:
            self.count_to_run_alone = len(self.started)
        elif self.attempt_to_store:
            # The transaction that only had to store a failure has failed too.
            self.attempt_to_store = None
            raise error
        else:
            [(message, turn)] = self.started
            error = turn.secrets.masked_error(error) if turn else error
            make_attempt = outcomes.conflicted if is_transient else outcomes.failed
            self.attempt_to_store = make_attempt(self.retrier.db, message, error)

    def attempt_for(self, message: MessageRow) -> Attempt | None:
        """Return `attempt_to_store`, unless it is for another message or is already out of date."""
        attempt = self.attempt_to_store
        if attempt and _run_identity(attempt.message) == _run_identity(message):
            attempt.message = message
        else:
            self.attempt_to_store = None
        return self.attempt_to_store


def _run_identity(message: MessageRow) -> tuple[UUID, int, int]:
    """Return values that change each time that any process stores an attempt of the message."""
    return message.request_id, message.attempts, message.conflicts


class LockedActor:
    """An actor whose row the open transaction has locked, and the turns that have run so far."""

    def __init__(
        self,
        address: Address,
        instance: InstanceRow,
        recovery: RollbackRecovery,
        *,
        savepoints: Savepoints | None = None,
        own_request_id: UUID | None = None,
        time_limit: Deadline | None = None,
    ) -> None:
        self.db = recovery.retrier.db
        self.address, self.instance, self.recovery = address, instance, recovery
        self.savepoints = savepoints or Savepoints(self.db, lazy=True)
        #: The message that this thread's caller has sent. Only its turn sees the caller's context
        #: variables.
        self.own_request_id = own_request_id
        #: A worker's limit on the whole transaction.
        self.time_limit = time_limit
        self.state = State.of(address, instance)
        self.attempts: list[Attempt] = []
        #: Further columns of the actor's row, for `saving.save_batch` to set.
        self.more_columns: Columns = {}


class TransactionLimits:
    """Tells when a transaction has run enough turns, whichever actors they belong to."""

    def __init__(self, db: Database) -> None:
        self._connection, self._bytes = db.connection, 0
        self._began = time.monotonic()
        # Django counts the savepoints of a connection in `savepoint_state`.
        self._last_savepoint = db.connection.savepoint_state + MAX_BATCH_SAVEPOINTS
        #: Whether the transaction may start no further turn.
        self.are_reached = False

    def count(self, actor: LockedActor, attempt: Attempt | None) -> None:
        """Count a turn that has just ended. A turn that was stopped has no attempt."""
        if attempt:
            self._bytes += len(attempt.message.arguments) + len(attempt.result or "")
        self.are_reached = (
            self._bytes > MAX_BATCH_BYTES
            or self._connection.savepoint_state >= self._last_savepoint
            or time.monotonic() - self._began > batch_size.max_seconds(actor.state.setup_seconds)
            # A batch on a large state may be long, and must still end well within its time-out.
            or bool(actor.time_limit and actor.time_limit.remaining < actor.time_limit.seconds / 2)
        )


def _is_not_suspect(message: MessageRow) -> bool:
    return not message.is_suspect


def run_batch(
    actor: LockedActor,
    messages: list[MessageRow],
    size: int,
    *,
    stop_after: UUID | None = None,
    may_run: Callable[[MessageRow], bool] = _is_not_suspect,
    limits: TransactionLimits | None = None,
) -> BatchResult:
    """Run up to `size` of the messages, which are the front of the actor's mailbox.

    Pass one message more than `size` if there is one, so that the result can say whether the
    mailbox is empty. The batch ends early after the message whose request id is `stop_after`.
    Pass `limits` if the transaction has the batches of several actors.
    """
    attempts, recovery, began = actor.attempts, actor.recovery, time.monotonic()
    limits = limits or TransactionLimits(actor.db)
    progress, held_up_by = _run_turns(actor, messages[:size], stop_after, may_run, limits)
    seconds = time.monotonic() - began
    if attempts and attempts[-1].changed_reminders:
        # The last turn may have deleted some of the messages that were passed in.
        messages = pending.first_messages(actor.db, actor.address, len(attempts) + 1)
    ran = {attempt.message.id for attempt in attempts}
    remaining, blocked_by = [message for message in messages if message.id not in ran], None
    if attempts and not attempts[-1].finished:
        progress = Progress.BLOCKED
    elif not remaining:
        progress = Progress.EMPTY
    elif progress is Progress.BLOCKED:
        blocked_by = remaining[0]
    elif attempts:
        # While a failed message waits for its retry, a worker *parks* those behind it, so that
        # polls skip them. The next message may be one of those, and must be visible again.
        MessageStore(actor.db).unpark_head(remaining)
    if attempts:
        batch_size.record(
            actor.address,
            seconds / len(attempts),
            has_more=bool(remaining),
            turns=len(attempts),
            setup_seconds=actor.state.setup_seconds,
        )
    if recovery.count_to_run_alone:
        recovery.count_to_run_alone = (
            recovery.count_to_run_alone - 1 if progress is Progress.MORE else 0
        )
    return BatchResult(progress, attempts, held_up_by, blocked_by)


def _run_turns(
    actor: LockedActor,
    messages: list[MessageRow],
    stop_after: UUID | None,
    may_run: Callable[[MessageRow], bool],
    limits: TransactionLimits,
) -> tuple[Progress, str]:
    """Run the messages until one cannot run or the batch is full. Return why, as code and words."""
    for message in messages:
        if message.carried.isolated_by != messages[0].carried.isolated_by:
            # `isolated_by` identifies the sender's tenant. Two tenants never share a commit.
            break
        if message.due_at and message.due_at > clock.now(actor.db):
            return Progress.BLOCKED, f"{message.operation} failed, and waits to be tried again"
        if not may_run(message):
            return Progress.SUSPECT, f"{message.operation} may have crashed, and needs a worker"
        try:
            attempt = run_turn(actor, message)
        except Unrunnable as lacking:
            return Progress.UNRUNNABLE, f"in this process, {lacking}"
        except NeedsOwnTransaction:
            sharing.record_refusal(message)
            limits.count(actor, None)
            break
        limits.count(actor, attempt)
        if (
            not attempt.finished
            or (stop_after and message.request_id == stop_after)
            # A reminder is a scheduled message. Later turns look reminders up in the database, so
            # the batch is saved once a reminder has run, or has been deleted from the mailbox.
            or attempt.changed_reminders
            or message.reminder is not None
            or limits.are_reached
        ):
            break
    return Progress.MORE, ""


def run_turn(actor: LockedActor, message: MessageRow) -> Attempt:
    """Run one message, and add its attempt to the batch.

    Raises `Unrunnable`, with nothing changed, if this process lacks the code or an encryption key.
    """
    began = time.monotonic()
    try:
        attempt = _attempt(actor, message)
        attempt.seconds = time.monotonic() - began
        # A rollback to a savepoint from before this turn would undo what the turn has enqueued.
        actor.savepoints.discard_spare()
        # A message's `reply_to` names an actor's operation, which is sent a *report* of the
        # outcome. The report is enqueued now, so that it comes before anything that later turns
        # send.
        outcomes.enqueue_owed_report(actor.db, attempt)
    finally:
        if actor.time_limit and not actor.time_limit.remaining:
            raise TurnTimedOut(message, actor.time_limit.seconds)
    actor.attempts.append(attempt)
    return attempt


def _attempt(actor: LockedActor, message: MessageRow) -> Attempt:
    db, started = actor.db, actor.recovery.started
    if attempt := actor.recovery.attempt_for(message):
        started.append((message, None))
        return attempt
    turn = PreparedTurn(actor.savepoints, message, actor.state, earlier_turns=len(actor.attempts))
    if turn.operation.is_query and db.buffer:
        # A turn's first statement inserts what earlier turns have enqueued, but a query, which is
        # a read-only method, may not write.
        db.buffer.write()
    started.append((message, None))
    try:
        ownership.assign(db, actor.address, tenants.of_carried(message.carried), actor.instance)
    except Unauthorized as refusal:
        return outcomes.failed(db, message, refusal, final=True)
    started[-1] = message, turn
    try:
        attempt = turn.run(is_callers_own=message.request_id == actor.own_request_id)
    except Unrunnable:
        started.pop()
        raise
    attempt.used_connection = actor.savepoints.turn_used_connection
    if attempt.used_connection and actor.savepoints.is_shared:
        # The turn was stopped before its first statement, and has not failed.
        raise NeedsOwnTransaction
    return attempt
