"""Stretches of an index, which cost the same to read however large the table grows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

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
