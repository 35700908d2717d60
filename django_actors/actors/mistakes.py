"""Refuses class bodies that Python accepts, but that would share data or lose an operation."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence, MutableSet
from types import ModuleType
from typing import Any

from django.db.models import Model
from pydantic import BaseModel

from django_actors.actors.operations import Declared
from django_actors.codec.parts import parts_of
from django_actors.registry.hints import annotations_of

_MUTABLE = MutableSequence, MutableMapping, MutableSet, Iterator, Model
#: These have attributes that can be set, but nobody keeps an actor's data in them.
_HARMLESS = type, ModuleType, logging.Logger, logging.LoggerAdapter


def refuse_mistakes(cls: type, members: Mapping[str, Any]) -> None:
    """Raise one `TypeError` that names every mistake among the attributes of an actor class."""
    plain = {name: value for name, value in members.items() if type(value) is not Declared}
    # A method with a decorator above `@operation` may also be an override. Name it only once.
    mistakes = dict([*_shared(cls, plain), *_overridden(cls, plain), *_wrapped(cls, plain)])
    if mistakes:
        raise TypeError("\n".join(mistakes.values()))


def _shared(cls: type, plain: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    annotated = {name for parent in cls.__mro__ for name in annotations_of(parent)}
    for name, value in plain.items():
        is_meant = name in annotated or name.isupper() or name.startswith("__")
        if not is_meant and _is_mutable(value):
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
    if issubclass(kind, _HARMLESS) or _is_descriptor(value):
        return False
    if issubclass(kind, _MUTABLE):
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


def _overridden(cls: type, plain: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for parent in cls.__mro__:
        for name, value in vars(parent).items():
            override = plain.get(name)
            if type(value) is Declared and (callable(override) or _is_descriptor(override)):
                mistake = (
                    f"{cls.__name__}.{name} overrides {parent.__name__}.{name} without "
                    f"{value.decorator}, so it cannot be sent. Put {value.decorator} on it too. "
                    f"To withdraw it, write `{name} = None`."
                )
                yield name, mistake


def _wrapped(cls: type, plain: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    owners = {(parent.__module__, parent.__qualname__) for parent in cls.__mro__}
    for declared in list(Declared.unplaced):
        owner, _, name = declared.function.__qualname__.rpartition(".")
        if (declared.function.__module__, owner) in owners and name in plain:
            if owner == cls.__qualname__:
                # The class is refused, and a corrected class of the same name must not be.
                Declared.unplaced.discard(declared)
            mistake = (
                f"{cls.__name__}.{name} has a decorator above {declared.decorator}, so it cannot "
                f"be sent. Put {declared.decorator} on top."
            )
            yield name, mistake
