"""Prepares the library's frequent statements, which PostgreSQL takes longer to plan than to run.

`round_trips.py` passes each statement that is marked `Preparable` through `PreparedStatements`.
They are prepared with the SQL commands PREPARE and EXECUTE, because psycopg's own prepared
statements cannot share a round trip with other statements.

A connection prepares statements only after it has repeated them several times. It never does so
behind a pooler such as PgBouncer, which could send the EXECUTE to another server connection.

`driver` always means psycopg's connection, and `connection` Django's.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

#: Begins the name of each of the library's prepared statements.
PREFIX = "django_actors_"
#: libpq's transaction status for a connection with no open transaction.
OUTSIDE_TRANSACTION = 0
#: When one statement has been sent unprepared this many times, every statement that has been sent
#: more than once is prepared.
_USES_BEFORE_PREPARING = 8
#: The most statements to count. With this many prepared, no further ones are counted.
_MAX_STATEMENTS = 100
#: The seconds for which prepared statements are used before they must be prepared again. A plan
#: that was made for a small table becomes slow as the table grows.
_LIFETIME = 10


def is_behind_pooler(driver: Any) -> bool:
    """Whether the connection goes through a pooler, which announces a made-up process id."""
    [pid] = driver.execute("SELECT pg_backend_pid()").fetchone()
    return bool(pid != driver.info.backend_pid)


@contextmanager
def without_implicit_begin(driver: Any) -> Iterator[None]:
    """Keep psycopg from sending its own BEGIN, which takes a round trip, inside the block.

    If the block sends BEGIN itself, psycopg's `commit()` still ends that transaction.
    """
    # The public setter refuses inside a transaction, so the private attribute is set. It must be
    # restored, or Django would declare its server-side cursors WITH HOLD.
    before, driver._autocommit = driver._autocommit, True
    try:
        yield
    finally:
        driver._autocommit = before


class PreparedStatements:
    """The statements that one psycopg connection has prepared, and the counts that choose them."""

    def __init__(self, *, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        #: For the SQL of each prepared statement, the EXECUTE statement that replaces it.
        self._execute_sql: dict[str, str] = {}
        self._unprepared_uses: Counter[str] = Counter()
        self._expiry = 0.0
        #: Whether a statement has been sent often enough that `prepare` should be called.
        self.is_due = False

    def text_for(self, sql: str) -> str:
        """Return an EXECUTE with the same parameters if `sql` is prepared, and otherwise `sql`.

        This also counts the use.
        """
        if self._execute_sql and time.monotonic() > self._expiry:
            self.forget()
        if sql not in self._execute_sql and len(self._execute_sql) < _MAX_STATEMENTS:
            if len(self._unprepared_uses) >= _MAX_STATEMENTS:
                self._unprepared_uses.clear()
            self._unprepared_uses[sql] += 1
            self.is_due |= self._unprepared_uses[sql] >= _USES_BEFORE_PREPARING
        return self._execute_sql.get(sql, sql)

    def prepare(self, connection: Any) -> None:
        """Prepare the frequent statements, unless a transaction is open. Call this if `is_due`."""
        if (
            self.is_enabled
            and connection.connection.pgconn.transaction_status == OUTSIDE_TRANSACTION
        ):
            with connection.wrap_database_errors:
                self._prepare(connection.connection)

    def forget(self) -> None:
        """Send every statement unprepared, until it has been used often enough again."""
        self._execute_sql = {}

    def _prepare(self, driver: Any) -> None:
        """Replace the connection's prepared statements with those that are now frequent.

        Call this outside any transaction, so that a failure cannot abort one. After a failure, or
        behind a pooler, `is_enabled` stays false for the rest of the connection's life.
        """
        wanted = [
            *self._execute_sql,
            *(sql for sql, uses in self._unprepared_uses.items() if uses > 1),
        ]
        self._execute_sql, self._unprepared_uses = {}, Counter()
        self.is_due = self.is_enabled = False
        with without_implicit_begin(driver):
            if is_behind_pooler(driver):
                return
            existing = (
                f"SELECT name FROM pg_prepared_statements WHERE starts_with(name, '{PREFIX}')"
            )
            steps = [f"DEALLOCATE {name}" for (name,) in driver.execute(existing)]
            execute_sql = {}
            for sql in wanted:
                name, count = _statement_name(sql), sql.count("%s")
                numbered = sql % tuple(f"${number + 1}" for number in range(count))
                steps.append(f"PREPARE {name} AS {numbered}")
                arguments = f"({', '.join(['%s'] * count)})" if count else ""
                execute_sql[sql] = f"EXECUTE {name}{arguments}"
            driver.execute("; ".join(steps))
        self._execute_sql, self._expiry = execute_sql, time.monotonic() + _LIFETIME
        self.is_enabled = True


def _statement_name(sql: str) -> str:
    verb, digest = sql.split(maxsplit=1)[0].lower(), hashlib.sha256(sql.encode()).hexdigest()
    return f"{PREFIX}{verb}_{digest[:16]}"
