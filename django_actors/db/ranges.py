"""Read index ranges, at a cost that does not grow with the table.

An index range is a set of rows that one index holds side by side, such as "the pending messages of
one actor type, oldest first". Reading the first N rows of a range costs N steps through the index,
however large the table is. So each statement here has a LIMIT, and a count stops at a *cap*.

This module knows no table. The stores of the two engines define the ranges.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from django.db.models import IntegerField
from django.db.models.expressions import RawSQL

from django_actors.db.database import Database
from django_actors.db.statements import Rows, Statement, adapt, id_list

K = TypeVar("K")

#: The most statements that `stored_names` sends. Each finds one new name in each gap, at most.
_MAX_NAME_SEARCHES = 20
#: How many queries are combined into one statement. SQLite allows 500 SELECTs in a UNION, and
#: PostgreSQL allows 1,664 columns.
_QUERIES_PER_STATEMENT = 400
#: Bounds that every name lies between: the empty string, and the last character of Unicode.
_ALL_NAMES = (("", "\U0010ffff"),)


@dataclass(frozen=True, slots=True)
class Range:
    """The rows that match `where`, which an index holds side by side, sorted by `order`.

    The ORDER BY keeps the query planner from preferring a scan of the table. It must not name a
    column that `where` fixes to one value, because MariaDB would then sort all of the rows.
    """

    #: The table's name, perhaps with an index hint from `Database.by_index`.
    table: str
    order: str
    where: str
    #: The values of the placeholders in `where`.
    params: tuple[Any, ...] = ()

    def narrowed(self, condition: str, *params: Any) -> Range:
        """Return the range with one more condition in its WHERE clause."""
        return replace(self, where=f"{self.where} AND {condition}", params=(*self.params, *params))

    def select(self, columns: str, limit: int = 1, offset: int = 0) -> Statement:
        """Return a query for the first rows of the range."""
        source = f"{self.table} WHERE {self.where} ORDER BY {self.order}"
        sql = f"SELECT {columns} FROM {source} LIMIT {limit:d} OFFSET {offset:d}"
        return sql, [adapt(value) for value in self.params]

    def select_in_index_order(self, db: Database, columns: str, limit: int) -> Statement:
        """Return a query like that of `select`, whose plan does not depend on table statistics.

        A burst of new rows arrives faster than the database updates its statistics.
        """
        source = f"{self.table} WHERE {self.where} ORDER BY {self.order}"
        sql = f"SELECT {columns} FROM {source} {db.limit_clause(limit)}"
        return sql, [adapt(value) for value in self.params]

    def count(self, cap: int) -> Statement:
        """Return a query for the number of rows, which stops counting at `cap`."""
        rows, params = self.select("1 AS one", cap)
        return f"SELECT COUNT(*) FROM ({rows}) capped", params


@dataclass(frozen=True, slots=True)
class FilteredRange:
    """The rows of a range that also meet a condition which the range's index does not cover.

    The condition is evaluated in the SELECT list. In the WHERE clause, it could make the database
    read the whole range to find nothing. So a limit or a cap counts the rows that were examined,
    including the rows that fail the condition.
    """

    rows: Range
    #: SQL. If it is empty, every row of the range matches.
    condition: str = ""
    #: The values of the placeholders in `condition`.
    params: tuple[str, ...] = ()

    def requiring(self, column: str, value: str | None) -> FilteredRange:
        """Return only the rows whose column has the value. A value of None requires nothing."""
        return self if value is None else self._and(f"{column} = %s", value)

    def excluding(self, ids: Sequence[int]) -> FilteredRange:
        """Return only the rows whose primary key is not among `ids`."""
        return self._and(f"id NOT IN ({id_list(ids)})") if ids else self

    def _and(self, condition: str, *params: str) -> FilteredRange:
        combined = f"({self.condition}) AND {condition}" if self.condition else condition
        return FilteredRange(self.rows, combined, (*self.params, *params))

    def read(self, db: Database, columns: Sequence[str], limit: int) -> Rows:
        """Return the range's first rows. An added last column is 1 for a match, and else 0."""
        selected = ", ".join([*columns, self._matches])
        sql, params = self.rows.select_in_index_order(db, selected, limit)
        return db.rows(sql, [*self.params, *params])

    def count(self, cap: int) -> Statement:
        """Return a query for the number of matches among the range's first `cap` rows."""
        return self._aggregate("COUNT", "id", cap) if self.condition else self.rows.count(cap)

    def minimum(self, column: str, cap: int) -> Statement:
        """Return a query for a column's lowest value in the matches among the first `cap` rows."""
        return self._aggregate("MIN", column, cap)

    def _aggregate(self, function: str, column: str, cap: int) -> Statement:
        rows, params = self.rows.select(f"{column}, {self._matches} AS passed", cap)
        sql = f"SELECT {function}({column}) FROM ({rows}) capped WHERE passed = 1"
        return sql, [*self.params, *params]

    @property
    def _matches(self) -> str:
        return f"CASE WHEN {self.condition} THEN 1 ELSE 0 END" if self.condition else "1"


def is_in_any(ranges: Sequence[FilteredRange]) -> RawSQL:
    """Return an ORM expression that is 1 for a row in one of the ranges, and else 0.

    Select the expression, and do not filter by it: the queryset then keeps to its own index.
    """
    cases = [f"WHEN {each.rows.where} AND ({each.condition or '1 = 1'}) THEN 1" for each in ranges]
    params = [adapt(value) for each in ranges for value in (*each.rows.params, *each.params)]
    sql = f"CASE {' '.join(cases)} ELSE 0 END" if cases else "0"
    return RawSQL(sql, params, output_field=IntegerField())


def count_by(db: Database, rows: Range, columns: str, cap: int) -> dict[tuple[Any, ...], int]:
    """Count the first `cap` rows of a range, grouped by their values in the columns."""
    first_rows, params = rows.select_in_index_order(db, columns, cap)
    sql = f"SELECT {columns}, COUNT(*) FROM ({first_rows}) capped GROUP BY {columns}"
    return {tuple(key): count for *key, count in db.rows(sql, params)}


def count_each_name(db: Database, rows: Range, cap: int) -> dict[str, int]:
    """Count the rows of each name, up to `cap` for each, so that no name crowds out another.

    The range must be sorted by one text column, whose values are the names. Each statement reads a
    page of `cap` rows, and the next statement skips the rest of a name that filled a whole page.
    """
    counts, remaining = dict[str, int](), rows
    while True:
        page = {name: n for (name,), n in count_by(db, remaining, rows.order, cap).items()}
        counts |= page
        if sum(page.values()) < cap:
            return counts
        # The page may have ended in the middle of its last name, which is then counted again.
        operator = ">" if len(page) == 1 else ">="
        remaining = rows.narrowed(f"{rows.order} {operator} %s", max(page))


def stored_names(
    db: Database,
    ranges: Sequence[Range],
    known: Collection[str],
    bounds: Sequence[tuple[str, str]] = _ALL_NAMES,
) -> list[str]:
    """Return the `known` names, and the other names that the ranges hold between the `bounds`.

    Each range must be sorted by one text column, whose values are the names. SELECT DISTINCT would
    read every row. This function asks only for the first row in each gap between two known names,
    so it takes a single statement when there is no other name.
    """
    names = set(known)
    for _ in range(_MAX_NAME_SEARCHES):
        gaps = [
            rows.narrowed(f"{rows.order} > %s AND {rows.order} < %s", low, high).select(rows.order)
            for rows in ranges
            for first, last in bounds
            for low, high in pairwise([first, *sorted(n for n in names if first < n < last), last])
        ]
        found = set(values(db, dict(enumerate(gaps))).values()) - {None}
        if not found:
            break
        names |= found
    return sorted(names)


def values(db: Database, queries: Mapping[K, Statement]) -> dict[K, Any]:
    """Run many queries of one value each as a single statement, and return the values by key.

    The value of a query that finds no row is None. Hundreds of queries take several statements.
    """
    found: list[Any] = []
    for texts, params in _in_batches(queries.values()):
        found += db.rows(f"SELECT {', '.join(f'({sql})' for sql in texts)}", params)[0]
    return dict(zip(queries, found, strict=True))


def value_lists(db: Database, queries: Mapping[K, Sequence[Statement]]) -> dict[K, list[Any]]:
    """Like `values`, for a list of queries under each key."""
    flat = {(key, n): query for key in queries for n, query in enumerate(queries[key])}
    found = values(db, flat)
    return {key: [found[key, n] for n in range(len(queries[key]))] for key in queries}


class Tally(NamedTuple):
    """How many of the examined rows have one value in a column, and the lowest of their ids."""

    rows: int
    lowest_id: int


def tallies(db: Database, queries: Mapping[K, Statement], column: str) -> dict[K, dict[str, Tally]]:
    """Group the rows of each query by a column, in a single statement.

    Each query must select `id` and the column, and have a LIMIT.
    """
    keys = list(queries)
    found: dict[K, dict[str, Tally]] = {key: {} for key in keys}
    numbered = [
        (f"SELECT {n}, {column}, COUNT(*), MIN(id) FROM ({sql}) capped GROUP BY {column}", params)
        for n, (sql, params) in enumerate(queries.values())
    ]
    for texts, params in _in_batches(numbered):
        for number, value, count, lowest_id in db.rows(" UNION ALL ".join(texts), params):
            found[keys[number]][value] = Tally(count, lowest_id)
    return found


def _in_batches(queries: Iterable[Statement]) -> Iterator[tuple[list[str], list[Any]]]:
    """Yield the SQL texts and the parameters of as many queries as fit in one statement."""
    remaining = list(queries)
    for start in range(0, len(remaining), _QUERIES_PER_STATEMENT):
        batch = remaining[start : start + _QUERIES_PER_STATEMENT]
        yield [sql for sql, _ in batch], [value for _, params in batch for value in params]
