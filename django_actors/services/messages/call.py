"""Run a message now, in the caller: after the actor's earlier mail, and with no worker."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.db import Error

from django_actors.codec import loads
from django_actors.db import Busy, Database, instances
from django_actors.db.rows import Attempt, MessageRow
from django_actors.exceptions import ActorBusy, ActorDestroyed, MessageGone
from django_actors.identifiers import Address
from django_actors.models import Instance, Message
from django_actors.records import UNFINISHED, MessageStatus, Outcome
from django_actors.registry import Unrunnable, actor_types
from django_actors.services.messages import outcomes
from django_actors.services.messages.enqueue import store
from django_actors.services.messages.keys import find_original
from django_actors.services.messages.run import Batch, Interrupted, Runner, prepare_turn
from django_actors.services.messages.state import State
from django_actors.services.messages.timers import wake_actor
from django_actors.timing import clock

#: A lock is polled, which is not fair. After this long a call takes its place in the mailbox.
QUEUE_AFTER = 0.5
_STORE_SECONDS = 0.1
_LONGEST_PAUSE = 0.1


@dataclass(frozen=True, slots=True)
class CallResult:
    """`outcome` is None if time ran out. `cause` is the exception, if it was raised here."""

    request_id: UUID
    outcome: Outcome[Any] | None
    #: The result as plain JSON.
    stored_result: Any = None
    cause: BaseException | None = None
    held_up_by: str = ""

    @classmethod
    def of(cls, attempt: Attempt) -> CallResult:
        stored = attempt.result and loads(attempt.result)
        return cls(attempt.message.request_id, outcomes.outcome(attempt), stored, attempt.exception)


def call(db: Database, message: MessageRow, timeout: float) -> CallResult:
    tries = db.tries(timeout)
    unstored = message.is_query and not (message.idempotency_key or message.reply_to)
    if unstored and (result := tries.run(lambda: _read(db, message))):
        return result
    runner = Runner(tries, message.address, own=message.request_id)
    # A call that waits to be tried again is stored, and ActorBusy must take that back.
    undoable = db.in_transaction and message.max_attempts != 1
    with db.transaction(tries.remaining) if undoable else nullcontext():
        batch = _run_here(runner, message)
        request_id = batch.stored_as or _queue(runner, message)
        try:
            return _result_in(batch, request_id) or _wait(runner, request_id, batch.held_up_by)
        except MessageGone:
            # Raises MessagePruned, if that is why.
            find_original(db, message)
            raise


def _read(db: Database, message: MessageRow) -> CallResult | None:
    """Answer a query from committed state, if no mail is ahead of it."""
    instance = instances.read(db, message.address)
    if instance.has_mail:
        return None
    try:
        attempt = prepare_turn(db, message, State.of(message.address, instance))(True)
    except Unrunnable:
        return None
    except Interrupted as interrupted:
        raise interrupted.error from interrupted.error.__cause__
    outcomes.log(attempt)
    return CallResult.of(attempt) if attempt.finished else None


def _run_here(runner: Runner, message: MessageRow) -> Batch:
    """Run the earlier mail and then the message, for as long as that is better than queueing."""
    db, tries, looked = runner.db, runner.tries, False
    while True:
        try:
            batch = runner.run_call(message)
        except (Busy, Error) as error:
            if not tries.recover(error):
                raise
            batch, queues = Batch(), tries.elapsed > QUEUE_AFTER
            if isinstance(error, Busy) and not looked:
                looked = True
                if tries.run(lambda: _is_taken_care_of(db, message)):
                    return batch
        else:
            if batch.stored_as or not tries.remaining:
                return batch
            if batch.moves:
                continue
            queues = True
        if (queues and not db.in_transaction) or not tries.pause(db.longest_pause):
            return batch


def _is_taken_care_of(db: Database, message: MessageRow) -> bool:
    """The key has a message already, or a worker has the actor and will run this too."""
    if find_original(db, message):
        return True
    return not db.in_transaction and bool(instances.marked_by(db, message.address))


def _queue(runner: Runner, message: MessageRow) -> UUID:
    tries = runner.tries
    if not runner.db.in_transaction:
        # Storing it is what makes a time-out safe, so it gets a moment of its own.
        return store(tries.lasting_at_least(_STORE_SECONDS), message)
    if original := find_original(runner.db, message):
        return original.request_id
    raise ActorBusy(
        f"{message.address} was not free within {tries.seconds:g} s, and a call inside a "
        "transaction cannot be left for later. Nothing was stored."
    )


def wait(db: Database, address: Address, request_id: UUID, timeout: float) -> CallResult:
    """Wait for a stored message, running its actor's mailbox whenever nobody else does."""
    return _wait(Runner(db.tries(timeout), address), request_id)


def _wait(runner: Runner, request_id: UUID, held_up_by: str = "") -> CallResult:
    db, tries, waited = runner.db, runner.tries, False
    while True:
        batch = Batch()
        with tries.passing_over_trouble():
            rows = Message.objects.on(db).filter(request_id=request_id).defer("arguments")
            message = next(iter(rows), None)
            if message is None:
                raise gone(db, runner.address, request_id, while_waiting=waited)
            if message.status not in UNFINISHED:
                return CallResult(request_id, message.outcome(), message.result)
            may_run, waited = tries.remaining or not waited, True
            if may_run and _is_runnable(runner, message):
                batch = runner.run_mailbox(until=request_id)
                held_up_by = batch.held_up_by
        if result := _result_in(batch, request_id):
            return result
        if not batch.moves and not tries.pause(_LONGEST_PAUSE):
            if db.in_transaction:
                raise ActorBusy(f"{runner.address} did not get to it in {tries.seconds:g} s.")
            return CallResult(request_id, None, held_up_by=held_up_by)


def _is_runnable(runner: Runner, message: Message) -> bool:
    if message.actor_type not in actor_types:
        return False
    if message.status == MessageStatus.SCHEDULED:
        if clock.utc(message.due_at) > clock.now():
            return False
        wake_actor(runner.db, message.address, runner.tries.remaining)
    return True


def _result_in(batch: Batch, request_id: UUID) -> CallResult | None:
    for attempt in batch.attempts:
        if attempt.message.request_id == request_id and attempt.finished:
            return CallResult.of(attempt)
    return None


def gone(db: Database, address: Address, id_: UUID, *, while_waiting: bool = False) -> MessageGone:
    """Pruning takes only finished messages, and leaves their instance."""
    if while_waiting or not Instance.objects.on(db).filter(**address._asdict()).exists():
        return ActorDestroyed(
            f"Message {id_} is gone: {address} was destroyed, or the transaction that sent the "
            "message never committed."
        )
    return MessageGone(f"Message {id_} is gone: it was pruned, or {address} was destroyed.")
