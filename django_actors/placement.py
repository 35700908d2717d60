"""Which database the work at hand is on. Each is a whole installation, and nothing crosses."""

import enum
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router

from django_actors.conf import settings


class Reach(enum.IntEnum):
    """Who follows a choice of database. Each includes those before it."""

    #: The library. An admin page must not move the project's users and sessions.
    LIBRARY = enum.auto()
    #: The project's router, through `current_database`.
    ROUTER = enum.auto()
    #: References that are made meanwhile, for good. Only the project may ask for that: a module
    #: that a turn happens to import would else tie its references to that turn's database.
    REFERENCES = enum.auto()


class Choice(NamedTuple):
    alias: str
    reach: Reach = Reach.ROUTER


choice: ContextVar[Choice | None] = ContextVar("django_actors_database", default=None)


def on_database(alias: str) -> AbstractContextManager[None]:
    """Have references, the outbox, tasks and `find_by` use this database inside the block.

    A reference that is made there keeps to it afterwards.
    """
    return placed(require_served(alias), Reach.REFERENCES)


def current_database() -> str | None:
    """The alias of the running turn or send, or of `on_database`. Elsewhere None, so that a
    router can return it as it is.
    """
    return chosen(Reach.ROUTER)


@contextmanager
def placed(alias: str, reach: Reach = Reach.ROUTER) -> Iterator[None]:
    token = choice.set(Choice(alias, reach))
    try:
        yield
    finally:
        choice.reset(token)


def staying_on(alias: str) -> AbstractContextManager[None]:
    """For a block that has begun there, whatever a router says later."""
    outer = choice.get()
    return placed(alias, outer.reach if outer else Reach.LIBRARY)


def chosen(reach: Reach = Reach.LIBRARY) -> str | None:
    made = choice.get()
    return made.alias if made and made.reach >= reach else None


def write_alias() -> str:
    """The one that was chosen, or else the router's. Each use of the library asks only once."""
    if made := choice.get():
        return made.alias
    return router.db_for_write(apps.all_models["django_actors"]["message"])


def served() -> tuple[str, ...]:
    """All that hold the tables or, once one has been chosen, just that."""
    return settings.DATABASES if settings.DATABASES and not choice.get() else (write_alias(),)


def require_served(alias: str) -> str:
    listed = settings.DATABASES
    if alias not in (listed or connections.settings):
        setting = 'DJANGO_ACTORS["DATABASES"]' if listed else "DATABASES"
        raise ImproperlyConfigured(
            f"{alias!r} is not in {setting}, which has {', '.join(listed or connections)}. Choose "
            "one of those, with django_actors.on_database(), a command's --database or a router."
        )
    return alias
