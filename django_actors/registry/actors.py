"""The registry of actor types.

An actor type is a project's subclass of `Actor`. `actors/definition.py` checks the class and adds
an `ActorType` to `actor_types`. The mailbox engine looks the type up by the name that a row stores,
to build the actor and run its operations.
"""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

from django_actors.codec import FieldsCodec, masked
from django_actors.exceptions import InvalidPayload, UndecodableValue
from django_actors.registry.introspection import Source, resolve_hints
from django_actors.registry.operations import Operation
from django_actors.timing import clock

if TYPE_CHECKING:
    from django_actors.actors.base import Actor


class ActorType:
    """What the library knows about one actor class: its stored name, state fields and operations.

    Variables that hold an `ActorType` are often called `kind`, since `actor_type` is the name as a
    string.
    """

    def __init__(
        self,
        cls: type[Actor],
        name: str,
        defaults: Mapping[str, Any],
        operations: Mapping[str, Operation],
    ) -> None:
        self.cls = cls
        self.name = name
        #: The default value of each state field. The keys are all of the state fields.
        self.defaults = defaults
        self.operations = operations
        #: Whether it has a `@query(live=True)`, so that watchers must learn of its changes.
        self.is_live = any(operation.options.live for operation in operations.values())
        self.source = Source.of(cls.__module__)
        #: For `is_patched`: by operation name, the namespace of the class that defines the
        #: operation, and the attribute that the namespace held at registration.
        self._declared = {
            name: next((vars(base), vars(base)[name]) for base in cls.__mro__ if name in vars(base))
            for name in operations
        }

    @cached_property
    def state(self) -> FieldsCodec:
        """The codec that converts the state fields to JSON and back.

        It is built on first use, so that a hint may name a class that its module defines later.
        """
        hints = resolve_hints(self.cls, self.name)
        fields = {name: hints[name] for name in self.defaults}
        return FieldsCodec(fields, place=f"{self.name}: state field")

    @property
    def expires_after(self) -> timedelta | None:
        """How long an actor of this type may be idle before it is destroyed, or None for ever."""
        return expiry_of(self.cls)

    @property
    def lacks_migration(self) -> bool:
        """Whether the class has a `state_version` above 1, but no `migrate_state` of its own."""
        owners = [cls for cls in self.cls.__mro__ if "migrate_state" in vars(cls)]
        return self.cls.state_version > 1 and len(owners) == 1

    def is_patched(self, name: str) -> bool:
        """Whether the operation has been replaced on the class, as `mock.patch` does in a test."""
        namespace, declared = self._declared[name]
        return vars(self.cls).get(name, namespace.get(name)) is not declared

    def with_defaults(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return every state field: its value from `values`, or else a copy of its default."""
        return {
            name: values[name] if name in values else deepcopy(default)
            for name, default in self.defaults.items()
        }

    def build(self, values: Mapping[str, Any], **attributes: Any) -> Actor:
        """Return an instance of the class with these state values and further attributes.

        It bypasses `Actor.__init__` and `Actor.__setattr__`, which would both refuse.
        """
        actor = object.__new__(self.cls)
        vars(actor).update(values, **attributes)
        return actor


def expiry_of(cls: type[Actor]) -> timedelta | None:
    """Return the class's `actor_expires_after` as a `timedelta`. Raise if it is invalid."""
    if cls.actor_expires_after is None:
        return None
    name = f"{cls.__name__}.actor_expires_after"
    if not (age := clock.age(cls.actor_expires_after, name)):
        raise InvalidPayload(f"{name} is zero. For an actor that never expires, use None.")
    return age


#: Every actor type of this process, by its stored name.
actor_types: dict[str, ActorType] = {}


def find_operation(actor_type: str, name: str) -> Operation | None:
    """Return the operation or query with these stored names, or None if this process lacks it."""
    found = actor_types.get(actor_type)
    return found.operations.get(name) if found else None


def typed_result(actor_type: str, name: str, stored: Any, tree: Any) -> Any:
    """Convert a message's stored result back to the type that its operation returns.

    If the operation is gone, or the result does not fit its present return hint, return the plain
    JSON with any secrets masked. `tree` is the stored `result_fields_set`, which records the fields
    that were set explicitly on the result's pydantic models.
    """
    operation = find_operation(actor_type, name)
    if operation is None or stored is None:
        return stored and masked(stored)
    try:
        return operation.result.view(stored, tree)
    except UndecodableValue:
        return masked(stored)
