"""Transactions and plain statements on one connection. Each vendor's module fills in the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, TypeVar
from uuid import UUID

from django.db import Error, transaction

from django_actors.conf import settings
from django_actors.db.fields import read_time, stored_time
from django_actors.db.rows import INSTANCE, MESSAGE
from django_actors.exceptions import ActorBusy
from django_actors.identifiers import Address
from django_actors.timing.backoff import Deadline

T = TypeVar("T")
Statement = tuple[str, Sequence[Any]]
Rows = Sequence[tuple[Any, ...]]

ITS_MESSAGES = "m.actor_type = i.actor_type AND m.actor_id = i.actor_id"


class Busy(Exception):
    """A lock is held elsewhere. Raising it rolls back the attempt; the attempt can be repeated."""


def adapt(value: Any) -> Any:
    if isinstance(value, datetime):
        return stored_time(value)
    return value.hex if isinstance(value, UUID) else value


def as_uuid(stored: UUID | str) -> UUID:
    return stored if isinstance(stored, UUID) else UUID(stored)


def id_list(ids: Sequence[int]) -> str:
    """Integers go into the SQL text itself, which has no limit on parameters and is faster."""
    return ", ".join(map(str, map(int, ids)))


@lru_cache(maxsize=256)
def insert_sql(table: str, names: tuple[str, ...]) -> str:
    return f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join(['%s'] * len(names))})"


class Database(ABC):
    NOW: str
    FOR_UPDATE = "FOR UPDATE"
    SKIP_LOCKED = "FOR UPDATE SKIP LOCKED"
    BY_PRIMARY_KEY = ""
    #: Selects the instance of an actor that no worker has marked.
    UNMARKED = "actor_type = %s AND actor_id = %s AND started_by IS NULL"
    #: Whether the instance `i` has mail. With ORDER BY, no statistics can make a scan of the whole
    #: table look cheaper than the index.
    ANY_MAIL = (
        f"(SELECT m.id FROM {MESSAGE} m WHERE {ITS_MESSAGES} AND m.position >= 0 "
        "ORDER BY m.position, m.id LIMIT 1) IS NOT NULL"
    )
    BYTE_LENGTH = "octet_length"
    one_writer = False
    longest_pause = 0.01

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.alias: str = connection.alias
        #: Set on a worker's connections: the server ends a transaction left idle this long.
        self.idle_limit: float | None = None
        #: Also for workers, whose loops do their own waiting: replaces `CALL_TIMEOUT` below.
        self.patience: float | None = None
        self._unopened = False

    # Statements

    def rows(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.fetchall()  # type: ignore[no-any-return]

    def execute(self, sql: str, params: Sequence[Any] = ()) -> int:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.rowcount  # type: ignore[no-any-return]

    def together(self, *statements: Statement) -> list[Rows]:
        """Run them in order, in one round trip where the driver can, and give each one's rows."""
        results = []
        with self.connection.cursor() as cursor:
            for sql, params in statements:
                cursor.execute(sql, params)
                results.append(cursor.fetchall() if sql.startswith("SELECT") else ())
        return results

    def insert(
        self,
        table: str,
        columns: Mapping[str, Any],
        *,
        unique: bool = False,
        after: Sequence[Statement] = (),
    ) -> int | None:
        """Insert a row and give its id. With `unique`, a duplicate gives None and does no harm.

        The statements in `after` run first, `together` with it.
        """
        return self._insert(*self.inserting(table, columns), unique, after)

    def inserting(self, table: str, columns: Mapping[str, Any]) -> Statement:
        given = {name: value for name, value in columns.items() if value is not None}
        params = [value if type(value) is str else adapt(value) for value in given.values()]
        return insert_sql(table, tuple(given)), params

    def _insert(
        self, sql: str, params: Sequence[Any], unique: bool, after: Sequence[Statement]
    ) -> int | None:
        with self.connection.cursor() as cursor:
            for statement in after:
                cursor.execute(*statement)
            cursor.execute(f"{sql} ON CONFLICT DO NOTHING" if unique else sql, params)
            return cursor.lastrowid if cursor.rowcount else None

    def update(self, table: str, ids: Sequence[int], columns: Mapping[str, Any]) -> int:
        return self.execute(*self.updating(table, ids, columns)) if ids else 0

    def updating(self, table: str, ids: Sequence[int], columns: Mapping[str, Any]) -> Statement:
        assignments = ", ".join([f"{name} = %s" for name in columns])
        sql = f"UPDATE {table}{self.BY_PRIMARY_KEY} SET {assignments} WHERE id"
        params = [adapt(value) for value in columns.values()]
        if len(ids) == 1:
            # The same text each time, which a driver parses only once.
            return f"{sql} = %s", [*params, *ids]
        return f"{sql} IN ({id_list(ids)})", params

    def delete(self, table: str, ids: Sequence[int]) -> int:
        """Unlike `QuerySet.delete`, never loads the rows for a project's catch-all receivers."""
        return self.execute(self._delete_sql(table, ids)) if ids else 0

    def _delete_sql(self, table: str, ids: Sequence[int]) -> str:
        return f"DELETE FROM {table} WHERE id IN ({id_list(ids)})"

    def by_primary_key(self) -> AbstractContextManager[None]:
        """Around an ORM query that locks rows by id, and must wait for no other row."""
        return nullcontext()

    def now(self) -> datetime:
        """The database's own clock."""
        return read_time(self.rows(f"SELECT {self.NOW}")[0][0])

    def after(self, address: Address) -> tuple[str, list[str]]:
        """A condition for the actors that sort after this one, in a form that uses the index."""
        return "(actor_type, actor_id) > (%s, %s)", [*address]

    def create_instances(self, addresses: Sequence[Address], now: datetime) -> dict[Address, int]:
        """Insert, and so lock, empty instances. Leaves out those that exist, and never waits."""
        created = {address: self._create_instance(address, now) for address in addresses}
        return {address: id_ for address, id_ in created.items() if id_ is not None}

    def _create_instance(self, address: Address, now: datetime) -> int | None:
        columns = {"remembered_keys": "[]", "created_at": now, "updated_at": now}
        return self.insert(INSTANCE, {**address._asdict(), **columns}, unique=True)

    # Transactions

    @property
    def in_transaction(self) -> bool:
        connection = self.connection
        return bool(connection.in_atomic_block or not connection.settings_dict["AUTOCOMMIT"])

    @contextmanager
    def transaction(self, wait: float | None = None, *, opened: bool = True) -> Iterator[None]:
        """A transaction that will write, or a savepoint in the caller's.

        `wait` bounds the wait for a lock on the whole database, where there is one. Unless it is
        `opened`, the caller must send `opening()` with its first statement.
        """
        outermost = not self.in_transaction
        with transaction.atomic(using=self.alias):
            self._unopened = outermost
            if opened and self.idle_limit is not None and (opening := self.opening()):
                self.together(*opening)
            self._unopened &= not opened
            try:
                yield
            finally:
                self._unopened = False

    def opening(self) -> list[Statement]:
        """What a transaction of our own needs first, for sending `together` with its first SQL."""
        unopened, self._unopened = self._unopened, False
        return self._opening() if unopened else []

    def _opening(self) -> list[Statement]:
        return []

    def closing(self) -> list[Statement]:
        """What may be sent `together` with a transaction's last SQL, to save the commit's trip."""
        return []

    def writing(self, wait: float) -> AbstractContextManager[None]:
        """The same bound, for a write that needs no transaction of its own."""
        return nullcontext()

    def retrying(self, work: Callable[[], T], deadline: Deadline | None = None) -> T:
        """Run `work` again after a lock, a deadlock or a lost connection, until the deadline."""
        deadline = deadline or self._default_deadline()
        lost: Exception | None = None
        while True:
            try:
                return work()
            except (Busy, Error) as error:
                if isinstance(error, Error) and not self.recover(error):
                    raise
                lost = error if self.is_lost_connection(error) else lost
                if deadline.pause(0.25 if lost is error else self.longest_pause):
                    continue
                if lost:
                    # A commit may have landed unheard, so "nothing was stored" is not known.
                    raise lost from lost.__cause__
                why = error if isinstance(error, Busy) else f"The database stayed busy ({error})."
                raise ActorBusy(f"{why} Nothing was stored.") from error

    def in_own_transaction(self, work: Callable[[], T], deadline: Deadline | None = None) -> T:
        limit = deadline or self._default_deadline()

        def attempt() -> T:
            with self.transaction(limit.remaining):
                return work()

        return self.retrying(attempt, limit)

    @contextmanager
    def passing_over_trouble(self) -> Iterator[None]:
        """For a loop that does its own waiting: leave the block on what `retrying` would retry."""
        try:
            yield
        except Busy:
            pass
        except Error as error:
            if not self.recover(error):
                raise

    def _default_deadline(self) -> Deadline:
        return Deadline(self.patience or settings.CALL_TIMEOUT)

    def recover(self, error: BaseException) -> bool:
        """Make ready to try again, if the error is passing and the transaction was our own."""
        if self.in_transaction or not self.is_transient(error):
            return False
        if self.is_lost_connection(error):
            with suppress(Error):
                self.connection.close()
        return True

    def is_transient(self, error: BaseException) -> bool:
        return isinstance(error, Error) and (
            self.is_lock_failure(error) or self.is_lost_connection(error)
        )

    @abstractmethod
    def is_lock_failure(self, error: BaseException) -> bool:
        """A deadlock, or a wait for a lock that timed out."""

    @abstractmethod
    def is_lost_connection(self, error: BaseException) -> bool:
        """The connection broke or could not be made."""

    def require_unbroken(self) -> None:
        if self.is_broken():
            raise transaction.TransactionManagementError(
                "The turn caught a database error and went on, which leaves it unable to commit. "
                "Put the statement that may fail in its own transaction.atomic() block."
            )

    def is_broken(self) -> bool:
        return bool(self.connection.needs_rollback)

    # Workers

    def rest(self) -> None:  # noqa: B027
        """Called between the transactions of a long job, to let others in."""

    def hint(self, table: str) -> None:  # noqa: B027
        """Tell idle workers, after the commit, that the table has work. They also poll."""

    def listen(self, wake: Callable[[str], None], stopping: Callable[[], bool]) -> None:
        """Call `wake` with each hint's table until `stopping`. Returns at once if none come."""
        return

    def settings_problems(self) -> list[tuple[str, str, str]]:
        """(id, problem, fix) for each entry of `DATABASES` that works against the library."""
        return []
