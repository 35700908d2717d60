"""The decorators that make a method of an actor an operation or a query."""

import sys
from collections.abc import Callable
from functools import update_wrapper
from types import FunctionType, MethodType
from typing import (
    Any,
    ClassVar,
    Concatenate,
    Generic,
    NoReturn,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)
from weakref import WeakSet

from django_actors.actors.handles import OperationHandle, Target
from django_actors.db.writes import watching_writes
from django_actors.exceptions import QueryMutatedState
from django_actors.registry import find_operation
from django_actors.registry.options import Options
from django_actors.timing.clock import Duration

P = ParamSpec("P")
R = TypeVar("R")


class _OnSelf:
    """An operation or a query as a plain method: of `self` in a turn, or of a snapshot."""

    def __init__(self, declared: "Declared[..., Any]") -> None:
        update_wrapper(self, declared.function)
        self.__name__, self.alters_data = declared.name, not declared.is_query
        self._function, self._is_query = declared.function, declared.is_query

    def __call__(self, actor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "current_message" in vars(actor):
            return self._function(actor, *args, **kwargs)
        label = f"{type(actor).__name__}.{self.__name__}"
        if not self._is_query:
            raise TypeError(
                f"{label} is an operation, and a snapshot is read-only. Call it on the reference: "
                f"{type(actor).__name__}.ref(actor_id).{self.__name__}(...)."
            )

        def refuse_write() -> NoReturn:
            raise QueryMutatedState(f"{label} is a query, but writes. Make it an @operation.")

        with watching_writes(refuse_write):
            return self._function(actor, *args, **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        if name not in ("enqueue", "aenqueue", "acall", "using"):
            raise AttributeError(name)
        raise AttributeError(
            f"self.{self.__name__} is a plain method, which runs inside this turn, and has no "
            f"{name}. To send it, write self.ref(self.actor_id).{self.__name__}.enqueue(...)."
        )


class Declared(Generic[P, R]):
    """Gives a handle on the class and on a reference, and the plain method on `self`."""

    #: Those that no class has as an attribute, since another decorator took them.
    unplaced: ClassVar["WeakSet[Declared[..., Any]]"] = WeakSet()

    def __init__(self, function: Callable[..., R], *, is_query: bool, options: Options) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"@operation and @query go on a plain method, not on {function!r}.")
        self.function = function
        self.is_query = is_query
        self.options = options
        self.decorator = "@query" if is_query else "@operation"
        self.__doc__ = function.__doc__
        self.unplaced.add(self)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.module_names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        self._on_self = _OnSelf(self)
        self.unplaced.discard(self)

    @overload
    def __get__(self, instance: None, owner: type) -> OperationHandle[P, R]: ...
    @overload
    def __get__(self, instance: object, owner: type) -> Callable[P, R]: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is not None:
            return MethodType(self._on_self, instance)
        operation = find_operation(vars(owner).get("actor_type", ""), self.name)
        return OperationHandle(Target(operation)) if operation else self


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


@overload
def query(function: Callable[Concatenate[Any, P], R], /) -> Declared[P, R]: ...
@overload
def query(*, live: bool = False) -> Decorator: ...
def query(function: Any = None, /, *, live: bool = False) -> Any:
    """Declare a method that only reads. It is ordered behind the actor's earlier messages.

    A `live` one can also be watched.
    """
    if function is None:
        return lambda function: Declared(function, is_query=True, options=Options(live=live))
    return Declared(function, is_query=True, options=Options(live=live))
