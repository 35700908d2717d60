"""Reads an actor's class body, and refuses what could not work."""

from __future__ import annotations

import inspect
import re
from typing import TYPE_CHECKING, Any, ClassVar, get_origin

from django_actors.actor.operations import Declared
from django_actors.identifiers import count, stored_name
from django_actors.registry import ActorType, Operation, actor_types

if TYPE_CHECKING:
    from django_actors.actor import Actor

#: What a class may set for itself.
OPTIONS = frozenset(
    {"actor_type", "state_version", "max_attempts", "max_mailbox_length", "migrate_state"}
)
#: The library's other names on an actor or a reference. Any added later starts with `actor_`.
TAKEN = frozenset(
    {"ref", "current_message", "remind", "cancel_reminder"}
    | {
        prefix + name
        for prefix in ("", "a")
        for name in ("snapshot", "exists", "destroy", "find_by")
    }
)

_CLASS_VAR = re.compile(r"(\w+\.)*ClassVar\b")


def register(cls: type[Actor], root: type) -> None:
    name = stored_name(vars(cls).get("actor_type", cls.__name__), f"{cls.__name__}.actor_type")
    if name in actor_types:
        other = actor_types[name].cls
        raise TypeError(
            f"The actor type {name!r} is already {other.__module__}.{other.__qualname__}. "
            f"Give {cls.__qualname__} an actor_type of its own."
        )
    members: dict[str, Any] = {}
    fields: dict[str, None] = {}
    for parent in reversed(cls.__mro__):
        if parent not in root.__mro__:
            members.update(vars(parent))
            fields.update(dict.fromkeys(_state_fields(parent)))
    declared = {key: value for key, value in members.items() if isinstance(value, Declared)}
    _check_names(cls, members, [*fields, *declared])
    for field in fields:
        if field not in members or field in declared:
            raise TypeError(f"{cls.__name__}.{field} is state, so it needs a default value.")
    count(cls.max_attempts, f"{cls.__name__}.max_attempts")
    count(cls.state_version, f"{cls.__name__}.state_version")
    if cls.max_mailbox_length is not None:
        count(cls.max_mailbox_length, f"{cls.__name__}.max_mailbox_length")
    operations = {
        key: Operation(name, key, value.function, is_query=value.is_query, options=value.options)
        for key, value in declared.items()
    }
    cls.actor_type = name
    actor_types[name] = ActorType(
        cls, name, {field: members[field] for field in fields}, operations
    )


def _state_fields(cls: type) -> list[str]:
    def is_class_var(hint: Any) -> bool:
        if isinstance(hint, str):
            return bool(_CLASS_VAR.match(hint))
        return hint is ClassVar or get_origin(hint) is ClassVar

    return [name for name, hint in inspect.get_annotations(cls).items() if not is_class_var(hint)]


def _check_names(cls: type, members: dict[str, Any], fields_and_operations: list[str]) -> None:
    for name in fields_and_operations:
        if name in OPTIONS or name in TAKEN or name.startswith("actor_"):
            advice = " To set that option, leave out the annotation." if name in OPTIONS else ""
            raise TypeError(
                f"{cls.__name__}.{name} takes one of the library's names, as does any that starts "
                f"with 'actor_'. Rename it.{advice}"
            )
    if "__init__" in members:
        raise TypeError(
            f"{cls.__name__}.__init__ would never run. Declare state as annotated attributes."
        )
