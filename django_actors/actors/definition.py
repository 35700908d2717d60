"""Read an actor's class body, refuse what could not work, and register the actor type.

`Actor.__init_subclass__` calls `register`, so every error here is raised when the project's module
is imported. The *state* of an actor is its annotated attributes. Its *operations* are the methods
with `@operation` or `@query`, which appear in the class body as `Declared` objects.
"""

from __future__ import annotations

import dataclasses
import inspect
import logging
import re
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence, MutableSet
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, ForwardRef, get_origin

from django.db.models import Model
from pydantic import BaseModel

from django_actors.actors.operations import Declared
from django_actors.codec.parts import parts_of
from django_actors.identifiers import count, stored_name
from django_actors.registry import ActorType, Operation, actor_types
from django_actors.registry.actors import expiry_of
from django_actors.registry.introspection import Source, annotations_of

if TYPE_CHECKING:
    from django_actors.actors.base import Actor

#: The attributes of `Actor` that a subclass may override to configure itself.
_CLASS_OPTIONS = frozenset(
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
#: The library's other names on an actor or a reference, which state and operations cannot have.
#: Every new name starts with `actor_`, so that it cannot clash with an existing project's.
_RESERVED_NAMES = frozenset(
    {"ref", "current_message", "remind", "cancel_reminder"}
    | {
        prefix + name
        for prefix in ("", "a")
        for name in ("snapshot", "exists", "destroy", "find_by")
    }
)

#: Recognizes `ClassVar` in an annotation that is still a string.
_CLASS_VAR = re.compile(r"(\w+\.)*ClassVar\b")

_MUTABLE_TYPES = MutableSequence, MutableMapping, MutableSet, Iterator, Model
#: Values of these types have attributes that can be set, but nobody keeps an actor's data in them.
_HARMLESS_TYPES = type, ModuleType, logging.Logger, logging.LoggerAdapter


def register(cls: type[Actor], root: type) -> None:
    """Check a new subclass of `Actor` and, unless it is abstract, add it to `actor_types`.

    `root` is `Actor` itself, whose own attributes are neither state nor operations.
    """
    parents = [parent for parent in reversed(cls.__mro__) if parent not in root.__mro__]
    members = {key: value for parent in parents for key, value in vars(parent).items()}
    _refuse_mistakes(cls, members)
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
            method.function,
            is_query=method.is_query,
            options=method.options,
            module_names=method.module_names,
        )
        for key, method in declared.items()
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
    """Refuse async hook methods, and make `actor_authorize` a class method if it is not."""
    if isinstance(members.get("actor_authorize"), FunctionType):
        # The hook is called on the class, with no instance, so `@classmethod` may be left out.
        setattr(cls, "actor_authorize", classmethod(members["actor_authorize"]))  # noqa: B010
    for name in "actor_authorize", "actor_before_save":
        if inspect.iscoroutinefunction(getattr(cls, name)):
            raise TypeError(f"{cls.__name__}.{name} must be a plain `def`.")


def _state_fields(cls: type) -> list[str]:
    """Return the state fields that this class itself declares: annotations except `ClassVar`."""

    def is_class_var(hint: Any) -> bool:
        if isinstance(hint, ForwardRef):
            hint = hint.__forward_arg__
        if isinstance(hint, str):
            return bool(_CLASS_VAR.match(hint))
        return hint is ClassVar or get_origin(hint) is ClassVar

    return [name for name, hint in annotations_of(cls).items() if not is_class_var(hint)]


def _check_names(cls: type, members: dict[str, Any], fields_and_operations: list[str]) -> None:
    """Refuse a state field or operation with one of the library's names, and an `__init__`."""
    for name in fields_and_operations:
        if name in _CLASS_OPTIONS or name in _RESERVED_NAMES or name.startswith("actor_"):
            advice = (
                " To set that option, leave out the annotation." if name in _CLASS_OPTIONS else ""
            )
            raise TypeError(
                f"{cls.__name__}.{name} takes one of the library's names, as does any that starts "
                f"with 'actor_'. Rename it.{advice}"
            )
    if "__init__" in members:
        raise TypeError(
            f"{cls.__name__}.__init__ would never run. Declare state as annotated attributes."
        )


def _refuse_mistakes(cls: type, members: Mapping[str, Any]) -> None:
    """Refuse a class body that Python accepts, but that would share data or lose an operation.

    One `TypeError` names every mistake. The three functions that find them take the attributes
    that are not operations, and yield pairs of an attribute's name and an explanation.
    """
    undecorated = {name: value for name, value in members.items() if type(value) is not Declared}
    # A method with a decorator above `@operation` may also be an override. Name it only once.
    mistakes = dict(
        [
            *_shared_mutables(cls, undecorated),
            *_undecorated_overrides(cls, undecorated),
            *_misplaced_decorators(cls, undecorated),
        ]
    )
    if mistakes:
        raise TypeError("\n".join(mistakes.values()))


def _shared_mutables(cls: type, undecorated: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Find mutable attributes with no annotation, which all actors in a process would share."""
    annotated = {name for parent in cls.__mro__ for name in annotations_of(parent)}
    for name, value in undecorated.items():
        is_deliberate = name in annotated or name.isupper() or name.startswith("__")
        if not is_deliberate and _is_mutable(value):
            kind = type(value).__name__
            mistake = (
                f"{cls.__name__}.{name} has no annotation, so it is not state: all actors in a "
                f"process would share that {kind}, and it would never be stored. For state, write "
                f"`{name}: {kind} = ...`. To share it, annotate it as ClassVar, or name it in "
                "capitals."
            )
            yield name, mistake


def _is_mutable(value: object) -> bool:
    """Whether a turn could change the value in place. No lazy object is evaluated to find out."""
    kind: type = type(value)
    if issubclass(kind, _HARMLESS_TYPES) or _is_descriptor(value):
        return False
    if issubclass(kind, _MUTABLE_TYPES):
        return True
    if dataclasses.is_dataclass(kind):
        return not kind.__dataclass_params__.frozen or _has_mutable_part(value)  # type: ignore[attr-defined]
    if issubclass(kind, BaseModel):
        return not kind.model_config.get("frozen") or _has_mutable_part(value)
    if issubclass(kind, tuple | frozenset | Mapping):
        return _has_mutable_part(value)
    # By Python's convention, a class that defines its own hash is immutable.
    hash_method: object = kind.__hash__
    if hash_method is object.__hash__:
        return not callable(value) and bool(kind.__dictoffset__ or getattr(kind, "__slots__", ()))
    return hash_method is None


def _has_mutable_part(value: object) -> bool:
    return any(map(_is_mutable, (parts_of(value) or {}).values()))


def _is_descriptor(value: object) -> bool:
    return hasattr(type(value), "__get__")


def _undecorated_overrides(cls: type, undecorated: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Find methods that override a parent's operation, but lack `@operation` or `@query`."""
    for parent in cls.__mro__:
        for name, value in vars(parent).items():
            override = undecorated.get(name)
            if type(value) is Declared and (callable(override) or _is_descriptor(override)):
                mistake = (
                    f"{cls.__name__}.{name} overrides {parent.__name__}.{name} without "
                    f"{value.decorator}, so it cannot be sent. Put {value.decorator} on it too. "
                    f"To withdraw it, write `{name} = None`."
                )
                yield name, mistake


def _misplaced_decorators(cls: type, undecorated: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Find methods that have another decorator above `@operation` or `@query`, which hides it."""
    owners = {(parent.__module__, parent.__qualname__) for parent in cls.__mro__}
    for declared in list(Declared.unplaced):
        owner, _, name = declared.function.__qualname__.rpartition(".")
        if (declared.function.__module__, owner) in owners and name in undecorated:
            if owner == cls.__qualname__:
                # Forget the method, or a corrected class of the same name would be refused too.
                Declared.unplaced.discard(declared)
            mistake = (
                f"{cls.__name__}.{name} has a decorator above {declared.decorator}, so it cannot "
                f"be sent. Put {declared.decorator} on top."
            )
            yield name, mistake
