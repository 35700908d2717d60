"""The `Database` for PostgreSQL, with or without the Citus extension.

This module has the time-outs, the waits for a synchronous standby, the error codes and
LISTEN/NOTIFY. `round_trips.py` has the way in which statements are sent. The methods override those
of `Database`, whose docstrings say what each is for.
"""

import math
import selectors
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from functools import cache, partial
from typing import Any, ClassVar

from django.db import Error, InterfaceError, OperationalError
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from django_actors.db.database import CheckProblem
from django_actors.db.execution_context import AfterCommit, ExecutionContext
from django_actors.db.postgresql.prepared import is_behind_pooler
from django_actors.db.postgresql.round_trips import BEGIN, IN_ERROR, PostgreSQLStatements, sqlstate
from django_actors.db.statements import Preparable, Rows, Statement
from django_actors.db.tables import INSTANCE

NOTIFY_CHANNEL = "django_actors"
#: NOTIFY takes a server-wide lock. So a process sends at most one notification for each table in
#: this many seconds.
NOTIFY_INTERVAL = 0.04

#: The SQLSTATE codes of a serialization failure, a deadlock and a lock time-out.
_LOCK_FAILURES = {"40001", "40P01", "55P03"}
#: The SQLSTATE prefixes after which to reconnect. In order: connection exceptions; shutdown or
#: start-up; too many clients; idle too long in a transaction; the server has become a standby.
_CONNECTION_LOST = ("08", "57P", "53300", "25P03", "25006")
#: An SQL condition that is always true, and makes Citus run a statement on the data node that holds
#: the library's tables. A statement that names no table would run on the coordinator, and each node
#: has its own advisory locks, settings and standby.
AT_THE_TABLES = f"(SELECT id FROM {INSTANCE} WHERE id = 0) IS NULL"
_IDLE_TIMEOUT = "idle_in_transaction_session_timeout"

#: The attribute of a psycopg connection that holds its unhandled warnings of cancelled waits.
_CANCELLED_WAITS = "actors_cancelled_waits"


@receiver(connection_created)
def _watch_for_cancelled_standby_waits(connection: Any, **kwargs: Any) -> None:
    """Make a connection record when a commit's wait for the synchronous standby is cancelled.

    PostgreSQL reports such a commit as a success, with only a warning that the standby may lack it.
    `PostgreSQL` looks for that warning after each statement and transaction, and waits again.
    """
    driver = connection.connection
    # A pool lends the same psycopg connection many times, and it needs only one handler.
    if hasattr(driver, "add_notice_handler") and _CANCELLED_WAITS not in vars(driver):
        warnings = vars(driver)[_CANCELLED_WAITS] = set[str]()
        driver.add_notice_handler(partial(_record_cancelled_wait, warnings))


def _record_cancelled_wait(warnings: set[str], notice: Any) -> None:
    # The warning's text may be translated, but the name of the server's function is not.
    if notice.source_function == "SyncRepWaitForLSN":
        warnings.add(notice.sqlstate)


@cache
def _timeout_statement(seconds: float, replaceable: str) -> Statement:
    """Return a statement that sets the idle time-out and the statement time-out.

    Both are set for the open transaction only, because behind a pooler a session's setting would
    reach other clients. The statement time-out ends a statement whose worker has died. It is set
    only if its present value equals the SQL expression `replaceable`, so that a time-out of the
    project's own stays in force.
    """
    limit = math.ceil(seconds * 1000)
    sql = (
        f"SELECT CASE current_setting('statement_timeout') WHEN {replaceable} "
        f"THEN set_config('statement_timeout', '{limit}', true) END, "
        f"set_config('{_IDLE_TIMEOUT}', '{limit}', true)"
    )
    return Preparable(sql), ()


class PostgreSQL(PostgreSQLStatements):
    # Citus refuses clock_timestamp() in an UPDATE. statement_timestamp() does not advance during a
    # round trip, so a round trip that reads it must not wait for a lock.
    NOW = "(statement_timestamp() AT TIME ZONE 'UTC')"
    HAS_STANDBY = (
        "(current_setting('synchronous_standby_names') <> '' AND NOT pg_is_in_recovery() "
        f"AND {AT_THE_TABLES})"
    )
    savepoints_release_locks = True
    goes_on_after_abort = False
    #: When this process last sent a notification, by database alias and table.
    _last_notified: ClassVar[dict[tuple[str, str], float]] = {}

    def rows(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        rows = super().rows(sql, params)
        self._repeat_cancelled_standby_wait()
        return rows

    def execute(self, sql: str, params: Sequence[Any] = ()) -> int:
        count = super().execute(sql, params)
        self._repeat_cancelled_standby_wait()
        return count

    def execute_together(self, *statements: Statement) -> list[Rows]:
        results = super().execute_together(*statements)
        self._repeat_cancelled_standby_wait()
        return results

    def _repeat_cancelled_standby_wait(self) -> None:
        # Reading `connection` as an attribute would make a running turn create its savepoint.
        warnings = getattr(vars(self.connection)["connection"], _CANCELLED_WAITS, None)
        if warnings and not self.in_transaction:
            warnings.clear()
            self.await_standby()

    def await_standby(self) -> None:
        # A commit waits for the standby only if it has written to the write-ahead log, and then it
        # waits for all earlier commits too. So an empty message is written to the log. The call
        # cannot share a statement with `HAS_STANDBY`: a role that may not use the function is
        # refused even if a CASE skips the call.
        emit = "pg_logical_emit_message(true, 'django_actors', '')"
        self.execute(f"SELECT {emit} WHERE {AT_THE_TABLES}")

    def is_lock_failure(self, error: BaseException) -> bool:
        return sqlstate(error) in _LOCK_FAILURES

    def is_lost_connection(self, error: BaseException) -> bool:
        state = sqlstate(error)
        if state is None:
            return isinstance(error, OperationalError | InterfaceError)
        return state.startswith(_CONNECTION_LOST)

    def is_broken(self) -> bool:
        # Reading `connection` as an attribute would make a running turn create its savepoint.
        raw = vars(self.connection).get("connection")
        return super().is_broken() or bool(raw and raw.info.transaction_status == IN_ERROR)

    def _opening_statements(self, first: Sequence[Statement]) -> list[Statement]:
        timeout = [_timeout_statement(self.idle_timeout, "'0'")] if self.idle_timeout else []
        # With no statement to travel with, BEGIN is left to psycopg.
        sends_begin = (first or timeout) and self.can_execute_together
        return [(BEGIN, ()), *timeout] if sends_begin else timeout

    def without_waiting_for_disk(self) -> list[Statement]:
        return [] if self.in_transaction else [("SET LOCAL synchronous_commit = off", ())]

    def set_idle_timeout(self, seconds: float) -> None:
        self.execute(*_timeout_statement(seconds, f"current_setting('{_IDLE_TIMEOUT}')"))

    def notify(self, table: str) -> None:
        if self.connection.in_atomic_block:
            self.connection.on_commit(AfterCommit(ExecutionContext.current(), self._notify, table))
        else:
            self._notify(table)

    def _notify(self, table: str) -> None:
        now = time.monotonic()
        if abs(now - self._last_notified.get((self.alias, table), -math.inf)) >= NOTIFY_INTERVAL:
            self._last_notified[self.alias, table] = now
            # With autocommit off, NOTIFY runs in the caller's transaction. An error aborts that
            # transaction, and so must not be suppressed.
            with nullcontext() if self.in_transaction else suppress(Error):
                self.execute(f"NOTIFY {NOTIFY_CHANNEL}, '{table}'")

    def listen(self, wake: Callable[[str], None], stopping: Callable[[], bool]) -> None:
        # The listener opens a connection of its own, so that it takes none from Django's pool.
        connect = self.connection.Database.connect
        with (
            self.connection.wrap_database_errors,
            closing(connect(**self.connection.get_connection_params())) as listener,
            selectors.DefaultSelector() as selector,
        ):
            listener.autocommit = True
            # psycopg 2 has no `pgconn`. A pooler would pass the listening session to other clients.
            if not hasattr(listener, "pgconn") or is_behind_pooler(listener):
                return
            listener.execute(f"LISTEN {NOTIFY_CHANNEL}")
            selector.register(listener, selectors.EVENT_READ)
            # A process that has notified sends nothing for `NOTIFY_INTERVAL`. So each table is
            # reported once more after that time, for the rows that were added meanwhile.
            repeat_at: dict[str, float] = {}
            while not stopping():
                now = time.monotonic()
                for table in [table for table, moment in repeat_at.items() if moment <= now]:
                    del repeat_at[table]
                    wake(table)
                if selector.select(min(repeat_at.values(), default=now + 0.25) - now):
                    listener.pgconn.consume_input()
                    while notification := listener.pgconn.notifies():
                        table = notification.extra.decode(errors="replace")
                        repeat_at[table] = time.monotonic() + NOTIFY_INTERVAL
                        wake(table)

    def settings_problems(self) -> list[CheckProblem]:
        level = self.connection.settings_dict["OPTIONS"].get("isolation_level")
        # 1 and 2 are psycopg's READ UNCOMMITTED and READ COMMITTED, which PostgreSQL treats alike.
        if level is None or level in (1, 2):
            return []
        return [
            (
                "E004",
                (
                    "uses an isolation level above READ COMMITTED, so a turn could miss earlier "
                    "messages"
                ),
                'Remove OPTIONS["isolation_level"].',
            )
        ]
