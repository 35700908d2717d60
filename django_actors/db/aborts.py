"""A transaction that the server has undone must not seem to go on, whoever catches the error.

PostgreSQL refuses every later statement. MySQL and SQLite report it once and carry on outside the
transaction, and Galera reports it to whichever statement comes next, be that only a clean-up.
Django, for its part, hides an error that it meets on the way back to a savepoint.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any

from django.db import Error, OperationalError

from django_actors.interrupts import is_from_signal

if TYPE_CHECKING:
    from django_actors.db.database import Database


class Aborts:
    """While a `Guard` is open it sees each statement, and fails all that follow an abort."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self.guards = 0
        #: The error that took the transaction with it.
        self.cause: Error | None = None

    def __call__(self, execute: Callable[..., Any], *statement: Any) -> Any:
        if self.cause:
            raise self.cause
        try:
            return execute(*statement)
        except Error as error:
            if self.db.has_undone_transaction(error):
                self.cause = error
            raise

    def clean_up(self, sql: str, params: Sequence[Any] = ()) -> None:
        """Give back what the session holds, whatever has become of the transaction.

        An error is not raised here, where it could hide another, but by what comes next.
        """
        connection = self.db.connection
        if connection.closed_in_transaction or connection.connection is None:
            return
        cause, needs_rollback = self.cause, connection.needs_rollback
        try:
            # The statement that hears of an abort is not run.
            for _ in range(2):
                self.cause, connection.needs_rollback = None, False
                try:
                    self.db.execute(sql, params)
                except Error as error:
                    cause = cause or error
                else:
                    return
            with suppress(Error):
                connection.close()
        finally:
            self.cause = cause
            connection.needs_rollback |= needs_rollback


class Guard:
    """A block that does not end as if all were well once its transaction is gone.

    It goes just inside a transaction of our own, and around what we do in the caller's.
    """

    def __init__(self, db: Database, *, in_callers: bool) -> None:
        self.db, self.in_callers = db, in_callers

    def __enter__(self) -> None:
        db, aborts = self.db, self.db.aborts
        self._was_broken = db.connection.needs_rollback
        if not aborts.guards and db.goes_on_after_abort:
            db.connection.execute_wrappers.insert(0, aborts)
        aborts.guards += 1

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        db, aborts, cause = self.db, self.db.aborts, self.db.aborts.cause
        aborts.guards -= 1
        if not aborts.guards:
            aborts.cause = None
            if db.goes_on_after_abort:
                db.connection.execute_wrappers.remove(aborts)
        if self.in_callers:
            self._tell_caller(cause, error)
        elif error is None and cause:
            raise cause
        elif error is None and not db.connection.needs_rollback:
            # PostgreSQL would answer the COMMIT with a rollback, and no error.
            db.require_unbroken()

    def _tell_caller(self, cause: Error | None, error: BaseException | None) -> None:
        """It may catch any other exception and go on, and Django would roll back in silence."""
        connection = self.db.connection
        if cause:
            connection.needs_rollback |= connection.in_atomic_block
        elif connection.needs_rollback and not (self._was_broken or isinstance(error, Error)):
            cause = OperationalError("The transaction is lost: its savepoint could not be reached.")
        if cause is None or cause is error:
            return
        if error is None or (isinstance(error, Exception) and not is_from_signal(error)):
            raise cause
