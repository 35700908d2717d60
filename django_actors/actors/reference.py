"""`ActorReference`, which `Actor.ref()` returns, and the blocks `atomic()` and `bulk()`.

A reference names one actor, and holds the caller's authorization context. It keeps no state of the
actor's. Its operations are `OperationHandle`s (see `handles.py`). The methods here read or destroy
the actor as a whole, after asking the project's authorization hook.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FunctionType
from typing import TYPE_CHECKING, Any
from uuid import UUID

from asgiref.sync import sync_to_async

from django_actors import tenants
from django_actors.actors.handles import OperationHandle, Target
from django_actors.actors.message_reference import MessageReference, find_by
from django_actors.authorization import SYSTEM, UNSET, AuthorizationRequest, authorize
from django_actors.conf import call_timeout
from django_actors.current_turn import refuse_inside_turn
from django_actors.db import Database, database
from django_actors.db.buffer import buffering
from django_actors.erasure.destroy import destroy
from django_actors.erasure.purge import purge_actor
from django_actors.exceptions import InvalidArguments, UndecodableValue
from django_actors.identifiers import Address, Id, exact_id
from django_actors.mailbox import ownership
from django_actors.mailbox.lifecycle import lock_actors
from django_actors.mailbox.state import State
from django_actors.mailbox.store import instances
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.registry import ActorType, Unrunnable
from django_actors.routing import RoutingScope, routed_alias, staying_on, write_alias
from django_actors.templating import alters_data
from django_actors.timing import clock

if TYPE_CHECKING:
    from django_actors.actors.base import Actor


@alters_data("destroy", "adestroy")
class ActorReference:
    """A reference to one actor. Its attributes are the actor's operations, and the methods here.

    Its own data attributes start with `actor_`, which the name of an operation cannot.
    """

    __slots__ = ("actor_address", "actor_context", "actor_database", "actor_kind")

    def __init__(self, kind: ActorType, actor_id: Id, context: Any) -> None:
        #: The registry's entry for the class. `actor_type` is that entry's name.
        self.actor_kind = kind
        self.actor_address = Address(kind.name, exact_id(actor_id, f"{kind.name}: the actor id"))
        self.actor_context = context
        #: The alias to which `on_database` has tied the reference. If None, each use is routed.
        self.actor_database = routed_alias(RoutingScope.REFERENCES)

    def __repr__(self) -> str:
        return f"{self.actor_type}.ref({self.actor_id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorReference) and (
            (self.actor_address, self.actor_database) == (other.actor_address, other.actor_database)
        )

    def __hash__(self) -> int:
        return hash(self.actor_address)

    def __getattr__(self, name: str) -> OperationHandle[..., Any]:
        if name.startswith(("actor_", "__")):
            raise AttributeError(name)
        kind = self.actor_kind
        if name in kind.operations:
            # A mock that a test has put on the class is called directly. A function that it has
            # put there is still sent as a message, and the turn runs it.
            if kind.is_patched(name) and type(mock := getattr(kind.cls, name)) is not FunctionType:
                return mock  # type: ignore[no-any-return]
            return OperationHandle(Target(kind.operations[name], self))
        if name in kind.defaults:
            raise AttributeError(f"{name} is state. Read it with .snapshot().{name}, or a @query.")
        known = ", ".join(kind.operations) or "none"
        raise AttributeError(f"{kind.name} has no operation {name!r}. It has: {known}.")

    @property
    def actor_type(self) -> str:
        return self.actor_address.actor_type

    @property
    def actor_id(self) -> str:
        return self.actor_address.actor_id

    def snapshot(self) -> Actor:
        """Return a read-only instance with the committed state, or a new actor's default state."""
        instance = _read_instance(self, "snapshot")
        state = State(self.actor_kind, instance)
        try:
            state.require_known_version()
        except Unrunnable as newer:
            raise UndecodableValue(f"{newer}.") from None
        return self.actor_kind.build(state.load(), actor_id=self.actor_id)

    def exists(self) -> bool:
        """Whether the actor has stored state."""
        return _read_instance(self, "exists").state is not None

    def destroy(self, *, purge: bool = False) -> bool:
        """Delete the actor's state, messages and reminders. Return True if there were any.

        With `purge`, also erase the messages and deliveries that the actor has sent.
        """
        refuse_inside_turn(f"{self!r}.destroy()")
        if not isinstance(purge, bool):
            raise InvalidArguments(f"purge is {type(purge).__name__}, expected True or False.")
        action, service = ("purge", purge_actor) if purge else ("destroy", destroy)
        return service(
            _authorized_database(self, "AUTHORIZE_DESTROY", action, action), self.actor_address
        )

    def find_by(
        self,
        *,
        request_id: UUID | str | None = None,
        idempotency_key: Id | None = None,
        authorization_context: Any = UNSET,
    ) -> MessageReference[Any] | None:
        """Find one of this actor's messages, as `django_actors.find_by` does."""
        return find_by(
            request_id=request_id,
            idempotency_key=idempotency_key,
            reference=self,
            authorization_context=authorization_context,
        )

    async def asnapshot(self) -> Actor:
        return await sync_to_async(self.snapshot)()

    async def aexists(self) -> bool:
        return await sync_to_async(self.exists)()

    async def adestroy(self, *, purge: bool = False) -> bool:
        return await sync_to_async(self.destroy)(purge=purge)

    async def afind_by(self, **selector: Any) -> MessageReference[Any] | None:
        return await sync_to_async(self.find_by)(**selector)


def _authorized_database(actor: ActorReference, hook: str, action: str, operation: str) -> Database:
    """Ask the hook in the setting named `hook`, and return the actor's database if it allows."""
    db, context = database(actor.actor_database), actor.actor_context
    authorize(
        hook, AuthorizationRequest(action, *actor.actor_address, operation, {}, context, db.alias)
    )
    return db


def _read_instance(actor: ActorReference, operation: str) -> InstanceRow:
    """Authorize a read, and return the actor's committed row without locking it."""
    db = _authorized_database(actor, "AUTHORIZE_QUERY", "read", operation)

    def read() -> InstanceRow:
        instance = instances.read(db, actor.actor_address)
        ownership.require_use(db, actor.actor_address, tenants.current(), instance)
        return instance

    return db.retrying(read)


@contextmanager
def atomic(*actors: type[Actor], timeout: clock.Duration | None = None) -> Iterator[None]:
    """Open a transaction and lock these actors, in a fixed order that rules out deadlocks.

    Raise `ActorBusy` if they cannot all be locked within `timeout`.
    """
    refuse_inside_turn("django_actors.atomic()")
    given: tuple[object, ...] = actors
    references = [actor for actor in given if isinstance(actor, ActorReference)]
    if len(references) < len(actors):
        raise TypeError("atomic() takes references to actors, such as Account.ref(id).")
    usual_alias = cache(write_alias)
    aliases = {each.actor_database or usual_alias() for each in references} or {usual_alias()}
    alias, *other_aliases = sorted(aliases)
    if other_aliases:
        raise InvalidArguments(
            "atomic() is one transaction, but its actors are on "
            f"{alias!r} and {other_aliases[0]!r}."
        )
    addresses = [each.actor_address for each in references]
    with staying_on(alias), lock_actors(database(alias), addresses, call_timeout(timeout)):
        yield


@contextmanager
def bulk() -> Iterator[None]:
    """Open a transaction that inserts enqueued messages, deliveries and tasks many at a time."""
    db = database()
    with staying_on(db.alias), buffering(db):
        yield


def trusted(target: Any) -> Any:
    """Return a copy of a handle, or of a `partial` of one, that has the context `SYSTEM`.

    Sends through the copy pass every authorization hook. Any other value is returned unchanged.
    """
    if isinstance(target, partial):
        return partial(trusted(target.func), *target.args, **target.keywords)
    if not isinstance(target, OperationHandle):
        return target
    original = Target.of(target)
    actor = ActorReference(original.bound.actor_kind, original.bound.actor_id, SYSTEM)
    actor.actor_database = original.bound.actor_database
    return OperationHandle(original._replace(actor=actor))
