"""The `Inspector` for PostgreSQL. The base class says what each public method returns.

With the Citus extension, Django connects to a coordinator, and the library's tables may be on a
data node that has settings of its own. Both servers are then inspected.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from django.db import transaction

from django_actors.db.database import CheckProblem
from django_actors.db.inspection.inspector import Inspector, Problem, loses_commits
from django_actors.db.postgresql import AT_THE_TABLES
from django_actors.db.tables import INSTANCE, MESSAGE

#: Up to this many dead rows in a table are normal between two runs of autovacuum.
DEAD_ROWS = 50_000
#: An open transaction is reported once this many later transactions have begun. Its age is not
#: counted in time, because the harm is the dead rows that the later transactions leave.
HELD_TRANSACTIONS = 50_000
#: Citus gives each data node its own range of ids, and the first range starts here.
_DATA_NODE_IDS = 1 << 48
_DURABILITY = "synchronous_standby_names", "synchronous_commit", "fsync", "full_page_writes"


class PostgreSQLInspector(Inspector):
    treats_is_null_as_equality = False

    @cached_property
    def _has_citus(self) -> bool:
        return bool(self.db.rows("SELECT to_regclass('pg_dist_local_group') IS NOT NULL")[0][0])

    @cached_property
    def _nodes(self) -> list[tuple[str, str]]:
        """Return a pair for each server to inspect: the connected server, then any data node.

        A pair has the words that name the server in a problem's text, and an SQL condition that
        makes a query run on that server.
        """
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
        # The rows are read before the sequence, so that a row inserted in between cannot seem to be
        # ahead of the sequence.
        rows = f"{table} WHERE id < {_DATA_NODE_IDS}" if self._has_citus else table
        [(highest,)] = self.db.rows(f"SELECT COALESCE(MAX(id), 0) FROM {rows}")
        if not self.db.rows("SELECT has_sequence_privilege(%s, 'SELECT')", [sequence])[0][0]:
            fix = f"Run, as its owner: GRANT SELECT ON {sequence} TO this user"
            yield Problem(f"The sequence of {table} cannot be read, and so was not checked.", fix)
        elif highest > self._last_id_drawn(sequence):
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

    def _last_id_drawn(self, sequence: str) -> int:
        [(last_id,)] = self.db.rows(f"SELECT last_value - (NOT is_called)::int FROM {sequence}")
        return int(last_id)

    def engine_problems(self, tables: Sequence[str]) -> Iterator[CheckProblem]:
        if "CockroachDB" in self.db.rows("SELECT version()")[0][0]:
            problem = "is CockroachDB, which lacks the advisory locks that callers need"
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

    def _durability_problems(self, node: str, condition: str) -> Iterator[CheckProblem]:
        """Yield the settings that can lose a commit, on one of the servers in `_nodes`."""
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

    def _standby_problems(self) -> Iterator[CheckProblem]:
        """Yield a problem if this role may not call the function that `await_standby` uses."""
        for function, role in self.db.rows(
            "SELECT oid::regprocedure::text, quote_ident(current_user) FROM pg_proc "
            "WHERE proname = 'pg_logical_emit_message' AND proargtypes[2] = 'text'::regtype "
            "AND NOT has_function_privilege(oid, 'EXECUTE')"
        ):
            problem = f"has a synchronous standby, but a retry needs {function} to wait for it"
            yield "E012", problem, f"Run: GRANT EXECUTE ON FUNCTION {function} TO {role}"

    def _citus_problems(self, tables: Sequence[str]) -> Iterator[CheckProblem]:
        if self.db.rows("SELECT 1 FROM pg_dist_local_group WHERE groupid <> 0"):
            yield (
                "E012",
                (
                    "is a Citus data node, which draws ids from a range of its own, so "
                    "messages would run out of order"
                ),
                "Connect to the coordinator.",
            )
        # Tables in a distributed schema are not split, and have the partition method 'n', for none.
        for (table,) in self.db.rows(
            "SELECT relname FROM pg_dist_partition JOIN pg_class c ON c.oid = logicalrelid "
            "WHERE relname = ANY(%s) AND pg_table_is_visible(c.oid) AND partmethod <> 'n' "
            "ORDER BY relname",
            [list(tables)],
        ):
            problem = f"spreads the rows of {table} over Citus shards, which share no order"
            yield "E014", problem, f"Run: SELECT undistribute_table('{table}')"

    def transaction_problems(self, tables: Sequence[str]) -> Iterator[Problem]:
        # psycopg applies a configured isolation level only when it begins a transaction.
        with transaction.atomic(using=self.db.alias):
            [(level,)] = self.db.rows("SHOW transaction_isolation")
        if level not in ("read committed", "read uncommitted"):
            yield Problem(
                f"Transactions run at {level.upper()}, so a turn could miss earlier messages.",
                'Remove OPTIONS["isolation_level"], and set default_transaction_isolation to '
                "'read committed' for this database and role.",
                unsound=True,
            )

    def server_problems(self, tables: Sequence[str]) -> Iterator[Problem]:
        # Vacuum matters on the server that holds the rows, which is the last of `_nodes`.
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
        # Every role may read these columns, but not the start time of another role's transaction.
        # The function is used because Citus does not send the view pg_stat_activity to the data
        # node.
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
        """Return the name of the table that holds the rows, which on Citus is a shard."""
        shard = (
            "SELECT shard_name(logicalrelid, shardid) FROM pg_dist_shard "
            "WHERE logicalrelid = to_regclass(%s)"
        )
        rows = self.db.rows(shard, [table]) if len(self._nodes) > 1 else ()
        return rows[0][0] if rows else table
