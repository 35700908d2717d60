from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from django.db import transaction

from django_actors.db.inspection.inspector import Inspector, Problem, loses_commits
from django_actors.db.postgresql import AT_THE_TABLES
from django_actors.db.tables import INSTANCE, MESSAGE

#: Fewer dead rows than this are normal between two runs of autovacuum.
DEAD_ROWS = 50_000
#: Counted in transactions and not in time, since each one leaves dead rows behind.
HELD_TRANSACTIONS = 50_000
#: Citus gives each data node its own range of ids, and the first range starts here.
_DATA_NODE_IDS = 1 << 48
_DURABILITY = "synchronous_standby_names", "synchronous_commit", "fsync", "full_page_writes"


class PostgreSQLInspector(Inspector):
    is_null_fixes_a_column = False

    @cached_property
    def _has_citus(self) -> bool:
        return bool(self.db.rows("SELECT to_regclass('pg_dist_local_group') IS NOT NULL")[0][0])

    @cached_property
    def _nodes(self) -> list[tuple[str, str]]:
        """For each server that matters: words that name it, and a condition that asks it."""
        nodes = [("", "true")]
        is_distributed = "SELECT 1 FROM pg_dist_partition WHERE logicalrelid = to_regclass(%s)"
        if self._has_citus and self.db.rows(f"{is_distributed} AND partmethod = 'n'", [INSTANCE]):
            nodes.append((" on its data node", AT_THE_TABLES))
        return nodes

    def incomplete_indexes(self, table: str) -> set[str]:
        rows = self.db.rows(
            "SELECT relname FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid "
            "WHERE indrelid = %s::regclass AND (NOT indisvalid OR indpred IS NOT NULL)",
            [table],
        )
        return {name for (name,) in rows}

    def collation_fix(self, table: str, field: Any) -> str:
        column = field.db_parameters(self.db.connection)
        return (
            f"Run: ALTER TABLE {table} ALTER COLUMN {field.column} TYPE {column['type']} "
            f'COLLATE "{column["collation"]}"'
        )

    def sequence_problems(self, tables: Sequence[str]) -> Iterator[Problem]:
        for table in tables:
            for sequence, cache in self.db.rows(
                "SELECT seqrelid::regclass::text, seqcache FROM pg_sequence "
                "WHERE seqrelid = pg_get_serial_sequence(%s, 'id')::regclass",
                [table],
            ):
                yield from self._sequence_problems(table, sequence, cache)

    def _sequence_problems(self, table: str, sequence: str, cache: int) -> Iterator[Problem]:
        # In this order, no row that is inserted meanwhile can seem ahead of the sequence.
        rows = f"{table} WHERE id < {_DATA_NODE_IDS}" if self._has_citus else table
        [(highest,)] = self.db.rows(f"SELECT COALESCE(MAX(id), 0) FROM {rows}")
        if not self.db.rows("SELECT has_sequence_privilege(%s, 'SELECT')", [sequence])[0][0]:
            fix = f"Run, as its owner: GRANT SELECT ON {sequence} TO this user"
            yield Problem(f"The sequence of {table} cannot be read, and so was not checked.", fix)
        elif (
            highest
            > self.db.rows(f"SELECT last_value - (NOT is_called)::int FROM {sequence}")[0][0]
        ):
            yield Problem(
                f"The sequence of {table} is behind its rows, as after a copy by logical "
                "replication. New rows would clash with old ones, or run before them.",
                f"Stop all senders. Run: SELECT setval('{sequence}', MAX(id)) FROM {rows}",
                unsound=True,
            )
        if cache > 1 and table == MESSAGE:
            yield Problem(
                f"The sequence of {table} gives each connection {cache:,} ids at once, so "
                "messages can run out of order.",
                f"Run: ALTER SEQUENCE {sequence} CACHE 1",
                unsound=True,
            )

    def engine_problems(self, tables: Sequence[str]) -> Iterator[tuple[str, str, str]]:
        if "CockroachDB" in self.db.rows("SELECT version()")[0][0]:
            problem = "is CockroachDB, which lacks the advisory locks that callers wait in"
            yield "E011", problem, "Use PostgreSQL, MySQL or MariaDB for django_actors."
            return
        if self._has_citus:
            yield from self._citus_problems(tables)
        for (table,) in self.db.rows(
            "SELECT relname FROM pg_class WHERE relname = ANY(%s) AND pg_table_is_visible(oid) "
            "AND relpersistence = 'u' ORDER BY relname",
            [list(tables)],
        ):
            problem = f"keeps {table} unlogged, so a crash or a failover would empty it"
            yield "E014", problem, f"Run: ALTER TABLE {table} SET LOGGED"
        for node, condition in self._nodes:
            yield from self._durability_problems(node, condition)

    def _durability_problems(self, node: str, condition: str) -> Iterator[tuple[str, str, str]]:
        settings = ", ".join(f"current_setting('{name}')" for name in _DURABILITY)
        [(standbys, commit, fsync, pages)] = self.db.rows(f"SELECT {settings} WHERE {condition}")
        if standbys:
            yield from self._standby_problems()
        if commit == "off" or (standbys and commit in ("local", "remote_write")):
            fix = f"Set synchronous_commit to on for this database and role{node}."
            yield loses_commits(f"synchronous_commit={commit}{node}", fix, "a crash or a failover")
        for name, value in ("fsync", fsync), ("full_page_writes", pages):
            if value == "off":
                fix = f"Set {name}=on in postgresql.conf{node}."
                yield loses_commits(f"{name}=off{node}", fix)

    def _standby_problems(self) -> Iterator[tuple[str, str, str]]:
        for function, role in self.db.rows(
            "SELECT oid::regprocedure::text, quote_ident(current_user) FROM pg_proc "
            "WHERE proname = 'pg_logical_emit_message' AND proargtypes[2] = 'text'::regtype "
            "AND NOT has_function_privilege(oid, 'EXECUTE')"
        ):
            problem = f"has a synchronous standby, but a retry needs {function} to wait for it"
            yield "E012", problem, f"Run: GRANT EXECUTE ON FUNCTION {function} TO {role}"

    def _citus_problems(self, tables: Sequence[str]) -> Iterator[tuple[str, str, str]]:
        if self.db.rows("SELECT 1 FROM pg_dist_local_group WHERE groupid <> 0"):
            yield (
                "E012",
                (
                    "is a Citus data node, which draws ids from a range of its own, so "
                    "messages would run out of order"
                ),
                "Connect to the coordinator.",
            )
        # Tables in a distributed schema have the method 'n', for none.
        for (table,) in self.db.rows(
            "SELECT relname FROM pg_dist_partition JOIN pg_class c ON c.oid = logicalrelid "
            "WHERE relname = ANY(%s) AND pg_table_is_visible(c.oid) AND partmethod <> 'n' "
            "ORDER BY relname",
            [list(tables)],
        ):
            problem = f"spreads the rows of {table} over Citus shards, which share no order"
            yield "E014", problem, f"Run: SELECT undistribute_table('{table}')"

    def transaction_problems(self, tables: Sequence[str]) -> Iterator[Problem]:
        # The driver states its own level only when it begins a transaction.
        with transaction.atomic(using=self.db.alias):
            [(level,)] = self.db.rows("SHOW transaction_isolation")
        if level not in ("read committed", "read uncommitted"):
            yield Problem(
                f"Transactions run at {level.upper()}, so a turn could miss earlier mail.",
                'Remove OPTIONS["isolation_level"], and set default_transaction_isolation to '
                "'read committed' for this database and role.",
                unsound=True,
            )

    def server_problems(self, tables: Sequence[str]) -> Iterator[Problem]:
        # Vacuum matters where the rows are.
        node, condition = self._nodes[-1]
        for table in sorted(tables):
            stored = self._stored_as(table)
            [(dead, live)] = self.db.rows(
                "SELECT pg_stat_get_dead_tuples(to_regclass(%s)), "
                f"pg_stat_get_live_tuples(to_regclass(%s)) WHERE {condition}",
                [stored, stored],
            )
            if dead and dead > max(live, DEAD_ROWS):
                yield Problem(
                    f"{table} is bloated: {dead:,} dead rows beside {live:,} live ones slow each "
                    "poll.",
                    f"Make sure that autovacuum is on and keeps up. Run: VACUUM ANALYZE {table}",
                )
        # Every role may read these columns. It may not read when another's transaction began.
        # Citus sends a function to the data node, but no view such as pg_stat_activity.
        for pid, age in self.db.rows(
            "SELECT pid, GREATEST(age(backend_xmin), age(backend_xid)) AS held "
            "FROM pg_stat_get_activity(NULL) WHERE (datid IS NULL OR datid = "
            "(SELECT datid FROM pg_stat_get_activity(pg_backend_pid()))) "
            f"AND pid <> pg_backend_pid() AND usesysid IS NOT NULL AND {condition} "
            "AND GREATEST(age(backend_xmin), age(backend_xid)) > %s ORDER BY held DESC LIMIT 5",
            [HELD_TRANSACTIONS],
        ):
            yield Problem(
                f"The transaction of server process {pid}{node} holds vacuum back: rows left dead "
                f"by the last {age:,} transactions cannot be removed.",
                f"Let it finish, or end it with SELECT pg_terminate_backend({pid}){node}. "
                "idle_in_transaction_session_timeout ends forgotten ones.",
            )

    def _stored_as(self, table: str) -> str:
        """The name of the table that holds the rows, which on Citus is a shard."""
        shard = (
            "SELECT shard_name(logicalrelid, shardid) FROM pg_dist_shard "
            "WHERE logicalrelid = to_regclass(%s)"
        )
        rows = self.db.rows(shard, [table]) if len(self._nodes) > 1 else ()
        return rows[0][0] if rows else table
