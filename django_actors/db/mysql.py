"""MySQL and MariaDB."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from django.db import Error, IntegrityError, InterfaceError

from django_actors.db.database import ITS_MESSAGES, Database, Statement
from django_actors.db.rows import INSTANCE, MESSAGE
from django_actors.identifiers import Address

_DUPLICATE = 1062
_LOCK_NOT_FREE = {1205, 3572}
# A deadlock rolls back the whole transaction, and so its savepoints "do not exist" (1305).
_DEADLOCK = 1213
_NO_SUCH_SAVEPOINT = 1305
_LOST = {1040, 1053, 1158, 1159, 1160, 1161, 1927, 2002, 2003, 2006, 2013, 2026, 2055, 4031}


def _code(error: BaseException) -> Any:
    return error.args[0] if error.args else None


class MySQL(Database):
    NOW = "UTC_TIMESTAMP(6)"
    # Where the ids are much of a small table, MySQL would scan it, and wait for every locked row.
    BY_PRIMARY_KEY = " FORCE INDEX (PRIMARY)"
    # A subquery, which takes no lock: a row lock here outlives the rollback of its savepoint.
    UNMARKED = f"id = (SELECT id FROM {INSTANCE} WHERE {Database.UNMARKED})"
    # A correlated subquery cannot seek past finished messages' NULLs, so it starts at the end.
    ANY_MAIL = (
        f"(SELECT m.position FROM {MESSAGE} m WHERE {ITS_MESSAGES} "
        "ORDER BY m.actor_type DESC, m.actor_id DESC, m.position DESC LIMIT 1) IS NOT NULL"
    )
    _limited: object = None

    def _delete_sql(self, table: str, ids: Sequence[int]) -> str:
        # For a DELETE the hint alone is not enough: it scans the primary key instead.
        listed = " UNION ALL ".join(f"SELECT {id_:d} AS id" for id_ in ids)
        return (
            f"DELETE t FROM ({listed}) listed "
            f"STRAIGHT_JOIN {table} t{self.BY_PRIMARY_KEY} ON t.id = listed.id"
        )

    def _insert(
        self, sql: str, params: Sequence[Any], unique: bool, first: Sequence[Statement]
    ) -> int | None:
        # INSERT IGNORE would hide other errors too, and a failed statement harms no transaction.
        try:
            return super()._insert(sql, params, False, first)
        except IntegrityError as error:
            if unique and _code(error) == _DUPLICATE:
                return None
            raise

    def after(self, address: Address) -> tuple[str, list[str]]:
        return (
            "(actor_type > %s OR (actor_type = %s AND actor_id > %s))",
            [address.actor_type, *address],
        )

    def _create_instance(self, address: Address, now: datetime) -> int | None:
        # An INSERT waits for another's uncommitted INSERT of the same actor. NOWAIT finds such a
        # row without waiting, and the named lock keeps one from appearing between the two steps.
        identity = repr((self.connection.settings_dict["NAME"], *address))
        name = hashlib.sha256(identity.encode()).hexdigest()
        if not self.rows("SELECT GET_LOCK(%s, 0)", [name])[0][0]:
            return None
        try:
            exists = self.rows(
                f"SELECT id FROM {INSTANCE} WHERE actor_type = %s AND actor_id = %s "
                "FOR UPDATE NOWAIT",
                address,
            )
            if exists:
                return None
            # Whoever inserts over a deleted row that is not yet purged also locks the gap by it.
            with self._waiting_least():
                return super()._create_instance(address, now)
        except Error as error:
            if _code(error) in _LOCK_NOT_FREE:
                return None
            raise
        finally:
            with suppress(Error):
                self.execute("DO RELEASE_LOCK(%s)", [name])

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
            with suppress(Error):
                self.execute("SET innodb_lock_wait_timeout = @django_actors_wait")

    def is_lock_failure(self, error: BaseException) -> bool:
        if _code(error) == _NO_SUCH_SAVEPOINT:
            return "SAVEPOINT" in str(error)
        return _code(error) == _DEADLOCK or _code(error) in _LOCK_NOT_FREE

    def is_lost_connection(self, error: BaseException) -> bool:
        return isinstance(error, InterfaceError) or _code(error) in _LOST

    def _opening(self) -> list[Statement]:
        # The limits belong to the session, so they are set here, once for each connection.
        if self.idle_limit is not None and self._limited is not self.connection.connection:
            limit = math.ceil(self.idle_limit)
            if self.connection.mysql_is_mariadb:
                self.execute(
                    f"SET idle_transaction_timeout = {limit}, max_statement_time = {limit}"
                )
            else:
                self.execute(f"SET wait_timeout = {limit}, max_execution_time = {limit * 1000}")
            self._limited = self.connection.connection
        return []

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
