"""Wait for a stored message, running its actor's mailbox whenever nobody else does."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self
from uuid import UUID

from django_actors.codec import loads
from django_actors.db import Database, Retrier
from django_actors.exceptions import ActorBusy, ActorDestroyed, MessageGone
from django_actors.identifiers import Address
from django_actors.mailbox import outcomes, wait_lock
from django_actors.mailbox.backlog import Backlog
from django_actors.mailbox.batch import Batch, Runner
from django_actors.mailbox.store import pending
from django_actors.mailbox.store.instances import Only
from django_actors.mailbox.store.rows import Attempt
from django_actors.mailbox.timers import wake_actor
from django_actors.models import Instance, Message
from django_actors.records import UNFINISHED, MessageStatus, Outcome
from django_actors.registry import actor_types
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


def wait_for(retrier: Retrier, address: Address, id_: UUID, own: UUID | None = None) -> CallResult:
    waiter = Waiter(retrier, address, id_, own)
    while True:
        if result := waiter.look(may_run=bool(retrier.remaining) or not waiter.has_waited):
            return result
        if waiter.ahead.has_proved_too_long():
            raise ActorBusy(f"{address} has more earlier mail than fits in {retrier.seconds:g} s.")
        if not waiter.batch.moves and not retrier.pause(LONGEST_PAUSE):
            if retrier.in_callers_transaction:
                raise ActorBusy(f"{address} did not get to it in {retrier.seconds:g} s.")
            return CallResult(id_, None, held_up_by=waiter.held_up_by)


class Waiter:
    def __init__(
        self,
        retrier: Retrier,
        address: Address,
        id_: UUID,
        own: UUID | None = None,
        *,
        has_waited: bool = False,
    ) -> None:
        self.retrier, self.address, self.id, self.has_waited = retrier, address, id_, has_waited
        self.runner, self.ahead = Runner(retrier, address, own), Backlog(retrier, address)
        #: What the last look committed.
        self.batch = Batch()
        self.held_up_by = ""

    def look(self, *, may_run: bool) -> CallResult | None:
        """The result, if there is one by now or after one batch of the actor's mail."""
        db, self.batch = self.retrier.db, Batch()
        with self.retrier.ignoring_transient_errors():
            rows = Message.objects.on(db).filter(request_id=self.id).defer("arguments")
            message = next(iter(rows), None)
            if message is None:
                raise gone(db, self.address, self.id, while_waiting=self.has_waited)
            if message.status not in UNFINISHED:
                db.wait_for_replica()
                return CallResult(self.id, message.outcome(), message.result)
            self.has_waited = True
            if may_run and _is_runnable(self.ahead, message):
                self.batch = self.runner.run_mailbox(until=self.id)
                self.held_up_by = self.batch.held_up_by
                self.ahead.ran(len(self.batch.attempts))
        return result_in(self.batch, self.id)


def _is_runnable(ahead: Backlog, message: Message) -> bool:
    retrier, is_scheduled = ahead.retrier, message.status == MessageStatus.SCHEDULED
    if message.actor_type not in actor_types:
        return False
    if is_scheduled and clock.utc(message.due_at) > clock.for_waking(clock.now(retrier.db)):
        return False
    if retrier.in_callers_transaction:
        ahead.before = None if is_scheduled else pending.place((message.pk, message.position)) + 1
        ahead.require_passable()
    if is_scheduled:
        # A transaction keeps the rows that it wakes locked, and a running turn may need them.
        first = wait_lock.holding(retrier, message.address, Only.UNMARKED)
        with first if retrier.in_callers_transaction else nullcontext():
            wake_actor(retrier.db, message.address, retrier.remaining)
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
