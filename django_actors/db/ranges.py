"""Stretches of an index, which cost the same to read however large the table grows."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from typing import Any, TypeVar

from django_actors.db.database import Database
from django_actors.db.statements import Statement, adapt


@dataclass(frozen=True, slots=True)
class Range:
    """The rows that match `where`, which an index holds side by side, sorted by `order`.

    The ORDER BY keeps a planner from preferring a scan of the table.
    """

    table: str
    order: str
    where: str
    params: tuple[Any, ...] = ()

    def narrowed(self, condition: str, *params: Any) -> Range:
        return replace(self, where=f"{self.where} AND {condition}", params=(*self.params, *params))

    def select(self, columns: str, limit: int = 1, offset: int = 0) -> Statement:
        source = f"{self.table} WHERE {self.where} ORDER BY {self.order}"
        sql = f"SELECT {columns} FROM {source} LIMIT {limit:d} OFFSET {offset:d}"
        return sql, [adapt(value) for value in self.params]

    def count(self, cap: int) -> Statement:
        rows, params = self.select("1 AS one", cap)
        return f"SELECT COUNT(*) FROM ({rows}) capped", params

    def tally(self, column: str, cap: int) -> Statement:
        """(value, count, lowest id) for each value of the column in the first rows."""
        rows, params = self.select(f"{column} AS name, id", cap)
        return f"SELECT name, COUNT(*), MIN(id) FROM ({rows}) capped GROUP BY name", params


K = TypeVar("K")
#: Stored names are found one after another, so only this many unknown ones in a row are.
MAX_UNKNOWN_NAMES = 20
# SQLite allows 500 SELECTs in a UNION, and PostgreSQL 1,664 columns.
_PER_STATEMENT = 400
IS_DEAD = "status = 'dead'"
_ALL_NAMES = (("", "\U0010ffff"),)


def finished(table: str, status: str, start: datetime, end: datetime) -> Range:
    where = "status = %s AND finished_at >= %s AND finished_at < %s"
    return Range(table, "finished_at", where, (status, start, end))


def ended(table: str, status: str) -> Range:
    """The last to end first."""
    return Range(table, "finished_at DESC", "status = %s AND finished_at IS NOT NULL", (status,))


def dead(table: str) -> Range:
    return ended(table, "dead")


def count_first(db: Database, rows: Range, columns: str, limit: int) -> dict[tuple[Any, ...], int]:
    """Count the first rows of a range, by their values in the columns.

    A flood arrives faster than the planner's statistics, so the plan must not depend on them.
    """
    source = f"{rows.table} WHERE {rows.where} ORDER BY {rows.order} {db.first_rows(limit)}"
    first = f"SELECT {columns} FROM {source}"
    sql = f"SELECT {columns}, COUNT(*) FROM ({first}) capped GROUP BY {columns}"
    return {tuple(key): count for *key, count in db.rows(sql, [*map(adapt, rows.params)])}


def count_each(db: Database, rows: Range, cap: int) -> dict[str, int]:
    """Count the rows of each name, up to `cap` for each, so that no name crowds out another.

    The range is sorted by the name. Each statement reads `cap` rows, and the next statement skips
    the rest of a name that filled the whole page.
    """
    found, remaining = dict[str, int](), rows
    while True:
        page = {name: n for (name,), n in count_first(db, remaining, rows.order, cap).items()}
        found |= page
        if sum(page.values()) < cap:
            return found
        # The page may have ended in the middle of its last name, which is then counted again.
        operator = ">" if len(page) == 1 else ">="
        remaining = rows.narrowed(f"{rows.order} {operator} %s", max(page))


def stored_names(
    db: Database,
    ranges: Sequence[Range],
    known: Collection[str],
    bounds: Sequence[tuple[str, str]] = _ALL_NAMES,
) -> list[str]:
    """Looks only into the gaps between the known names: one statement, if nothing is there."""
    names = set(known)
    for _ in range(MAX_UNKNOWN_NAMES):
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
    """The one value that each query gives, or None."""
    found: list[Any] = []
    for part, params in _statements(queries.values()):
        found += db.rows(f"SELECT {', '.join(f'({sql})' for sql in part)}", params)[0]
    return dict(zip(queries, found, strict=True))


def tallies(db: Database, queries: Mapping[K, Statement]) -> dict[K, dict[str, tuple[int, int]]]:
    """For each `Range.tally`, (count, lowest id) by value."""
    keys = list(queries)
    found: dict[K, dict[str, tuple[int, int]]] = {key: {} for key in keys}
    numbered = [
        (f"SELECT {number}, {sql.removeprefix('SELECT ')}", params)
        for number, (sql, params) in enumerate(queries.values())
    ]
    for part, params in _statements(numbered):
        for number, name, count, id_ in db.rows(" UNION ALL ".join(part), params):
            found[keys[number]][name] = count, id_
    return found


def _statements(queries: Iterable[Statement]) -> Iterator[tuple[list[str], list[Any]]]:
    remaining = list(queries)
    for start in range(0, len(remaining), _PER_STATEMENT):
        part = remaining[start : start + _PER_STATEMENT]
        yield [sql for sql, _ in part], [value for _, params in part for value in params]
