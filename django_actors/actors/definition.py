"""Reads an actor's class body, and refuses what could not work."""

from __future__ import annotations

import inspect
import re
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, ForwardRef, get_origin

from django_actors.actors.mistakes import refuse_mistakes
from django_actors.actors.operations import Declared
from django_actors.identifiers import count, stored_name
from django_actors.registry import ActorType, Operation, actor_types
from django_actors.registry.actors import expiry_of
from django_actors.registry.hints import annotations_of
from django_actors.registry.sources import Source

if TYPE_CHECKING:
    from django_actors.actors.base import Actor

#: What a class may set for itself.
OPTIONS = frozenset(
    {
        "actor_type",
        "actor_abstract",
        "actor_expires_after",
        "actor_shared",
        "state_version",
        "max_attempts",
        "max_mailbox_length",
        "migrate_state",
    }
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
    parents = [parent for parent in reversed(cls.__mro__) if parent not in root.__mro__]
    members = {key: value for parent in parents for key, value in vars(parent).items()}
    refuse_mistakes(cls, members)
    if _is_abstract(cls):
        return
    name = stored_name(vars(cls).get("actor_type", cls.__name__), f"{cls.__name__}.actor_type")
    source = Source.of(cls.__module__)
    if name in actor_types and not source.is_reload_of(actor_types[name].source):
        other = actor_types[name].cls
        raise TypeError(
            f"The actor type {name!r} is already {other.__module__}.{other.__qualname__}. "
            f"Give {cls.__qualname__} an actor_type of its own."
        )
    fields = dict.fromkeys(field for parent in parents for field in _state_fields(parent))
    declared = {key: value for key, value in members.items() if type(value) is Declared}
    _check_names(cls, members, [*fields, *declared])
    for field in fields:
        if field not in members or field in declared:
            raise TypeError(f"{cls.__name__}.{field} is state, so it needs a default value.")
    count(cls.max_attempts, f"{cls.__name__}.max_attempts")
    count(cls.state_version, f"{cls.__name__}.state_version")
    if cls.max_mailbox_length is not None:
        count(cls.max_mailbox_length, f"{cls.__name__}.max_mailbox_length")
    expiry_of(cls)
    _require_bool(cls, "actor_shared", cls.actor_shared)
    _check_hooks(cls, members)
    operations = {
        key: Operation(
            name,
            key,
            d.function,
            is_query=d.is_query,
            options=d.options,
            module_names=d.module_names,
        )
        for key, d in declared.items()
    }
    cls.actor_type, cls.actor_abstract = name, False
    defaults = {field: members[field] for field in fields}
    actor_types[name] = ActorType(cls, name, defaults, operations)


def _is_abstract(cls: type) -> bool:
    return _require_bool(cls, "actor_abstract", vars(cls).get("actor_abstract", False))


def _require_bool(cls: type, option: str, given: object) -> bool:
    if not isinstance(given, bool):
        raise TypeError(f"{cls.__name__}.{option} is {given!r}, expected True or False.")
    return given


def _check_hooks(cls: type, members: dict[str, Any]) -> None:
    if isinstance(members.get("actor_authorize"), FunctionType):
        # It is only ever asked of the class, so it is a class method whether or not it says so.
        setattr(cls, "actor_authorize", classmethod(members["actor_authorize"]))  # noqa: B010
    for name in "actor_authorize", "actor_before_save":
        if inspect.iscoroutinefunction(getattr(cls, name)):
            raise TypeError(f"{cls.__name__}.{name} must be a plain `def`.")


def _state_fields(cls: type) -> list[str]:
    def is_class_var(hint: Any) -> bool:
        if isinstance(hint, ForwardRef):
            hint = hint.__forward_arg__
        if isinstance(hint, str):
            return bool(_CLASS_VAR.match(hint))
        return hint is ClassVar or get_origin(hint) is ClassVar

    return [name for name, hint in annotations_of(cls).items() if not is_class_var(hint)]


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
