"""Operation handles: where a call or an enqueue of an actor's operation begins.

`Cart.ref(7).add` is an `OperationHandle`. It holds only the public methods, and passes each on to
its `Target`, which has the operation, the actor and the options. A send then has three steps:

1. Check the arguments, and encode them into a `MessageRow`.
2. Ask the project's authorization hook. A send from inside a *turn* (a running operation) is
   trusted, and skips this step.
3. Hand the message to the mailbox engine. `mailbox.call.call` runs it now, in this process, and
   `mailbox.enqueue.enqueue` stores it for a worker.

To follow a call, read `Target.call`, and then `mailbox/call.py`.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, TypeVar
from uuid import UUID

from asgiref.sync import sync_to_async

from django_actors import tenants
from django_actors.actors.message_reference import MessageReference, result_or_raise
from django_actors.actors.watching import Peek, watch_results
from django_actors.authorization import SYSTEM, AuthorizationRequest, authorize, hook_for
from django_actors.carried import sending
from django_actors.codec import dumps, loads
from django_actors.codec.sealed import mask
from django_actors.conf import call_timeout
from django_actors.current_turn import current_turn, refuse_inside_turn
from django_actors.db import Database, database
from django_actors.exceptions import InvalidArguments, Unauthorized
from django_actors.identifiers import Address, Id, count, new_uuid, optional_id, priority_of
from django_actors.mailbox import ownership
from django_actors.mailbox.call import call
from django_actors.mailbox.enqueue import enqueue
from django_actors.mailbox.store.rows import MessageRow
from django_actors.mailbox.wait import CallResult
from django_actors.records import DeliveryReport, MessageReport, Origin, ReplyTo
from django_actors.registry import Operation, find_operation
from django_actors.registry.operations import Arguments
from django_actors.templating import alters_data
from django_actors.timing import clock

if TYPE_CHECKING:
    from django_actors.actors.reference import ActorReference

P = ParamSpec("P")
R = TypeVar("R")
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@alters_data("enqueue", "acall", "aenqueue")
class OperationHandle(Generic[P, R]):
    """An operation of one actor. Call it, enqueue it, or first give it options with `using`."""

    __slots__ = ("_target",)

    def __init__(self, target: Target) -> None:
        self._target = target

    def __repr__(self) -> str:
        return str(self._target)

    @property
    def alters_data(self) -> bool:
        """Tells Django's templates not to call an operation. A template may call a query."""
        return not self._target.operation.is_query

    def using(
        self,
        *,
        idempotency_key: Id | None = None,
        timeout: clock.Duration | None = None,
        run_after: clock.Duration | datetime | None = None,
        max_attempts: int | None = None,
        reply_to: Callable[[MessageReport], Any] | None = None,
        priority: int | None = None,
    ) -> OperationHandle[P, R]:
        """Return a handle for the same operation, with these options for the send.

        Options have a method of their own so that they never clash with the operation's arguments.
        """
        options: dict[str, Any] = {
            "idempotency_key": optional_id(idempotency_key, "idempotency_key"),
            "timeout": None if timeout is None else clock.duration(timeout, "timeout"),
            "run_after": run_after,
            "max_attempts": None if max_attempts is None else count(max_attempts, "max_attempts"),
            "reply_to": reply_to,
            "priority": None if priority is None else priority_of(priority),
        }
        given = {name: value for name, value in options.items() if value is not None}
        return OperationHandle(self._target._replace(**given))

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the operation in this process, after the actor's earlier messages.

        Return its result, or raise if it was rejected, failed or timed out.
        """
        return result_or_raise(*self._target.call(args, kwargs))  # type: ignore[no-any-return]

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> MessageReference[R]:
        """Store a message for a worker to run, as part of the current transaction or turn."""
        return self._target.enqueue(args, kwargs)

    def peek(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a query on the committed state, without waiting for pending messages or a turn."""
        peek, db = Peek(self._target, args, kwargs), self._target.database()
        return db.retrying(lambda: peek.run(db)).result  # type: ignore[no-any-return]

    def watch(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[R, None]:
        """Yield a live query's present result, and then each result that differs from the last."""
        return watch_results(Peek(self._target, args, kwargs))

    async def apeek(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await sync_to_async(self.peek)(*args, **kwargs)

    async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await sync_to_async(self.__call__)(*args, **kwargs)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> MessageReference[R]:
        return await sync_to_async(self.enqueue)(*args, **kwargs)


class Target(NamedTuple):
    """The contents of an `OperationHandle`: an operation, its actor, and the options of `using`.

    It is separate from the handle so that these names stay out of the public API.
    """

    operation: Operation
    #: None for a handle that was read from the class (`Cart.add`), and not from a reference.
    actor: ActorReference | None = None
    idempotency_key: str | None = None
    timeout: clock.Duration | None = None
    run_after: clock.Duration | datetime | None = None
    max_attempts: int | None = None
    reply_to: Callable[[MessageReport], Any] | None = None
    priority: int | None = None
    #: A hash of the user who owns the idempotency key. Only the HTTP views set it.
    key_owner: UUID | None = None

    def call(self, args: Args, kwargs: Kwargs) -> tuple[MessageReference[Any], CallResult]:
        """Check and authorize a call, and run it. `result_or_raise` reads the answer."""
        refuse_inside_turn(self)
        if self.run_after is not None:
            raise InvalidArguments(f"{self}: a call runs now. With run_after, use .enqueue().")
        db = self.database()
        arguments = self.operation.encode_arguments(args, kwargs)
        message = self.new_message(self.bound.actor_address, arguments)
        message.is_call = True
        # The caller sees a failure at once, so a call is retried only if it asks to be.
        message.max_attempts = self.max_attempts or 1
        self.authorize(db, message)
        message.reply_to = reply_target(self.reply_to, MessageReport, db.alias)
        with sending(message.work) as carried:
            message.carried = carried
            result = call(db, message, call_timeout(self.timeout))
        return self.reference(db, result.request_id), result

    def enqueue(self, args: Args, kwargs: Kwargs) -> MessageReference[Any]:
        """Check and authorize a message, and store it for a worker."""
        db, address = self.database(), self.bound.actor_address
        message = self.new_message(address, self.operation.encode_arguments(args, kwargs))
        if turn := current_turn():
            turn.about_to_write(db.alias)
            message.origin = Origin.TURN.value
            message.sent_by = turn.request_id
            message.sender = turn.address.digest
        else:
            self.authorize(db, message)
        message.reply_to = reply_target(self.reply_to, MessageReport, db.alias)
        if self.run_after is not None:
            due_at = clock.moment(self.run_after, "run_after", db)
            message.due_at = due_at if due_at > clock.now(db) else None
        with sending(message.work) as carried:
            message.carried = carried
            request_id = enqueue(db, message, call_timeout(self.timeout))
        return self.reference(db, request_id)

    def new_message(self, address: Address, arguments: Arguments) -> MessageRow:
        """Return a message for this operation, with a new request id. It is not stored yet."""
        operation = self.operation
        return MessageRow(
            new_uuid(),
            address,
            operation.name,
            arguments.text,
            self.idempotency_key,
            self.max_attempts,
            key_owner=self.key_owner,
            is_query=operation.is_query,
            fields_set=arguments.fields_set,
            priority=operation.options.priority if self.priority is None else self.priority,
        )

    def authorize(self, db: Database, message: MessageRow) -> None:
        """Raise `Unauthorized` unless the reference's authorization context may send this."""
        operation, context = self.operation, self.bound.actor_context
        if context is SYSTEM:
            return
        if operation.internal:
            raise Unauthorized(
                f"{operation.label} is internal: only turns, reminders, reports and the "
                "context django_actors.SYSTEM can reach it."
            )
        arguments = loads(mask(message.arguments))
        request = AuthorizationRequest(
            "send", *message.address, operation.name, arguments, context, db.alias
        )
        authorize(hook_for(operation.is_query), request)

    def reference(self, db: Database, request_id: UUID) -> MessageReference[Any]:
        """Return the `MessageReference` with which the sender can follow its message."""
        actor, name, key = self.bound, self.operation.name, self.idempotency_key
        return MessageReference(
            request_id, *actor.actor_address, name, key, actor.actor_context, db.alias
        )

    def database(self) -> Database:
        """Return the database that the reference is tied to, or else the routed one."""
        return database(self.bound.actor_database)

    @property
    def bound(self) -> ActorReference:
        """The actor. Raises `TypeError` for a handle that was read from the class."""
        if self.actor is None:
            actor_type, name = self.operation.actor_type, self.operation.name
            raise TypeError(f"Which actor? Use {actor_type}.ref(actor_id).{name}.")
        return self.actor

    @staticmethod
    def of(handle: OperationHandle[..., Any]) -> Target:
        """Return the target inside a handle."""
        return handle._target

    def __str__(self) -> str:
        actor = self.actor
        return f"{actor.actor_address}.{self.operation.name}" if actor else self.operation.label


def resolve_operation(target: Any, name: str, alias: str | None) -> tuple[Operation, Address, Any]:
    """Return the operation, actor address and authorization context that `target` stands for.

    `target` is a handle such as `Cart.ref(7).charged`, or a method such as `self.charged` in a
    turn. `name` is what errors call it. `alias` is the database of the work that names it.
    """
    if isinstance(target, OperationHandle):
        reference = Target.of(target).bound
        if alias and reference.actor_database not in (None, alias):
            raise InvalidArguments(
                f"{name} is on the database {reference.actor_database!r}, and this work on "
                f"{alias!r}. Nothing crosses between them."
            )
        return Target.of(target).operation, reference.actor_address, reference.actor_context
    actor: Any = getattr(target, "__self__", None)
    operation = find_operation(getattr(actor, "actor_type", ""), getattr(target, "__name__", ""))
    if operation is None or "actor_id" not in vars(actor):
        raise InvalidArguments(
            f"{name} must be an operation of an actor, such as self.paid or Cart.ref(id).paid."
        )
    return operation, Address(actor.actor_type, actor.actor_id), None


def reply_target(
    target: object, report_type: type[MessageReport | DeliveryReport], alias: str | None
) -> ReplyTo | None:
    """Check and authorize a project's `reply_to`, and return it in stored form.

    `reply_to` names the operation that gets a *report* when a message or a delivery ends. `target`
    is that operation, or a `functools.partial` of it that binds its other arguments.

    `alias` is the database of the work. It is None when a schedule is only being checked.
    """
    if target is None:
        return None
    keywords: dict[str, Any] = {}
    while isinstance(target, partial):
        if target.args:
            raise InvalidArguments(
                "reply_to: a partial binds its arguments by keyword, as in "
                "partial(self.charged, order=7)."
            )
        keywords = target.keywords | keywords
        target = target.func
    operation, address, context = resolve_operation(target, "reply_to", alias)
    if operation.report_type is not report_type or operation.is_query:
        raise InvalidArguments(
            f"reply_to: {operation.label} must be an @operation with one parameter "
            f"`report: {report_type.__name__}`. Bind any others with functools.partial."
        )
    text, fields_set = operation.encode_bound(keywords)
    if (turn := current_turn()) is None:
        masked_arguments = loads(mask(text))
        request = AuthorizationRequest(
            "reply_to", *address, operation.name, masked_arguments, context, alias or ""
        )
        authorize(hook_for(is_query=False), request)
    # A report is a message to its actor, so a tenant may not direct one at another tenant's actor.
    is_senders_own_actor = turn is not None and turn.address == address
    if alias and not is_senders_own_actor and (tenant := tenants.current()):
        db = database(alias)
        db.retrying(lambda: ownership.require_use(db, address, tenant))
    if len(operation.names) == 1:
        return ReplyTo(*address, operation.name)
    bound = {"report": operation.report_parameter, "bound": loads(text), "fields_set": fields_set}
    return ReplyTo(*address, operation.name, dumps(bound))
