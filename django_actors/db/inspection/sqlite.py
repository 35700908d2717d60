"""The `Inspector` for SQLite. The base class says what each public method returns."""

from collections.abc import Iterator, Sequence
from typing import Any

from django_actors.db.database import CheckProblem
from django_actors.db.inspection.inspector import Inspector, Problem, loses_commits

_USE_WAL = 'Put "PRAGMA journal_mode=WAL" in OPTIONS["init_command"].'
#: The values of `PRAGMA synchronous` with which a power cut can undo a commit, and their names.
_UNSAFE_SYNCHRONOUS = {0: "OFF", 1: "NORMAL"}
_SHORTEST_TIMEOUT_MS = 1000


class SQLiteInspector(Inspector):
    def incomplete_indexes(self, table: str) -> set[str]:
        rows = self.db.rows("SELECT name FROM pragma_index_list(%s) WHERE partial", [table])
        return {name for (name,) in rows}

    def collations(self, table: str) -> dict[str, str | None]:
        # Django reads collations from the text of CREATE TABLE, and misses the collation of a
        # column that a constraint names again. The indexes show those collations.
        indexed = self.db.rows(
            "SELECT part.name, part.coll FROM pragma_index_list(%s) whole, "
            "pragma_index_xinfo(whole.name) part WHERE upper(part.coll) <> 'BINARY'",
            [table],
        )
        return {**super().collations(table), **dict(indexed)}

    def collation_fix(self, table: str, field: Any) -> str:
        return f"Rebuild {table} with no COLLATE on {field.column}: SQLite cannot alter a column."

    def engine_problems(self, tables: Sequence[str]) -> Iterator[CheckProblem]:
        if self.db.is_in_memory:
            return
        if level := _UNSAFE_SYNCHRONOUS.get(self._pragma("synchronous")):
            fix = 'Put "PRAGMA synchronous=FULL" in OPTIONS["init_command"].'
            yield loses_commits(f"synchronous={level}", fix)
        if (mode := self._pragma("journal_mode")) in ("memory", "off"):
            yield loses_commits(f"journal_mode={mode.upper()}", _USE_WAL, "a crash")

    def transaction_problems(self, tables: Sequence[str]) -> Iterator[Problem]:
        if self._pragma("journal_mode") == "off":
            yield Problem(
                "journal_mode is OFF, so a failed turn cannot be rolled back.",
                _USE_WAL,
                unsound=True,
            )

    def server_problems(self, tables: Sequence[str]) -> Iterator[Problem]:
        if self.db.connection.is_in_memory_db():
            yield Problem(
                "The database is in memory: no worker can reach it, and it ends with this process.",
                "Give it a file as its NAME.",
            )
            return
        if (mode := self._pragma("journal_mode")) not in ("wal", "off"):
            yield Problem(
                f"journal_mode is {mode.upper()}, so readers and the writer wait for each other, "
                "and the latest commit is not safe from a loss of power.",
                _USE_WAL,
            )
        if not self._pragma("synchronous"):
            yield Problem(
                "synchronous is OFF, so a power cut can corrupt the database.",
                'Remove "PRAGMA synchronous" from OPTIONS["init_command"].',
            )
        if (timeout := self._pragma("busy_timeout")) < _SHORTEST_TIMEOUT_MS:
            yield Problem(
                f"The busy timeout is {timeout} ms, so the project's writes fail beside a worker.",
                'Set OPTIONS["timeout"] to 5 seconds or more.',
            )

    def _pragma(self, name: str) -> Any:
        return self.db.rows(f"PRAGMA {name}")[0][0]
