"""MySQL and MariaDB."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import datetime
from functools import cache, cached_property, lru_cache
from typing import Any

from django.db import Error, IntegrityError, InterfaceError

from django_actors.db.aborts import Guard
from django_actors.db.database import ITS_MESSAGES, Database
from django_actors.db.retry import Busy
from django_actors.db.statements import SQL, Rows, Statement
from django_actors.db.tables import ACTOR, DELIVERY, GATE, INSTANCE, MESSAGE
from django_actors.identifiers import Address
from django_actors.logs import worker_logger as logger

_LONGEST_WAIT = 86_400
_DUPLICATE = 1062
_LOCK_NOT_FREE = {1205, 3572}
# A deadlock rolls back the whole transaction, and so its savepoints "do not exist" (1305).
# Galera reports a conflict with another node as one, and group replication as 3101.
# MariaDB rolls back too (1020) when a row that it locks is newer than the statement's snapshot.
_DEADLOCKS = {1020, 1213, 3101}
_NO_SUCH_SAVEPOINT = 1305
# InnoDB rolls all of it back for this too, but another try would fare no better.
_TOO_MANY_LOCKS = 1206
_LOST = {1040, 1053, 1158, 1159, 1160, 1161, 1927, 2002, 2003, 2005, 2006, 2013, 2026, 2055, 4031}
# The server answers, but is not the one to write to now, and a new connection may find that one.
# In order: out of its cluster; failed in a commit, which may yet stand (two); read-only (three);
# in offline mode.
_STEPPED_DOWN = {1047, 1180, 3100, 1792, 1836, 1874, 3032}
_PREVENTED_BY_OPTION = 1290
_TOOK_TOO_LONG = {1969, 3024}
#: For each table, a column and a step by which it can be moved.
_NUDGES = {
    GATE: ("last_start", "1"),
    DELIVERY: ("claim_count", "1"),
    INSTANCE: ("created_at", "INTERVAL 1 SECOND"),
}
#: The first release with `innodb_snapshot_isolation`, in each MariaDB series before 11.4.
_SNAPSHOT_ISOLATION_SINCE = {
    release[:2]: release
    for release in [(10, 6, 18), (10, 11, 8), (11, 0, 6), (11, 1, 5), (11, 2, 4)]
}
_LOCKS_AND_READS = re.compile(
    r"SELECT .*\(SELECT .* FOR UPDATE|(INSERT|UPDATE|DELETE) .*SELECT .* FROM ", re.DOTALL
)


@lru_cache(maxsize=256)
def _locks_and_reads(sql: str) -> bool:
    """Whether the statement locks rows, and also reads a table from a snapshot."""
    return _LOCKS_AND_READS.match(sql) is not None


def _code(error: BaseException) -> Any:
    return error.args[0] if error.args else None


def _line(actor_type: str = "%s", actor_id: str = "%s") -> str:
    """The name of an actor's line. Names belong to the whole server, and are short."""
    parts = ", ".join(f"HEX({part})" for part in ("DATABASE()", actor_type, actor_id))
    return f"SHA2(CONCAT_WS(' ', {parts}), 256)"


class MySQL(Database):
    NOW = "UTC_TIMESTAMP(6)"
    # Where the ids are much of a small table, MySQL would scan it, and wait for every locked row.
    BY_PRIMARY_KEY = " FORCE INDEX (PRIMARY)"
    READY_MAIL = f"{MESSAGE} FORCE INDEX (actors_message_ready)"
    AWAITED = f"IS_USED_LOCK({_line('i.actor_type', 'i.actor_id')}) IS NOT NULL"
    # A correlated subquery cannot seek past finished messages' NULLs, so it starts at the end.
    ANY_MAIL = (
        f"(SELECT m.position FROM {MESSAGE} m WHERE {ITS_MESSAGES} "
        "ORDER BY m.actor_type DESC, m.actor_id DESC, m.position DESC LIMIT 1) IS NOT NULL"
    )
    seeks_by_outer_row = False
    _limited: object = None

    def rows(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        return super().rows(self._locking_latest(sql), params)

    def execute(self, sql: str, params: Sequence[Any] = ()) -> int:
        return super().execute(self._locking_latest(sql), params)

    def together(self, *statements: Statement) -> list[Rows]:
        return super().together(*((self._locking_latest(sql), p) for sql, p in statements))

    def _locking_latest(self, sql: str) -> str:
        """Let a statement lock a row that has changed since the statement began.

        With MariaDB's `innodb_snapshot_isolation`, a subquery takes a snapshot even at READ
        COMMITTED, and locking a newer row undoes the whole transaction. That may be the caller's,
        which cannot be retried. So the option is off for these statements, and for no others.
        """
        if _locks_and_reads(sql) and self._has_snapshot_isolation:
            return f"SET STATEMENT innodb_snapshot_isolation = OFF FOR {sql}"
        return sql

    @property
    def _has_snapshot_isolation(self) -> bool:
        """Decided by the version, which Django already knows, so it costs no statement."""
        if not self.connection.mysql_is_mariadb:
            return False
        version = self.connection.mysql_version
        return bool(version >= _SNAPSHOT_ISOLATION_SINCE.get(version[:2], (11, 4, 2)))

    def _deleting(self, table: str, ids: Sequence[int]) -> Statement:
        # For a DELETE the hint alone is not enough: it scans the primary key instead.
        listed = " UNION ALL ".join(f"SELECT {id_:d} AS id" for id_ in ids)
        return (
            f"DELETE t FROM ({listed}) listed "
            f"STRAIGHT_JOIN {table} t{self.BY_PRIMARY_KEY} ON t.id = listed.id"
        ), ()

    def _insert(self, sql: str, params: Sequence[Any], unique: bool) -> int | None:
        # INSERT IGNORE would hide other errors too, and a failed statement harms no transaction.
        try:
            return super()._insert(self._locking_latest(sql), params, False)
        except IntegrityError as error:
            if unique and _code(error) == _DUPLICATE:
                return None
            raise

    @cached_property
    def is_multi_primary(self) -> bool:
        return any(on == "ON" for _, on in self.rows("SHOW VARIABLES LIKE 'wsrep\\_on'"))

    def touch_locked_rows(self, table: str, ids: Sequence[int]) -> None:
        # Galera compares only what transactions have changed, and lets the first to commit win.
        if ids and self.is_multi_primary:
            column, step = _NUDGES[table]
            for sign in "+-":
                self.update(table, ids, {column: SQL(f"{column} {sign} {step}")})

    def by_index(self, table: str, index: str) -> str:
        return f"{table} FORCE INDEX ({index})"

    def ready_after(self, rank: int, actor_type: str, actor_id: str) -> Statement:
        later_actor = "actor_type > %s OR (actor_type = %s AND actor_id > %s)"
        later = f"ready > %s OR (ready = %s AND ({later_actor}))"
        return f"{self.READY_MAIL} WHERE {later}", [rank, rank, actor_type, actor_type, actor_id]

    def instance_if(self, condition: str) -> str:
        # A subquery, which takes no lock: a row lock here outlives the rollback of its savepoint.
        return f"id = (SELECT id FROM {INSTANCE} i WHERE {ACTOR} AND {condition})"

    @contextmanager
    def in_line(self, address: Address, seconds: float, *then: Statement) -> Iterator[list[Rows]]:
        """The lock is the session's, and no hook sees a caller's rollback. So it is held no longer
        than the block, and two in line cannot deadlock either."""
        try:
            limit = min(seconds, _LONGEST_WAIT)
            if not self.rows(f"SELECT GET_LOCK({_line()}, %s)", [*address, limit])[0][0]:
                raise Busy(f"{address} stayed locked by other work.")
            yield self.together(*then)
        finally:
            self.aborts.clean_up(f"DO RELEASE_LOCK({_line()})", address)

    def create_instances(self, addresses: Sequence[Address], now: datetime) -> dict[Address, int]:
        with ExitStack() as stack:
            wait_least = cache(lambda: stack.enter_context(self._waiting_least()))
            ids = {address: self._create_alone(address, now, wait_least) for address in addresses}
        return {address: id_ for address, id_ in ids.items() if id_ is not None}

    def _create_alone(
        self, address: Address, now: datetime, wait_least: Callable[[], None]
    ) -> int | None:
        # An INSERT waits for another's uncommitted INSERT of the same actor. NOWAIT finds such a
        # row without waiting, and the named lock keeps one from appearing between the two steps.
        identity = repr((self.connection.settings_dict["NAME"], *address))
        name = hashlib.sha256(identity.encode()).hexdigest()
        absent = f"NOT EXISTS (SELECT id FROM {INSTANCE} WHERE {ACTOR})"
        if not self.rows(f"SELECT IF({absent}, GET_LOCK(%s, 0), 0)", [*address, name])[0][0]:
            return None
        try:
            exists = self.rows(
                f"SELECT id FROM {INSTANCE} WHERE actor_type = %s AND actor_id = %s "
                "FOR UPDATE NOWAIT",
                address,
            )
            if exists:
                # That has locked the row, which must not be held while standing in its line.
                raise Busy(f"{address} has just been created by other work.")
            # Whoever inserts over a deleted row that is not yet purged also locks the gap by it.
            wait_least()
            return self._create_instance(address, now)
        except Error as error:
            if _code(error) in _LOCK_NOT_FREE:
                return None
            raise
        finally:
            self.aborts.clean_up("DO RELEASE_LOCK(%s)", [name])

    @contextmanager
    def _waiting_least(self) -> Iterator[None]:
        least = 0 if self.connection.mysql_is_mariadb else 1
        self.execute(
            "SET @django_actors_wait = @@innodb_lock_wait_timeout, "
            f"innodb_lock_wait_timeout = {least}"
        )
        try:
            yield
        finally:
            self.aborts.clean_up("SET innodb_lock_wait_timeout = @django_actors_wait")

    def writing(self, wait: float) -> AbstractContextManager[None]:
        return Guard(self, in_callers=True) if self.in_transaction else nullcontext()

    def is_lock_failure(self, error: BaseException) -> bool:
        if _code(error) == _NO_SUCH_SAVEPOINT:
            return "SAVEPOINT" in str(error)
        return _code(error) in _DEADLOCKS or _code(error) in _LOCK_NOT_FREE

    def is_lost_connection(self, error: BaseException) -> bool:
        code = _code(error)
        if code == _PREVENTED_BY_OPTION:
            return "read-only" in str(error).replace("_", "-")
        return isinstance(error, InterfaceError) or code in _LOST or code in _STEPPED_DOWN

    def recover(self, error: BaseException) -> bool:
        # While a cluster regroups, any statement of a worker's can outlast the worker's limit.
        overran = self.idle_limit is not None and _code(error) in _TOOK_TOO_LONG
        if overran:
            logger.warning("A statement outlasted TURN_TIMEOUT on the database %r.", self.alias)
        return overran or super().recover(error)

    def has_undone_transaction(self, error: BaseException) -> bool:
        return _code(error) in {*_DEADLOCKS, _TOO_MANY_LOCKS} or self.is_lost_connection(error)

    def _opening(self) -> list[Statement]:
        if self.idle_limit is not None:
            self.limit_transaction(self.idle_limit)
        return []

    def limit_transaction(self, seconds: float) -> None:
        # The limits belong to the session, so they are set only when they change.
        limit = math.ceil(seconds)
        if self._limited != (self.connection.connection, limit):
            if self.connection.mysql_is_mariadb:
                self.execute(
                    f"SET idle_transaction_timeout = {limit}, max_statement_time = {limit}"
                )
            else:
                self.execute(f"SET wait_timeout = {limit}, max_execution_time = {limit * 1000}")
            self._limited = self.connection.connection, limit

    def settings_problems(self) -> list[tuple[str, str, str]]:
        level = self.connection.settings_dict["OPTIONS"].get("isolation_level", "read committed")
        if str(level).lower() == "read committed":
            return []
        return [
            (
                "E004",
                "does not use READ COMMITTED, so a turn could miss earlier mail or block senders",
                'Remove OPTIONS["isolation_level"]: Django\'s default is the right one.',
            )
        ]
