"""The decorators that make a method of an actor an operation or a query."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from django_actors.reference.handles import OperationHandle, Target
from django_actors.registry import actor_types

P = ParamSpec("P")
R = TypeVar("R")


class Declared(Generic[P, R]):
    """Gives a handle on the class and on a reference, and the plain method on `self`."""

    def __init__(self, function: Callable[..., R], *, is_query: bool, internal: bool) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"@operation and @query go on a plain method, not on {function!r}.")
        self.function = function
        self.is_query = is_query
        self.internal = internal
        self.__doc__ = function.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, instance: None, owner: type) -> OperationHandle[P, R]: ...
    @overload
    def __get__(self, instance: object, owner: type) -> Callable[P, R]: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is not None:
            return MethodType(self.function, instance)
        kind = actor_types.get(vars(owner).get("actor_type", ""))
        return OperationHandle(Target(kind.operations[self.name])) if kind else self


class Decorator(Protocol):
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> Declared[P, R]: ...


@overload
def operation(function: Callable[Concatenate[Any, P], R], /) -> Declared[P, R]: ...
@overload
def operation(*, internal: bool = False) -> Decorator: ...
def operation(function: Any = None, /, *, internal: bool = False) -> Any:
    """Declare a method that runs as a turn.

    An `internal` one can be reached only by turns, reminders, reports and `SYSTEM`.
    """
    if function is None:
        return lambda function: Declared(function, is_query=False, internal=internal)
    return Declared(function, is_query=False, internal=internal)


def query(function: Callable[Concatenate[Any, P], R], /) -> Declared[P, R]:
    """Declare a method that only reads. It is ordered behind the actor's earlier messages."""
    return Declared(function, is_query=True, internal=False)
