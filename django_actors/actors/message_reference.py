"""`MessageReference`, with which a sender follows its message, and `find_by`, which returns one.

A message is a stored request to run one operation of an actor, and later holds the outcome.
`.enqueue()` returns a reference to it, and `CallTimeout` and `MessageFailed` carry one.
`actors/lookup.py` does the authorization, and the mailbox engine does the waiting, cancelling and
retrying.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar, cast
from uuid import UUID

from asgiref.sync import sync_to_async

from django_actors import tenants
from django_actors.actors import lookup
from django_actors.authorization import UNSET
from django_actors.conf import call_timeout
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
from django_actors.live.await_outcome import await_message
from django_actors.live.waiter import AsyncWaiter
from django_actors.mailbox.lifecycle import cancel_message, retry_message
from django_actors.mailbox.wait import CallResult, gone_error, wait_for_message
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
    """A reference to one message, for reading its outcome, waiting, cancelling and retrying.

    It caches nothing: each method reads the message's row and asks the authorization hook again.
    """

    request_id: UUID
    actor_type: str
    actor_id: str
    operation: str
    idempotency_key: str | None
    #: The authorization context of whoever sent or found the message.
    _context: Any = field(repr=False, compare=False)
    #: The alias of the database that holds the message.
    actor_database: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self._address}.{self.operation} ({self.request_id})"

    def outcome(self) -> Outcome[R_co]:
        """Return what has become of the message so far, without waiting."""
        return self._fetch_authorized(database(self.actor_database), "read").outcome()

    def wait(self, timeout: clock.Duration | None = None) -> R_co:
        """Wait for the message to end, and return its result or raise, as a call would.

        Like a call it needs no worker, since it runs the actor's pending messages when it can.
        """
        refuse_inside_turn(self)
        db, seconds = database(self.actor_database), call_timeout(timeout)
        message = self._fetch_authorized(db, "read")
        if message.status not in UNFINISHED:
            return result_or_raise(self, CallResult(self.request_id, message.outcome()))
        return result_or_raise(
            self, wait_for_message(db.retrier(seconds), self._address, self.request_id)
        )

    def cancel(self) -> bool:
        """Cancel the message. Return True if it had not run."""
        refuse_inside_turn(self)
        db = database(self.actor_database)
        return cancel_message(db, self._fetch_authorized(db, "cancel"))

    def retry(self) -> bool:
        """Put a dead message back at the end of its mailbox. Return True if it was dead."""
        refuse_inside_turn(self)
        db = database(self.actor_database)
        return retry_message(db, self._fetch_authorized(db, "retry"))

    async def aoutcome(self) -> Outcome[R_co]:
        return await sync_to_async(self.outcome)()

    async def await_(self, timeout: clock.Duration | None = None) -> R_co:
        """The async form of `wait`. It has an underscore because `await` is a keyword.

        Between its checks it holds no thread and no connection, and its task can be cancelled.
        """
        refuse_inside_turn(self)
        deadline = Deadline(call_timeout(timeout))
        waiter, message = await sync_to_async(self._begin_to_wait)()
        if message.status not in UNFINISHED:
            return result_or_raise(self, CallResult(self.request_id, message.outcome()))
        address, request_id = self._address, self.request_id
        if waiter.uses_callers_thread:
            # The caller's connection is in use, as inside a transaction, and another connection
            # might not see the message. So the wait blocks the caller's sync thread.
            result = await waiter.run(
                lambda db: wait_for_message(db.retrier(deadline.seconds), address, request_id)
            )
        else:
            with waiter.closing_callers_connections_soon():
                result = await await_message(waiter, address, request_id, message.status, deadline)
        return result_or_raise(self, result)

    def _begin_to_wait(self) -> tuple[AsyncWaiter, Message]:
        """Read and authorize the message, and return it with the waiter that `await_` will use.

        This runs on the caller's sync thread, since a router or a hook may use thread-local state.
        """
        db = database(self.actor_database)
        waiter = AsyncWaiter(db)
        message = waiter.read(db, partial(self._fetch, tenants.current()))
        lookup.authorize_stored(message, "read", self._context)
        return waiter, message

    async def acancel(self) -> bool:
        return await sync_to_async(self.cancel)()

    async def aretry(self) -> bool:
        return await sync_to_async(self.retry)()

    @property
    def _address(self) -> Address:
        return Address(self.actor_type, self.actor_id)

    def _fetch(self, tenant: Tenant, db: Database) -> Message:
        """Read the message's row. Raise if it has been deleted, or is another tenant's."""
        message = lookup.by_request_id(db, self.request_id)
        if message is None:
            raise gone_error(db, self._address, self.request_id)
        lookup.require_own_tenant(db, tenant, message)
        return message

    def _fetch_authorized(self, db: Database, action: str) -> Message:
        """Read the message's row, and raise unless the authorization hook allows the action."""
        message = self._fetch(tenants.current(), db)
        lookup.authorize_stored(message, action, self._context)
        return message


def result_or_raise(reference: MessageReference[R], call: CallResult) -> R:
    """Return the operation's result, or raise the exception that stands for another outcome."""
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


def find_by(
    *,
    request_id: UUID | str | None = None,
    idempotency_key: Id | None = None,
    reference: Any = None,
    authorization_context: Any = UNSET,
) -> MessageReference[Any] | None:
    """Find a message by its request id, or by its idempotency key and a reference to its actor.

    `None` means absent or refused. It never proves that nothing was sent, since a running call is
    invisible until it commits: the safe move is to send the same key again. Raise `MessagePruned`
    for a key whose message has finished and been pruned.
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
