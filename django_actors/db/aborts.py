"""Keeps code from carrying on as if its transaction were alive after an abort.

An abort is a rollback of the whole transaction by the server, for example after a deadlock. If any
code catches the error, the work could be reported as stored although it is not:

- PostgreSQL refuses all later statements, but answers COMMIT with a silent rollback.
- MySQL and SQLite report the abort once, and run later statements outside the transaction.
- Galera reports the abort to whichever statement comes next, even to a mere clean-up.
- Django hides an error that it meets while it rolls back to a savepoint.

So `Database.transaction` opens an `AbortGuard`. While a guard is open, the connection's
`AbortTracker` remembers an abort's error, and the error is raised again until the block has ended.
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


class AbortTracker:
    """Remembers a connection's abort, and raises its error again for each later statement.

    It is a Django execute wrapper, which `AbortGuard` installs. PostgreSQL needs no wrapper,
    because that server refuses the later statements itself.
    """

    def __init__(self, db: Database) -> None:
        self.db = db
        self.open_guards = 0
        #: The error with which the server rolled the transaction back, if it has done so.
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
        """Run a statement that must run even after an abort, such as the release of a named lock.

        A database error is not raised here, where it could hide the exception that is being
        handled. The error is remembered, and the next statement or the end of the guard raises it.
        """
        connection = self.db.connection
        if connection.closed_in_transaction or connection.connection is None:
            return
        cause, needs_rollback = self.cause, connection.needs_rollback
        try:
            # The first attempt may only receive Galera's report of an abort, without being run.
            for _ in range(2):
                self.cause, connection.needs_rollback = None, False
                try:
                    self.db.execute(sql, params)
                except Error as error:
                    cause = cause or error
                else:
                    return
            # Both attempts failed. Ending the session also releases what the session holds.
            with suppress(Error):
                connection.close()
        finally:
            self.cause = cause
            connection.needs_rollback |= needs_rollback


class AbortGuard:
    """A context manager that raises at its end if the transaction was aborted inside it.

    It is used just inside the library's own transactions, and around whatever the library does in a
    transaction that its caller has opened.
    """

    def __init__(self, db: Database, *, in_callers_transaction: bool) -> None:
        self.db, self.in_callers_transaction = db, in_callers_transaction

    def __enter__(self) -> None:
        db, aborts = self.db, self.db.aborts
        self._was_broken = db.connection.needs_rollback
        if not aborts.open_guards and db.goes_on_after_abort:
            db.connection.execute_wrappers.insert(0, aborts)
        aborts.open_guards += 1

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        db, aborts, cause = self.db, self.db.aborts, self.db.aborts.cause
        aborts.open_guards -= 1
        if not aborts.open_guards:
            aborts.cause = None
            if db.goes_on_after_abort:
                db.connection.execute_wrappers.remove(aborts)
        if self.in_callers_transaction:
            self._raise_abort_to_caller(cause, error)
        elif error is None and cause:
            raise cause
        elif error is None and not db.connection.needs_rollback:
            # After a caught error, PostgreSQL would roll back at the COMMIT and report no error.
            db.require_unbroken()

    def _raise_abort_to_caller(self, cause: Error | None, error: BaseException | None) -> None:
        """Raise the abort's error, in place of any ordinary exception that is leaving the block.

        The caller might catch that other exception and go on, and Django would then roll the
        caller's work back in silence. Interrupts and exceptions from signal handlers are not
        replaced.
        """
        connection = self.db.connection
        if cause:
            connection.needs_rollback |= connection.in_atomic_block
        elif connection.needs_rollback and not (self._was_broken or isinstance(error, Error)):
            cause = OperationalError("The transaction is lost: its savepoint could not be reached.")
        if cause is None or cause is error:
            return
        if error is None or (isinstance(error, Exception) and not is_from_signal(error)):
            raise cause
