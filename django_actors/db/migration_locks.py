"""Keeps the library's migrations from blocking other work while they wait for a table's lock.

An ALTER TABLE that waits, for example behind `pg_dump`, makes every later statement on the table
wait too. So each schema change gets a short lock time-out, and is tried again after a pause.

`limit_lock_waits` applies this to the plan of every `migrate`, so a migration needs no code for it.
"""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any, TypeVar

from django.apps import AppConfig
from django.db import Error, connections, transaction
from django.db.migrations.state import ProjectState

from django_actors.db.postgresql.round_trips import sqlstate
from django_actors.logs import logger

T = TypeVar("T")

_SCHEMA_CHANGE = re.compile(r"\s*(ALTER|CREATE|DROP|LOCK|RENAME|TRUNCATE)\b", re.IGNORECASE)
#: Every tenth attempt waits this many seconds, to outlast slow transactions. It is longer than
#: PostgreSQL's default `deadlock_timeout`, after which autovacuum gives up its lock.
_LONG_WAIT = 2
_LONG_WAIT_EVERY = 10
#: The pause after a failed attempt, as a multiple of its wait. Other work catches up meanwhile.
_PAUSE_FACTOR = 3


class _LockWaits(ABC):
    """Runs schema changes on one connection, with a lock time-out and retries."""

    #: The seconds that an ordinary attempt waits for a lock.
    short_wait: float

    def __init__(self, connection: Any, migration: str) -> None:
        self.connection = connection
        self.migration = migration

    def __call__(self, execute: Callable[..., T], sql: Any, *rest: Any) -> T:
        """Act as a Django execute wrapper that retries each schema change separately."""
        # CONCURRENTLY blocks no reads or writes, and a time-out would leave an invalid index.
        if _SCHEMA_CHANGE.match(str(sql)) and "CONCURRENTLY" not in str(sql).upper():
            return self.retry(partial(execute, sql, *rest))
        return execute(sql, *rest)

    def retry(self, change: Callable[[], T]) -> T:
        """Repeat `change` until it gets its locks, or the configured lock time-out has passed."""
        configured_timeout, started, attempts = (
            self.configured_timeout(),
            time.monotonic(),
            count(1),
        )
        while True:
            attempt = next(attempts)
            wait = self.short_wait if attempt % _LONG_WAIT_EVERY else _LONG_WAIT
            try:
                with self.waiting_at_most(min(wait, configured_timeout), configured_timeout):
                    return change()
            except Error as error:
                if (
                    not self.is_lock_failure(error)
                    or time.monotonic() - started >= configured_timeout
                ):
                    raise
            if attempt % _LONG_WAIT_EVERY == 1:
                logger.warning(
                    "The migration %s is waiting for a table that a long transaction or a backup "
                    "is using, on the database %r. It keeps trying, and other work goes on.",
                    self.migration,
                    self.connection.alias,
                )
            time.sleep(_PAUSE_FACTOR * wait)

    def _query(self, sql: str, *params: Any) -> Any:
        """Run a statement, and return the first value that it selects, if any."""
        with self.connection.cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.fetchone()[0] if cursor.description else None

    @abstractmethod
    def configured_timeout(self) -> float:
        """Return the lock time-out that the project or the server has set, in seconds."""

    @abstractmethod
    def waiting_at_most(
        self, seconds: float, configured_timeout: float
    ) -> AbstractContextManager[None]:
        """Return a context manager for one attempt, with a lock time-out of `seconds`.

        A failed attempt keeps no lock. Afterwards `configured_timeout` applies again.
        """

    @abstractmethod
    def is_lock_failure(self, error: Error) -> bool:
        """Whether the error is a lock time-out or a deadlock, after which a retry is safe."""


class _PostgreSQLLockWaits(_LockWaits):
    short_wait = 0.2

    def configured_timeout(self) -> float:
        seconds = self._query(
            "SELECT extract(epoch FROM current_setting('lock_timeout')::interval)"
        )
        return float(seconds or "inf")

    @contextmanager
    def waiting_at_most(self, seconds: float, configured_timeout: float) -> Iterator[None]:
        # The time-out is set for the transaction only. Behind a connection pooler, a setting of the
        # session would reach other clients.
        with transaction.atomic(using=self.connection.alias):
            self._set_lock_timeout(seconds)
            yield
            self._set_lock_timeout(0 if configured_timeout == float("inf") else configured_timeout)

    def _set_lock_timeout(self, seconds: float) -> None:
        self._query(f"SET LOCAL lock_timeout = {round(seconds * 1000)}")

    def is_lock_failure(self, error: Error) -> bool:
        return sqlstate(error) in ("55P03", "40P01")


class _MySQLLockWaits(_LockWaits):
    # The server counts whole seconds.
    short_wait = 1

    def configured_timeout(self) -> float:
        return int(self._query("SELECT @@lock_wait_timeout"))

    @contextmanager
    def waiting_at_most(self, seconds: float, configured_timeout: float) -> Iterator[None]:
        self._query("SET lock_wait_timeout = %s", seconds)
        try:
            yield
        finally:
            # A failure here means a lost connection, which this or the next schema change reports.
            with suppress(Error):
                self._query("SET lock_wait_timeout = %s", configured_timeout)

    def is_lock_failure(self, error: Error) -> bool:
        return error.args[:1] in ((1205,), (1213,))


# On SQLite a migration takes the one write lock, like any other writer.
_VENDORS: dict[str, type[_LockWaits]] = {
    "postgresql": _PostgreSQLLockWaits,
    "mysql": _MySQLLockWaits,
}


def limit_lock_waits(
    sender: AppConfig, using: str, plan: Sequence[tuple[Any, bool]] | None = None, **kwargs: Any
) -> None:
    """Wrap each of the library's migrations in the plan. This is a `pre_migrate` receiver."""
    connection = connections[using]
    if connection.vendor not in _VENDORS:
        return
    for migration, backwards in plan or ():
        if migration.app_label == sender.label:
            waits = _VENDORS[connection.vendor](connection, str(migration))
            method = "unapply" if backwards else "apply"
            setattr(
                migration,
                method,
                partial(_apply_with_lock_timeout, waits, getattr(migration, method)),
            )


def _apply_with_lock_timeout(
    waits: _LockWaits, apply: Callable[..., ProjectState], state: ProjectState, editor: Any
) -> ProjectState:
    """Apply or unapply one migration, by calling its original method through `waits`."""

    def all_changes() -> ProjectState:
        editor.deferred_sql.clear()
        new_state = apply(state.clone(), editor)
        # Django would run these statements later, with no time-out.
        while editor.deferred_sql:
            editor.execute(editor.deferred_sql.pop(0), None)
        return new_state

    if editor.atomic_migration:
        # The whole migration is retried, so that it keeps no table locked during a pause.
        return waits.retry(all_changes)
    with editor.connection.execute_wrapper(waits):
        return all_changes()
