"""Shows Django's execute wrappers each statement of a round trip that holds several.

A wrapper, installed with `connection.execute_wrapper()`, expects one statement at a time. It may
read, change or refuse the statement, and the statement has run once `execute` returns.

So the calls are nested. The `execute` that the wrappers get for the first statement puts it aside,
and calls the wrappers for the second. The `execute` for the last statement sends them all, as the
wrappers have left them. Every call therefore lasts for the whole round trip, and sees its error.

The round trip is split where joining would change the meaning. Before a wrapper's own statement,
the statements that were put aside are sent. And a statement that a wrapper has changed, other than
by adding comments, is sent alone. It may now be several statements, or an EXPLAIN whose result the
wrapper reads.

Statements that are sent outside a transaction commit together, so a split needs a transaction that
lasts until the last of them. If a wrapper has opened a transaction of its own by then, it is too
late to open one around it. The round trip is then abandoned before anything is sent, and is
repeated inside a transaction.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from django.db import transaction

from django_actors.db.statements import Rows, Statement, TransactionControl

if TYPE_CHECKING:
    from django_actors.db.round_trips import JoiningDatabase

#: The most statements in one round trip, since each makes Python's call stack deeper.
_MAX_NESTED = 16
_COMMENTS = re.compile(r"(?>\s|/\*.*?\*/|--.*)*")


class _RepeatInTransaction(BaseException):
    """Abandons a round trip. It is not an `Exception`, so that wrappers do not handle it."""


class WrappedRoundTrip:
    """One list of statements, on its way through the execute wrappers to the server."""

    def __init__(self, db: "JoiningDatabase", cursor: Any, statements: Sequence[Statement]) -> None:
        self.db, self.cursor, self.statements = db, cursor, statements
        self._wrappers = list(db.connection.execute_wrappers)
        #: The rows of each statement that has run, by its index. None means that it was sent alone,
        #: and that its rows are still in the cursor.
        self._results: dict[int, Rows | None] = {}
        #: The statements that have passed the wrappers and are not yet sent, by index.
        self._unsent: dict[int, Statement] = {}
        #: Why the round trip failed. It is raised again if a wrapper catches it, since the wrapper
        #: cannot tell which of the statements have run.
        self._error: BaseException | None = None
        #: Whether nothing is sent yet, and a split must first open a transaction.
        self._needs_transaction = len(statements) > 1 and not db.in_transaction
        #: Whether `_exit_stack` holds that transaction, whose end replaces the statements' COMMIT.
        self._has_transaction = False
        self._exit_stack = ExitStack()

    def run(self) -> list[Rows]:
        """Run the statements, and return the rows of each."""
        wrappers = self.db.connection.execute_wrappers
        with self._exit_stack:
            wrappers.append(self._execute_other)
            try:
                self._pass_all_on()
            except _RepeatInTransaction as repeat:
                if repeat.args[0] is not self:
                    # It is meant for an outer round trip, whose wrapper has called the library.
                    raise
                self._unsent, self._error = {}, None
                self._open_transaction()
                self._pass_all_on()
            finally:
                wrappers.remove(self._execute_other)
        return [self._results.get(index) or () for index in range(len(self.statements))]

    def _pass_all_on(self) -> None:
        indexes = range(len(self.statements))
        for start in indexes[::_MAX_NESTED]:
            self._pass_on(iter(indexes[start : start + _MAX_NESTED]))

    def _pass_on(self, remaining: Iterator[int]) -> None:
        """Call the wrappers for the remaining statements, and then send what is unsent.

        The nested calls share the iterator, so the loop usually finds it empty after one pass.
        """
        cursor = self.cursor
        for index in remaining:
            sql, params = self.statements[index]
            if type(sql) is TransactionControl:
                if not (self._has_transaction and sql.startswith("COMMIT")):
                    self._unsent[index] = sql, params
                continue
            execute = partial(self._execute, index, remaining)
            for wrapper in reversed(self._wrappers):
                execute = partial(wrapper, execute)
            execute(sql, params, False, {"connection": self.db.connection, "cursor": cursor})
            if self._error:
                raise self._error
            if self._results.get(index, ()) is None:
                self._results[index] = cursor.fetchall() if cursor.description else ()
        self._send_unsent()

    def _execute(self, index: int, remaining: Iterator[int], sql: Any, params: Any, *_: Any) -> Any:
        """Act as the `execute` that the wrappers call, for the statement with this index."""
        if self._error:
            raise self._error
        original = self.statements[index][0]
        if index in self._results or not _can_join(sql, params, original):
            self._split()
            self._results[index] = None
            return self._without_wrappers(self.cursor.execute, sql, params)
        # A wrapper may have ended the statement with a comment that lasts to the end of the line.
        self._unsent[index] = original if sql == original else f"{sql}\n", params
        self._remembering_error(self._pass_on, remaining)
        return None

    def _remembering_error(self, send: Callable[..., None], *arguments: Any) -> None:
        """Call `send`, whose error may come from a statement other than the calling wrapper's."""
        try:
            send(*arguments)
        except BaseException as error:
            if len(self.statements) > 1:
                self._error = error
            raise

    def _execute_other(self, execute: Callable[..., Any], *statement: Any) -> Any:
        """Act as the innermost execute wrapper, which sees the wrappers' own statements."""
        if self._unsent:
            self._split()
        return execute(*statement)

    def _split(self) -> None:
        """Send the unsent statements now, ahead of the rest."""
        if self._needs_transaction:
            if self.db.in_transaction:
                raise _RepeatInTransaction(self)
            self._open_transaction()
        self._remembering_error(self._send_unsent)

    def _open_transaction(self) -> None:
        self._exit_stack.enter_context(transaction.atomic(using=self.db.alias))
        self._needs_transaction, self._has_transaction = False, True

    def _send_unsent(self) -> None:
        unsent, self._unsent = self._unsent, {}
        if unsent:
            self._needs_transaction = False
            results = self._without_wrappers(self.db.send, self.cursor, [*unsent.values()])
            self._results.update(zip(unsent, results, strict=True))

    def _without_wrappers(self, send: Callable[..., Any], *arguments: Any) -> Any:
        """Call `send`, and keep Django from showing the wrappers again what they have seen."""
        connection = self.db.connection
        wrappers, connection.execute_wrappers = connection.execute_wrappers, []
        try:
            return send(*arguments)
        finally:
            connection.execute_wrappers = wrappers


def _can_join(sql: Any, params: Any, original_sql: str) -> bool:
    """Whether the wrappers have left a statement's SQL as it was, or have only added comments."""
    if not (isinstance(sql, str) and isinstance(params, list | tuple)):
        return False
    if sql == original_sql:
        return True
    before, found, after = sql.partition(original_sql)
    return bool(found and _COMMENTS.fullmatch(before) and _COMMENTS.fullmatch(after))
