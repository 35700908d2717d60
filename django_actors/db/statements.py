"""Plain statements on one connection, in the forms that most databases take."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from functools import cache, lru_cache
from typing import Any
from uuid import UUID

from django_actors.db.fields import read_time, stored_time

Statement = tuple[str, Sequence[Any]]
Columns = Mapping[str, Any]
Texts = Mapping[int, str | None]
Rows = Sequence[tuple[Any, ...]]

#: These need no `adapt`, and sparing them the call is worth it for a whole row.
PLAIN = str, int, bool


class SQL:
    """The value of a column in an UPDATE, as an expression."""

    def __init__(self, text: str, *params: Any) -> None:
        self.text = text
        self.params = params


#: The value of a column that an INSERT sets to NULL. None would leave it to the column's default.
NULL = object()


class Preparable(str):
    """A statement that is sent often, and whose one plan suits all values. It may be prepared."""

    __slots__ = ()


def adapt(value: Any) -> Any:
    if isinstance(value, datetime):
        return stored_time(value)
    if isinstance(value, UUID):
        return value.hex
    return None if value is NULL else value


def as_uuid(stored: UUID | str) -> UUID:
    return stored if isinstance(stored, UUID) else UUID(stored)


def id_list(ids: Sequence[int]) -> str:
    """Integers go into the SQL text itself, which has no limit on parameters and is faster."""
    return ", ".join(map(str, map(int, ids)))


def by_id_cases(numbers: Mapping[int, int]) -> SQL:
    """A number for each row of an UPDATE."""
    # Citus garbles the shorter `CASE id WHEN` in an UPDATE that also calls a function.
    cases = " ".join(f"WHEN id = {id_:d} THEN {n:d}" for id_, n in numbers.items())
    return SQL(f"CASE {cases} END")


@lru_cache(maxsize=256)
def insert_sql(table: str, names: tuple[str, ...]) -> str:
    values = ", ".join(["%s"] * len(names))
    return Preparable(f"INSERT INTO {table} ({', '.join(names)}) VALUES ({values})")


@cache
def _id_by(table: str, names: tuple[str, ...]) -> str:
    return f"SELECT id FROM {table} WHERE {' AND '.join(f'{name} = %s' for name in names)}"


class Statements:
    NOW: str
    FOR_UPDATE = "FOR UPDATE"
    SKIP_LOCKED = "FOR UPDATE SKIP LOCKED"
    BY_PRIMARY_KEY = ""
    #: In one statement. MariaDB turns a list of a thousand into a join, which may scan the table.
    most_ids = 500

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.alias: str = connection.alias

    def _cursor(self) -> AbstractContextManager[Any]:
        return self.connection.cursor()  # type: ignore[no-any-return]

    def rows(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        with self._cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.fetchall()  # type: ignore[no-any-return]

    def execute(self, sql: str, params: Sequence[Any] = ()) -> int:
        with self._cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.rowcount  # type: ignore[no-any-return]

    @property
    def sends_together(self) -> bool:
        return False

    def together(self, *statements: Statement) -> list[Rows]:
        """Run them in order, in one round trip where the driver can, and give each one's rows."""
        results = []
        with self.connection.cursor() as cursor:
            for sql, params in statements:
                cursor.execute(sql, params)
                results.append(cursor.fetchall() if cursor.description else ())
        return results

    def end_with(self, *statements: Statement) -> None:
        """Run a transaction's last statements, which may take its COMMIT with them."""
        self.together(*statements)

    def end_with_insert(self, first: Sequence[Statement], table: str, columns: Columns) -> bool:
        """The same, with a new row last. If that is a duplicate: False, and roll back."""
        self.together(*first)
        return self.insert(table, columns, unique=True) is not None

    def insert_at_once(
        self, table: str, columns: Columns, *, unless: Statement, undo_where: Statement
    ) -> int | None:
        """In one round trip: insert unless that selects an id, then delete what matches.

        Return the new row's id. None if no row is left, or if this connection cannot do it.
        """
        return None

    def insert(self, table: str, columns: Columns, *, unique: bool = False) -> int | None:
        """Insert a row and give its id. With `unique`, a duplicate gives None and does no harm."""
        return self._insert(*self.inserting(table, columns), unique)

    def inserting(self, table: str, columns: Columns) -> Statement:
        given = {name: value for name, value in columns.items() if value is not None}
        params = [value if type(value) in PLAIN else adapt(value) for value in given.values()]
        return insert_sql(table, tuple(given)), params

    def _insert(self, sql: str, params: Sequence[Any], unique: bool) -> int | None:
        with self.connection.cursor() as cursor:
            cursor.execute(f"{sql} ON CONFLICT DO NOTHING" if unique else sql, params)
            return cursor.lastrowid if cursor.rowcount else None

    def insert_many(self, table: str, rows: Sequence[Columns]) -> None:
        """In this order. Their values must be adapted, and one that a row lacks is NULL."""
        if names := tuple({name: None for row in rows for name in row}):
            with self.connection.cursor() as cursor:
                cursor.executemany(*self._inserting_many(table, names, rows))

    def _inserting_many(
        self, table: str, names: tuple[str, ...], rows: Sequence[Columns]
    ) -> Statement:
        return insert_sql(table, names), [[*map(row.get, names)] for row in rows]

    def update(
        self, table: str, ids: Sequence[int], columns: Columns, where: Statement | None = None
    ) -> int:
        parts = self._in_parts(ids)
        return sum(self.execute(*self.updating(table, part, columns, where)) for part in parts)

    def updating(
        self, table: str, ids: Sequence[int], columns: Columns, where: Statement | None = None
    ) -> Statement:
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
        rows, more = self._by_id(ids, where)
        sql = f"UPDATE {table}{self.BY_PRIMARY_KEY} SET {', '.join(assignments)} WHERE {rows}"
        return sql, [*params, *more]

    def updating_each(
        self, table: str, columns: Columns, name: str, texts: Texts, only_if: str
    ) -> Statement:
        """The same, for the rows with these ids, each of which also gets its own text.

        A row that does not meet the SQL condition `only_if` gets NULL instead of its text.
        """
        given = {id_: text for id_, text in texts.items() if text is not None}
        cases = " ".join(f"WHEN {id_:d} THEN %s" for id_ in given)
        each = SQL(f"CASE WHEN {only_if} THEN CASE id {cases} END END", *given.values())
        return self.updating(table, [*texts], {**columns, name: each if given else None})

    def lock(
        self, table: str, ids: Sequence[int], columns: str, where: Statement, *, wait: bool = True
    ) -> Rows:
        """Lock those of these rows that match, lowest id first, and wait for no other row."""
        found: list[tuple[Any, ...]] = []
        lock = self.FOR_UPDATE if wait else self.SKIP_LOCKED
        for part in self._in_parts(sorted(ids)):
            rows, params = self._by_id(part, where)
            source = f"{table}{self.BY_PRIMARY_KEY} WHERE {rows}"
            found += self.rows(f"SELECT {columns} FROM {source} ORDER BY id {lock}", params)
        return found

    def _in_parts(self, ids: Sequence[int]) -> list[Sequence[int]]:
        return [ids[start : start + self.most_ids] for start in range(0, len(ids), self.most_ids)]

    def _by_id(self, ids: Sequence[int], where: Statement | None) -> Statement:
        # One id is a parameter, so that the text repeats, and a driver parses it only once.
        sql, params = ("id = %s", ids) if len(ids) == 1 else self.among(ids)
        return (f"{sql} AND {where[0]}", [*params, *where[1]]) if where else (sql, params)

    def among(self, ids: Sequence[int]) -> Statement:
        """A condition that is met through the primary key."""
        return f"id IN ({id_list(ids)})", ()

    def listed(self, ids: Sequence[int]) -> Any:
        """The same, for a `pk__in`."""
        return ids

    @property
    def is_multi_primary(self) -> bool:
        """Whether other nodes take writes too, and see none of this node's locks."""
        return False

    def touch_locked_rows(self, table: str, ids: Sequence[int]) -> None:
        """For rows that are locked and may not be changed: keep other nodes' writers off too."""

    def delete(self, table: str, ids: Sequence[int]) -> int:
        """Unlike `QuerySet.delete`, never loads the rows for a project's catch-all receivers."""
        return self.execute(*self._deleting(table, ids)) if ids else 0

    def _deleting(self, table: str, ids: Sequence[int]) -> Statement:
        rows, params = self.among(ids)
        return f"DELETE FROM {table} WHERE {rows}", params

    def now(self) -> datetime:
        """The database's own clock."""
        return read_time(self.rows(f"SELECT {self.NOW}")[0][0])

    def id_by(self, table: str, key: Columns) -> Statement:
        """Selects the id of the row with these values, which are a unique index's, in its order."""
        return _id_by(table, tuple(key)), [*key.values()]

    def close_cursor(self, cursor: Any) -> None:
        """Close a named cursor of the driver's, whatever has become of it on the server."""
        cursor.close()

    def one_of(self, texts: Sequence[str]) -> Statement:
        """Follows a column, and matches any of thousands."""
        return f"IN ({', '.join(['%s'] * len(texts))})", texts

    def by_index(self, table: str, index: str) -> str:
        """The table, for a planner that must be told which index to read."""
        return table

    def first_rows(self, count: int) -> str:
        """A LIMIT that is met by reading an index in order, whatever the statistics say."""
        return f"LIMIT {count:d}"
