"""`Actor`, the class that a project's actors subclass.

An actor has an id, stored state and a mailbox of pending messages. Each message runs one
`@operation` method. That run is a *turn*: a transaction that holds the lock on the actor's row, so
that an actor's turns never overlap.

An instance of the class exists only as `self` during a turn or a query, or as a read-only snapshot.
Other code holds an `ActorReference`, which `ref()` returns.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, Self, TypeAlias, TypeVar, cast
from uuid import UUID

from django_actors.actors.definition import register
from django_actors.actors.handles import reply_target, resolve_operation
from django_actors.actors.message_reference import MessageReference
from django_actors.actors.reference import ActorReference
from django_actors.authorization import AuthorizationRequest
from django_actors.current_turn import Turn, current_turn
from django_actors.exceptions import InvalidArguments
from django_actors.identifiers import Id, exact_id
from django_actors.mailbox import reminders
from django_actors.records import CurrentMessage, MessageReport
from django_actors.registry import actor_types
from django_actors.templating import alters_data
from django_actors.timing import clock, schedules

P = ParamSpec("P")
A = TypeVar("A", bound="Actor")

#: The type of the reference that `SomeActor.ref()` returns, as in `cart: Ref[Cart]`.
Ref: TypeAlias = type[A]


@alters_data("actor_before_save", "remind", "cancel_reminder")
class Actor:
    """The base class for actors: objects with an id, stored state and an ordered mailbox.

    The state is the annotated attributes, each with a default. `@operation` methods change the
    state, one turn at a time, and `@query` methods read it.
    """

    #: The name under which actors of this class are stored. By default, the name of the class.
    actor_type: ClassVar[str]
    #: When the stored state changes shape, raise this by one and add a step to `migrate_state`.
    state_version: ClassVar[int] = 1
    #: Attempts at an enqueued message before it is dead.
    max_attempts: ClassVar[int] = 5
    #: With this many messages waiting, a further send raises `MailboxFull`.
    max_mailbox_length: ClassVar[int | None] = None
    #: An actor that has run no operation for this long, and has no message, is destroyed.
    actor_expires_after: ClassVar[timedelta | str | None] = None
    #: Lets all tenants use the same actors. Otherwise an actor belongs to its first tenant.
    actor_shared: ClassVar[bool] = False
    #: Marks a base class, which is not an actor type itself. Subclasses do not inherit it.
    actor_abstract: ClassVar[bool] = False

    actor_id: str
    current_message: CurrentMessage

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register(cls, Actor)

    def __init__(self, *args: object, **kwargs: object) -> None:
        name = type(self).__name__
        raise TypeError(f"Actors are not built by hand. Use {name}.ref(actor_id).")

    def __repr__(self) -> str:
        fields = actor_types[self.actor_type].defaults
        state = "".join(f" {name}={reprlib.repr(getattr(self, name))}" for name in fields)
        return f"<{self.actor_type} {self.actor_id!r}{state}>"

    @classmethod
    def ref(cls, actor_id: Id, *, authorization_context: Any = None) -> type[Self]:
        """Return a reference to the actor with this id, which need not exist yet.

        This does not touch the database. `authorization_context`, such as `request.user`, is passed
        to the authorization hooks whenever the reference is used.
        """
        if "actor_type" not in vars(cls) or vars(cls).get("actor_abstract"):
            raise TypeError(f"{cls.__name__} is abstract. Call ref() on one of its subclasses.")
        reference = ActorReference(actor_types[cls.actor_type], actor_id, authorization_context)
        # Type checkers are told that a reference is the class itself. On the class they see each
        # operation as an `OperationHandle` with the method's own parameter and return types.
        return cast("type[Self]", reference)

    @classmethod
    def migrate_state(cls, version: int, state: dict[str, Any]) -> dict[str, Any]:
        """Override this to convert stored state, in its JSON form, from `version` to the next."""
        raise NotImplementedError(f"{cls.__name__} raises state_version without migrate_state().")

    @classmethod
    def actor_authorize(cls, request: AuthorizationRequest) -> bool:
        """Override this to authorize requests, if a hook is set to `authorization.by_actor`.

        Only True allows a request. This default refuses every request.
        """
        return False

    def actor_before_save(self) -> None:
        """Override this to run code at the end of each successful operation, before the save."""

    def remind(
        self,
        operation: Callable[P, Any],
        *,
        name: str | None = None,
        after: clock.Duration | None = None,
        at: datetime | None = None,
        every: clock.Duration | None = None,
        cron: str | None = None,
        timezone: str | tzinfo | None = None,
        replace: bool = True,
        reply_to: Callable[[MessageReport], Any] | None = None,
    ) -> Callable[P, None]:
        """Have one of this actor's operations run later. Call the result with its arguments.

        The reminder commits with the turn. Setting a name again moves that reminder, or with
        `replace=False` leaves it as it is. Without `name`, a reminder is named after its operation,
        and only a reminder with the same arguments can move it. `reply_to` is an operation that
        gets a report on how each occurrence ended.
        """
        turn = _turn_of(self)
        target, address, _ = resolve_operation(operation, "A reminder's operation", turn.db.alias)
        if address != turn.address or target.is_query:
            raise InvalidArguments("A reminder runs an @operation of the actor that sets it.")
        reminder_name = exact_id(target.name if name is None else name, "A reminder's name")
        plan = schedules.plan(
            after=after, at=at, every=every, cron=cron, timezone=timezone, db=turn.db
        )
        report_target = reply_target(reply_to, MessageReport, turn.db.alias)
        # `set_reminder` removes the name again. If the project forgets to call `with_arguments`,
        # the name is left, and the turn fails instead of losing the reminder in silence.
        turn.incomplete_reminders += (reminder_name,)

        def with_arguments(*args: P.args, **kwargs: P.kwargs) -> None:
            arguments = target.encode_arguments(args, kwargs)
            occurrence = reminders.first_occurrence(turn, reminder_name, target, arguments, *plan)
            occurrence.reply_to = report_target
            reminders.set_reminder(
                _turn_of(self), occurrence, replace=replace, is_named=name is not None
            )

        return with_arguments

    def cancel_reminder(self, name: str) -> bool:
        """Cancel a reminder, even one that is already due. Return True if it existed."""
        return reminders.cancel_reminder(_turn_of(self), exact_id(name, "A reminder's name"))

    if TYPE_CHECKING:
        # These methods belong to `ActorReference`. They are declared here because `ref` tells type
        # checkers that a reference is this class.

        @classmethod
        def snapshot(cls) -> Self: ...
        @classmethod
        def exists(cls) -> bool: ...
        @classmethod
        def destroy(cls, *, purge: bool = False) -> bool: ...
        @classmethod
        def find_by(
            cls,
            *,
            request_id: UUID | str | None = None,
            idempotency_key: Id | None = None,
            authorization_context: Any = ...,
        ) -> MessageReference[Any] | None: ...
        @classmethod
        async def asnapshot(cls) -> Self: ...
        @classmethod
        async def aexists(cls) -> bool: ...
        @classmethod
        async def adestroy(cls, *, purge: bool = False) -> bool: ...
        @classmethod
        async def afind_by(
            cls,
            *,
            request_id: UUID | str | None = None,
            idempotency_key: Id | None = None,
            authorization_context: Any = ...,
        ) -> MessageReference[Any] | None: ...

    else:
        # A type checker that saw `__setattr__` would allow any attribute to be assigned.

        def __setattr__(self, name: str, value: object) -> None:
            if "current_message" not in vars(self):
                raise AttributeError("A snapshot is read-only. Change state in an @operation.")
            declared = name in actor_types[self.actor_type].defaults
            if not declared and not isinstance(getattr(type(self), name, None), property):
                raise AttributeError(
                    f"{self.actor_type} has no state field {name!r}, so it would not be stored. "
                    f"Declare it on the class, as `{name}: {type(value).__name__} = ...`."
                )
            object.__setattr__(self, name, value)

        def __delattr__(self, name: str) -> None:
            raise AttributeError(f"{self.actor_type}.{name} cannot be deleted. Assign to it.")


def _turn_of(actor: Actor) -> Turn:
    """Return the running turn, or raise unless `actor` is that turn's own `self`."""
    turn, message = current_turn(), vars(actor).get("current_message")
    if turn is None or message is None or message.request_id != turn.request_id:
        raise TypeError("Reminders are set and cancelled on `self`, inside an @operation.")
    return turn
