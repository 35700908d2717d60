"""Wait for a stored message, running its actor's mailbox whenever nobody else does."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self
from uuid import UUID

from django_actors.codec import loads
from django_actors.db import Database, Tries, line
from django_actors.db.instances import Only
from django_actors.db.rows import Attempt
from django_actors.exceptions import ActorBusy, ActorDestroyed, MessageGone
from django_actors.identifiers import Address
from django_actors.models import Instance, Message
from django_actors.records import UNFINISHED, MessageStatus, Outcome
from django_actors.registry import actor_types
from django_actors.services.messages import outcomes
from django_actors.services.messages.backlog import Backlog
from django_actors.services.messages.run import Batch, Runner
from django_actors.services.messages.timers import wake_actor
from django_actors.timing import clock

LONGEST_PAUSE = 0.1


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
    def of(cls, attempt: Attempt) -> Self:
        stored = attempt.result and loads(attempt.result)
        return cls(attempt.message.request_id, outcomes.outcome(attempt), stored, attempt.exception)


def wait_for(tries: Tries, address: Address, id_: UUID, own: UUID | None = None) -> CallResult:
    db, runner, waited, held_up_by = tries.db, Runner(tries, address, own), False, ""
    ahead = Backlog(tries, address)
    while True:
        batch = Batch()
        with tries.passing_over_trouble():
            rows = Message.objects.on(db).filter(request_id=id_).defer("arguments")
            message = next(iter(rows), None)
            if message is None:
                raise gone(db, address, id_, while_waiting=waited)
            if message.status not in UNFINISHED:
                return CallResult(id_, message.outcome(), message.result)
            may_run, waited = tries.remaining or not waited, True
            if may_run and _is_runnable(ahead, message):
                batch = runner.run_mailbox(until=id_)
                held_up_by = batch.held_up_by
                ahead.ran(len(batch.attempts))
        if result := result_in(batch, id_):
            return result
        if ahead.has_proved_too_long():
            raise ActorBusy(f"{address} has more earlier mail than fits in {tries.seconds:g} s.")
        if not batch.moves and not tries.pause(LONGEST_PAUSE):
            if tries.in_callers_transaction:
                raise ActorBusy(f"{address} did not get to it in {tries.seconds:g} s.")
            return CallResult(id_, None, held_up_by=held_up_by)


def _is_runnable(ahead: Backlog, message: Message) -> bool:
    tries, is_scheduled = ahead.tries, message.status == MessageStatus.SCHEDULED
    if message.actor_type not in actor_types:
        return False
    if is_scheduled and clock.utc(message.due_at) > clock.now():
        return False
    if tries.in_callers_transaction:
        ahead.before = None if is_scheduled else message.place + 1
        ahead.require_passable()
    if is_scheduled:
        # A transaction keeps the rows that it wakes locked, and a running turn may need them.
        first = line.holding(tries, message.address, Only.UNMARKED)
        with first if tries.in_callers_transaction else nullcontext():
            wake_actor(tries.db, message.address, tries.remaining)
    return True


def result_in(batch: Batch, request_id: UUID) -> CallResult | None:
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
