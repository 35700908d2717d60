"""Refuses database writes that an actor's code must not make.

- A query, which is an actor's read-only method, must not write to any database. It runs inside
  `watching_writes`.
- A turn, which is one run of an operation, must not write on a connection that would not commit or
  roll back with the turn. Such a connection belongs to another thread, as under `asyncio.run` and
  `asyncio.to_thread`, or to another of the databases that hold the library's tables.

`guard_connection` checks both rules, and every connection gets it. A write is recognized by its SQL
text. The running turn or query is found in context variables, so a thread that was not given a copy
of the context is not checked.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.conf import settings as django_settings
from django.core.cache.backends.db import BaseDatabaseCache
from django.db import connections
from django.db.backends.signals import connection_created
from django.utils.encoding import force_str
from django.utils.module_loading import import_string

from django_actors.conf import settings
from django_actors.current_turn import Turn, current_turn
from django_actors.exceptions import NonRetryableError

_QUOTES_AND_COMMENTS = re.compile(r"'[^']*'|\"[^\"]*\"|`[^`]*`|--[^\n]*|/\*.*?\*/", re.DOTALL)
#: Matches a write at the start of a statement or inside a WITH clause, and COPY into a table.
_WRITE = re.compile(
    r"(^|;)[\s(]*(INSERT|UPDATE|DELETE|REPLACE|MERGE|TRUNCATE|CREATE|ALTER|DROP|CALL|DO)\b"
    r"|[()]\s*(INSERT\s+INTO|UPDATE\s|DELETE\s+FROM)"
    r"|^\s*COPY\s[^;]*\bFROM\s+STDIN\b",
    re.IGNORECASE,
)
_WRITTEN_TABLE = re.compile(r"(?:INSERT INTO|UPDATE|DELETE FROM) (\S+) [^;]*")

#: A list that holds the `on_write` of the innermost `watching_writes` block. The list is emptied
#: when the block ends, because a thread that the block started keeps its copy of the context.
_watchers: ContextVar[list[Callable[[], None]] | None] = ContextVar(
    "django_actors_write_watchers", default=None
)


def _current_on_write() -> Callable[[], None] | None:
    """Return the `on_write` of the innermost open `watching_writes` block, if there is one."""
    return next(iter(_watchers.get() or ()), None)


@contextmanager
def watching_writes(on_write: Callable[[], None]) -> Iterator[None]:
    """Call `on_write`, which may raise, before each statement that writes to any database.

    `guard_connection` checks the cursors that are opened inside the block, in any thread. An
    execute wrapper checks the cursors that this thread opened before the block.
    """
    watchers = [on_write]
    with ExitStack() as stack:
        stack.callback(_watchers.reset, _watchers.set(watchers))
        stack.callback(watchers.clear)
        for connection in connections.all():
            stack.enter_context(connection.execute_wrapper(partial(_check_older_cursor, on_write)))
        yield


def _check_older_cursor(
    on_write: Callable[[], None],
    execute: Callable[..., Any],
    sql: Any,
    params: Any,
    many: bool,
    context: dict[str, Any],
) -> Any:
    """Act as a Django execute wrapper, for statements that `guard_connection` has not checked."""
    is_checked = "actors_guarded" in vars(context["cursor"]) and _current_on_write() is on_write
    if not is_checked and _is_write(context["connection"], sql):
        on_write()
    return execute(sql, params, many, context)


def _is_write(connection: Any, sql: Any) -> bool:
    """Whether a statement writes to anything but Django's cache. `sql` may be a psycopg `SQL`."""
    if hasattr(sql, "as_string"):
        sql = sql.as_string(connection.connection)
    text = force_str(sql, errors="replace")
    if not _WRITE.search(_QUOTES_AND_COMMENTS.sub(" ", text)):
        return False
    return not _writes_to_cache_table(connection, text)


def _writes_to_cache_table(connection: Any, sql: str) -> bool:
    """Whether the statement writes to the table of one of Django's `DatabaseCache` backends.

    That backend may write even when it is read from, and a query may use any cache.
    """
    target = _WRITTEN_TABLE.fullmatch(sql)
    return target is not None and any(
        target[1] == connection.ops.quote_name(str(cache.get("LOCATION")))
        and issubclass(import_string(str(cache["BACKEND"])), BaseDatabaseCache)
        for cache in django_settings.CACHES.values()
    )


def guard_connection(connection: Any, **kwargs: Any) -> None:
    """Make a connection check the statements of each cursor that is opened in a turn or a query.

    This replaces the connection's private `_prepare_cursor`. An execute wrapper would not see COPY,
    and would slow the library's own statements down.
    """
    if "actors_guarded" in vars(connection):
        return
    prepare_cursor = connection._prepare_cursor

    def prepare_guarded_cursor(driver_cursor: Any) -> Any:
        cursor = prepare_cursor(driver_cursor)
        if _current_on_write() or _turn_forbidding_writes(connection):
            cursor.actors_guarded = True
            for name in "execute", "executemany", "copy":
                if hasattr(driver_cursor, name):
                    checked = partial(_check_and_run, connection, getattr(cursor, name))
                    setattr(cursor, name, checked)
        return cursor

    connection._prepare_cursor, connection.actors_guarded = prepare_guarded_cursor, True


def _turn_forbidding_writes(connection: Any) -> Turn | None:
    """Return the current turn, if the turn must not write on this connection.

    A turn may write to a database without the library's tables, such as a database for logs.
    """
    turn = current_turn()
    if turn is None or connection is turn.db.connection:
        return None
    return turn if connection.alias in (turn.db.alias, *(settings.DATABASES or ())) else None


def _check_and_run(
    connection: Any, run: Callable[..., Any], sql: Any, *args: Any, **kwargs: Any
) -> Any:
    """Call `run`, which is a cursor's own method, unless the statement is a forbidden write."""
    if _is_write(connection, sql):
        if on_write := _current_on_write():
            on_write()
        if turn := _turn_forbidding_writes(connection):
            _refuse_write(turn, connection.alias)
    return run(sql, *args, **kwargs)


def _refuse_write(turn: Turn, alias: str) -> None:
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


def install() -> None:
    """Guard every connection: those that are open, and each later one."""
    connection_created.connect(guard_connection)
    for connection in connections.all(initialized_only=True):
        guard_connection(connection)
