"""MySQL and MariaDB."""

from collections.abc import Iterator, Sequence
from typing import Any

from django_actors.conf import MIB, settings
from django_actors.db.inspection.inspector import Inspector, Problem

_THIS_TABLE = "table_schema = DATABASE() AND table_name = %s"


class MySQLInspector(Inspector):
    def incomplete_indexes(self, table: str) -> set[str]:
        rows = self.db.rows(
            "SELECT index_name FROM information_schema.statistics "
            f"WHERE {_THIS_TABLE} AND sub_part IS NOT NULL",
            [table],
        )
        return {name for (name,) in rows}

    def collations(self, table: str) -> dict[str, str | None]:
        # Django's introspection hides a collation that is also the table's default.
        rows = self.db.rows(
            "SELECT column_name, collation_name FROM information_schema.columns "
            f"WHERE {_THIS_TABLE}",
            [table],
        )
        return dict(rows)

    def collation_fix(self, table: str, field: Any) -> str:
        column = field.db_parameters(self.db.connection)
        return (
            f"Run: ALTER TABLE {table} MODIFY {field.column} {column['type']} "
            f"COLLATE {column['collation']} {'NULL' if field.null else 'NOT NULL'}"
        )

    def transaction_problems(self, tables: Sequence[str]) -> Iterator[Problem]:
        level = self._variable("transaction_isolation", "tx_isolation").replace("-", " ")
        if level != "READ COMMITTED":
            yield Problem(
                f"Transactions run at {level}, so a turn could miss earlier mail or block senders.",
                'Remove OPTIONS["isolation_level"], and any init_command that sets a level: '
                "Django's default is READ COMMITTED.",
                unsound=True,
            )
        if self._variable("innodb_rollback_on_timeout") == "ON":
            yield Problem(
                "innodb_rollback_on_timeout is on, so a lock that cannot be had can undo the "
                "first half of a caller's transaction while the rest goes on to commit.",
                "Set innodb_rollback_on_timeout=OFF in the server's options, and restart it.",
                unsound=True,
            )
        sql = f"SELECT engine FROM information_schema.tables WHERE {_THIS_TABLE}"
        for table in tables:
            for (engine,) in self.db.rows(sql, [table]):
                if engine != "InnoDB":
                    yield Problem(
                        f"{table} uses the engine {engine}, but needs InnoDB's transactions and "
                        "row locks.",
                        f"Run: ALTER TABLE {table} ENGINE=InnoDB",
                        unsound=True,
                    )

    def server_problems(self, tables: Sequence[str]) -> Iterator[Problem]:
        allowed = int(self._variable("max_allowed_packet"))
        # One statement holds a state and its keys, or a message's arguments and its result.
        largest = max(
            settings.MAX_STATE_BYTES + settings.RETAINED_IDEMPOTENCY_BYTES,
            2 * settings.MAX_PAYLOAD_BYTES,
        )
        # Escaping can double it.
        needed = 2 * largest + MIB
        if allowed < needed:
            yield Problem(
                f"max_allowed_packet is {allowed:,} bytes, but values within the limits can need "
                f"{needed:,}. The server drops a connection that sends more.",
                f"Set max_allowed_packet={-(-needed // MIB)}M in the server's options, or lower "
                "MAX_STATE_BYTES and MAX_PAYLOAD_BYTES.",
                unsound=True,
            )

    def _variable(self, *spellings: str) -> str:
        rows = self.db.rows("SHOW SESSION VARIABLES WHERE Variable_name IN %s", [spellings])
        return str(rows[0][1])
