"""The `Inspector` for MySQL and MariaDB. The base class says what each public method returns."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from django.db import Error

from django_actors.conf import MIB, settings
from django_actors.db.database import CheckProblem
from django_actors.db.inspection.inspector import Inspector, Problem, loses_commits

_THIS_TABLE = "table_schema = DATABASE() AND table_name = %s"
_ENGINE_VARIABLES = (
    *("innodb_rollback_on_timeout", "wsrep_on", "wsrep_sync_wait", "log_bin"),
    *("innodb_flush_log_at_trx_commit", "innodb_flush_method", "innodb_doublewrite", "sync_binlog"),
    *("group_replication_group_name", "group_replication_single_primary_mode"),
)
#: The bits of Galera's `wsrep_sync_wait` that make reads, updates, deletes and inserts wait until
#: the node has applied the other nodes' commits.
_SYNC_WAIT_BITS = 7


def _unsafe_for_commits(variables: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the name of each variable whose value can lose a commit, with a safe value.

    This applies to a Galera cluster too, since one power cut can stop every node.
    """
    # 1 is safe, and so is MariaDB's 3, which flushes even more often.
    if variables.get("innodb_flush_log_at_trx_commit") in ("0", "2"):
        yield "innodb_flush_log_at_trx_commit", "1"
    # Recovery rolls back a transaction that is missing from the binary log.
    if variables.get("log_bin") == "ON" and variables.get("sync_binlog", "1") != "1":
        yield "sync_binlog", "1"
    if variables.get("innodb_flush_method") in ("nosync", "littlesync"):
        yield "innodb_flush_method", "O_DIRECT"
    # Without the doublewrite buffer, a page that was half written cannot be repaired.
    if variables.get("innodb_doublewrite") in ("OFF", "DETECT_ONLY"):
        yield "innodb_doublewrite", "ON"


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
                f"Transactions run at {level}, so a turn could miss earlier messages or block "
                "senders.",
                'Remove OPTIONS["isolation_level"], and any init_command that sets a level: '
                "Django's default is READ COMMITTED.",
                unsound=True,
            )

    def engine_problems(self, tables: Sequence[str]) -> Iterator[CheckProblem]:
        [(version,)] = self.db.rows("SELECT VERSION()")
        if "TiDB" in version:
            problem = "is TiDB, where SKIP LOCKED takes no lock, so turns would overlap"
            yield "E011", problem, "Use PostgreSQL, MySQL or MariaDB for django_actors."
            return
        if not self.db.connection.features.has_select_for_update_skip_locked:
            problem = f"runs {version}, which has no SKIP LOCKED"
            yield "E011", problem, "Upgrade to MariaDB 10.6 or MySQL 8.0, or a later one."
        variables = self._variables(*_ENGINE_VARIABLES)
        yield from self._cluster_problems(variables)
        if variables.get("innodb_rollback_on_timeout") == "ON":
            yield (
                "E013",
                (
                    "has innodb_rollback_on_timeout on, so a lock that cannot be had can undo the "
                    "first half of a caller's transaction while the rest goes on to commit"
                ),
                "Set innodb_rollback_on_timeout=OFF in the server's options, and restart it.",
            )
        for name, safe in _unsafe_for_commits(variables):
            fix = f"Set {name}={safe} in the server's options."
            yield loses_commits(f"{name}={variables[name]}", fix)
        for table, engine in self.db.rows(
            "SELECT table_name, engine FROM information_schema.tables WHERE table_schema = "
            "DATABASE() AND table_name IN %s AND engine <> 'InnoDB' ORDER BY table_name",
            [tuple(tables)],
        ):
            problem = f"keeps {table} in {engine}, without InnoDB's transactions and row locks"
            yield "E014", problem, f"Run: ALTER TABLE {table} ENGINE=InnoDB"

    def _cluster_problems(self, variables: dict[str, str]) -> Iterator[CheckProblem]:
        """Yield the problems of a Galera node, or of a member of a replication group."""
        if variables.get("wsrep_on") == "ON":
            if (waits := int(variables["wsrep_sync_wait"])) & _SYNC_WAIT_BITS != _SYNC_WAIT_BITS:
                yield (
                    "E012",
                    (
                        f"is a Galera node with wsrep_sync_wait={waits}, so it can miss what "
                        "another node has committed, and messages can run out of order"
                    ),
                    (
                        f"Set wsrep_sync_wait={_SYNC_WAIT_BITS} in every node's options, or OPTIONS"
                        f'["init_command"] to "SET wsrep_sync_wait={_SYNC_WAIT_BITS}".'
                    ),
                )
            # Without a binary log, Galera on MariaDB 10.11 was seen to ignore a savepoint that
            # comes before a connection's first write.
            if variables.get("log_bin") == "OFF":
                problem = (
                    "is a Galera node with no binary log, so what a failed turn rolls back to its "
                    "savepoint can still be committed on the other nodes"
                )
                yield "E012", problem, "Set log_bin in every node's options, and restart them."
            if refusal := self._refusal_of_named_locks():
                yield (
                    "E011",
                    f"is a Galera node that refuses GET_LOCK, which callers need ({refusal})",
                    "Use a current release of MariaDB, whose Galera allows it.",
                )
        in_group = variables.get("group_replication_group_name")
        if in_group and variables.get("group_replication_single_primary_mode") == "OFF":
            yield (
                "E012",
                (
                    "is in a replication group with several primaries, which share no locks, so "
                    "order and limits would not hold"
                ),
                "Run: SELECT group_replication_switch_to_single_primary_mode()",
            )

    def _refusal_of_named_locks(self) -> str | None:
        """Try GET_LOCK, and return the server's error text if it refuses the function."""
        try:
            self.db.execute(
                "DO GET_LOCK(@django_actors := UUID(), 0), RELEASE_LOCK(@django_actors)"
            )
        except Error as error:
            if "GET_LOCK" not in str(error):
                raise
            return str(error.args[-1])
        return None

    def server_problems(self, tables: Sequence[str]) -> Iterator[Problem]:
        allowed = int(self._variable("max_allowed_packet"))
        # The largest statement holds either an actor's state and its remembered idempotency keys,
        # or a message's arguments and its result.
        largest = max(
            settings.MAX_STATE_BYTES + settings.RETAINED_IDEMPOTENCY_BYTES,
            2 * settings.MAX_PAYLOAD_BYTES,
        )
        # Escaping can double the size of a value.
        needed = 2 * largest + MIB
        if allowed < needed:
            yield Problem(
                f"max_allowed_packet is {allowed:,} bytes, but values within the limits can need "
                f"{needed:,}. The server drops a connection that sends more.",
                f"Set max_allowed_packet={math.ceil(needed / MIB)}M in the server's options, or "
                "lower MAX_STATE_BYTES and MAX_PAYLOAD_BYTES.",
                unsound=True,
            )

    def _variable(self, *spellings: str) -> str:
        """Return the value of a variable whose name differs between servers."""
        return next(iter(self._variables(*spellings).values()))

    def _variables(self, *names: str) -> dict[str, str]:
        """Return the session's values of these variables, leaving out any that the server lacks."""
        return dict(self.db.rows("SHOW SESSION VARIABLES WHERE Variable_name IN %s", [names]))
