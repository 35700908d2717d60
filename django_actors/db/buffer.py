"""Collects new messages and deliveries, to insert many at a time.

While `Database.buffer` is set, the stores add their new rows to that `Buffer`, and send no INSERT
for each row. Two things set it: `bulk()`, through `buffering`, and a worker's transaction of turns,
through `buffering_turns`. A turn is one run of an actor's operation. `turn_scope.py` keeps a failed
turn's rows out of the buffer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.db import transaction

from django_actors.db.database import Database
from django_actors.db.statements import NULL, PLAIN_TYPES, Statement, adapt

#: The buffer is written once it holds this many rows, or this many characters of text.
MAX_ROWS = 1000
MAX_CHARACTERS = 1024 * 1024


class Buffer:
    """Rows that wait to be inserted in the open transaction. Its owner must call `write`."""

    is_bulk = False

    def __init__(self, db: Database) -> None:
        self.db = db
        #: The channel of each delivery that has ever been added.
        self.channels: set[str] = set()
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
        """Return the buffer to which a store must add its new row, or None to insert the row.

        If a turn runs inside `bulk()`, reading `connection.connection` makes the turn create its
        savepoint (see `TurnScope`). A rollback to that savepoint discards the turn's rows.
        """
        buffer = db.buffer
        return None if buffer and buffer.is_bulk and not db.connection.connection else buffer

    def add(self, model: Any, columns: dict[str, Any]) -> None:
        """Add a row of the model's table, and write the buffer if it is full."""
        if self.is_bulk:
            self.db.connection.validate_no_broken_transaction()
        row = {}
        for name, value in columns.items():
            if value is None:
                continue
            if type(value) is str:
                self._characters += len(value)
            row[name] = value if type(value) in PLAIN_TYPES else adapt(value)
        if "channel" in row:
            self.channels.add(row["channel"])
        self._rows[model].append(row)
        self._count += 1
        if self._count >= MAX_ROWS or self._characters >= MAX_CHARACTERS:
            self.write()

    def take_rows_of(self, later: "Buffer") -> None:
        """Move the rows of another buffer to the end of this buffer."""
        if later._count:
            self.channels |= later.channels
            for model, rows in later._rows.items():
                self._rows[model] += rows
            self._count += later._count
            self._characters += later._characters
            later._clear()

    def write(self) -> None:
        """Insert all waiting rows, and notify the workers."""
        if not self._count:
            return
        # Each enqueue has already returned as a success. So if the INSERT fails, the transaction
        # must not commit, even if the project catches the error.
        with transaction.mark_for_rollback_on_error(self.db.alias):
            for model, rows in self._take_rows().items():
                self._insert(model, rows)

    def last_statements(self) -> list[Statement]:
        """Empty the buffer, and return INSERTs to send in the round trip that commits.

        Only a table's single row is inserted that way. Many rows are inserted at once.
        """
        # After a failed `write`, rows are missing, and the COMMIT must not be sent.
        self.db.require_unbroken()
        statements = []
        for model, rows in self._take_rows().items():
            if len(rows) == 1:
                # The values are adapted, so a None among them stands for NULL.
                row = {name: NULL if value is None else value for name, value in rows[0].items()}
                statements.append(self.db.insert_statement(model._meta.db_table, row))
                self.db.notify(model._meta.db_table)
            else:
                self._insert(model, rows)
        return statements

    def _take_rows(self) -> dict[Any, list[dict[str, Any]]]:
        rows_by_model = self._rows
        self._clear()
        return rows_by_model

    def _insert(self, model: Any, rows: list[dict[str, Any]]) -> None:
        self.db.insert_many(model._meta.db_table, _with_defaults(model, rows))
        self.db.notify(model._meta.db_table)


class _BulkBuffer(Buffer):
    """The buffer of a `bulk()` block, which is also a Django execute wrapper.

    The rows are written before any statement that names one of the library's tables, so that
    queries see them, and before any SAVEPOINT. So the waiting rows are always newer than every
    savepoint, and a rollback to any savepoint discards them all.
    """

    is_bulk = True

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
def buffering_turns(db: Database) -> Iterator[Buffer]:
    """Collect the rows that turns enqueue in the open transaction. `mailbox.saving` writes them."""
    db.buffer = Buffer(db)
    try:
        yield db.buffer
    finally:
        db.buffer = None


@contextmanager
def buffering(db: Database) -> Iterator[None]:
    """Open a transaction with a buffer, and write the buffer before the block ends.

    A nested block opens a savepoint, and shares the outer block's buffer.
    """
    retrier = db.retrier()
    with ExitStack() as stack:
        retrier.run(lambda: stack.enter_context(db.transaction(retrier.remaining, can_retry=False)))
        # In a worker's turn, the SAVEPOINT above has written and removed the turn's own buffer.
        buffer = db.buffer
        if buffer is None:
            buffer = db.buffer = _BulkBuffer(db)
            stack.callback(setattr, db, "buffer", None)
            stack.enter_context(db.connection.execute_wrapper(buffer))
        yield
        if not db.connection.needs_rollback:
            buffer.write()
