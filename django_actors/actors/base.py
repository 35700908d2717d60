"""The class that a project's actors subclass."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, Self, TypeAlias, TypeVar, cast
from uuid import UUID

from django_actors.actors.definition import register
from django_actors.actors.handles import reply_target, resolve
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

#: The type of what `SomeActor.ref()` gives, as in `cart: Ref[Cart]`.
Ref: TypeAlias = type[A]


@alters_data("actor_before_save", "remind", "cancel_reminder")
class Actor:
    """A class plus an id, with state and an ordered mailbox.

    State is the annotated attributes, each with a default. `@operation` methods change it, one turn
    at a time, and `@query` methods read it.
    """

    #: The stored name. By default, the name of the class.
    actor_type: ClassVar[str]
    #: Raise it by one, and add a step to `migrate_state`, when stored state changes shape.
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
        """Refer to the actor with this id, which need not exist yet. No database access."""
        if "actor_type" not in vars(cls) or vars(cls).get("actor_abstract"):
            raise TypeError(f"{cls.__name__} is abstract. Call ref() on one of its subclasses.")
        reference = ActorReference(actor_types[cls.actor_type], actor_id, authorization_context)
        # To a type checker a reference is the class, on which operations are typed handles.
        return cast("type[Self]", reference)

    @classmethod
    def migrate_state(cls, version: int, state: dict[str, Any]) -> dict[str, Any]:
        """Take stored state, in its JSON form, from `version` to the next."""
        raise NotImplementedError(f"{cls.__name__} raises state_version without migrate_state().")

    @classmethod
    def actor_authorize(cls, request: AuthorizationRequest) -> bool:
        """What the hook `by_actor` asks. Only True allows. A class without its own refuses all."""
        return False

    def actor_before_save(self) -> None:
        """Runs inside each operation that succeeds, just before the state is stored."""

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
        and only one with the same arguments can move it. `reply_to` hears how each occurrence ends.
        """
        turn = _own_turn(self)
        target, address, _ = resolve(operation, "A reminder's operation", turn.db.alias)
        if address != turn.address or target.is_query:
            raise InvalidArguments("A reminder runs an @operation of the actor that sets it.")
        label = exact_id(target.name if name is None else name, "A reminder's name")
        plan = schedules.plan(
            after=after, at=at, every=every, cron=cron, timezone=timezone, db=turn.db
        )
        listener = reply_target(reply_to, MessageReport, turn.db.alias)
        turn.unset_reminders += (label,)

        def with_arguments(*args: P.args, **kwargs: P.kwargs) -> None:
            arguments = target.encode_arguments(args, kwargs)
            occurrence = reminders.first_occurrence(turn, label, target, arguments, *plan)
            occurrence.reply_to = listener
            reminders.set_reminder(
                _own_turn(self), occurrence, replace=replace, is_named=name is not None
            )

        return with_arguments

    def cancel_reminder(self, name: str) -> bool:
        """True if there was such a reminder. It will not run, even if it is already due."""
        return reminders.cancel_reminder(_own_turn(self), exact_id(name, "A reminder's name"))

    if TYPE_CHECKING:
        # These are methods of the reference. They stand here for the type that `ref` claims.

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
        # Hidden from type checkers, which would take them as leave to set any attribute.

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


def _own_turn(actor: Actor) -> Turn:
    turn, message = current_turn(), vars(actor).get("current_message")
    if turn is None or message is None or message.request_id != turn.request_id:
        raise TypeError("Reminders are set and cancelled on `self`, inside an @operation.")
    return turn
