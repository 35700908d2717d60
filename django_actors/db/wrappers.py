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
        self._exit_stack = ExitStack()

    def run(self) -> list[Rows]:
        """Run the statements, and return the rows of each."""
        indexes, wrappers = range(len(self.statements)), self.db.connection.execute_wrappers
        with self._exit_stack:
            wrappers.append(self._execute_other)
            try:
                for start in indexes[::_MAX_NESTED]:
                    self._pass_on(iter(indexes[start : start + _MAX_NESTED]))
            finally:
                wrappers.remove(self._execute_other)
        return [self._results.get(index) or () for index in indexes]

    def _pass_on(self, remaining: Iterator[int]) -> None:
        """Call the wrappers for the remaining statements, and then send what is unsent.

        The nested calls share the iterator, so the loop usually finds it empty after one pass.
        """
        cursor = self.cursor
        for index in remaining:
            sql, params = self.statements[index]
            if type(sql) is TransactionControl:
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
        try:
            self._pass_on(remaining)
        except BaseException as error:
            if len(self.statements) > 1:
                self._error = error
            raise
        return None

    def _execute_other(self, execute: Callable[..., Any], *statement: Any) -> Any:
        """Act as the innermost execute wrapper, which sees the wrappers' own statements."""
        if self._unsent:
            self._split()
        return execute(*statement)

    def _split(self) -> None:
        """Send the unsent statements now, ahead of the rest."""
        if len(self.statements) > 1 and not self.db.in_transaction:
            # PostgreSQL would have run the whole string as one transaction.
            self._exit_stack.enter_context(transaction.atomic(using=self.db.alias))
        self._send_unsent()

    def _send_unsent(self) -> None:
        unsent, self._unsent = self._unsent, {}
        if unsent:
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
