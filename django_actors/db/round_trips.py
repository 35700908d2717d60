"""Sends several statements to a database server as one string, to save network round trips.

`JoiningDatabase` is the base class for PostgreSQL and MySQL, whose drivers can read one result for
each statement of such a string. BEGIN and COMMIT travel with the first and last statements of the
library's own transactions. Django's execute wrappers still see single statements: see
`wrappers.py`.
"""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from django.db import IntegrityError, NotSupportedError
from django.db.backends.base.base import BaseDatabaseWrapper

from django_actors.db.database import Database
from django_actors.db.statements import Columns, Rows, Statement, TransactionControl
from django_actors.db.wrappers import WrappedRoundTrip

_DJANGOS_CURSOR_METHOD = vars(BaseDatabaseWrapper)["_cursor"]


class _LentCursor:
    """A context manager that gives a Django cursor, and afterwards keeps it for the next use."""

    def __init__(self, db: "JoiningDatabase") -> None:
        self.db, self.cursor = db, db.connection.cursor()
        self.driver = db.connection.connection

    def __enter__(self) -> Any:
        return self.cursor

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        # After an exception there may be unread results. And a cursor that was made in an actor's
        # read-only method would go on checking each statement for writes (`writes.py`).
        if kind or "actors_guarded" in vars(self.cursor):
            self.cursor.__exit__(kind, *details)
        else:
            self.db._idle_cursor = self


class JoiningDatabase(Database):
    """A `Database` that joins statements, on a connection where `can_execute_together` is true."""

    #: What ends one of the library's own transactions.
    END_OF_TRANSACTION: tuple[Statement, ...] = ((TransactionControl("COMMIT"), ()),)
    #: The cursor that `_cursor` lends out, while nothing is using it.
    _idle_cursor: _LentCursor | None = None

    def _cursor(self) -> AbstractContextManager[Any]:
        """Reuse one cursor, unless a backend or a debugging tool makes cursors in its own way."""
        connection = self.connection
        connection.close_if_health_check_failed()
        is_plain = type(connection)._cursor is _DJANGOS_CURSOR_METHOD
        if connection.queries_logged or not is_plain or "cursor" in vars(connection):
            return super()._cursor()
        # Django calls this for each new cursor, and pytest-django refuses database access there.
        connection.ensure_connection()
        # The cursor is taken away while in use, since an execute wrapper may call the library.
        lent, self._idle_cursor = self._idle_cursor, None
        return lent if lent and lent.driver is connection.connection else _LentCursor(self)

    def execute_together(self, *statements: Statement) -> list[Rows]:
        if not (statements and self.can_execute_together):
            return super().execute_together(*statements)
        with self._cursor() as cursor:
            return self._run(cursor, statements)

    def _run(self, cursor: Any, statements: Sequence[Statement]) -> list[Rows]:
        """Pass the statements through the connection's execute wrappers, and send them."""
        wrappers = self.connection.execute_wrappers
        if not wrappers:
            return self.send(cursor, statements)
        if wrappers == [self.aborts]:
            # The library's own wrapper (`aborts.py`) reads no SQL, and needs only to see an error.
            return self.aborts(self.send, cursor, statements)  # type: ignore[no-any-return]
        return WrappedRoundTrip(self, cursor, statements).run()

    def send(self, cursor: Any, statements: Sequence[Statement]) -> list[Rows]:
        """Send the statements as one string, and return the rows of each.

        The server runs nothing after a statement that fails. MySQL's drivers raise that statement's
        error only when its result is read.
        """
        params = [value for _, values in statements for value in values]
        cursor.execute("; ".join([sql for sql, _ in statements]), params)
        driver_cursor = cursor.cursor
        with self.connection.wrap_database_errors:
            results = [self._rows_of(driver_cursor)]
            for _ in statements[1:]:
                if not driver_cursor.nextset():
                    raise NotSupportedError(
                        "The server answered only some statements of a round trip. If a proxy "
                        'stands before MySQL, set OPTIONS["multi_statements"] to False.'
                    )
                results.append(self._rows_of(driver_cursor))
        return results

    def _rows_of(self, driver_cursor: Any) -> Rows:
        """Return the rows of the cursor's current result, which has none if it is not a query's."""
        return driver_cursor.fetchall()  # type: ignore[no-any-return]

    def execute_last(self, *statements: Statement) -> None:
        # After this COMMIT, Django's own commit only runs the `on_commit` callbacks. A project's
        # execute wrapper may raise or write after a statement, and expects the transaction to be
        # open then. So with such a wrapper, the COMMIT is left to the end of the block.
        connection, own_wrappers = self.connection, (self.aborts, self.buffer)
        if (
            connection.commit_on_exit
            and not connection.savepoint_ids
            and all(wrapper in own_wrappers for wrapper in connection.execute_wrappers)
            and self.can_execute_together
        ):
            statements += self.END_OF_TRANSACTION
        self.execute_together(*statements)

    def execute_last_with_insert(
        self, first: Sequence[Statement], table: str, columns: Columns
    ) -> bool:
        # A duplicate must raise, which stops the COMMIT in the same round trip.
        try:
            self.execute_last(*first, self.insert_statement(table, columns))
        except IntegrityError as error:
            if self._is_duplicate(error, table):
                return False
            raise
        return True

    @abstractmethod
    def _is_duplicate(self, error: IntegrityError, table: str) -> bool:
        """Whether the error says that a new row violates a unique constraint of the table."""
