"""Which database the work at hand is on. Each is a whole installation, and nothing crosses."""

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
    """Who follows a choice of database. Each includes those before it."""

    #: The library. An admin page must not move the project's users and sessions.
    LIBRARY = enum.auto()
    #: The project's router, through `current_database`.
    ROUTER = enum.auto()
    #: References that are made meanwhile, for good. Only the project may ask for that: a module
    #: that a turn happens to import would else tie its references to that turn's database.
    REFERENCES = enum.auto()


class Route(NamedTuple):
    alias: str
    reach: RoutingScope = RoutingScope.ROUTER
    #: What the project's router followed before, and still does if this choice does not reach it.
    earlier: str | None = None
    #: The module that was being imported when the choice was made.
    importing: str | None = None


current_route: ContextVar[Route | None] = ContextVar("django_actors_database", default=None)


class OnDatabase:
    """The decorator of `contextlib` would end the choice before a coroutine had begun."""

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

    A reference that is made there keeps to it afterwards. It also decorates a function.
    """
    return OnDatabase(require_served(alias))


def current_database() -> str | None:
    """The alias of the running turn or send, or of `on_database`. Elsewhere None, so that a
    router can return it as it is.
    """
    if made := current_route.get():
        return made.alias if made.reach >= RoutingScope.ROUTER else made.earlier
    return None


@contextmanager
def routed_to(alias: str, reach: RoutingScope = RoutingScope.ROUTER) -> Iterator[None]:
    importing = _module_being_imported() if reach is RoutingScope.REFERENCES else None
    token = current_route.set(Route(alias, reach, current_database(), importing))
    try:
        yield
    finally:
        current_route.reset(token)


def staying_on(alias: str) -> AbstractContextManager[None]:
    """For a block that has begun there, whatever a router says later."""
    outer = current_route.get()
    return routed_to(alias, outer.reach if outer else RoutingScope.LIBRARY)


def chosen(reach: RoutingScope = RoutingScope.LIBRARY) -> str | None:
    made = current_route.get()
    if made is None or made.reach < reach:
        return None
    # A module that is first imported inside the block, as a URLconf can be, serves every tenant.
    if reach is RoutingScope.REFERENCES and _module_being_imported() not in (None, made.importing):
        return None
    return made.alias


def _module_being_imported() -> str | None:
    """The name of the innermost module whose top-level code this thread is running."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "<module>":
            name = frame.f_globals.get("__name__", "__main__")
            namespace = getattr(sys.modules.get(name), "__dict__", None)
            if name != "__main__" and namespace is frame.f_globals:
                return str(name)
    return None


def write_alias() -> str:
    """The one that was chosen, or else the router's. Each use of the library asks only once."""
    if made := current_route.get():
        return made.alias
    return router.db_for_write(apps.all_models["django_actors"]["message"])


def served() -> tuple[str, ...]:
    """All that hold the tables or, once one has been chosen, just that."""
    return (
        settings.DATABASES if settings.DATABASES and not current_route.get() else (write_alias(),)
    )


def require_served(alias: str) -> str:
    listed = settings.DATABASES
    if alias not in (listed or connections.settings):
        setting = 'DJANGO_ACTORS["DATABASES"]' if listed else "DATABASES"
        raise ImproperlyConfigured(
            f"{alias!r} is not in {setting}, which has {', '.join(listed or connections)}. Choose "
            "one of those, with django_actors.on_database(), a command's --database or a router."
        )
    return alias
