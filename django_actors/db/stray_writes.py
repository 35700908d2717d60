"""Refuses a turn's writes on connections that would not commit or roll back with the turn.

Such a connection belongs to another thread, as under `asyncio.run` and `asyncio.to_thread`, or to
another of the databases that hold the library's tables. A query's writes on those connections are
refused too. Turns and queries are found in context variables, so a thread that was not given a copy
of the context is not covered.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from django.db import connections
from django.db.backends.signals import connection_created

from django_actors.conf import settings
from django_actors.current_turn import Turn, current_turn
from django_actors.db.writes import current_watcher, is_write
from django_actors.exceptions import NonRetryableError


def install() -> None:
    """Guard every connection: those that are open, and each later one."""
    connection_created.connect(_guard)
    for connection in connections.all(initialized_only=True):
        _guard(connection)


def _guard(connection: Any, **kwargs: Any) -> None:
    """Make a connection check the statements of each cursor that is opened in a turn or a query.

    Django's execute wrappers are not used. They do not see COPY, and while one is installed the
    library cannot send several statements to PostgreSQL in one round trip.
    """
    if "actors_guarded" in vars(connection):
        return
    prepare_cursor = connection._prepare_cursor

    def prepare_guarded_cursor(driver_cursor: Any) -> Any:
        cursor = prepare_cursor(driver_cursor)
        if current_watcher() or _turn_guarding(connection):
            for name in "execute", "executemany", "copy":
                if hasattr(driver_cursor, name):
                    setattr(cursor, name, partial(_run, connection, getattr(cursor, name)))
        return cursor

    connection._prepare_cursor, connection.actors_guarded = prepare_guarded_cursor, True


def _turn_guarding(connection: Any) -> Turn | None:
    """Return the current turn, if the turn must not write on this connection.

    A turn may write to a database without the library's tables, such as a database for logs.
    """
    turn = current_turn()
    if turn is None or connection is turn.db.connection:
        return None
    return turn if connection.alias in (turn.db.alias, *(settings.DATABASES or ())) else None


def _run(connection: Any, run: Callable[..., Any], sql: Any, *args: Any, **kwargs: Any) -> Any:
    if is_write(connection, sql):
        if on_write := current_watcher():
            on_write()
        if turn := _turn_guarding(connection):
            _refuse(turn, connection.alias)
    return run(sql, *args, **kwargs)


def _refuse(turn: Turn, alias: str) -> None:
    if alias != turn.db.alias:
        raise NonRetryableError(
            f"{turn} runs on the database {turn.db.alias!r}, so its write to {alias!r} would not "
            "commit with it. Enqueue a delivery, and have its channel write there."
        )
    raise NonRetryableError(
        f"{turn} writes from another thread, whose connection would commit even if the turn did "
        "not. Write from the turn's own code, or run async code with asgiref.sync.async_to_sync "
        "instead of asyncio.run."
    )
