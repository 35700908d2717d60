"""What is probably wrong in an actor's class body, though the rest of the class can work."""

from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence, MutableSet
from inspect import get_annotations
from types import FunctionType
from typing import Any

from django_actors.actor.operations import Declared
from django_actors.registry.actors import Mistake


def mistakes_in(cls: type, members: Mapping[str, Any]) -> dict[str, Mistake]:
    plain = {name: value for name, value in members.items() if not isinstance(value, Declared)}
    return dict([*_shared(cls, plain), *_overridden(cls, plain), *_wrapped(cls, plain)])


def _shared(cls: type, plain: Mapping[str, Any]) -> Iterator[tuple[str, Mistake]]:
    annotated = {name for parent in cls.__mro__ for name in get_annotations(parent)}
    for name, value in plain.items():
        is_meant = name in annotated or name.isupper() or name.startswith("__")
        if not is_meant and isinstance(value, MutableSequence | MutableMapping | MutableSet):
            kind = type(value).__name__
            problem = (
                f"{cls.__name__}.{name} has no annotation, so it is not state: all actors in a "
                f"process share that {kind}, and it is never stored."
            )
            fix = f"Write `{name}: {kind} = ...`, or mark a constant as ClassVar."
            yield name, Mistake("W003", problem, fix)


def _overridden(cls: type, plain: Mapping[str, Any]) -> Iterator[tuple[str, Mistake]]:
    for parent in cls.__mro__:
        for name, value in vars(parent).items():
            if isinstance(value, Declared) and isinstance(plain.get(name), FunctionType):
                problem = (
                    f"{cls.__name__}.{name} overrides {parent.__name__}.{name} without "
                    f"{value.decorator}, so it cannot be sent."
                )
                fix = f"Put {value.decorator} on it too. To withdraw it, write `{name} = None`."
                yield name, Mistake("W004", problem, fix)


def _wrapped(cls: type, plain: Mapping[str, Any]) -> Iterator[tuple[str, Mistake]]:
    owners = {(parent.__module__, parent.__qualname__) for parent in cls.__mro__}
    for declared in list(Declared.unplaced):
        owner, _, name = declared.function.__qualname__.rpartition(".")
        if (declared.function.__module__, owner) in owners and name in plain:
            problem = (
                f"{cls.__name__}.{name} has a decorator above {declared.decorator}, "
                "so it cannot be sent."
            )
            yield name, Mistake("W004", problem, f"Put {declared.decorator} on top.")
