"""Waits for the outcome of a stored message, and runs the actor's mailbox if nobody else does.

So `MessageReference.wait()` needs no worker, just as a call needs none. Unlike a call, a waiter
does not queue for a busy actor: whoever has the actor's lock is already running its mailbox.
`live.await_outcome` is the async version, which uses the same `check_message`.

A *turn* is one run of an operation, for one message, and a *batch* is the turns of one actor that
share a transaction. A waiter locks only an *unmarked* actor: one on which no worker has committed a
marker to say that it is about to run the actor.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from uuid import UUID

from django_actors.codec import loads
from django_actors.db import Database, Retrier
from django_actors.exceptions import ActorBusy, ActorDestroyed, MessageGone
from django_actors.identifiers import Address
from django_actors.mailbox import outcomes, wait_lock
from django_actors.mailbox.batch import (
    BatchResult,
    LockedActor,
    RollbackRecovery,
    run_batch,
)
from django_actors.mailbox.earlier_messages import EarlierMessages
from django_actors.mailbox.saving import save_or_roll_back
from django_actors.mailbox.store import instances, lookups, pending
from django_actors.mailbox.store.instances import LockIf
from django_actors.mailbox.store.rows import Attempt
from django_actors.mailbox.timers import wake_actor
from django_actors.models import Instance, Message
from django_actors.records import UNFINISHED, MessageStatus, Outcome
from django_actors.registry import actor_types
from django_actors.timing import clock

#: The most seconds between two checks of a message.
LONGEST_PAUSE = 0.1


@dataclass(frozen=True, slots=True)
class CallResult:
    """What a call or a wait found out about its message."""

    request_id: UUID
    #: None if the time-out passed first.
    outcome: Outcome[Any] | None
    #: The result as plain JSON, before it is converted to the operation's return type.
    stored_result: Any = None
    #: The exception that the turn raised, if the turn ran in this thread.
    cause: BaseException | None = None
    #: After a time-out, what kept the message from running, if that is known.
    held_up_by: str = ""

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        stored = attempt.result and loads(attempt.result)
        return cls(attempt.message.request_id, outcomes.outcome(attempt), stored, attempt.exception)


class AwaitedMessage:
    """The message that a caller waits for, and what is kept from one check to the next."""

    def __init__(
        self,
        retrier: Retrier,
        address: Address,
        request_id: UUID,
        own_request_id: UUID | None = None,
        *,
        was_seen_unfinished: bool = False,
    ) -> None:
        self.retrier, self.address, self.request_id = retrier, address, request_id
        #: If the waiter is a call, that call's request id. It differs from `request_id` if the call
        #: repeats an earlier idempotency key. Only the operation with this id sees the waiter's
        #: context variables.
        self.own_request_id = own_request_id
        self.earlier, self.recovery = EarlierMessages(retrier, address), RollbackRecovery(retrier)
        #: Whether a check has found the message stored and unfinished.
        self.was_seen_unfinished = was_seen_unfinished


class Check(NamedTuple):
    """The result of `check_message`."""

    #: None while the message is unfinished.
    result: CallResult | None = None
    #: The batch that the check ran, if it could lock the actor.
    batch: BatchResult | None = None

    @property
    def can_continue(self) -> bool:
        """Whether the next check can run more messages, and so should follow without a pause."""
        return self.batch is not None and self.batch.can_continue


def wait_for_message(
    retrier: Retrier, address: Address, request_id: UUID, own_request_id: UUID | None = None
) -> CallResult:
    """Check the message until it has finished, or the retrier's time is up."""
    awaited, held_up_by = AwaitedMessage(retrier, address, request_id, own_request_id), ""
    while True:
        # Even with a time-out of zero, the first check may run one batch.
        may_run = bool(retrier.remaining) or not awaited.was_seen_unfinished
        check = check_message(awaited, may_run=may_run)
        if check.result:
            return check.result
        held_up_by = check.batch.held_up_by if check.batch else held_up_by
        if awaited.earlier.have_proved_too_slow():
            raise ActorBusy(
                f"{address} has more earlier messages than fit in {retrier.seconds:g} s."
            )
        if not check.can_continue and not retrier.pause(LONGEST_PAUSE):
            if retrier.in_callers_transaction:
                raise ActorBusy(f"{address} did not get to it in {retrier.seconds:g} s.")
            return CallResult(request_id, None, held_up_by=held_up_by)


def check_message(awaited: AwaitedMessage, *, may_run: bool) -> Check:
    """Read the message. If it is unfinished, and `may_run`, run one batch of its mailbox."""
    db, request_id = awaited.retrier.db, awaited.request_id
    with awaited.retrier.ignoring_transient_errors():
        message = lookups.by_request_id(db, request_id, defer="arguments")
        if message is None:
            raise gone_error(db, awaited.address, request_id, awaited.was_seen_unfinished)
        if message.status not in UNFINISHED:
            # A failover must not undo an outcome that the caller has been told.
            db.wait_for_replica()
            return Check(CallResult(request_id, message.outcome(), message.result))
        awaited.was_seen_unfinished = True
        if may_run and _prepare_to_run(awaited, message):
            batch = _run_one_batch(awaited)
            awaited.earlier.record_batch(len(batch.attempts))
            return Check(result_in(batch, request_id), batch)
    return Check()


def _prepare_to_run(awaited: AwaitedMessage, message: Message) -> bool:
    """Return whether to run the mailbox here. A scheduled message that is due joins it first."""
    retrier, is_scheduled = awaited.retrier, message.status == MessageStatus.SCHEDULED
    if message.actor_type not in actor_types:
        return False
    if is_scheduled and clock.utc(message.due_at) > clock.due_cutoff(clock.now(retrier.db)):
        return False
    if retrier.in_callers_transaction:
        # The caller's transaction would keep the actor's lock, and so keep workers out. So the
        # messages up to the awaited one are examined first. If this process lacks their code, or
        # they would outlast the time-out, this raises `LeftForWorker`. That counts as a transient
        # error, so the wait goes on without the lock.
        cutoff = None if is_scheduled else pending.sort_key(message.pk, message.position) + 1
        awaited.earlier.cutoff = cutoff
        awaited.earlier.require_runnable_here()
    if is_scheduled:
        # The caller's transaction keeps every message that it wakes locked, and a running operation
        # may need one of them, to reschedule it. Locking the actor first avoids that deadlock.
        actor_lock = wait_lock.lock_actor(retrier, message.address, LockIf.UNMARKED)
        with actor_lock if retrier.in_callers_transaction else nullcontext():
            wake_actor(retrier.db, message.address, retrier.remaining)
    return True


def _run_one_batch(awaited: AwaitedMessage) -> BatchResult:
    """Commit one batch, which ends with the awaited message at the latest.

    A locked actor raises the internal `db.Busy`, which `check_message` ignores as transient.
    """
    retrier, address, recovery = awaited.retrier, awaited.address, awaited.recovery
    while True:
        size = recovery.batch_size(address)
        with (
            recovery.catching_rollback(),
            instances.lock(retrier.db, address, retrier.remaining, LockIf.UNMARKED) as instance,
        ):
            actor = LockedActor(address, instance, recovery, own_request_id=awaited.own_request_id)
            messages = pending.first_messages(retrier.db, address, size + 1)
            batch = run_batch(actor, messages, size, stop_after=awaited.request_id)
            save_or_roll_back(actor)
            return batch


def result_in(batch: BatchResult, request_id: UUID) -> CallResult | None:
    """Return the result of the message with this request id, if the batch has finished it."""
    for attempt in batch.attempts:
        if attempt.message.request_id == request_id and attempt.finished:
            return CallResult.of(attempt)
    return None


def gone_error(
    db: Database, address: Address, request_id: UUID, was_seen_unfinished: bool = False
) -> MessageGone:
    """Return the error for a message that has no row, naming the likely cause.

    The clean-up of old rows deletes only finished messages, and never the actor's row. So if the
    message was unfinished a moment ago, or the actor's row is gone too, the actor was destroyed.
    """
    if was_seen_unfinished or not Instance.objects.on(db).filter(**address._asdict()).exists():
        return ActorDestroyed(
            f"Message {request_id} is gone: {address} was destroyed, or the transaction that sent "
            "the message never committed."
        )
    return MessageGone(f"Message {request_id} is gone: it was pruned, or {address} was destroyed.")
