"""Transactions and plain statements on one connection. Each vendor's module fills in the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from uuid import UUID

from django.db import Error, transaction

from django_actors.conf import settings
from django_actors.db.aborts import Aborts, Guard
from django_actors.db.fields import read_time, stored_time
from django_actors.db.rows import ACTOR, INSTANCE, MESSAGE
from django_actors.db.tries import Tries
from django_actors.identifiers import Address

if TYPE_CHECKING:
    from django_actors.db.buffer import Buffer

T = TypeVar("T")
Statement = tuple[str, Sequence[Any]]
Columns = Mapping[str, Any]
Rows = Sequence[tuple[Any, ...]]

_PLAIN = str, int, bool

ITS_MESSAGES = "m.actor_type = i.actor_type AND m.actor_id = i.actor_id"


class SQL:
    """The value of a column in an UPDATE, as an expression."""

    def __init__(self, text: str, *params: Any) -> None:
        self.text = text
        self.params = params


class Hot(str):
    """A statement that is sent often, and whose one plan suits all values. It may be prepared."""

    __slots__ = ()


class Contention(NamedTuple):
    """An actor that a connection took while others wanted it."""

    address: Address
    since: float
    #: Django's `run_on_commit` of that time, which tells the transaction from later ones.
    callbacks: object


def adapt(value: Any) -> Any:
    if isinstance(value, datetime):
        return stored_time(value)
    return value.hex if isinstance(value, UUID) else value


def as_uuid(stored: UUID | str) -> UUID:
    return stored if isinstance(stored, UUID) else UUID(stored)


def id_list(ids: Sequence[int]) -> str:
    """Integers go into the SQL text itself, which has no limit on parameters and is faster."""
    return ", ".join(map(str, map(int, ids)))


def by_id_cases(numbers: Mapping[int, int]) -> SQL:
    """A number for each row of an UPDATE."""
    return SQL(f"CASE id {' '.join(f'WHEN {id_:d} THEN {n:d}' for id_, n in numbers.items())} END")


@lru_cache(maxsize=256)
def insert_sql(table: str, names: tuple[str, ...]) -> str:
    values = ", ".join(["%s"] * len(names))
    return Hot(f"INSERT INTO {table} ({', '.join(names)}) VALUES ({values})")


@cache
def _id_by(table: str, names: tuple[str, ...]) -> str:
    return f"SELECT id FROM {table} WHERE {' AND '.join(f'{name} = %s' for name in names)}"


class Database(ABC):
    NOW: str
    FOR_UPDATE = "FOR UPDATE"
    SKIP_LOCKED = "FOR UPDATE SKIP LOCKED"
    BY_PRIMARY_KEY = ""
    READY_MAIL = MESSAGE
    #: Whether anyone stands in line for the instance `i`.
    AWAITED = "0"
    #: Whether the instance `i` has mail. With ORDER BY, no statistics can make a scan of the whole
    #: table look cheaper than the index.
    ANY_MAIL = (
        f"(SELECT m.id FROM {MESSAGE} m WHERE {ITS_MESSAGES} AND m.position >= 0 "
        "ORDER BY m.position, m.id LIMIT 1) IS NOT NULL"
    )
    #: Whether commits wait for a standby, where they can. If so, `await_standby` does too.
    HAS_STANDBY = ""
    BYTE_LENGTH = "octet_length"
    #: Whether a subquery finds its range of an index by the columns of each outer row.
    seeks_by_outer_row = True
    one_writer = False
    savepoints_release_locks = False
    #: Whether the server runs further statements once it has undone a transaction.
    goes_on_after_abort = True
    longest_pause = 0.01
    #: In one statement. MariaDB turns a list of a thousand into a join, which may scan the table.
    most_ids = 500

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.alias: str = connection.alias
        #: Set on a worker's connections: the server ends a transaction left idle this long.
        self.idle_limit: float | None = None
        #: How long `tries` go on, if not for `CALL_TIMEOUT`. A worker's loops do their own waiting.
        self.patience: float | None = None
        self.contention: Contention | None = None
        #: Set inside `bulk()`.
        self.buffer: Buffer | None = None
        self.aborts = Aborts(self)
        self._vouched = self._in_own_transaction = False

    # Statements

    def rows(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.fetchall()  # type: ignore[no-any-return]

    def execute(self, sql: str, params: Sequence[Any] = ()) -> int:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.rowcount  # type: ignore[no-any-return]

    @property
    def sends_together(self) -> bool:
        return False

    def together(self, *statements: Statement) -> list[Rows]:
        """Run them in order, in one round trip where the driver can, and give each one's rows."""
        results = []
        with self.connection.cursor() as cursor:
            for sql, params in statements:
                cursor.execute(sql, params)
                results.append(cursor.fetchall() if cursor.description else ())
        return results

    def end_with(self, *statements: Statement) -> None:
        """Run a transaction's last statements, which may take its COMMIT with them."""
        self.together(*statements)

    def end_with_message(self, first: Sequence[Statement], columns: Columns) -> bool:
        """The same, with a new message last. If it is a duplicate: False, and roll back."""
        self.together(*first)
        return self.insert(MESSAGE, columns, unique=True) is not None

    def insert_with_new_key(self, columns: Columns, mention: str) -> bool:
        """Store a keyed message in one round trip, where that can be done safely.

        False, with nothing stored, if it cannot, if the key has a message, or if the actor's
        remembered keys hold the text `mention`.
        """
        return False

    def insert(self, table: str, columns: Columns, *, unique: bool = False) -> int | None:
        """Insert a row and give its id. With `unique`, a duplicate gives None and does no harm."""
        return self._insert(*self.inserting(table, columns), unique)

    def inserting(self, table: str, columns: Columns) -> Statement:
        given = {name: value for name, value in columns.items() if value is not None}
        params = [value if type(value) in _PLAIN else adapt(value) for value in given.values()]
        return insert_sql(table, tuple(given)), params

    def _insert(self, sql: str, params: Sequence[Any], unique: bool) -> int | None:
        with self.connection.cursor() as cursor:
            cursor.execute(f"{sql} ON CONFLICT DO NOTHING" if unique else sql, params)
            return cursor.lastrowid if cursor.rowcount else None

    def insert_many(self, table: str, rows: Sequence[Columns]) -> None:
        """In this order. Their values must be adapted, and one that a row lacks is NULL."""
        if names := tuple({name: None for row in rows for name in row}):
            with self.connection.cursor() as cursor:
                cursor.executemany(*self._inserting_many(table, names, rows))

    def _inserting_many(
        self, table: str, names: tuple[str, ...], rows: Sequence[Columns]
    ) -> Statement:
        return insert_sql(table, names), [[*map(row.get, names)] for row in rows]

    def update(
        self, table: str, ids: Sequence[int], columns: Columns, where: Statement | None = None
    ) -> int:
        parts = self._in_parts(ids)
        return sum(self.execute(*self.updating(table, part, columns, where)) for part in parts)

    def updating(
        self, table: str, ids: Sequence[int], columns: Columns, where: Statement | None = None
    ) -> Statement:
        assignments, params = [], list[Any]()
        for name, value in columns.items():
            if value is None:
                assignments.append(f"{name} = NULL")
            elif isinstance(value, SQL):
                assignments.append(f"{name} = {value.text}")
                params += value.params
            else:
                assignments.append(f"{name} = %s")
                params.append(adapt(value))
        rows, more = self._by_id(ids, where)
        sql = f"UPDATE {table}{self.BY_PRIMARY_KEY} SET {', '.join(assignments)} WHERE {rows}"
        return sql, [*params, *more]

    def lock(
        self, table: str, ids: Sequence[int], columns: str, where: Statement, *, wait: bool = True
    ) -> Rows:
        """Lock those of these rows that match, lowest id first, and wait for no other row."""
        found: list[tuple[Any, ...]] = []
        lock = self.FOR_UPDATE if wait else self.SKIP_LOCKED
        for part in self._in_parts(sorted(ids)):
            rows, params = self._by_id(part, where)
            source = f"{table}{self.BY_PRIMARY_KEY} WHERE {rows}"
            found += self.rows(f"SELECT {columns} FROM {source} ORDER BY id {lock}", params)
        return found

    def _in_parts(self, ids: Sequence[int]) -> list[Sequence[int]]:
        return [ids[start : start + self.most_ids] for start in range(0, len(ids), self.most_ids)]

    def _by_id(self, ids: Sequence[int], where: Statement | None) -> Statement:
        # One id is a parameter, so that the text repeats, and a driver parses it only once.
        sql, params = ("id = %s", ids) if len(ids) == 1 else self.among(ids)
        return (f"{sql} AND {where[0]}", [*params, *where[1]]) if where else (sql, params)

    def among(self, ids: Sequence[int]) -> Statement:
        """A condition that is met through the primary key."""
        return f"id IN ({id_list(ids)})", ()

    def listed(self, ids: Sequence[int]) -> Any:
        """The same, for a `pk__in`."""
        return ids

    @property
    def locks_are_local(self) -> bool:
        """Whether other nodes take writes too, and see none of this node's locks."""
        return False

    def publish_locks(self, table: str, ids: Sequence[int]) -> None:  # noqa: B027
        """For rows that are locked and may not be changed: keep other nodes' writers off too."""

    def delete(self, table: str, ids: Sequence[int]) -> int:
        """Unlike `QuerySet.delete`, never loads the rows for a project's catch-all receivers."""
        return self.execute(*self._deleting(table, ids)) if ids else 0

    def _deleting(self, table: str, ids: Sequence[int]) -> Statement:
        rows, params = self.among(ids)
        return f"DELETE FROM {table} WHERE {rows}", params

    def now(self) -> datetime:
        """The database's own clock."""
        return read_time(self.rows(f"SELECT {self.NOW}")[0][0])

    def ready_after(self, rank: int, actor_type: str, actor_id: str) -> Statement:
        """The ready messages that sort after these values, in a form that uses their index."""
        later = "ready IS NOT NULL AND (ready, actor_type, actor_id) > (%s, %s, %s)"
        return f"{MESSAGE} WHERE {later}", [rank, actor_type, actor_id]

    def id_by(self, table: str, key: Columns) -> Statement:
        """Selects the id of the row with these values, which are a unique index's, in its order."""
        return _id_by(table, tuple(key)), [*key.values()]

    def close_cursor(self, cursor: Any) -> None:
        """Close a named cursor of the driver's, whatever has become of it on the server."""
        cursor.close()

    def one_of(self, texts: Sequence[str]) -> Statement:
        """Follows a column, and matches any of thousands."""
        return f"IN ({', '.join(['%s'] * len(texts))})", texts

    def by_index(self, table: str, index: str) -> str:
        """The table, for a planner that must be told which index to read."""
        return table

    def first_rows(self, count: int) -> str:
        """A LIMIT that is met by reading an index in order, whatever the statistics say."""
        return f"LIMIT {count:d}"

    # Actors

    def message_with(self, address: Address, key: str) -> Statement:
        actor_type, actor_id = address
        columns = {"idempotency_key": key, "actor_type": actor_type, "actor_id": actor_id}
        return self.id_by(MESSAGE, columns)

    def instance_if(self, condition: str) -> str:
        """Selects an actor's instance `i`, and locks nothing unless it meets the condition."""
        return f"{ACTOR} AND {condition}"

    def in_line(
        self, address: Address, seconds: float, *then: Statement
    ) -> AbstractContextManager[list[Rows]]:
        """Be first in the actor's line, and give the rows of `then`. Raises `Busy` if too late."""
        return nullcontext(self.together(*then))

    def is_awaited(self, address: Address) -> bool:
        named = "(SELECT %s AS actor_type, %s AS actor_id) i"
        return bool(self.rows(f"SELECT {self.AWAITED} FROM {named}", address)[0][0])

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
        return bool(
            connection.in_atomic_block
            or not connection.settings_dict["AUTOCOMMIT"]
            or (not connection.autocommit and connection.connection is not None)
        )

    @property
    def is_private(self) -> bool:
        """Whether no other connection may be able to see this database."""
        return False

    @contextmanager
    def transaction(self, wait: float | None = None, *first: Statement) -> Iterator[list[Rows]]:
        """A transaction that will write, or a savepoint in the caller's.

        `wait` bounds the wait for a lock on the whole database, where there is one. The `first`
        statements share a round trip with its start, and it gives their rows.
        """
        outermost, in_block = not self.in_transaction, self.connection.in_atomic_block
        atomic, guard = self._atomic(wait), Guard(self, in_callers=not outermost)
        # The callbacks of a commit are no part of the transaction. A savepoint's clean-up is.
        outer, inner = (atomic, guard) if outermost else (guard, atomic)
        self._vouched &= not outermost
        try:
            with outer, inner, self._owning() if outermost else nullcontext():
                opening = self._opening() if outermost and (first or self.idle_limit) else []
                yield self.together(*opening, *first)[len(opening) :] if opening or first else []
                vouch_again = outermost and self._vouched and self.connection.needs_rollback
        finally:
            # With autocommit off, Django stays in a block whose savepoint it could not make.
            self.connection.in_atomic_block = in_block
        if vouch_again:
            self.vouch()

    @contextmanager
    def _owning(self) -> Iterator[None]:
        """It ends before the commit's callbacks, which may begin transactions of the project's."""
        self._in_own_transaction = True
        try:
            yield
        finally:
            self._in_own_transaction = False

    def vouch(self) -> None:
        """Call it before telling anyone that a row which was only read is stored.

        The row may be visible here, and not yet where a failover would look for it. This waits
        until it is or, in a transaction, has the commit wait.
        """
        # A transaction that rolls back waits for nothing, so `transaction` then asks again.
        self._vouched = True
        can_ask = self.HAS_STANDBY and not self.connection.needs_rollback
        if can_ask and self.rows(f"SELECT {self.HAS_STANDBY}")[0][0]:
            self.await_standby()

    def await_standby(self) -> None:
        raise NotImplementedError

    def _atomic(self, wait: float | None) -> AbstractContextManager[None]:
        return transaction.atomic(using=self.alias)

    def _opening(self) -> list[Statement]:
        """What a transaction of our own sends first."""
        return []

    def without_waiting_for_disk(self) -> list[Statement]:
        """The start of a transaction that a crash of the server may undo without harm."""
        return []

    def limit_transaction(self, seconds: float) -> None:  # noqa: B027
        """Give the open transaction another `idle_limit`."""

    def roll_back(self) -> None:
        """Have the innermost `transaction` roll back when it ends."""
        self.connection.set_rollback(True)

    def writing(self, wait: float) -> AbstractContextManager[None]:
        """The same bound, for a write that needs no transaction of its own."""
        return nullcontext()

    def tries(self, seconds: float | None = None) -> Tries:
        return Tries(self, (self.patience or settings.CALL_TIMEOUT) if seconds is None else seconds)

    def retrying(self, work: Callable[[], T]) -> T:
        return self.tries().run(work)

    def recover(self, error: BaseException) -> bool:
        """Make ready to try again, if the error is passing. The transaction must be our own."""
        if not self.is_transient(error):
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

    def has_undone_transaction(self, error: BaseException) -> bool:
        """Whether this error, just raised, took more than its own statement with it."""
        return True

    def require_unbroken(self, who: str = "The block") -> None:
        if self.aborts.cause:
            raise self.aborts.cause
        if self.is_broken():
            raise transaction.TransactionManagementError(
                f"{who} caught a database error and went on, which leaves it unable to commit. "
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
