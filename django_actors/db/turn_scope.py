"""Keeps what one turn does to the connection apart from the transaction around it."""

from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from django_actors.carried import Carried, restoring
from django_actors.db.execution_context import AfterCommit, ExecutionContext
from django_actors.db.savepoints import Savepoints


class _FirstUse:
    """Stands in for a wrapper's `connection` while a `TurnScope` has taken that attribute away.

    Every statement reaches the driver through it. An execute wrapper would miss COPY, callproc()
    and code that uses the driver directly.
    """

    def __get__(self, wrapper: Any, owner: type) -> Any:
        if wrapper is None or "actors_scope" not in vars(wrapper):
            raise AttributeError("connection")
        wrapper.actors_scope.open()
        return wrapper.connection


BaseDatabaseWrapper.connection = _FirstUse()


class TurnScope:
    """A savepoint that is only opened if the turn uses the connection, which most turns do not.

    It also drops the `on_commit` callbacks of a turn that fails, keeps those of a turn that
    succeeds from raising into the code that commits, and closes the cursors that a turn leaves.
    """

    def __init__(self, savepoints: Savepoints, carried: Carried) -> None:
        self.db, self.savepoints, self.carried = savepoints.db, savepoints, carried
        self.savepoint: str | None = None
        self._cursors: ExitStack | None = None
        self._had_errors = False

    def __enter__(self) -> None:
        connection = self.db.connection
        self.callbacks = len(connection.run_on_commit)
        self._earlier_errors, connection.errors_occurred = connection.errors_occurred, False
        self._driver = vars(connection).pop("connection")
        connection.actors_scope = self
        self._unwatch = replace_method(connection, "validate_no_broken_transaction", self._on_use)

    def _on_use(self) -> None:
        """A cursor that was made before the turn already has the driver, but still calls this."""
        self.open()
        self.db.connection.validate_no_broken_transaction()

    def open(self) -> None:
        connection = self.db.connection
        self._give_back()
        create_cursor = connection.create_cursor
        cursors = self._cursors = ExitStack()

        def tracked(name: str | None = None) -> Any:
            cursor = create_cursor(name)
            if name:
                # Left to the garbage collector, its CLOSE would fail in someone else's transaction.
                cursors.callback(connection.wrap_database_errors(self.db.close_cursor), cursor)
            return cursor

        cursors.callback(replace_method(connection, "create_cursor", tracked))
        if connection.in_atomic_block:
            self.savepoint = self.savepoints.make()

    def _give_back(self) -> None:
        attributes = vars(self.db.connection)
        if attributes.pop("actors_scope", None):
            attributes.setdefault("connection", self._driver)
            self._unwatch()

    def lost_transaction(self, error: BaseException) -> bool:
        """Whether it is a passing error of this connection's, and not of another database's."""
        return self._had_errors and self.db.is_transient(error)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        connection = self.db.connection
        self._give_back()
        self._had_errors = connection.errors_occurred
        try:
            if self._cursors:
                self._cursors.close()
            if not connection.in_atomic_block:
                return
            if error is None:
                self._keep()
            elif not (self.lost_transaction(error) or connection.closed_in_transaction):
                # After a deadlock or a lost connection there may be no savepoint to go back to.
                self._roll_back()
        finally:
            self._had_errors = connection.errors_occurred
            connection.errors_occurred |= self._earlier_errors

    def _keep(self) -> None:
        connection = self.db.connection
        if self.savepoint:
            self.savepoints.keep(self.savepoint)
        if added := connection.run_on_commit[self.callbacks :]:
            # They run in the turn's context, and not in that of whoever happens to commit.
            around = ExecutionContext.present()
            connection.run_on_commit[self.callbacks :] = [
                (savepoints, self._after_commit(around, callback), robust)
                for savepoints, callback, robust in added
            ]

    def _after_commit(
        self, around: ExecutionContext, callback: Callable[[], object]
    ) -> AfterCommit:
        def restored() -> None:
            with restoring(self.carried.values):
                callback()

        return callback if isinstance(callback, AfterCommit) else AfterCommit(around, restored)

    def _roll_back(self) -> None:
        connection = self.db.connection
        del connection.run_on_commit[self.callbacks :]
        connection.needs_rollback = False
        if self.savepoint:
            try:
                connection.savepoint_rollback(self.savepoint)
                connection.savepoint_commit(self.savepoint)
            except BaseException:
                connection.needs_rollback = True
                raise


def replace_method(
    connection: Any, method: str, replacement: Callable[..., Any]
) -> Callable[[], None]:
    """Gives the function that undoes it. A debugging tool may have replaced the method already."""
    attributes = vars(connection)
    before = attributes.get(method)
    attributes[method] = replacement

    def restore() -> None:
        attributes.pop(method, None)
        if before:
            attributes[method] = before

    return restore
