"""Notices when a project's SQL may have changed the state of a database session.

A session is what the server keeps for one connection: settings, a role, locks, temporary tables.
No portable statement resets all of that, so a connection whose session may have changed is closed
(`connection_state.reset_connections`). Reconnecting takes milliseconds, so a connection that has
run only ordinary queries is kept.

A statement is judged by its text. So a change goes unnoticed if a stored function makes it, or if
it is sent through the driver's own connection instead of a Django cursor.
"""

import re
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

#: The beginnings of the statements that the ORM and `atomic()` send, in lower case.
_ORDINARY_START = re.compile(
    r"(?:[\s(]|/\*[^!*]*\*/)*"
    r"(?:select|insert|update|delete|with|savepoint|release savepoint|rollback to)\b"
)
#: What lets even such a statement change the session: a second statement, a setting, a lock that
#: outlasts the transaction, a temporary table, or one of MySQL's user variables.
_SIGNS_OF_CHANGE = ";", "set_config", "advisory_lock", "get_lock", "into temp", "into @", ":="
#: The beginnings of the statements that are taken to change no data, and of those that begin or end
#: a transaction.
_NO_WRITE = re.compile(
    r"(?:[\s(]|/\*[^!*]*\*/)*(?:select|savepoint|release|rollback|set|show|pragma|lock)\b",
    re.IGNORECASE,
)
_BOUNDARY = re.compile(r"\s*(?:begin|start|commit|end|rollback(?!\s+to))\b", re.IGNORECASE)
#: The modules whose statements need no undoing. The library releases its locks and means its
#: time-outs to stay, and django-tenants sets the search path again for each tenant.
_TRUSTED_MODULES = frozenset(
    {
        "django_actors.db.statements",
        "django_actors.db.round_trips",
        "django_actors.db.wrappers",
        "django_tenants.postgresql_backend.base",
    }
)


class SessionWatch:
    """Follows what is done with one Django connection, through all its reconnections.

    It replaces methods of the connection. An execute wrapper would be simpler, but would not see
    the ends of transactions, and would slow the library's own statements down.
    """

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        #: Whether the session may differ from a new one. What ran before the watch is not known.
        self.has_changed = connection.connection is not None
        #: Whether a statement may have changed data since a transaction last began or ended.
        self.has_written = False
        #: The execute wrappers that belong to the project's set-up: those that were there before
        #: the watch, and those that receivers of `connection_created` add.
        self.permanent_wrappers = list(connection.execute_wrappers)
        connection.connect = partial(self._connect, connection.connect)
        connection._close = partial(self._close, connection._close)
        for name in "_commit", "_rollback", "_set_autocommit":
            setattr(connection, name, partial(self._pass_boundary, getattr(connection, name)))
        for name in "make_cursor", "make_debug_cursor":
            setattr(connection, name, partial(_make_watched_cursor, getattr(connection, name)))

    @classmethod
    def of(cls, connection: Any) -> "SessionWatch":
        """Return the connection's watch, which begins with the first call."""
        watch: SessionWatch | None = vars(connection).get("actors_session")
        if watch is None:
            watch = connection.actors_session = cls(connection)
        return watch

    def notice(self, sql: object, sending_module: str | None) -> None:
        """Note a write, and set `has_changed` unless the statement leaves the session as it was."""
        is_trusted = sending_module in _TRUSTED_MODULES
        # The library joins its statements in this way, and has their values in parameters.
        for statement in str(sql).split("; ") if is_trusted else [sql]:
            if isinstance(statement, str) and _BOUNDARY.match(statement):
                self.has_written = False
            elif not (isinstance(statement, str) and _NO_WRITE.match(statement)):
                self.has_written = True
        if self.has_changed or is_trusted:
            return
        text = sql.lower().rstrip("; \n") if isinstance(sql, str) else ""
        # This is how `atomic()` begins on SQLite, whose driver tells if the transaction stays open.
        if text.startswith("begin") and self._connection.vendor == "sqlite" and ";" not in text:
            return
        is_ordinary = _ORDINARY_START.match(text) and not any(s in text for s in _SIGNS_OF_CHANGE)
        self.has_changed = not is_ordinary

    def _pass_boundary(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call one of the connection's methods that begin or end a transaction."""
        self.has_written = False
        return method(*arguments)

    def _connect(self, connect: Callable[[], None]) -> None:
        """Connect, and take the state that Django and the project then set up as the normal one."""
        connection = self._connection
        earlier_wrappers = list(connection.execute_wrappers)
        self.has_changed = False
        connect()
        # Django leaves health checks to its pool, which makes none unless `CONN_HEALTH_CHECKS` is
        # set. `check` replaces the pool's other broken connections.
        if is_pooled(connection) and not connection.is_usable():
            connection.close()
            connection.pool.check()
            connect()
        self.has_changed = False
        self.permanent_wrappers += [
            each for each in connection.execute_wrappers if each not in earlier_wrappers
        ]

    def _close(self, close: Callable[[], None]) -> None:
        """Close the connection, and keep a changed session from going back into Django's pool."""
        connection = self._connection
        if self.has_changed and is_pooled(connection) and connection.connection is not None:
            connection.connection.close()
        close()


def is_pooled(connection: Any) -> bool:
    """Whether the connection is borrowed from Django's connection pool."""
    return bool(connection.settings_dict["OPTIONS"].get("pool"))


def _make_watched_cursor(make_cursor: Callable[[Any], Any], driver_cursor: Any) -> Any:
    # Replacing the cursor's methods would make a reference cycle. An abandoned cursor would then
    # keep its SQLite read lock until the garbage collector ran.
    cursor = make_cursor(driver_cursor)
    cursor.__class__ = _watched_class(cursor.__class__)
    return cursor


@cache
def _watched_class(cursor_class: Any) -> Any:
    """Return a subclass of one of Django's cursor classes that shows its SQL to the watch."""

    class WatchedCursor(cursor_class):  # type: ignore[misc]
        def execute(self, sql: Any, *args: Any, **kwargs: Any) -> Any:
            self.db.actors_session.notice(sql, sys._getframe(1).f_globals.get("__name__"))
            return super().execute(sql, *args, **kwargs)

        def executemany(self, sql: Any, *args: Any, **kwargs: Any) -> Any:
            self.db.actors_session.notice(sql, sys._getframe(1).f_globals.get("__name__"))
            return super().executemany(sql, *args, **kwargs)

        def callproc(self, *args: Any, **kwargs: Any) -> Any:
            self.db.actors_session.notice(None, None)
            return super().callproc(*args, **kwargs)

        def __getattr__(self, name: str) -> Any:
            # These methods of SQLite's and psycopg's cursors also run any SQL.
            if name in ("executescript", "stream"):
                self.db.actors_session.notice(None, None)
            elif name == "copy":
                self.db.actors_session.has_written = True
            return super().__getattr__(name)

    return WatchedCursor
