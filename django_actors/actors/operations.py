"""The decorators `@operation` and `@query`, which make an actor's method one that can be sent.

An operation may change the actor's state, and runs as a *turn*: a transaction that holds the
actor's lock. A query only reads. Both decorators replace the method with a `Declared` descriptor,
which `actors/definition.py` finds when it registers the class.
"""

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
from django_actors.registry.operations import OperationOptions
from django_actors.timing.clock import Duration

P = ParamSpec("P")
R = TypeVar("R")


class _PlainMethod:
    """An operation or a query as a method of an actor instance, as in `self.add()`.

    It runs the function directly and sends no message. On a snapshot, only a query may be called.
    """

    def __init__(self, declared: "Declared[..., Any]") -> None:
        update_wrapper(self, declared.function)
        self.__name__, self.alters_data = declared.name, not declared.is_query
        self._function, self._is_query = declared.function, declared.is_query

    def __call__(self, actor: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The `self` of a turn has a `current_message`, and a snapshot has none.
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
        """Explain the mistake of writing `self.add.enqueue()`, as if `self` were a reference."""
        if name not in ("enqueue", "aenqueue", "acall", "using"):
            raise AttributeError(name)
        raise AttributeError(
            f"self.{self.__name__} is a plain method, which runs inside this turn, and has no "
            f"{name}. To send it, write self.ref(self.actor_id).{self.__name__}.enqueue(...)."
        )


class Declared(Generic[P, R]):
    """The descriptor that `@operation` or `@query` puts in a class body.

    Read from the class (`Cart.add`), it returns an `OperationHandle` that has no actor yet, as the
    HTTP views take. Read from an instance (`self.add`), it returns the plain method.
    """

    #: The descriptors for which Python has not called `__set_name__`. One that is still here when
    #: its class is complete was wrapped by another decorator, and `definition.py` refuses that.
    unplaced: ClassVar["WeakSet[Declared[..., Any]]"] = WeakSet()

    def __init__(
        self, function: Callable[..., R], *, is_query: bool, options: OperationOptions
    ) -> None:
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
        self._plain_method = _PlainMethod(self)
        self.unplaced.discard(self)

    @overload
    def __get__(self, instance: None, owner: type) -> OperationHandle[P, R]: ...
    @overload
    def __get__(self, instance: object, owner: type) -> Callable[P, R]: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is not None:
            return MethodType(self._plain_method, instance)
        operation = find_operation(vars(owner).get("actor_type", ""), self.name)
        return OperationHandle(Target(operation)) if operation else self


class _OperationDecorator(Protocol):
    """The type of what `operation(...)` or `query(...)` returns when it is given options."""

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
) -> _OperationDecorator: ...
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
    """Declare an actor's method that may change its state. Each run is one transaction, a turn.

    An `internal` operation can be sent only by turns, reminders, reports and the context `SYSTEM`.
    `max_attempts` replaces the class's, `backoff` the setting `RETRY_BACKOFF`, and `turn_timeout`
    the setting `TURN_TIMEOUT`. These three and `priority` also apply to the operation's reminders.
    """
    options = OperationOptions.checked(internal, priority, max_attempts, backoff, turn_timeout)
    if function is None:
        return lambda function: Declared(function, is_query=False, options=options)
    return Declared(function, is_query=False, options=options)


@overload
def query(function: Callable[Concatenate[Any, P], R], /) -> Declared[P, R]: ...
@overload
def query(*, live: bool = False) -> _OperationDecorator: ...
def query(function: Any = None, /, *, live: bool = False) -> Any:
    """Declare an actor's method that only reads. It runs after the actor's earlier messages.

    The result of a `live` query can also be followed with `.watch()`.
    """
    if function is None:
        return lambda function: Declared(
            function, is_query=True, options=OperationOptions(live=live)
        )
    return Declared(function, is_query=True, options=OperationOptions(live=live))
