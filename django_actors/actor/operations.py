"""The decorators that make a method of an actor an operation or a query."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from django_actors.reference.handles import OperationHandle, Target
from django_actors.registry import actor_types
from django_actors.registry.options import Options
from django_actors.timing.clock import Duration

P = ParamSpec("P")
R = TypeVar("R")


class Declared(Generic[P, R]):
    """Gives a handle on the class and on a reference, and the plain method on `self`."""

    def __init__(self, function: Callable[..., R], *, is_query: bool, options: Options) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"@operation and @query go on a plain method, not on {function!r}.")
        self.function = function
        self.is_query = is_query
        self.options = options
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
def operation(
    *,
    internal: bool = False,
    priority: int = 0,
    max_attempts: int | None = None,
    backoff: Duration | None = None,
    turn_timeout: Duration | None = None,
) -> Decorator: ...
def operation(
    function: Any = None,
    /,
    *,
    internal: bool = False,
    priority: int = 0,
    max_attempts: int | None = None,
    backoff: Duration | None = None,
    turn_timeout: Duration | None = None,
) -> Any:
    """Declare a method that runs as a turn.

    An `internal` one can be reached only by turns, reminders, reports and `SYSTEM`. `max_attempts`
    replaces the class's, `backoff` the setting `RETRY_BACKOFF`, and `turn_timeout` the setting
    `TURN_TIMEOUT`. These and `priority` also hold for the operation's reminders.
    """
    options = Options.checked(internal, priority, max_attempts, backoff, turn_timeout)
    if function is None:
        return lambda function: Declared(function, is_query=False, options=options)
    return Declared(function, is_query=False, options=options)


def query(function: Callable[Concatenate[Any, P], R], /) -> Declared[P, R]:
    """Declare a method that only reads. It is ordered behind the actor's earlier messages."""
    return Declared(function, is_query=True, options=Options())
