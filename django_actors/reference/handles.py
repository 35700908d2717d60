from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar
from uuid import UUID

from asgiref.sync import sync_to_async

from django_actors.authorization import SYSTEM, AuthorizationRequest, authorize, hook_for
from django_actors.codec import loads
from django_actors.db import database
from django_actors.db.rows import MessageRow
from django_actors.exceptions import InvalidArguments, Unauthorized
from django_actors.identifiers import Address, Id, count, new_uuid, optional_id
from django_actors.records import DeliveryReport, MessageReport, Origin, ReplyTo
from django_actors.reference.messages import MessageReference, deadline_for
from django_actors.registry import Operation, find_operation
from django_actors.services.call import call
from django_actors.services.enqueue import enqueue
from django_actors.services.wait import Answer
from django_actors.timing import clock
from django_actors.turn import current_turn, refuse_inside_turn

if TYPE_CHECKING:
    from django_actors.reference.actors import ActorReference

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Options:
    idempotency_key: str | None = None
    timeout: clock.Duration | None = None
    run_after: clock.Duration | datetime | None = None
    max_attempts: int | None = None
    reply_to: Callable[[MessageReport], Any] | None = None


_NO_OPTIONS = Options()


class OperationHandle(Generic[P, R]):
    """An operation of one actor: call it, enqueue it, or give it options first."""

    __slots__ = ("_actor", "_operation", "_options")

    def __init__(
        self, operation: Operation, actor: ActorReference | None, options: Options = _NO_OPTIONS
    ) -> None:
        self._operation = operation
        self._actor = actor
        self._options = options

    def __repr__(self) -> str:
        actor = self._actor
        return f"{actor.actor_address}.{self._operation.name}" if actor else self._operation.label

    def using(
        self,
        *,
        idempotency_key: Id | None = None,
        timeout: clock.Duration | None = None,
        run_after: clock.Duration | datetime | None = None,
        max_attempts: int | None = None,
        reply_to: Callable[[MessageReport], Any] | None = None,
    ) -> OperationHandle[P, R]:
        """The same operation, with options. They never mix with its arguments."""
        options: dict[str, Any] = {
            "idempotency_key": optional_id(idempotency_key, "idempotency_key"),
            "timeout": None if timeout is None else clock.duration(timeout, "timeout"),
            "run_after": run_after,
            "max_attempts": None if max_attempts is None else count(max_attempts, "max_attempts"),
            "reply_to": reply_to,
        }
        given = {name: value for name, value in options.items() if value is not None}
        return OperationHandle(self._operation, self._actor, replace(self._options, **given))

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run it now, here, after the actor's earlier messages, and give its result."""
        reference, answer = self._call(args, kwargs)
        return reference._result(answer)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> MessageReference[R]:
        """Store it for a worker to run, as part of the current transaction or turn."""
        message = self._message(args, kwargs)
        if self._options.run_after is not None:
            due_at = clock.moment(self._options.run_after, "run_after")
            message.due_at = due_at if due_at > clock.now() else None
        request_id = enqueue(database(), message, deadline_for(self._options.timeout))
        return self._reference(message, request_id)

    async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await sync_to_async(self.__call__)(*args, **kwargs)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> MessageReference[R]:
        return await sync_to_async(self.enqueue)(*args, **kwargs)

    @property
    def _bound(self) -> ActorReference:
        if self._actor is None:
            actor_type, name = self._operation.actor_type, self._operation.name
            raise TypeError(f"Which actor? Use {actor_type}.ref(actor_id).{name}.")
        return self._actor

    def _call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[MessageReference[R], Answer]:
        refuse_inside_turn(self)
        if self._options.run_after is not None:
            raise InvalidArguments(f"{self!r}: a call runs now. With run_after, use .enqueue().")
        message = self._message(args, kwargs)
        message.is_call, message.max_attempts = True, message.max_attempts or 1
        answer = call(database(), message, deadline_for(self._options.timeout))
        return self._reference(message, answer.request_id), answer

    def _message(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> MessageRow:
        operation, options, actor = self._operation, self._options, self._bound
        arguments = operation.encode_arguments(args, kwargs)
        message = MessageRow(
            new_uuid(),
            actor.actor_address,
            operation.name,
            arguments,
            options.idempotency_key,
            options.max_attempts,
            is_query=operation.is_query,
        )
        if turn := current_turn():
            turn.about_to_write()
            message.origin, message.sent_by = Origin.TURN.value, turn.request_id
        elif actor.actor_context is not SYSTEM:
            if operation.internal:
                raise Unauthorized(
                    f"{operation.label} is internal: only turns, reminders, reports and the "
                    "context django_actors.SYSTEM can reach it."
                )
            request = AuthorizationRequest(
                "send", *actor.actor_address, operation.name, loads(arguments), actor.actor_context
            )
            authorize(hook_for(operation.is_query), request)
        message.reply_to = reply_target(options.reply_to, MessageReport)
        return message

    def _reference(self, message: MessageRow, request_id: UUID) -> MessageReference[R]:
        return MessageReference(
            request_id,
            *message.address,
            message.operation,
            message.idempotency_key,
            self._bound.actor_context,
        )


def resolve(target: object, name: str) -> tuple[Operation, Address, Any]:
    """The operation, actor and context behind `cart.charged`, or `self.charged` in a turn."""
    if isinstance(target, OperationHandle):
        return target._operation, target._bound.actor_address, target._bound.actor_context
    actor: Any = getattr(target, "__self__", None)
    operation = find_operation(getattr(actor, "actor_type", ""), getattr(target, "__name__", ""))
    if operation is None or "actor_id" not in vars(actor):
        raise InvalidArguments(
            f"{name} must be an operation of an actor, such as self.paid or Cart.ref(id).paid."
        )
    return operation, Address(actor.actor_type, actor.actor_id), None


def reply_target(
    target: object, report_type: type[MessageReport | DeliveryReport]
) -> ReplyTo | None:
    """Check and authorize a `reply_to`."""
    if target is None:
        return None
    operation, address, context = resolve(target, "reply_to")
    if operation.report_type is not report_type or operation.is_query:
        raise InvalidArguments(
            f"reply_to: {operation.label} must be an @operation with one parameter, "
            f"`report: {report_type.__name__}`."
        )
    if current_turn() is None:
        request = AuthorizationRequest("reply_to", *address, operation.name, {}, context)
        authorize(hook_for(is_query=False), request)
    return ReplyTo(*address, operation.name)
