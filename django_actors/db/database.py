"""Actors' locks and transactions on one connection. Each vendor's module fills in the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from django.db import Error, transaction

from django_actors.conf import settings
from django_actors.db.aborts import Aborts, Guard
from django_actors.db.retry import Retrier
from django_actors.db.statements import Rows, Statement, Statements
from django_actors.db.tables import ACTOR, INSTANCE, MESSAGE
from django_actors.identifiers import Address

if TYPE_CHECKING:
    from django_actors.db.buffer import Buffer

T = TypeVar("T")
ITS_MESSAGES = "m.actor_type = i.actor_type AND m.actor_id = i.actor_id"


class Contention(NamedTuple):
    """An actor that a connection took while others wanted it."""

    address: Address
    since: float
    #: Django's `run_on_commit` of that time, which tells the transaction from later ones.
    callbacks: object


class Database(Statements, ABC):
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
    has_single_writer = False
    savepoints_release_locks = False
    #: Whether the server runs further statements once it has undone a transaction.
    goes_on_after_abort = True
    longest_pause = 0.01

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        #: Set on a worker's connections: the server ends a transaction left idle this long.
        self.idle_limit: float | None = None
        #: How long a retrier keeps trying, if not for `CALL_TIMEOUT`.
        self.patience: float | None = None
        self.contention: Contention | None = None
        #: Set inside `bulk()`.
        self.buffer: Buffer | None = None
        self.aborts = Aborts(self)
        self._vouched = self._in_own_transaction = False

    # Actors

    def ready_after(self, rank: int, actor_type: str, actor_id: str) -> Statement:
        """The ready messages that sort after these values, in a form that uses their index."""
        later = "ready IS NOT NULL AND (ready, actor_type, actor_id) > (%s, %s, %s)"
        return f"{MESSAGE} WHERE {later}", [rank, actor_type, actor_id]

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
    def transaction(
        self, wait: float | None = None, *first: Statement, can_retry: bool = True
    ) -> Iterator[list[Rows]]:
        """A transaction that will write, or a savepoint in the caller's.

        `wait` bounds the wait for a lock on the whole database, where there is one. The `first`
        statements share a round trip with its start, and it gives their rows. `can_retry` is false
        around a block of the project's, which then uses no prepared statement.
        """
        outermost, in_block = not self.in_transaction, self.connection.in_atomic_block
        atomic, guard = self._atomic(wait), Guard(self, in_callers=not outermost)
        # The callbacks of a commit are no part of the transaction. A savepoint's clean-up is.
        outer, inner = (atomic, guard) if outermost else (guard, atomic)
        self._vouched &= not outermost
        try:
            with outer, inner, self._owning() if outermost and can_retry else nullcontext():
                opening = self._opening() if outermost and (first or self.idle_limit) else []
                yield self.together(*opening, *first)[len(opening) :] if opening or first else []
                vouch_again = outermost and self._vouched and self.connection.needs_rollback
        finally:
            # With autocommit off, Django stays in a block whose savepoint it could not make.
            self.connection.in_atomic_block = in_block
        if vouch_again:
            self.wait_for_replica()
        self._confirm_commit()

    def _confirm_commit(self) -> None:
        """Wait for the standby again, if a commit's own wait for it has been cancelled."""

    @contextmanager
    def _owning(self) -> Iterator[None]:
        """It ends before the commit's callbacks, which may begin transactions of the project's."""
        self._in_own_transaction = True
        try:
            yield
        finally:
            self._in_own_transaction = False

    def wait_for_replica(self) -> None:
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

    def limit_transaction(self, seconds: float) -> None:
        """Give the open transaction another `idle_limit`."""

    def roll_back(self) -> None:
        """Have the innermost `transaction` roll back when it ends."""
        self.connection.set_rollback(True)

    def writing(self, wait: float) -> AbstractContextManager[None]:
        """The same bound, for a write that needs no transaction of its own."""
        return nullcontext()

    def retrier(self, seconds: float | None = None) -> Retrier:
        return Retrier(
            self, (self.patience or settings.CALL_TIMEOUT) if seconds is None else seconds
        )

    def retrying(self, work: Callable[[], T]) -> T:
        return self.retrier().run(work)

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

    def yield_write_lock(self) -> None:
        """Called between the transactions of a long job, to let others in."""

    def notify(self, table: str) -> None:
        """Tell idle workers, after the commit, that the table has work. They also poll."""

    def listen(self, wake: Callable[[str], None], stopping: Callable[[], bool]) -> None:
        """Call `wake` with each hint's table until `stopping`. Returns at once if none come."""
        return

    def settings_problems(self) -> list[tuple[str, str, str]]:
        """(id, problem, fix) for each entry of `DATABASES` that works against the library."""
        return []
