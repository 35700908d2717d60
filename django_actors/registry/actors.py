"""Actor types, by their stored names."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

from django_actors.codec import FieldsCodec, masked
from django_actors.exceptions import InvalidPayload, UndecodableValue
from django_actors.registry.hints import resolve_hints
from django_actors.registry.operations import Operation
from django_actors.registry.sources import Source
from django_actors.timing import clock

if TYPE_CHECKING:
    from django_actors.actors.base import Actor


class ActorType:
    def __init__(
        self,
        cls: type[Actor],
        name: str,
        defaults: Mapping[str, Any],
        operations: Mapping[str, Operation],
    ) -> None:
        self.cls = cls
        self.name = name
        self.defaults = defaults
        self.operations = operations
        self.is_live = any(operation.options.live for operation in operations.values())
        self.source = Source.of(cls.__module__)
        #: For each operation, the namespace that has it, and what stood there at first.
        self._declared = {
            name: next((vars(c), vars(c)[name]) for c in cls.__mro__ if name in vars(c))
            for name in operations
        }

    @cached_property
    def state(self) -> FieldsCodec:
        hints = resolve_hints(self.cls, self.name)
        fields = {name: hints[name] for name in self.defaults}
        return FieldsCodec(fields, place=f"{self.name}: state field")

    @property
    def expires_after(self) -> timedelta | None:
        return expiry_of(self.cls)

    @property
    def lacks_migration(self) -> bool:
        """True if the class has raised its `state_version`, and overrides no `migrate_state`."""
        owners = [cls for cls in self.cls.__mro__ if "migrate_state" in vars(cls)]
        return self.cls.state_version > 1 and len(owners) == 1

    def is_patched(self, name: str) -> bool:
        """Whether a test has put something else in an operation's place."""
        namespace, declared = self._declared[name]
        return vars(self.cls).get(name, namespace.get(name)) is not declared

    def with_defaults(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: values[name] if name in values else deepcopy(default)
            for name, default in self.defaults.items()
        }

    def build(self, values: Mapping[str, Any], **attributes: Any) -> Actor:
        actor = object.__new__(self.cls)
        vars(actor).update(values, **attributes)
        return actor


def expiry_of(cls: type[Actor]) -> timedelta | None:
    if cls.actor_expires_after is None:
        return None
    name = f"{cls.__name__}.actor_expires_after"
    if not (age := clock.age(cls.actor_expires_after, name)):
        raise InvalidPayload(f"{name} is zero. For an actor that never expires, use None.")
    return age


actor_types: dict[str, ActorType] = {}


def find_operation(actor_type: str, name: str) -> Operation | None:
    found = actor_types.get(actor_type)
    return found.operations.get(name) if found else None


def typed_result(actor_type: str, name: str, stored: Any, tree: Any) -> Any:
    """A stored result as its operation returned it, or as plain JSON if that code has changed."""
    operation = find_operation(actor_type, name)
    if operation is None or stored is None:
        return stored and masked(stored)
    try:
        return operation.result.view(stored, tree)
    except UndecodableValue:
        return masked(stored)
