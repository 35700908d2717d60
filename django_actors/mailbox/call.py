"""Runs a call, such as `Cart.ref("c1").add(item)`, in the caller's own process.

The caller locks the actor, runs any messages that were sent earlier, and then runs its own message.
Each run is a *turn*, and the turns that share a transaction are a *batch*. No worker takes part.
The call's message is inserted only together with its outcome, so no other process can run it
meanwhile. If the time-out passes first, the message is stored as pending, and whoever locks the
actor next runs it.

Inside the caller's own transaction, nothing commits before that transaction does. A call cannot be
left for later there, so it raises `ActorBusy` instead.

The `Retrier` has the call's time-out, and recovers from deadlocks and lost connections. It is
*in doubt* after a lost connection, when an earlier try may have committed.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple
from uuid import UUID

from django.db import Error

from django_actors import tenants
from django_actors.db import Busy, Database, Retrier
from django_actors.db.turn_scope import Savepoints
from django_actors.exceptions import ActorBusy, MessageGone
from django_actors.mailbox import batch_size, enqueue, outcomes, ownership, wait_lock
from django_actors.mailbox.batch import (
    BatchResult,
    LockedActor,
    Progress,
    RollbackRecovery,
    run_batch,
    run_turn,
)
from django_actors.mailbox.earlier_messages import EarlierMessages, LeftForWorker
from django_actors.mailbox.idempotency import find_original, is_key_known_unused
from django_actors.mailbox.saving import save_batch, save_or_roll_back
from django_actors.mailbox.state import State
from django_actors.mailbox.store import instances, pending
from django_actors.mailbox.store.instances import LockIf
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import InstanceRow, MessageRow
from django_actors.mailbox.turn import PreparedTurn, TransactionLost
from django_actors.mailbox.wait import LONGEST_PAUSE, CallResult, result_in, wait_for_message
from django_actors.registry import Unrunnable

#: Seconds allowed for storing a call whose own time-out has passed.
_STORE_SECONDS = 0.1
#: The operations whose last call in this process ran SQL of its own, and so needed a savepoint.
#: Their next call sends the SAVEPOINT together with the actor's lock, which saves a round trip.
_operations_that_ran_sql: set[tuple[str, str]] = set()


class _Step(NamedTuple):
    """The result of one transaction of a call."""

    batch: BatchResult
    #: Set once the call has a row: its own request id, or that of an earlier call with its key.
    stored_as: UUID | None = None


def call(db: Database, message: MessageRow, timeout: float) -> CallResult:
    """Run the message, and return its outcome. The outcome is None if `timeout` passed first."""
    retrier = db.retrier(timeout)
    needs_no_row = message.is_query and not (message.idempotency_key or message.reply_to)
    if needs_no_row and (result := retrier.run(lambda: _query_idle_actor(db, message))):
        return result
    # A failed attempt that will be retried stores the message. If `ActorBusy` follows, this
    # savepoint removes the message again, since that error promises that nothing was stored.
    needs_savepoint = retrier.in_callers_transaction and message.max_attempts != 1
    with db.transaction(retrier.remaining) if needs_savepoint else nullcontext():
        batch, stored_as = _run_until_stored(retrier, message)
        request_id = stored_as or _store_for_later(retrier, message, batch)
        if result := result_in(batch, request_id):
            return result
        was_just_stored = request_id == message.request_id and not (stored_as or retrier.in_doubt)
        if was_just_stored and not retrier.remaining:
            return CallResult(request_id, None, held_up_by=batch.held_up_by)
        try:
            result = wait_for_message(retrier, message.address, request_id, message.request_id)
            return replace(result, held_up_by=result.held_up_by or batch.held_up_by)
        except MessageGone:
            # If the key's message has been deleted as old, this raises the exact `MessagePruned`.
            find_original(db, message)
            raise


def _run_until_stored(retrier: Retrier, message: MessageRow) -> _Step:
    """Run transactions until the call has a row, or the caller gives up. Return the last one.

    For an idle actor, the first transaction runs the call. Otherwise each pass of the loop finds
    the actor busy, or commits one batch of earlier messages. `found_busy` says whether any pass has
    found the actor busy, after which the passes queue for the actor.
    """
    earlier, recovery = EarlierMessages(retrier, message.address), RollbackRecovery(retrier)
    step, found_busy = _Step(BatchResult()), False
    while True:
        was_busy = found_busy
        try:
            step = _run_transaction(message, earlier, recovery, found_busy=found_busy)
        except (Busy, Error) as error:
            if not retrier.recover(error):
                raise
            # The reason why the mailbox was stuck is kept, for the error at the time-out.
            reason = str(error) if isinstance(error, LeftForWorker) else step.batch.held_up_by
            step = _Step(BatchResult(held_up_by=reason))
            found_busy |= isinstance(error, Busy)
        batch = step.batch
        if found_busy and not was_busy:
            # The actor was busy for the first time, so a wait is about to begin.
            if request_id := retrier.run(lambda: _check_before_waiting(retrier, message)):
                return _Step(BatchResult(), request_id)
        elif batch.progress is Progress.EMPTY and not step.stored_as:
            # A batch of earlier messages has emptied the mailbox, so the call itself is next.
            earlier.record_all_run()
        elif step.stored_as or _should_give_up(retrier, batch, earlier):
            return step
        elif not batch.can_continue:
            retrier.pause(LONGEST_PAUSE if batch.held_up_by else retrier.db.longest_retry_pause)


def _run_transaction(
    message: MessageRow, earlier: EarlierMessages, recovery: RollbackRecovery, *, found_busy: bool
) -> _Step:
    """Lock the actor, and commit either a batch of earlier messages or the call itself."""
    retrier, address = recovery.retrier, message.address
    while True:
        savepoints, size = Savepoints(retrier.db, lazy=True), recovery.batch_size(address)
        with (
            recovery.catching_rollback(),
            _lock(retrier, message, earlier, savepoints, found_busy=found_busy) as instance,
        ):
            actor = LockedActor(
                address,
                instance,
                recovery,
                savepoints=savepoints,
                own_request_id=message.request_id,
            )
            ownership.require_use(
                retrier.db, address, tenants.of_carried(message.carried), instance
            )
            is_new = is_key_known_unused(instance, message.idempotency_key) and not retrier.in_doubt
            if not is_new and (request_id := enqueue.find_stored(retrier, message)):
                return _Step(BatchResult(), request_id)
            if batch := _run_earlier_messages(actor, message, earlier, size):
                return _Step(batch)
            return _run_own_message(actor, message)


def _lock(
    retrier: Retrier,
    message: MessageRow,
    earlier: EarlierMessages,
    savepoints: Savepoints,
    *,
    found_busy: bool,
) -> AbstractContextManager[InstanceRow]:
    """Open a transaction that has locked the actor. The first try does not wait.

    Both conditions here refuse an actor that is *marked*, which a worker is about to run. `IDLE`
    also refuses an actor that has pending messages.
    """
    address, key = message.address, message.idempotency_key
    # The cut-off, between earlier and later messages, is set once a pass has found earlier ones.
    if found_busy or earlier.cutoff is not None:
        earlier.require_runnable_here()
        return wait_lock.lock_actor(retrier, address, LockIf.UNMARKED, key=key)
    # A caller's transaction may keep the lock until it ends, and so keep workers out. Its first try
    # therefore takes only an idle actor, and the next try examines the earlier messages first.
    keeps_row_lock = retrier.in_callers_transaction and not retrier.db.has_single_writer
    return wait_lock.lock_actor(
        retrier,
        address,
        LockIf.IDLE if keeps_row_lock else LockIf.UNMARKED,
        key=key,
        savepoints=savepoints if message.work in _operations_that_ran_sql else None,
        waits=False,
    )


def _run_earlier_messages(
    actor: LockedActor, message: MessageRow, earlier: EarlierMessages, size: int
) -> BatchResult | None:
    """Run and save one batch of the messages that precede the call. Return None if none is left."""
    db, address = actor.db, actor.address
    messages = pending.first_messages(db, address, size + 1) if actor.instance.has_pending else []
    if not messages:
        batch_size.forget(address)
        return None
    # A spare savepoint may have been made with the lock, for the first turn. A rollback to it would
    # also undo the statements below, so that turn must make its own.
    actor.savepoints.discard_spare()
    if earlier.cutoff is None:
        enqueue.require_room(db, message)
        earlier.cutoff = pending.next_position(db, address)
    count = sum(other.sort_key < earlier.cutoff for other in messages)
    if not count:
        return None
    batch = run_batch(actor, messages, min(count, size))
    save_or_roll_back(actor)
    earlier.record_batch(len(batch.attempts))
    return batch


def _run_own_message(actor: LockedActor, message: MessageRow) -> _Step:
    """Run the call's turn, and insert its message together with the outcome."""
    try:
        attempt = run_turn(actor, message)
    except Unrunnable as lacking:
        return _Step(BatchResult(Progress.OWN_UNRUNNABLE, held_up_by=f"in this process, {lacking}"))
    if actor.savepoints.were_used:
        _operations_that_ran_sql.add(message.work)
    else:
        _operations_that_ran_sql.discard(message.work)
    if attempt.changed_reminders:
        # The turn has cancelled a reminder, and so deleted its message from the mailbox. If that
        # message was waiting for a retry, those behind it are *parked*: workers skip them. Undo
        # that.
        MessageStore(actor.db).unpark_head(pending.first_messages(actor.db, actor.address, 1))
    save_batch(actor)
    return _Step(BatchResult(Progress.EMPTY, [attempt]), message.request_id)


def _check_before_waiting(retrier: Retrier, message: MessageRow) -> UUID | None:
    """Do the checks that need no lock, so that a refused or repeated call does not wait for one.

    Return the request id of the call's row, if the call or its key already has a row.
    """
    ownership.require_use(retrier.db, message.address, tenants.of_carried(message.carried))
    request_id = enqueue.find_stored(retrier, message)
    if request_id is None:
        enqueue.require_room(retrier.db, message)
    return request_id


def _should_give_up(retrier: Retrier, batch: BatchResult, earlier: EarlierMessages) -> bool:
    """Return True if further transactions cannot get to the call's own turn in time."""
    if not retrier.remaining or batch.progress is Progress.OWN_UNRUNNABLE:
        return True
    if not retrier.in_callers_transaction:
        return False
    if batch.progress in (Progress.SUSPECT, Progress.UNRUNNABLE):
        # Only a worker can run the next message, and not while this transaction has the lock. The
        # lock is kept if any turn has run, or if the database keeps locks after a rolled-back
        # savepoint.
        return earlier.has_run_any or not retrier.db.savepoints_release_locks
    return earlier.have_proved_too_slow()


def _store_for_later(retrier: Retrier, message: MessageRow, batch: BatchResult) -> UUID:
    """Store a call that could not run as a pending message, and return its request id."""
    if not retrier.in_callers_transaction:
        return enqueue.insert_once(retrier.with_at_least(_STORE_SECONDS), message)
    ownership.require_use(retrier.db, message.address, tenants.of_carried(message.carried))
    if original := find_original(retrier.db, message):
        return original.request_id
    why = batch.held_up_by or (
        "it has too many earlier messages" if batch.can_continue else "it is locked"
    )
    raise ActorBusy(
        f"{message.address} cannot be had within {retrier.seconds:g} s ({why}), and a call inside "
        "a transaction cannot be left for later. Nothing was stored."
    )


def _query_idle_actor(db: Database, message: MessageRow) -> CallResult | None:
    """Answer a query without a lock if the mailbox is empty. Return None if it needs the lock."""
    instance = instances.read(db, message.address)
    if instance.has_pending:
        return None
    try:
        return peek(db, message, instance)
    except Unrunnable:
        return None


def peek(db: Database, message: MessageRow, instance: InstanceRow) -> CallResult | None:
    """Run a query on the state in `instance`, ignoring pending messages. Nothing is stored.

    Return None if the query failed and has attempts left. Raises `Unrunnable` if this process lacks
    the code.
    """
    ownership.require_use(db, message.address, tenants.of_carried(message.carried), instance)
    turn = PreparedTurn(Savepoints(db), message, State.of(message.address, instance))
    try:
        attempt = turn.run(is_callers_own=True)
    except TransactionLost as lost:
        raise lost.error from lost.error.__cause__
    outcomes.log_and_count(attempt)
    return CallResult.of(attempt) if attempt.finished else None
