from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Generic, TypeVar, cast
from uuid import UUID

from asgiref.sync import sync_to_async

from django_actors import tenants
from django_actors.actors import lookup
from django_actors.authorization import UNSET
from django_actors.conf import seconds_of
from django_actors.current_turn import refuse_inside_turn
from django_actors.db import Database, database
from django_actors.exceptions import (
    CallTimeout,
    MessageCancelled,
    MessageFailed,
    QueryFailed,
    QueryMutatedState,
    Rejected,
)
from django_actors.identifiers import Address, Id
from django_actors.live.waiter import AsyncWaiter
from django_actors.live.waiting import await_message
from django_actors.mailbox.lifecycle import cancel_message, retry_message
from django_actors.mailbox.wait import CallResult, gone, wait_for
from django_actors.models import Message
from django_actors.records import UNFINISHED, MessageStatus, Outcome
from django_actors.templating import alters_data
from django_actors.tenants import Tenant
from django_actors.timing import clock
from django_actors.timing.backoff import Deadline

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


@alters_data("wait", "cancel", "retry", "await_", "acancel", "aretry")
@dataclass(frozen=True, slots=True)
class MessageReference(Generic[R_co]):
    """Follows one message. Every method reads the row and asks the hook again."""

    request_id: UUID
    actor_type: str
    actor_id: str
    operation: str
    idempotency_key: str | None
    _context: Any = field(repr=False, compare=False)
    #: The alias of the database that holds the message.
    actor_database: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self._address}.{self.operation} ({self.request_id})"

    def outcome(self) -> Outcome[R_co]:
        """What has become of the message so far."""
        return self._read(database(self.actor_database), "read").outcome()

    def wait(self, timeout: clock.Duration | None = None) -> R_co:
        """Give the result, or raise, as a call would. Like a call, it needs no worker."""
        refuse_inside_turn(self)
        db, seconds = database(self.actor_database), seconds_of(timeout)
        message = self._read(db, "read")
        if message.status not in UNFINISHED:
            return returned(self, CallResult(self.request_id, message.outcome()))
        return returned(self, wait_for(db.retrier(seconds), self._address, self.request_id))

    def cancel(self) -> bool:
        """Stop the message. True if it had not run."""
        refuse_inside_turn(self)
        db = database(self.actor_database)
        return cancel_message(db, self._read(db, "cancel"))

    def retry(self) -> bool:
        """Put the message back at the end of its mailbox. True if it was dead."""
        refuse_inside_turn(self)
        db = database(self.actor_database)
        return retry_message(db, self._read(db, "retry"))

    async def aoutcome(self) -> Outcome[R_co]:
        return await sync_to_async(self.outcome)()

    async def await_(self, timeout: clock.Duration | None = None) -> R_co:
        """The twin of `wait`, whose prefixed name is a keyword.

        Between its looks it holds no thread and no connection, and it can be cancelled.
        """
        refuse_inside_turn(self)
        deadline = Deadline(seconds_of(timeout))
        seat, message = await sync_to_async(self._begin_to_wait)()
        if message.status not in UNFINISHED:
            return returned(self, CallResult(self.request_id, message.outcome()))
        address, id_ = self._address, self.request_id
        if seat.is_private:
            result = await seat.run(lambda db: wait_for(db.retrier(deadline.seconds), address, id_))
        else:
            result = await await_message(seat, address, id_, message.status, deadline)
        return returned(self, result)

    def _begin_to_wait(self) -> tuple[AsyncWaiter, Message]:
        """On the caller's thread, where a router or a hook may keep what it goes by."""
        db = database(self.actor_database)
        seat = AsyncWaiter(db)
        message = seat.read(db, partial(self._row, tenants.current()))
        lookup.authorize_stored(message, "read", self._context)
        if message.status in UNFINISHED:
            seat.sit_down()
        return seat, message

    async def acancel(self) -> bool:
        return await sync_to_async(self.cancel)()

    async def aretry(self) -> bool:
        return await sync_to_async(self.retry)()

    @property
    def _address(self) -> Address:
        return Address(self.actor_type, self.actor_id)

    def _row(self, tenant: Tenant, db: Database) -> Message:
        message = lookup.by_request_id(db, self.request_id)
        if message is None:
            raise gone(db, self._address, self.request_id)
        lookup.require_own_tenant(db, tenant, message)
        return message

    def _read(self, db: Database, action: str) -> Message:
        message = self._row(tenants.current(), db)
        lookup.authorize_stored(message, action, self._context)
        return message


def returned(reference: MessageReference[R], call: CallResult) -> R:
    """Give the result, or raise."""
    outcome = call.outcome
    if outcome is None:
        raise CallTimeout(reference, call.held_up_by)
    if outcome.status is MessageStatus.COMPLETED:
        return cast("R", outcome.result)
    if rejection := outcome.rejection:
        raise Rejected(rejection.code, rejection.message, rejection.details) from call.cause
    if error := outcome.error:
        failure = QueryFailed if error.name == QueryMutatedState.__name__ else MessageFailed
        raise failure(error, reference) from call.cause
    raise MessageCancelled(f"{reference} was cancelled before it ran.")


def _unpickle(reference: MessageReference[Any], values: list[Any]) -> None:
    """Release 0.1 pickled no database. An empty alias leaves it to the router."""
    for each, value in zip(fields(reference), [*values, ""], strict=False):
        object.__setattr__(reference, each.name, value)


# Some releases of Python 3.11 replace one that the class defines.
setattr(MessageReference, "__setstate__", _unpickle)  # noqa: B010
# For code that derives a twin's name from the prefix.
setattr(MessageReference, "await", MessageReference.await_)


def find_by(
    *,
    request_id: UUID | str | None = None,
    idempotency_key: Id | None = None,
    reference: Any = None,
    authorization_context: Any = UNSET,
) -> MessageReference[Any] | None:
    """Find a message by its request id, or by its key and a reference to its actor.

    `None` means absent or refused. It never proves that nothing was sent, since a running call is
    invisible until it commits: the safe move is to send the same key again. Raises
    `MessagePruned` for a key whose message has finished and been pruned.
    """
    message = Message.objects.find_by(
        request_id=request_id,
        idempotency_key=idempotency_key,
        reference=reference,
        authorization_context=authorization_context,
    )
    if message is None:
        return None
    return MessageReference(
        message.request_id,
        *message.address,
        message.operation,
        message.idempotency_key,
        lookup.context_of(reference, authorization_context),
        str(message._state.db),
    )


afind_by = sync_to_async(find_by)
