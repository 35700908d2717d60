"""`Database`: transactions, error handling and notifications on one Django connection.

`django_actors.db.database()` returns an instance of a subclass for PostgreSQL, MySQL or SQLite. The
methods here are the defaults, and some do nothing because only one database needs them.

The "caller's transaction" is a transaction that the project had open when it called the library.
The library cannot retry that transaction. It can retry its "own", which it began itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from django.db import Error, transaction

from django_actors.conf import settings
from django_actors.db.aborts import AbortGuard, AbortTracker
from django_actors.db.retry import Retrier
from django_actors.db.statements import Rows, Statement, Statements

if TYPE_CHECKING:
    from django_actors.db.buffer import Buffer

T = TypeVar("T")
#: What a system check reports about a database: the check's id (such as "E004"), the problem in
#: words that continue "The database 'default' ...", and the fix.
CheckProblem = tuple[str, str, str]


class Database(Statements, ABC):
    """One thread's connection to a database with the library's tables.

    The methods that build and run single statements are inherited from `Statements`.
    """

    #: An SQL condition that is true if commits wait for a synchronous standby. It is empty if the
    #: database has no way to wait, and `await_standby` must then not be called.
    HAS_STANDBY = ""
    #: Whether a correlated subquery can seek to a range of an index by the outer row's columns.
    seeks_by_outer_row = True
    #: Whether a writer locks the whole database, and not single rows.
    has_single_writer = False
    #: Whether a rollback to a savepoint releases the row locks that were taken after it.
    savepoints_release_locks = False
    #: Whether the server accepts further statements after it has rolled a transaction back.
    goes_on_after_abort = True
    #: The longest pause between two attempts to get a lock, in seconds.
    longest_retry_pause = 0.01

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        #: The seconds after which the server ends an idle transaction. It is set on a worker's
        #: connections, so that a frozen worker does not keep its locks.
        self.idle_timeout: float | None = None
        #: The seconds for which `retrier()` retries by default. None means `CALL_TIMEOUT`.
        self.retry_timeout: float | None = None
        #: The rows that wait to be inserted, inside `bulk()` or a worker's turns.
        self.buffer: Buffer | None = None
        self.aborts = AbortTracker(self)
        self._replica_wait_requested = self._in_retryable_transaction = False

    # Transactions

    @property
    def in_transaction(self) -> bool:
        """Whether a transaction is open, by `atomic()` or because autocommit is off."""
        connection = self.connection
        return bool(
            connection.in_atomic_block
            or not connection.settings_dict["AUTOCOMMIT"]
            or (not connection.autocommit and connection.connection is not None)
        )

    @property
    def is_in_memory(self) -> bool:
        """Whether this is an in-memory SQLite database, which other connections may not see."""
        return False

    @contextmanager
    def transaction(
        self, wait: float | None = None, *first: Statement, can_retry: bool = True
    ) -> Iterator[list[Rows]]:
        """Open a transaction that will write, or a savepoint if a transaction is open already.

        `wait` is the most seconds to wait for SQLite's write lock. The `first` statements are sent
        in the same round trip as BEGIN where possible, and the `with` block receives the rows of
        each. Pass `can_retry=False` if the block cannot be run again. It then uses no prepared
        statements, because a prepared statement can fail in ways that only a retry mends.
        """
        outermost, was_in_atomic_block = not self.in_transaction, self.connection.in_atomic_block
        atomic, guard = self._atomic(wait), AbortGuard(self, in_callers_transaction=not outermost)
        # Around a transaction, the guard must end before the COMMIT and its callbacks. Around a
        # savepoint it ends last, so that it sees the statement that releases the savepoint.
        outer, inner = (atomic, guard) if outermost else (guard, atomic)
        was_retryable = self._in_retryable_transaction
        if outermost:
            self._replica_wait_requested = False
        try:
            with outer, inner:
                # This is undone before the `on_commit` callbacks run, since they may begin
                # transactions of the project's, which cannot be retried.
                self._in_retryable_transaction = can_retry if outermost else was_retryable
                try:
                    opening = self._opening_statements(first) if outermost else []
                    results = self.execute_together(*opening, *first) if opening or first else []
                    yield results[len(opening) :]
                finally:
                    self._in_retryable_transaction = was_retryable
                # The commit was to wait for the standby, but a rollback waits for nothing.
                must_wait_again = (
                    outermost and self._replica_wait_requested and self.connection.needs_rollback
                )
        finally:
            # With autocommit off, Django leaves this flag set if it could not make its savepoint.
            self.connection.in_atomic_block = was_in_atomic_block
        if must_wait_again:
            self.wait_for_replica()
        self._repeat_cancelled_standby_wait()

    def _repeat_cancelled_standby_wait(self) -> None:
        """Wait for the standby, if the last commit's own wait for the standby was cancelled."""

    def wait_for_replica(self) -> None:
        """Wait until everything that this connection has read is on the synchronous standby.

        Call this before reporting that a row is stored, if the row was only read and not written.
        Another connection's commit can be visible before it is replicated, and a failover would
        then lose the row. Inside a transaction, the waiting happens at the commit.
        """
        self._replica_wait_requested = True
        can_ask = self.HAS_STANDBY and not self.connection.needs_rollback
        if can_ask and self.rows(f"SELECT {self.HAS_STANDBY}")[0][0]:
            self.await_standby()

    def await_standby(self) -> None:
        """Do the waiting for `wait_for_replica`. Call this only if `HAS_STANDBY` is true."""
        raise NotImplementedError

    def _atomic(self, wait: float | None) -> AbstractContextManager[None]:
        """Return Django's `atomic()`, or a subclass's own way to enter and leave it."""
        return transaction.atomic(using=self.alias)

    def _opening_statements(self, first: Sequence[Statement]) -> list[Statement]:
        """Return the statements that precede `first` in one of the library's own transactions."""
        return []

    def without_waiting_for_disk(self) -> list[Statement]:
        """Return `first` statements for `transaction` that make its commit skip the disk flush.

        Use them only for a transaction that a crash of the server may undo without harm.
        """
        return []

    def without_table_scans(self) -> list[Statement]:
        """Return `first` statements for `transaction` that make its queries read by index.

        A prepared statement keeps its plan. So a scan that was chosen for a nearly empty table
        would go on after a burst of new rows. Use this only where no code of the project's runs.
        """
        return []

    def set_idle_timeout(self, seconds: float) -> None:
        """Replace `idle_timeout` for the open transaction."""

    def roll_back(self) -> None:
        """Have the innermost `transaction` roll back when it ends."""
        self.connection.set_rollback(True)

    def forget_transaction(self) -> None:
        """Drop the state of a `transaction` or `bulk()` block that was entered and never left."""
        self.buffer, self.aborts, self._in_retryable_transaction = None, AbortTracker(self), False

    def single_write(self, wait: float) -> AbstractContextManager[None]:
        """Return a context manager to use in place of `transaction` around a single write.

        The write needs no BEGIN or savepoint. But SQLite must still get its write lock within
        `wait` seconds, and MySQL must still notice if the caller's transaction is rolled back.
        """
        return nullcontext()

    def retrier(self, seconds: float | None = None) -> Retrier:
        """Return a `Retrier` that gives up after these seconds, or after the default time-out."""
        return Retrier(
            self, (self.retry_timeout or settings.CALL_TIMEOUT) if seconds is None else seconds
        )

    def retrying(self, work: Callable[[], T]) -> T:
        """Return the result of `work`, which is called again after each transient error."""
        return self.retrier().run(work)

    def recover(self, error: BaseException) -> bool:
        """Return whether work can be retried after this error, and close a broken connection.

        Do not call this in the caller's transaction, which cannot be retried.
        """
        if not self.is_transient(error):
            return False
        if self.is_lost_connection(error):
            with suppress(Error):
                self.connection.close()
        return True

    def is_transient(self, error: BaseException) -> bool:
        """Whether the same work might succeed if it were tried again."""
        return isinstance(error, Error) and (
            self.is_lock_failure(error) or self.is_lost_connection(error)
        )

    @abstractmethod
    def is_lock_failure(self, error: BaseException) -> bool:
        """Whether the error is a deadlock, or a wait for a lock that timed out."""

    @abstractmethod
    def is_lost_connection(self, error: BaseException) -> bool:
        """Whether the error says that the connection broke, or could not be made."""

    def has_undone_transaction(self, error: BaseException) -> bool:
        """Whether the error just raised has ended the transaction, and not only its statement."""
        return True

    def require_unbroken(self, who: str = "The block") -> None:
        """Raise if the open transaction can no longer commit. `who` begins the error's text."""
        if self.aborts.cause:
            raise self.aborts.cause
        if self.is_broken():
            raise transaction.TransactionManagementError(
                f"{who} caught a database error and went on, which leaves it unable to commit. "
                "Put the statement that may fail in its own transaction.atomic() block."
            )

    def is_broken(self) -> bool:
        """Whether an error has left the open transaction unable to commit."""
        return bool(self.connection.needs_rollback)

    # Workers and system checks

    def yield_write_lock(self) -> None:
        """Let other writers in, on SQLite. Call this between the transactions of a long job."""

    def notify(self, table: str) -> None:
        """Tell idle workers, after the commit, that the table has new work.

        Only PostgreSQL can notify. A notification may be lost or skipped, since workers also poll.
        """

    def listen(self, wake: Callable[[str], None], stopping: Callable[[], bool]) -> None:
        """Call `wake` with the table's name for each notification, until `stopping()` is true.

        Return at once if this connection cannot receive notifications.
        """
        return

    def settings_problems(self) -> list[CheckProblem]:
        """Return the problems in this connection's entry in `DATABASES`. No query is run."""
        return []
