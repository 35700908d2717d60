"""The `Database` for SQLite.

SQLite has no row locks. It allows one writer at a time, so each of the library's transactions
begins by taking that write lock, which does the job of every row lock.
"""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from django.db import InterfaceError, OperationalError, transaction

from django_actors.db.database import CheckProblem, Database
from django_actors.db.tables import INSTANCE
from django_actors.exceptions import ActorBusy

#: The seconds that one attempt waits for the write lock. SQLite's own waiting backs off to a tenth
#: of a second between checks, and would miss the short gaps that a busy worker leaves. So the wait
#: is short, and the `Retrier` repeats it.
_WAIT_PER_ATTEMPT = 0.002
#: After this many seconds of work, a long job leaves the write lock free for `_GAP` seconds.
_WORK_BETWEEN_GAPS = 0.03
_GAP = 0.003


class SQLite(Database):
    NOW = "strftime('%%Y-%%m-%%d %%H:%%M:%%f', 'now')"
    FOR_UPDATE = SKIP_LOCKED = ""
    has_single_writer = True
    longest_retry_pause = 0.002
    _last_gap = 0.0

    @property
    def is_in_memory(self) -> bool:
        return bool(self.connection.is_in_memory_db())

    @contextmanager
    def _atomic(self, wait: float | None) -> Iterator[None]:
        with ExitStack() as stack:
            with self._with_busy_timeout(wait):
                stack.enter_context(transaction.atomic(using=self.alias))
                self._take_write_lock()
            yield

    @contextmanager
    def single_write(self, wait: float) -> Iterator[None]:
        with self._with_busy_timeout(wait):
            if self.in_transaction:
                self._take_write_lock()
            yield

    def _take_write_lock(self) -> None:
        """Take the write lock, with a DELETE that matches no row.

        A transaction that has read cannot wait for the write lock later: it fails at once. BEGIN
        IMMEDIATE would also avoid that, but cannot be used inside the caller's transaction.
        """
        with self.connection.wrap_database_errors:
            self.connection.connection.execute(f"DELETE FROM {INSTANCE} WHERE 0")

    @contextmanager
    def _with_busy_timeout(self, wait: float | None) -> Iterator[None]:
        """Limit how long the block waits for the write lock. None keeps the connection's limit."""
        self.connection.ensure_connection()
        driver = self.connection.connection
        in_callers_transaction = self.in_transaction
        [usual_timeout] = driver.execute("PRAGMA busy_timeout").fetchone()
        if wait is not None:
            # The caller's transaction gets a single attempt, of up to a day. If that transaction
            # has read, the lock's holder may be waiting for it to end, so a retry cannot help.
            milliseconds = 1000 * min(wait, 86400 if in_callers_transaction else _WAIT_PER_ATTEMPT)
            driver.execute(f"PRAGMA busy_timeout = {milliseconds:.0f}")
        try:
            yield
        except OperationalError as error:
            if in_callers_transaction and self.is_lock_failure(error):
                raise ActorBusy(
                    "Another connection holds SQLite's write lock. Nothing was stored. To let "
                    'transactions wait for it, set OPTIONS["transaction_mode"] to "IMMEDIATE".'
                ) from error
            raise
        finally:
            if driver is self.connection.connection:
                driver.execute(f"PRAGMA busy_timeout = {usual_timeout}")

    def byte_length(self, column: str) -> str:
        # The length of text is in characters, and counting those takes three times as long.
        return f"length(CAST({column} AS BLOB))"

    def is_lock_failure(self, error: BaseException) -> bool:
        code = getattr(error.__cause__, "sqlite_errorcode", 0)
        return code & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)

    def is_lost_connection(self, error: BaseException) -> bool:
        return isinstance(error, InterfaceError)

    def has_undone_transaction(self, error: BaseException) -> bool:
        """Ask the driver. A full disk can end a transaction, and so can `OR ROLLBACK`."""
        connection = self.connection
        if connection.closed_in_transaction or not connection.in_atomic_block:
            return False
        return not connection.connection.in_transaction

    def yield_write_lock(self) -> None:
        """Pause now and then, so that other processes can take the write lock."""
        if time.monotonic() - self._last_gap > _WORK_BETWEEN_GAPS:
            time.sleep(_GAP)
            self._last_gap = time.monotonic()

    def settings_problems(self) -> list[CheckProblem]:
        mode = self.connection.settings_dict["OPTIONS"].get("transaction_mode") or ""
        if mode.upper() in ("IMMEDIATE", "EXCLUSIVE") or self.connection.is_in_memory_db():
            return []
        problem = "starts deferred transactions, which can fail at once beside a busy worker"
        options = '{"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL"}'
        return [("W001", problem, f"Set its OPTIONS to {options}.")]
