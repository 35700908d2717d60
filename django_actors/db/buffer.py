"""New rows that wait, inside one transaction, to be inserted many at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.db import transaction

from django_actors.db.database import Database
from django_actors.db.statements import PLAIN, adapt

MAX_ROWS = 1000
MAX_CHARACTERS = 1024 * 1024


class Buffer:
    """It watches the connection's statements, and is written before any that could miss its rows.

    So all that it holds is newer than every savepoint, and a rollback to any of them empties it.
    """

    def __init__(self, db: Database) -> None:
        self.db = db
        self._empty()

    def _empty(self) -> None:
        self._rows: dict[Any, list[dict[str, Any]]] = defaultdict(list)
        self._count = self._characters = 0
        #: Those that have a row here.
        self.convoys: set[int] = set()

    @staticmethod
    def of(db: Database) -> "Buffer | None":
        """A turn makes its savepoint when it first uses the connection, which this counts as."""
        return db.buffer if db.buffer and db.connection.connection else None

    def add(self, model: Any, columns: dict[str, Any]) -> None:
        self.db.connection.validate_no_broken_transaction()
        row, characters = {}, 0
        for name, value in columns.items():
            if value is None:
                continue
            if type(value) is str:
                characters += len(value)
            row[name] = value if type(value) in PLAIN else adapt(value)
        self._characters += characters
        self._rows[model].append(row)
        self._count += 1
        if self._count >= MAX_ROWS or self._characters >= MAX_CHARACTERS:
            self.write()

    def write(self) -> None:
        waiting = self._rows
        self._empty()
        # Their senders were told that they are stored, so nothing may commit without them.
        with transaction.mark_for_rollback_on_error(self.db.alias):
            for model, rows in waiting.items():
                self.db.insert_many(model._meta.db_table, _with_defaults(model, rows))
                self.db.notify(model._meta.db_table)

    def __call__(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        if self._count:
            text = str(sql)
            if text.startswith("ROLLBACK TO"):
                self._empty()
            elif text.startswith("SAVEPOINT") or "django_actors_" in text:
                self.write()
        return execute(sql, *rest)


def _with_defaults(model: Any, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For the columns that only some of them have."""
    named = set[str]().union(*rows)
    fields = (field for field in model._meta.concrete_fields if field.column in named)
    defaults = {
        field.column: getattr(field.db_default, "value", field.db_default)
        for field in fields
        if field.has_db_default()
    }
    return [defaults | row for row in rows] if defaults else rows


@contextmanager
def buffering(db: Database) -> Iterator[None]:
    """A transaction with a buffer, or a savepoint that shares the one that is there."""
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
