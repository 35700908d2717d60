"""Wait for a stored message, running its actor's mailbox whenever nobody else does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django_actors.codec import loads
from django_actors.exceptions import ActorBusy, ActorDestroyed, MessageGone
from django_actors.identifiers import Address
from django_actors.models import Instance, Message
from django_actors.records import UNFINISHED, MessageStatus, Outcome
from django_actors.registry import actor_types
from django_actors.services.endings import Ending
from django_actors.services.runner import Progress, Runner
from django_actors.services.timers import wake_actor
from django_actors.timing import clock

_LONGEST_PAUSE = 0.1


@dataclass(frozen=True, slots=True)
class Answer:
    """`outcome` is None if time ran out. `cause` is the exception, if it was raised here."""

    request_id: UUID
    outcome: Outcome[Any] | None
    cause: BaseException | None = None
    held_up_by: str = ""
    #: The result as plain JSON.
    stored_result: Any = None

    @classmethod
    def of(cls, ending: Ending) -> Answer:
        stored = ending.result and loads(ending.result)
        return cls(ending.message.request_id, ending.outcome(), ending.exception, "", stored)


def wait(runner: Runner, request_id: UUID) -> Answer:
    db, deadline = runner.db, runner.deadline
    waited = False
    while (answer := _answered_by(runner, request_id)) is None:
        progress = None
        with db.passing_over_trouble():
            rows = Message.objects.filter(request_id=request_id).defer("arguments")
            message = next(iter(rows), None)
            if message is None:
                raise gone(runner.address, request_id, while_waiting=waited)
            if message.status not in UNFINISHED:
                return Answer(request_id, message.outcome(), stored_result=message.result)
            may_run, waited = deadline.remaining or not waited, True
            progress = _help(runner, message) if may_run else None
        if progress not in (Progress.MORE, Progress.EMPTY) and not deadline.pause(_LONGEST_PAUSE):
            if db.in_transaction:
                raise ActorBusy(f"{runner.address} did not get to it in {deadline.seconds:g} s.")
            return Answer(request_id, None, held_up_by=runner.held_up_by)
    return answer


def _answered_by(runner: Runner, request_id: UUID) -> Answer | None:
    """The answer, if the runner's last transaction ended the message."""
    for ending in runner.endings:
        if ending.message.request_id == request_id and ending.finished:
            return Answer.of(ending)
    return None


def _help(runner: Runner, message: Message) -> Progress | None:
    if message.actor_type not in actor_types:
        return None
    if message.status == MessageStatus.SCHEDULED:
        if clock.utc(message.due_at) > clock.now():
            return None
        wake_actor(runner.db, message.address, runner.deadline.remaining)
    return runner.run_mailbox(until=message.request_id)


def gone(address: Address, request_id: UUID, *, while_waiting: bool = False) -> MessageGone:
    """Pruning takes only finished messages, and leaves their instance."""
    if while_waiting or not Instance.objects.filter(**address._asdict()).exists():
        return ActorDestroyed(
            f"Message {request_id} is gone: {address} was destroyed, or the transaction that "
            "sent the message never committed."
        )
    return MessageGone(f"Message {request_id} is gone: it was pruned, or {address} was destroyed.")
