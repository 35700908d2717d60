"""Builds and runs plain SQL on one connection. `Statements` is the base class of `Database`.

The stores use these helpers where the ORM would be too slow, or cannot write the statement. The SQL
here suits most databases, and the subclass for each database overrides what does not. Every table
has an integer primary key named `id`.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from functools import cache, lru_cache
from typing import Any
from uuid import UUID

from django_actors.db.fields import read_time, stored_time

#: SQL text, or a part of it such as a condition, with the parameters for its `%s` placeholders.
Statement = tuple[str, Sequence[Any]]
#: Values by column name.
Columns = Mapping[str, Any]
#: A text for each row, by the row's id.
Texts = Mapping[int, str | None]
Rows = Sequence[tuple[Any, ...]]
#: A statement with no effect, for testing the round trips of a transaction.
DO_NOTHING: Statement = "SELECT 1", ()

#: The types that `adapt` returns unchanged. Code that adapts whole rows skips the call for these
#: types, to save time.
PLAIN_TYPES = str, int, bool


class SQL:
    """An SQL expression with its parameters, to pass as a column's value in an UPDATE."""

    def __init__(self, text: str, *params: Any) -> None:
        self.text = text
        self.params = params


#: Pass this as a column's value to insert NULL. None leaves the column to its default.
NULL = object()


class Preparable(str):
    """SQL text that PostgreSQL may run as a prepared statement.

    Mark a statement so only if it is sent often, and one query plan suits all of its values.
    """

    __slots__ = ()


class TransactionControl(str):
    """SQL text that begins or ends a transaction, where Django would call a method of the driver.

    Execute wrappers are not called for it, just as they are not for Django's BEGIN and COMMIT.
    """

    __slots__ = ()


def adapt(value: Any) -> Any:
    """Convert a Python value to a parameter, in the form that the library's columns store."""
    if isinstance(value, datetime):
        return stored_time(value)
    if isinstance(value, UUID):
        return value.hex
    return None if value is NULL else value


def as_uuid(stored: UUID | str) -> UUID:
    """Convert a UUID column's value, which some drivers return as text."""
    return stored if isinstance(stored, UUID) else UUID(stored)


def id_list(ids: Sequence[int]) -> str:
    """Return the ids as SQL text. That is faster than parameters, whose number is also limited."""
    return ", ".join(map(str, map(int, ids)))


def by_id_cases(numbers: Mapping[int, int]) -> SQL:
    """Return an expression that sets a different number in each row of an UPDATE, by row id."""
    # Citus garbles the shorter `CASE id WHEN` in an UPDATE that also calls a function.
    cases = " ".join(f"WHEN id = {id_:d} THEN {n:d}" for id_, n in numbers.items())
    return SQL(f"CASE {cases} END")


@lru_cache(maxsize=256)
def _insert_sql(table: str, names: tuple[str, ...]) -> str:
    values = ", ".join(["%s"] * len(names))
    return Preparable(f"INSERT INTO {table} ({', '.join(names)}) VALUES ({values})")


@cache
def _select_id_sql(table: str, names: tuple[str, ...]) -> str:
    return f"SELECT id FROM {table} WHERE {' AND '.join(f'{name} = %s' for name in names)}"


class Statements:
    """Methods that run SQL, and methods that return SQL for the caller to run."""

    #: SQL for the database's current time, in UTC.
    NOW: str
    #: The clauses that lock the selected rows. Both are empty on SQLite, which has no row locks.
    FOR_UPDATE = "FOR UPDATE"
    SKIP_LOCKED = "FOR UPDATE SKIP LOCKED"
    #: Follows a table's name, where the planner must be told to use the primary key.
    BY_PRIMARY_KEY = ""
    #: The most ids in one statement. MariaDB turns a list of a thousand into a join, which may scan
    #: the table.
    max_ids_per_statement = 500

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.alias: str = connection.alias

    def _cursor(self) -> AbstractContextManager[Any]:
        return self.connection.cursor()  # type: ignore[no-any-return]

    def rows(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        """Run a statement, and return the rows that it selects."""
        with self._cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.fetchall()  # type: ignore[no-any-return]

    def execute(self, sql: str, params: Sequence[Any] = ()) -> int:
        """Run a statement, and return the number of rows that it affected."""
        with self._cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.rowcount  # type: ignore[no-any-return]

    @property
    def can_execute_together(self) -> bool:
        """Whether `execute_together` takes only one round trip on this connection."""
        return False

    def execute_together(self, *statements: Statement) -> list[Rows]:
        """Run statements in order, in one round trip if possible, and return the rows of each."""
        results = []
        with self.connection.cursor() as cursor:
            for sql, params in statements:
                cursor.execute(sql, params)
                results.append(cursor.fetchall() if cursor.description else ())
        return results

    def execute_last(self, *statements: Statement) -> None:
        """Run the last statements of a transaction. Nothing may be run in it afterwards.

        The COMMIT is sent in the same round trip where possible, unless the block is only a
        savepoint.
        """
        self.execute_together(*statements)

    def execute_last_with_insert(
        self, first: Sequence[Statement], table: str, columns: Columns
    ) -> bool:
        """Like `execute_last`: run the statements in `first`, and then insert a row.

        Return False if the row violates a unique constraint. The caller must then roll back.
        """
        self.execute_together(*first)
        return self.insert(table, columns, unique=True) is not None

    def insert_in_one_round_trip(
        self, table: str, columns: Columns, *, unless: Statement, undo_where: Statement
    ) -> int | None:
        """Try to insert a row with an idempotency key, in a single round trip.

        The row is not inserted if the query `unless` selects an id. After the INSERT, the rows that
        meet the condition `undo_where` are deleted. Return the new row's id. Return None if no new
        row remains, or if this connection cannot do it all in one round trip.
        """
        return None

    def insert(self, table: str, columns: Columns, *, unique: bool = False) -> int | None:
        """Insert a row, and return its id.

        With `unique`, a duplicate returns None, and leaves the transaction usable.
        """
        return self._insert(*self.insert_statement(table, columns), unique)

    def insert_statement(self, table: str, columns: Columns) -> Statement:
        """Return the INSERT for one row. Columns whose value is None are left out."""
        given = {name: value for name, value in columns.items() if value is not None}
        params = [value if type(value) in PLAIN_TYPES else adapt(value) for value in given.values()]
        return _insert_sql(table, tuple(given)), params

    def _insert(self, sql: str, params: Sequence[Any], unique: bool) -> int | None:
        with self.connection.cursor() as cursor:
            cursor.execute(f"{sql} ON CONFLICT DO NOTHING" if unique else sql, params)
            return cursor.lastrowid if cursor.rowcount else None

    def insert_many(self, table: str, rows: Sequence[Columns]) -> None:
        """Insert rows in the given order. Their values must have passed through `adapt`.

        A column that only some rows have is NULL in the other rows.
        """
        if names := tuple({name: None for row in rows for name in row}):
            self._insert_rows(table, names, rows)

    def _insert_rows(self, table: str, names: tuple[str, ...], rows: Sequence[Columns]) -> None:
        with self.connection.cursor() as cursor:
            cursor.executemany(_insert_sql(table, names), [[*map(row.get, names)] for row in rows])

    def update(
        self, table: str, ids: Sequence[int], columns: Columns, where: Statement | None = None
    ) -> int:
        """Set columns in the rows that have these ids and meet `where`. Return their number."""
        parts = self._split_ids(ids)
        return sum(
            self.execute(*self.update_statement(table, part, columns, where)) for part in parts
        )

    def update_statement(
        self, table: str, ids: Sequence[int], columns: Columns, where: Statement | None = None
    ) -> Statement:
        """Return the UPDATE that `update` would run. A value of None sets its column to NULL."""
        assignments, params = [], list[Any]()
        for name, value in columns.items():
            if value is None:
                assignments.append(f"{name} = NULL")
            elif isinstance(value, SQL):
                assignments.append(f"{name} = {value.text}")
                params += value.params
            else:
                assignments.append(f"{name} = %s")
                params.append(adapt(value))
        condition, condition_params = self._id_condition(ids, where)
        target = f"{table}{self.BY_PRIMARY_KEY}"
        sql = f"UPDATE {target} SET {', '.join(assignments)} WHERE {condition}"
        return Preparable(sql) if len(ids) == 1 else sql, [*params, *condition_params]

    def update_each_statement(
        self, table: str, columns: Columns, name: str, texts: Texts, only_if: str
    ) -> Statement:
        """Return an UPDATE that sets `columns`, and a different text in each row's column `name`.

        The ids of the rows are the keys of `texts`. A row that does not meet the SQL condition
        `only_if` gets NULL in place of its text.
        """
        text = self.text_by_id(texts)
        each = SQL(f"CASE WHEN {only_if} THEN {text.text} END", *text.params)
        sql, params = self.update_statement(table, [*texts], {**columns, name: each})
        return Preparable(sql), params

    def text_by_id(self, texts: Texts) -> SQL:
        """Return an expression that gives each row of an UPDATE its own text, by the row's id."""
        given = {id_: text for id_, text in texts.items() if text is not None}
        cases = " ".join(f"WHEN {id_:d} THEN %s" for id_ in given)
        return SQL(f"CASE id {cases} END" if given else "NULL", *given.values())

    def lock(
        self, table: str, ids: Sequence[int], columns: str, where: Statement, *, wait: bool = True
    ) -> Rows:
        """Lock the rows that have these ids and meet `where`, and return their `columns`.

        Rows are locked in order of id, to avoid deadlocks, and by primary key, so that no other row
        is locked or waited for. With `wait=False`, rows that are locked elsewhere are skipped.
        """
        found: list[tuple[Any, ...]] = []
        lock = self.FOR_UPDATE if wait else self.SKIP_LOCKED
        for part in self._split_ids(sorted(ids)):
            condition, params = self._id_condition(part, where)
            source = f"{table}{self.BY_PRIMARY_KEY} WHERE {condition}"
            sql = f"SELECT {columns} FROM {source} ORDER BY id {lock}"
            found += self.rows(Preparable(sql) if len(part) == 1 else sql, params)
        return found

    def _split_ids(self, ids: Sequence[int]) -> list[Sequence[int]]:
        return [
            ids[start : start + self.max_ids_per_statement]
            for start in range(0, len(ids), self.max_ids_per_statement)
        ]

    def _id_condition(self, ids: Sequence[int], where: Statement | None) -> Statement:
        """Return the condition for the rows that have these ids and meet `where`."""
        # A single id is sent as a parameter, so that the SQL text repeats and is parsed only once.
        sql, params = ("id = %s", ids) if len(ids) == 1 else self.id_in(ids)
        return (f"{sql} AND {where[0]}", [*params, *where[1]]) if where else (sql, params)

    def id_in(self, ids: Sequence[int]) -> Statement:
        """Return the condition `id IN (...)`, in a form for which the primary key is used."""
        return f"id IN ({id_list(ids)})", ()

    def for_pk_in(self, ids: Sequence[int]) -> Any:
        """Return a value for the ORM's `pk__in`, in a form for which the primary key is used."""
        return ids

    @property
    def is_multi_primary(self) -> bool:
        """Whether this is a node of a Galera cluster, whose other nodes do not see its locks."""
        return False

    def touch_locked_rows(self, table: str, ids: Sequence[int]) -> None:
        """Make this transaction's locks on these rows count on the other nodes of a cluster.

        Call this for locked rows that the transaction relies on, but might not change.
        """

    def delete(self, table: str, ids: Sequence[int]) -> int:
        """Delete the rows with these ids, and return their number.

        `QuerySet.delete` would load every row if the project has a delete receiver for all models.
        """
        return self.execute(*self._delete_statement(table, ids)) if ids else 0

    def _delete_statement(self, table: str, ids: Sequence[int]) -> Statement:
        condition, params = self.id_in(ids)
        return f"DELETE FROM {table} WHERE {condition}", params

    def now(self) -> datetime:
        """Return the current time by the database's clock."""
        return read_time(self.rows(f"SELECT {self.NOW}")[0][0])

    def select_id_statement(self, table: str, key: Columns) -> Statement:
        """Return a query for the id of the row with these values.

        `key` must have the columns of a unique index, in the order of that index. If no row
        matches, the query selects either nothing or NULL.
        """
        return _select_id_sql(table, tuple(key)), [*key.values()]

    def close_cursor(self, cursor: Any) -> None:
        """Close a driver's server-side cursor, even if the server has already dropped it."""
        cursor.close()

    def in_clause(self, texts: Sequence[str]) -> Statement:
        """Return `IN (...)` or its equivalent, to follow a column. It suits thousands of texts."""
        return f"IN ({', '.join(['%s'] * len(texts))})", texts

    def contains(self, text: str) -> str:
        """Return a condition that the SQL expression `text` contains the one parameter."""
        return f"POSITION(%s IN {text}) > 0"

    def byte_length(self, column: str) -> str:
        """Return an expression for the bytes in a text column.

        PostgreSQL stores the length. The other databases load the whole text to measure it.
        """
        return f"octet_length({column})"

    def by_index(self, table: str, index: str) -> str:
        """Return the table for a FROM clause, with FORCE INDEX where the planner needs it."""
        return table

    def limit_clause(self, count: int) -> str:
        """Return a LIMIT clause that makes the planner prefer reading an index in order."""
        return f"LIMIT {count:d}"
