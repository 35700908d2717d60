"""The questions that the system checks and `actors_doctor` ask of a live database server.

The answers come from the server itself, because its real configuration can differ from what
Django's settings say. `tables` is always the names of the library's tables.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from django_actors.db.database import CheckProblem, Database


@dataclass(frozen=True, slots=True)
class Problem:
    """A finding of `actors_doctor`, and how to fix it.

    If `unsound` is true, work can be lost, done twice or left undone, and the doctor reports an
    error. Otherwise the doctor reports a warning.
    """

    text: str
    fix: str
    unsound: bool = False


def loses_commits(setting: str, fix: str, event: str = "a power cut") -> CheckProblem:
    """Return the warning W006, for a setting with which `event` can undo a reported commit."""
    return "W006", f"has {setting}, so {event} can lose work that was acknowledged", fix


class Inspector(ABC):
    """Reads facts from one database server. Each vendor has a subclass."""

    #: Whether the planner treats `column IS NULL` like an equality when it reads an index in order.
    #: If not, ORDER BY must name that column too, or the rows are sorted again.
    treats_is_null_as_equality = True

    def __init__(self, db: Database) -> None:
        self.db = db

    def indexes(self, table: str) -> dict[str, dict[str, Any]]:
        """Return the table's indexes and constraints by name, from Django's introspection."""
        connection = self.db.connection
        with connection.cursor() as cursor:
            return dict(connection.introspection.get_constraints(cursor, table))

    def unique_keys(self, table: str) -> list[set[str]]:
        """Return each set of columns that a complete unique index covers."""
        incomplete = self.incomplete_indexes(table)
        return [
            set(index["columns"])
            for name, index in self.indexes(table).items()
            if index["unique"] and name not in incomplete
        ]

    def collations(self, table: str) -> Mapping[str, str | None]:
        """Return the collation of each of the table's columns, by column name."""
        connection = self.db.connection
        with connection.cursor() as cursor:
            columns = connection.introspection.get_table_description(cursor, table)
        return {column.name: column.collation for column in columns}

    def engine_problems(self, tables: Sequence[str]) -> Iterable[CheckProblem]:
        """Return what the system checks should report about the server and its storage.

        These are products and settings that would break a guarantee without raising any error.
        """
        return ()

    def sequence_problems(self, tables: Sequence[str]) -> Iterable[Problem]:
        """Return what could give a new row a lower id than an older row has.

        Only PostgreSQL keeps its id counters apart from the tables, and so can have such problems.
        """
        return ()

    @abstractmethod
    def incomplete_indexes(self, table: str) -> set[str]:
        """Return the names of the indexes that leave out some rows, or cover part of a value."""

    @abstractmethod
    def collation_fix(self, table: str, field: Any) -> str:
        """Return advice on how to give a column the collation that its model field declares."""

    @abstractmethod
    def transaction_problems(self, tables: Sequence[str]) -> Iterable[Problem]:
        """Return the settings that give transactions the wrong isolation, or prevent a rollback."""

    @abstractmethod
    def server_problems(self, tables: Sequence[str]) -> Iterable[Problem]:
        """Return problems with the server's limits and maintenance."""
