"""SQLite locks no rows. It has one writer at a time, and that lock stands in for all of ours."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from django.db import InterfaceError, OperationalError, transaction

from django_actors.db.database import Database
from django_actors.db.tables import INSTANCE
from django_actors.exceptions import ActorBusy

# SQLite's own waiting backs off to a tenth of a second, and would miss a worker's short gaps.
_ONE_WAIT = 0.002
_WORK_BETWEEN_GAPS = 0.03
_GAP = 0.003


class SQLite(Database):
    NOW = "strftime('%%Y-%%m-%%d %%H:%%M:%%f', 'now')"
    FOR_UPDATE = SKIP_LOCKED = ""
    BYTE_LENGTH = "length"
    has_single_writer = True
    longest_pause = 0.002
    _last_gap = 0.0

    @property
    def is_private(self) -> bool:
        return bool(self.connection.is_in_memory_db())

    @contextmanager
    def _atomic(self, wait: float | None) -> Iterator[None]:
        with ExitStack() as stack:
            with self._waiting(wait):
                stack.enter_context(transaction.atomic(using=self.alias))
                self._take_write_lock()
            yield

    @contextmanager
    def writing(self, wait: float) -> Iterator[None]:
        with self._waiting(wait):
            if self.in_transaction:
                self._take_write_lock()
            yield

    def _take_write_lock(self) -> None:
        # A transaction that reads first cannot wait for the write lock later: it fails at once.
        # This is BEGIN IMMEDIATE, in a form that also works inside the caller's transaction.
        with self.connection.wrap_database_errors:
            self.connection.connection.execute(f"DELETE FROM {INSTANCE} WHERE 0")

    @contextmanager
    def _waiting(self, wait: float | None) -> Iterator[None]:
        self.connection.ensure_connection()
        raw = self.connection.connection
        callers = self.in_transaction
        [usual] = raw.execute("PRAGMA busy_timeout").fetchone()
        if wait is not None:
            # The caller's transaction gets one try: if it has read, the writer is waiting for it.
            milliseconds = 1000 * min(wait, 86400 if callers else _ONE_WAIT)
            raw.execute(f"PRAGMA busy_timeout = {milliseconds:.0f}")
        try:
            yield
        except OperationalError as error:
            if callers and self.is_lock_failure(error):
                raise ActorBusy(
                    "Another connection holds SQLite's write lock. Nothing was stored. To let "
                    'transactions wait for it, set OPTIONS["transaction_mode"] to "IMMEDIATE".'
                ) from error
            raise
        finally:
            if raw is self.connection.connection:
                raw.execute(f"PRAGMA busy_timeout = {usual}")

    def is_lock_failure(self, error: BaseException) -> bool:
        code = getattr(error.__cause__, "sqlite_errorcode", 0)
        return code & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)

    def is_lost_connection(self, error: BaseException) -> bool:
        return isinstance(error, InterfaceError)

    def has_undone_transaction(self, error: BaseException) -> bool:
        """A full disk can, and so does a conflict under OR ROLLBACK."""
        connection = self.connection
        if connection.closed_in_transaction or not connection.in_atomic_block:
            return False
        return not connection.connection.in_transaction

    def yield_write_lock(self) -> None:
        """Leave other processes a gap in which to take the write lock."""
        if time.monotonic() - self._last_gap > _WORK_BETWEEN_GAPS:
            time.sleep(_GAP)
            self._last_gap = time.monotonic()

    def settings_problems(self) -> list[tuple[str, str, str]]:
        mode = self.connection.settings_dict["OPTIONS"].get("transaction_mode") or ""
        if mode.upper() in ("IMMEDIATE", "EXCLUSIVE") or self.connection.is_in_memory_db():
            return []
        problem = "starts deferred transactions, which can fail at once beside a busy worker"
        options = '{"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL"}'
        return [("W001", problem, f"Set its OPTIONS to {options}.")]
