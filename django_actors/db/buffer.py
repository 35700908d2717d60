"""Collects the new messages and deliveries of a `bulk()` block, to insert many at a time.

`bulk()` opens `buffering`. While that block is open, the stores add their new rows to the
connection's `Buffer`, and send no INSERT for each row.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.db import transaction

from django_actors.db.database import Database
from django_actors.db.statements import PLAIN_TYPES, adapt

#: The buffer is written once it holds this many rows, or this many characters of text.
MAX_ROWS = 1000
MAX_CHARACTERS = 1024 * 1024


class Buffer:
    """Rows that wait to be inserted in the open transaction.

    The buffer is also a Django execute wrapper. It writes its rows before any statement that names
    one of the library's tables, so that queries see them, and before any SAVEPOINT. So the waiting
    rows are always newer than every savepoint, and a rollback to any savepoint discards them all.
    """

    def __init__(self, db: Database) -> None:
        self.db = db
        self._clear()

    def _clear(self) -> None:
        self._rows: dict[Any, list[dict[str, Any]]] = defaultdict(list)
        self._count = self._characters = 0
        #: The order groups that have a delivery in the buffer. An order group is the deliveries
        #: that share an order key. The deliveries store uses this set to tell which new rows are
        #: not first.
        self.order_groups: set[int] = set()

    @staticmethod
    def of(db: Database) -> "Buffer | None":
        """Return the connection's buffer, or None outside `bulk()`.

        Reading `connection.connection` makes a running turn create its savepoint (see `TurnScope`).
        If the turn fails, the rollback to that savepoint discards the rows that it buffered.
        """
        return db.buffer if db.buffer and db.connection.connection else None

    def add(self, model: Any, columns: dict[str, Any]) -> None:
        """Add a row of the model's table, and write the buffer if it is full."""
        self.db.connection.validate_no_broken_transaction()
        row, characters = {}, 0
        for name, value in columns.items():
            if value is None:
                continue
            if type(value) is str:
                characters += len(value)
            row[name] = value if type(value) in PLAIN_TYPES else adapt(value)
        self._characters += characters
        self._rows[model].append(row)
        self._count += 1
        if self._count >= MAX_ROWS or self._characters >= MAX_CHARACTERS:
            self.write()

    def write(self) -> None:
        """Insert all waiting rows, and notify the workers."""
        rows_by_model = self._rows
        self._clear()
        # Each enqueue has already returned as a success. So if the INSERT fails, the transaction
        # must not commit, even if the project catches the error.
        with transaction.mark_for_rollback_on_error(self.db.alias):
            for model, rows in rows_by_model.items():
                self.db.insert_many(model._meta.db_table, _with_defaults(model, rows))
                self.db.notify(model._meta.db_table)

    def __call__(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        if self._count:
            text = str(sql)
            if text.startswith("ROLLBACK TO"):
                self._clear()
            elif text.startswith("SAVEPOINT") or "django_actors_" in text:
                self.write()
        return execute(sql, *rest)


def _with_defaults(model: Any, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Fill in the database default of each column that only some of the rows have.

    One INSERT names the same columns for all rows, so a missing value would be stored as NULL.
    """
    columns = set[str]().union(*rows)
    fields = (field for field in model._meta.concrete_fields if field.column in columns)
    defaults = {
        field.column: getattr(field.db_default, "value", field.db_default)
        for field in fields
        if field.has_db_default()
    }
    return [defaults | row for row in rows] if defaults else rows


@contextmanager
def buffering(db: Database) -> Iterator[None]:
    """Open a transaction with a buffer, and write the buffer before the block ends.

    A nested block opens a savepoint, and shares the outer block's buffer.
    """
    retrier = db.retrier()
    with ExitStack() as stack:
        retrier.run(lambda: stack.enter_context(db.transaction(retrier.remaining)))
        buffer = db.buffer
        if buffer is None:
            buffer = db.buffer = Buffer(db)
            stack.callback(setattr, db, "buffer", None)
            stack.enter_context(db.connection.execute_wrapper(buffer))
        yield
        if not db.connection.needs_rollback:
            buffer.write()
