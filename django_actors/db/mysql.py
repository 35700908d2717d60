"""The `Database` for MySQL and MariaDB, including clusters (Galera and group replication).

The methods override those of `Statements` and `Database`, whose docstrings say what each is for.

Django spends three round trips on a transaction: it turns autocommit off, commits, and turns
autocommit on again. In the library's own transactions the same three statements travel with others.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, lru_cache, partial
from typing import Any

from django.db import DatabaseError, Error, IntegrityError, InterfaceError

from django_actors.db.aborts import AbortGuard
from django_actors.db.database import CheckProblem
from django_actors.db.round_trips import JoiningDatabase
from django_actors.db.statements import SQL, Columns, Rows, Statement, TransactionControl
from django_actors.db.tables import DELIVERY, GATE, INSTANCE
from django_actors.logs import worker_logger as logger

# Error codes of the server and of its client library.
_DUPLICATE = 1062
_OUT_OF_RANGE = 1690
#: A lock wait timed out, or NOWAIT found the row locked.
_LOCK_NOT_FREE = {1205, 3572}
#: Conflicts that roll back the whole transaction. 1213 is a deadlock, or on Galera a conflict with
#: another node. 3101 is such a conflict in group replication. MariaDB reports 1020 when a row that
#: it locks is newer than the statement's snapshot.
_DEADLOCKS = {1020, 1213, 3101}
#: A deadlock also removes the transaction's savepoints, and this error then follows it.
_NO_SUCH_SAVEPOINT = 1305
#: This error also rolls back the whole transaction, but a retry would fail in the same way.
_TOO_MANY_LOCKS = 1206
_CONNECTION_LOST = {
    1040,
    1053,
    1158,
    1159,
    1160,
    1161,
    1927,
    2002,
    2003,
    2005,
    2006,
    2013,
    2026,
    2055,
    4031,
}
#: The server answers but cannot take writes, and a new connection may reach a server that can. In
#: order: it is out of its cluster; a commit failed that may yet take effect (two codes); it is
#: read-only (three codes); it is in offline mode.
_NOT_WRITABLE = {1047, 1180, 3100, 1792, 1836, 1874, 3032}
#: A server option forbids the statement. Only the text tells whether the option is `read_only`.
_PREVENTED_BY_OPTION = 1290
#: The statement time-out has passed, on MariaDB and on MySQL.
_TOOK_TOO_LONG = {1969, 3024}
#: For each table, a column that `touch_locked_rows` changes, and the amount that it adds and then
#: subtracts.
_COLUMNS_TO_TOUCH = {
    GATE: ("last_start", "1"),
    DELIVERY: ("claim_count", "1"),
    INSTANCE: ("created_at", "INTERVAL 1 SECOND"),
}
#: The first release with `innodb_snapshot_isolation`, in each MariaDB series before 11.4.
_SNAPSHOT_ISOLATION_SINCE = {
    release[:2]: release
    for release in [(10, 6, 18), (10, 11, 8), (11, 0, 6), (11, 1, 5), (11, 2, 4)]
}
#: The bit of a driver's `client_flag` that lets one string hold several statements. mysqlclient
#: sets it by default, and PyMySQL does not.
_MULTI_STATEMENTS = 1 << 16
#: Statements with more characters than this in their parameters are not joined, so that
#: `max_allowed_packet` need only have room for the largest statement.
_MAX_JOINED_CHARACTERS = 256 * 1024
# With a plain BEGIN, each statement after a deadlock's rollback would be committed by itself.
_AUTOCOMMIT_OFF = TransactionControl("SET autocommit = 0")
_AUTOCOMMIT_ON = TransactionControl("SET autocommit = 1")
#: Adding an id to this number fails with `_OUT_OF_RANGE`, in every SQL mode. Adding NULL does not.
_LARGEST_NUMBER = 2**64 - 1
_LOCKS_AND_READS = re.compile(
    r"SELECT .*\(SELECT .* FOR UPDATE|(INSERT|UPDATE|DELETE) .*SELECT .* FROM ", re.DOTALL
)


@lru_cache(maxsize=256)
def _locks_and_reads(sql: str) -> bool:
    """Whether the statement locks rows, and also reads a table from a snapshot."""
    return _LOCKS_AND_READS.match(sql) is not None


def _code(error: BaseException) -> Any:
    """Return the numeric code of a MySQL error, which is the exception's first argument."""
    return error.args[0] if error.args else None


class MySQL(JoiningDatabase):
    # The driver knows the server's mode, and so sends nothing when Django turns autocommit on.
    END_OF_TRANSACTION = (*JoiningDatabase.END_OF_TRANSACTION, (_AUTOCOMMIT_ON, ()))
    NOW = "UTC_TIMESTAMP(6)"
    # If the ids are a large share of a small table, MySQL would scan the table, and so wait for
    # every locked row.
    BY_PRIMARY_KEY = " FORCE INDEX (PRIMARY)"
    seeks_by_outer_row = False
    #: The driver's connection on which `set_idle_timeout` last ran, and the seconds that it set.
    _session_timeout: object = None

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        #: Whether `END_OF_TRANSACTION` has been sent for the `atomic()` block that is open.
        self._has_committed = False
        connection._commit = partial(self._commit_unless_committed, connection._commit)

    def _commit_unless_committed(self, commit: Callable[[], None]) -> None:
        """Replace the connection's `_commit`, to spare it a round trip with nothing to commit."""
        has_committed, self._has_committed = self._has_committed, False
        if not has_committed:
            commit()

    @property
    def can_execute_together(self) -> bool:
        if self.connection.connection is None:
            self.connection.ensure_connection()
        is_allowed = getattr(self.connection.connection, "client_flag", 0) & _MULTI_STATEMENTS
        # Galera can report a conflict for joined statements although their COMMIT took effect.
        return bool(is_allowed) and not self.is_multi_primary

    def send(self, cursor: Any, statements: Sequence[Statement]) -> list[Rows]:
        size = sum(
            [len(value) for _, values in statements for value in values if type(value) is str]
        )
        send = super().send
        if size <= _MAX_JOINED_CHARACTERS:
            results = send(cursor, statements)
        else:
            results = [send(cursor, [statement])[0] for statement in statements]
        self._has_committed |= statements[-1][0] is _AUTOCOMMIT_ON
        return results

    def _atomic(self, wait: float | None) -> AbstractContextManager[None]:
        self.connection.close_if_health_check_failed()
        if self.in_transaction:
            return super()._atomic(wait)
        if self.idle_timeout is not None:
            self.set_idle_timeout(self.idle_timeout)
        return self._joined_atomic() if self.can_execute_together else super()._atomic(wait)

    @contextmanager
    def _joined_atomic(self) -> Iterator[None]:
        """Open Django's outermost `atomic()`. The block must send `_AUTOCOMMIT_OFF` first."""
        connection = self.connection
        # If a connection has this method, `atomic()` calls it in place of turning autocommit off.
        connection._start_transaction_under_autocommit = lambda: None
        try:
            with super()._atomic(None):
                del connection._start_transaction_under_autocommit
                yield
                if not (connection.needs_rollback or self._has_committed):
                    self.execute_together(*self.END_OF_TRANSACTION)
        finally:
            self._has_committed = False
            vars(connection).pop("_start_transaction_under_autocommit", None)

    def rows(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        return super().rows(self._without_snapshot_isolation(sql), params)

    def execute(self, sql: str, params: Sequence[Any] = ()) -> int:
        return super().execute(self._without_snapshot_isolation(sql), params)

    def execute_together(self, *statements: Statement) -> list[Rows]:
        return super().execute_together(
            *((self._without_snapshot_isolation(sql), params) for sql, params in statements)
        )

    def _without_snapshot_isolation(self, sql: str) -> str:
        """Return the SQL in a form that may lock a row which changed after the statement began.

        With MariaDB's `innodb_snapshot_isolation`, a subquery takes a snapshot even at READ
        COMMITTED, and locking a newer row rolls back the whole transaction. That may be the
        caller's transaction, which cannot be retried. So the option is turned off for each
        statement that both locks rows and reads a table, and for no other statement.
        """
        if _locks_and_reads(sql) and self._has_snapshot_isolation:
            return f"SET STATEMENT innodb_snapshot_isolation = OFF FOR {sql}"
        return sql

    @cached_property
    def _has_snapshot_isolation(self) -> bool:
        """Whether the server has `innodb_snapshot_isolation`, judged by its version."""
        if not self.connection.mysql_is_mariadb:
            return False
        version = self.connection.mysql_version
        return bool(version >= _SNAPSHOT_ISOLATION_SINCE.get(version[:2], (11, 4, 2)))

    def _delete_statement(self, table: str, ids: Sequence[int]) -> Statement:
        # FORCE INDEX is not enough for a DELETE, which may still scan the whole primary key. A join
        # from the list of ids makes it look up each row.
        listed = " UNION ALL ".join(f"SELECT {id_:d} AS id" for id_ in ids)
        return (
            f"DELETE t FROM ({listed}) listed "
            f"STRAIGHT_JOIN {table} t{self.BY_PRIMARY_KEY} ON t.id = listed.id"
        ), ()

    def insert_in_one_round_trip(
        self, table: str, columns: Columns, *, unless: Statement, undo_where: Statement
    ) -> int | None:
        if not self.can_execute_together:
            return None
        # Only a plain SELECT is sure to take no locks, and INSERT ... SELECT can hold the table's
        # auto-increment lock while it waits. So each check is a SELECT that fails if it finds a
        # row, which stops the statements behind it.
        undone = f"FROM {table} WHERE {undo_where[0]}"
        statements = (
            (f"SELECT {_LARGEST_NUMBER} + ({unless[0]})", unless[1]),
            self.insert_statement(table, columns),
            (f"SELECT LAST_INSERT_ID(), (SELECT {_LARGEST_NUMBER} + id {undone})", undo_where[1]),
        )
        try:
            *_, [(id_, _)] = self._execute_atomically(statements)
        except DatabaseError as error:
            if _code(error) not in (_DUPLICATE, _OUT_OF_RANGE):
                raise
            if self.in_transaction:
                # An error undoes only its own statement, so the new row may still be there.
                self.delete(
                    table, [id_ for (id_,) in self.rows(f"SELECT id {undone}", undo_where[1])]
                )
            return None
        return int(id_)

    def _execute_atomically(self, statements: Sequence[Statement]) -> list[Rows]:
        """Run statements in the open transaction, or else in their own, in one round trip."""
        if self.in_transaction:
            with AbortGuard(self, in_callers_transaction=True):
                return self.execute_together(*statements)
        # Without NO CHAIN, the server's `completion_type` could leave a new transaction open.
        begin, commit, rollback = (
            (TransactionControl(sql), ())
            for sql in ("BEGIN", "COMMIT AND NO CHAIN", "ROLLBACK AND NO CHAIN")
        )
        try:
            return self.execute_together(begin, *statements, commit)[1:-1]
        except BaseException:
            try:
                self.execute_together(rollback)
            except Error:
                self.connection.close()
            raise

    def contains(self, text: str) -> str:
        # A search by bytes is many times faster than one by a collation.
        return f"POSITION(CAST(CONVERT(%s USING utf8mb4) AS BINARY) IN {text}) > 0"

    def _insert(self, sql: str, params: Sequence[Any], unique: bool) -> int | None:
        # INSERT IGNORE would hide other errors too. Catching the error is safe, because on MySQL a
        # failed statement does not end the transaction.
        try:
            return super()._insert(self._without_snapshot_isolation(sql), params, False)
        except IntegrityError as error:
            if unique and _code(error) == _DUPLICATE:
                return None
            raise

    def _is_duplicate(self, error: IntegrityError, table: str) -> bool:
        return bool(_code(error) == _DUPLICATE)

    @cached_property
    def is_multi_primary(self) -> bool:
        # The driver's cursor keeps this one-off query out of a project's `assertNumQueries`.
        self.connection.ensure_connection()
        with self.connection.wrap_database_errors, self.connection.connection.cursor() as cursor:
            cursor.execute("SHOW VARIABLES LIKE 'wsrep\\_on'")
            return any(on == "ON" for _, on in cursor.fetchall())

    def touch_locked_rows(self, table: str, ids: Sequence[int]) -> None:
        # Galera ignores other nodes' locks. It compares the rows that transactions have changed,
        # and the first to commit wins. So each row is changed, and changed back.
        if ids and self.is_multi_primary:
            column, step = _COLUMNS_TO_TOUCH[table]
            for sign in "+-":
                self.update(table, ids, {column: SQL(f"{column} {sign} {step}")})

    def by_index(self, table: str, index: str) -> str:
        return f"{table} FORCE INDEX ({index})"

    def single_write(self, wait: float) -> AbstractContextManager[None]:
        return (
            AbortGuard(self, in_callers_transaction=True) if self.in_transaction else nullcontext()
        )

    def is_lock_failure(self, error: BaseException) -> bool:
        if _code(error) == _NO_SUCH_SAVEPOINT:
            return "SAVEPOINT" in str(error)
        return _code(error) in _DEADLOCKS or _code(error) in _LOCK_NOT_FREE

    def is_lost_connection(self, error: BaseException) -> bool:
        code = _code(error)
        if code == _PREVENTED_BY_OPTION:
            return "read-only" in str(error).replace("_", "-")
        return (
            isinstance(error, InterfaceError) or code in _CONNECTION_LOST or code in _NOT_WRITABLE
        )

    def recover(self, error: BaseException) -> bool:
        # While a cluster recovers from losing a node, any statement can outlast the time-out that a
        # worker has set on its connection. The worker then retries.
        overran = self.idle_timeout is not None and _code(error) in _TOOK_TOO_LONG
        if overran:
            logger.warning("A statement outlasted TURN_TIMEOUT on the database %r.", self.alias)
        return overran or super().recover(error)

    def has_undone_transaction(self, error: BaseException) -> bool:
        return _code(error) in {*_DEADLOCKS, _TOO_MANY_LOCKS} or self.is_lost_connection(error)

    def _opening_statements(self, first: Sequence[Statement]) -> list[Statement]:
        return [(_AUTOCOMMIT_OFF, ())] if self.can_execute_together else []

    def set_idle_timeout(self, seconds: float) -> None:
        # These time-outs outlast the transaction, so they are sent only when they change.
        limit = math.ceil(seconds)
        if self._session_timeout != (self.connection.connection, limit):
            if self.connection.mysql_is_mariadb:
                self.execute(
                    f"SET idle_transaction_timeout = {limit}, max_statement_time = {limit}"
                )
            else:
                self.execute(f"SET wait_timeout = {limit}, max_execution_time = {limit * 1000}")
            self._session_timeout = self.connection.connection, limit

    def settings_problems(self) -> list[CheckProblem]:
        level = self.connection.settings_dict["OPTIONS"].get("isolation_level", "read committed")
        if str(level).lower() == "read committed":
            return []
        return [
            (
                "E004",
                (
                    "does not use READ COMMITTED, so a turn could miss earlier messages or block "
                    "senders"
                ),
                'Remove OPTIONS["isolation_level"]: Django\'s default is the right one.',
            )
        ]
