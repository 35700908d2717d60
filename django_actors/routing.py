"""Decide which database alias the library uses for the work at hand.

A project can have the library's tables in several databases, such as one for each tenant. Each
database is a complete installation with its own actors and deliveries, and no work crosses from one
to another.

A *route* is a choice of database that holds for a block of code, and is kept in a context variable.
A project makes one with `on_database`. The library makes one around each turn, send, command and
admin page. Without a route, the project's Django router decides.
"""

import enum
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from asgiref.sync import iscoroutinefunction
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router

from django_actors.conf import settings

F = TypeVar("F", bound=Callable[..., Any])


class RoutingScope(enum.IntEnum):
    """What follows a route. Each scope includes the scopes before it."""

    #: Only the library's own queries. An admin page uses this scope, because choosing a database
    #: there must not move the project's users and sessions.
    LIBRARY = enum.auto()
    #: The project's router too, if it asks `current_database`.
    ROUTER = enum.auto()
    #: Actor references too: one that is made inside the block stays tied to the database. Only
    #: `on_database` has this scope. If turns had it, a module that a turn happened to import would
    #: tie its global references to that turn's database.
    REFERENCES = enum.auto()


class Route(NamedTuple):
    """A choice of database for a block of code."""

    alias: str
    scope: RoutingScope = RoutingScope.ROUTER
    #: What `current_database` returned before. It still does if the scope is only `LIBRARY`.
    outer_router_alias: str | None = None
    #: The module that was being imported when the route was made, if any.
    importing: str | None = None


current_route: ContextVar[Route | None] = ContextVar("django_actors_database", default=None)


class OnDatabase:
    """What `on_database` returns: a context manager that is also a decorator.

    `contextlib.ContextDecorator` would not do. Around an `async def` function it would leave the
    block before the coroutine had started.
    """

    def __init__(self, alias: str) -> None:
        self._alias, self._block = alias, routed_to(alias, RoutingScope.REFERENCES)

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._block.__exit__(*exception)

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "on_database() cannot decorate a generator, whose code runs after the call. "
                "Use `with on_database(...)` around the loop that reads it."
            )

        def call(*args: Any, **kwargs: Any) -> Any:
            with OnDatabase(self._alias):
                return function(*args, **kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            with OnDatabase(self._alias):
                return await function(*args, **kwargs)

        return cast("F", wraps(function)(acall if iscoroutinefunction(function) else call))


def on_database(alias: str) -> OnDatabase:
    """Have references, the outbox, tasks and `find_by` use this database inside the block.

    A reference that is made inside the block stays on that database afterwards. The result can also
    decorate a function.
    """
    return OnDatabase(require_served(alias))


def current_database() -> str | None:
    """Return the alias of the running turn or send, or of the enclosing `on_database`.

    Elsewhere return None. To Django that means "no opinion", so a router can return it unchanged.
    """
    if route := current_route.get():
        return route.alias if route.scope >= RoutingScope.ROUTER else route.outer_router_alias
    return None


@contextmanager
def routed_to(alias: str, scope: RoutingScope = RoutingScope.ROUTER) -> Iterator[None]:
    """Make this database the current route inside the block."""
    importing = _module_being_imported() if scope is RoutingScope.REFERENCES else None
    token = current_route.set(Route(alias, scope, current_database(), importing))
    try:
        yield
    finally:
        current_route.reset(token)


def staying_on(alias: str) -> AbstractContextManager[None]:
    """Keep a block that has begun on this database there, even if the router changes its answer.

    The route has the scope of the enclosing route, or else affects only the library.
    """
    outer = current_route.get()
    return routed_to(alias, outer.scope if outer else RoutingScope.LIBRARY)


def routed_alias(scope: RoutingScope = RoutingScope.LIBRARY) -> str | None:
    """Return the current route's alias, or None unless there is a route of at least this scope."""
    route = current_route.get()
    if route is None or route.scope < scope:
        return None
    # A module may be imported for the first time inside an `on_database` block, as a URLconf can
    # be. Its global references are for every database, so they are not tied to this one.
    if scope is RoutingScope.REFERENCES and _module_being_imported() not in (None, route.importing):
        return None
    return route.alias


def _module_being_imported() -> str | None:
    """Return the name of the innermost module whose top-level code this thread is running."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "<module>":
            name = frame.f_globals.get("__name__", "__main__")
            namespace = getattr(sys.modules.get(name), "__dict__", None)
            # A script is not being imported, and neither is code that `exec` runs.
            if name != "__main__" and namespace is frame.f_globals:
                return str(name)
    return None


def write_alias() -> str:
    """Return the alias to use: the current route's, or else the router's for the `Message` model.

    A router may answer differently each time, so each use of the library calls this only once.
    """
    if route := current_route.get():
        return route.alias
    return router.db_for_write(apps.all_models["django_actors"]["message"])


def served_aliases() -> tuple[str, ...]:
    """Return the aliases that a worker, a command or a check should cover.

    They are those in `DJANGO_ACTORS["DATABASES"]`. Inside a route, or without that setting, the
    only one is `write_alias()`.
    """
    if settings.DATABASES and not current_route.get():
        return settings.DATABASES
    return (write_alias(),)


def require_served(alias: str) -> str:
    """Return the alias, or raise `ImproperlyConfigured` if the library may not use it."""
    listed = settings.DATABASES
    if alias not in (listed or connections.settings):
        setting = 'DJANGO_ACTORS["DATABASES"]' if listed else "DATABASES"
        raise ImproperlyConfigured(
            f"{alias!r} is not in {setting}, which has {', '.join(listed or connections)}. Choose "
            "one of those, with django_actors.on_database(), a command's --database or a router."
        )
    return alias
