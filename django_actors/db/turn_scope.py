"""Lets one turn fail without harming the transaction that it runs in.

A turn is one run of an actor's operation. Several turns may share a transaction, which may also be
the calling project's. So a failed turn must undo its own writes and `on_commit` callbacks, and
nothing else. `mailbox/turn.py` runs each turn in a `TurnScope`.

Most turns run no query, so a turn's savepoint is created only when the turn first uses the
connection. To notice that moment, the scope removes the `connection` attribute, which holds the
driver's connection, from Django's connection object. The next read of the attribute reaches
`_ConnectionOnFirstUse`.

In a worker, the messages and deliveries that a turn enqueues need no connection either. They wait
in a `Buffer` of the turn's own, which joins the transaction's buffer if the turn succeeds. If the
turn does use the connection, all buffered rows are written first, so that its queries see them.

A worker may also run the turns of several actors in one transaction (`mailbox/sharing.py`). There a
turn that uses the connection is stopped with `NeedsOwnTransaction`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import TracebackType
from typing import Any

from django.db import DatabaseError, Error, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from django_actors.carried import Carried, restoring
from django_actors.db.buffer import Buffer
from django_actors.db.database import Database
from django_actors.db.execution_context import AfterCommit, ExecutionContext
from django_actors.db.statements import Statement

_SPARE_NAME = "django_actors_turn"


class NeedsOwnTransaction(BaseException):
    """Stops a turn that is about to run SQL in a transaction that other actors share.

    The turn is then run again, in a transaction of its own. This is not an `Exception`, so that the
    project's error handling does not take it for a failure.
    """


class Savepoints:
    """Creates and releases the savepoints of one transaction's turns, in few round trips.

    With `lazy`, on a connection that can send several statements at once, SAVEPOINT and RELEASE can
    travel with other statements. The code that commits must then send `release_statements()` first.

    `is_shared` says that the transaction has locked several actors, so that no turn may run the
    project's SQL in it.
    """

    def __init__(self, db: Database, *, lazy: bool = False, is_shared: bool = False) -> None:
        self.db, self.lazy, self.is_shared = db, lazy and db.can_execute_together, is_shared
        #: Whether the latest turn has run SQL or, if `is_shared`, has been stopped from doing so.
        #: `reminder_statements` does not count.
        self.turn_used_connection = False
        #: Whether any turn has asked for a savepoint.
        self.were_used = False
        #: The name of a savepoint that was created in advance, and that no write has followed.
        self._spare: str | None = None
        #: The oldest savepoint that is still to be released. Its release covers all later ones.
        self._outermost: str | None = None

    def spare_statements(self) -> list[Statement]:
        """Return statements that create a spare savepoint, for the first turn to use.

        Send them together with the statement that locks the actor. If anything is written before
        that turn begins, call `discard_spare`.
        """
        if not self.lazy:
            return []
        self._spare = self._outermost = _SPARE_NAME
        return [(f"SAVEPOINT {_SPARE_NAME}", ())]

    def discard_spare(self) -> None:
        """Forget the spare savepoint, because a rollback to it would undo more than one turn."""
        self._spare = None

    def create(self) -> str:
        """Return the name of a savepoint for a turn: the spare savepoint, or else a new one."""
        spare, self._spare, self.were_used = self._spare, None, True
        if spare:
            self._outermost = None
        return spare or self.db.connection.savepoint()

    def release(self, name: str) -> None:
        """Release the savepoint of a turn that succeeded: now or, if `lazy`, before the commit."""
        if self.lazy:
            self._outermost = self._outermost or name
        else:
            self.db.connection.savepoint_commit(name)

    def release_statements(self) -> list[Statement]:
        """Return the statements that release the remaining savepoints, to send before the commit.

        COMMIT alone would release them. But RELEASE fails if a turn has ended the transaction with
        SQL of its own, which would otherwise go unnoticed.
        """
        name = self._outermost
        if not name:
            return []
        return [(f"RELEASE SAVEPOINT {self.db.connection.ops.quote_name(name)}", ())]


class _ConnectionOnFirstUse:
    """A descriptor that opens the `TurnScope` when a turn first reads the driver's connection.

    Every new cursor is made from `connection`. An execute wrapper would not do, because it misses
    COPY, `callproc()` and code that uses the driver directly.
    """

    def __get__(self, wrapper: Any, owner: type) -> Any:
        if wrapper is None or "actors_scope" not in vars(wrapper):
            raise AttributeError("connection")
        wrapper.actors_scope.open()
        return wrapper.connection


# Python prefers an instance's attribute to this descriptor. So it has no effect on a connection
# unless a `TurnScope` has removed that connection's attribute.
BaseDatabaseWrapper.connection = _ConnectionOnFirstUse()


class TurnScope:
    """A context manager around one turn, with a savepoint if the turn uses the connection.

    If the turn fails, its writes and its `on_commit` callbacks are dropped. If it succeeds, its
    callbacks are wrapped so that they cannot raise into the code that commits. Either way, the
    server-side cursors that the turn left open are closed.
    """

    def __init__(self, savepoints: Savepoints, carried: Carried) -> None:
        self.db, self.savepoints, self.carried = savepoints.db, savepoints, carried
        self.savepoint: str | None = None
        self._cursors: ExitStack | None = None
        self._had_errors = False
        #: The transaction's buffer, with the rows of earlier turns. Only a worker has one.
        self._earlier_rows = None if self.db.buffer and self.db.buffer.is_bulk else self.db.buffer

    def __enter__(self) -> None:
        connection = self.db.connection
        self._earlier_callback_count = len(connection.run_on_commit)
        # Django's flag is cleared for the turn, so that it shows only the turn's own errors.
        self._earlier_errors, connection.errors_occurred = connection.errors_occurred, False
        self.savepoints.turn_used_connection = False
        self._watch_for_use()

    def _watch_for_use(self) -> None:
        """Have the next use of the connection call `open`, and buffer new rows until then."""
        connection = self.db.connection
        if self._earlier_rows:
            self.db.buffer = Buffer(self.db)
        self._driver = vars(connection).pop("connection")
        connection.actors_scope = self
        self._restore_validation = _replace_method(
            connection, "validate_no_broken_transaction", self._open_and_validate
        )

    def _open_and_validate(self) -> None:
        """Open the scope when the turn uses a cursor that was made before the turn.

        Such a cursor never reads the `connection` attribute. But it calls
        `validate_no_broken_transaction` before each statement, which this method replaces.
        """
        self.open()
        self.db.connection.validate_no_broken_transaction()

    def open(self) -> None:
        """Create the turn's savepoint, and begin to track the turn's server-side cursors."""
        connection = self.db.connection
        self.savepoints.turn_used_connection = True
        if self.savepoints.is_shared:
            raise NeedsOwnTransaction
        self._stop_watching_for_use()
        create_cursor = connection.create_cursor
        cursors = self._cursors = ExitStack()

        def create_tracked_cursor(name: str | None = None) -> Any:
            cursor = create_cursor(name)
            if name:
                # The garbage collector would close a server-side cursor later. That CLOSE could
                # fail, and so break whichever transaction is open by then.
                cursors.callback(connection.wrap_database_errors(self.db.close_cursor), cursor)
            return cursor

        cursors.callback(_replace_method(connection, "create_cursor", create_tracked_cursor))
        self._create_savepoint()

    def _create_savepoint(self) -> None:
        """Create the savepoint: after the rows of earlier turns, and before those of this turn."""
        db, own_rows = self.db, None
        if not db.connection.in_atomic_block:
            return
        if self._earlier_rows:
            own_rows, db.buffer = db.buffer, None
            _write_or_abort(self._earlier_rows)
        # If either step fails, the turn must fail too, even if it catches the error.
        with transaction.mark_for_rollback_on_error(db.alias):
            self.savepoint = self.savepoint or self.savepoints.create()
            if own_rows:
                own_rows.write()

    @contextmanager
    def not_watching(self) -> Iterator[None]:
        """Let the block use the connection, inside the turn's savepoint, without calling `open`."""
        self._stop_watching_for_use()
        try:
            self._create_savepoint()
            yield
        finally:
            self._watch_for_use()

    def _stop_watching_for_use(self) -> None:
        """Undo what `_watch_for_use` did to the connection."""
        attributes = vars(self.db.connection)
        if attributes.pop("actors_scope", None):
            attributes.setdefault("connection", self._driver)
            self._restore_validation()

    def lost_transaction(self, error: BaseException) -> bool:
        """Whether the turn's error is a deadlock, a lost connection or another transient error.

        An error counts only if this connection has had one. The turn may use other databases too.
        """
        return self._had_errors and self.db.is_transient(error)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        connection = self.db.connection
        self._stop_watching_for_use()
        self._had_errors = connection.errors_occurred
        # The turn may have caught `NeedsOwnTransaction`, and must be undone all the same.
        was_stopped = self.savepoints.is_shared and self.savepoints.turn_used_connection
        if self._earlier_rows:
            own_rows, self.db.buffer = self.db.buffer, self._earlier_rows
            if own_rows and error is None and not was_stopped:
                self._earlier_rows.take_rows_of(own_rows)
        try:
            if self._cursors:
                self._cursors.close()
            if not connection.in_atomic_block:
                return
            if was_stopped:
                self._roll_back()
                raise NeedsOwnTransaction
            if error is None:
                self._keep_changes()
            elif not (self.lost_transaction(error) or connection.closed_in_transaction):
                # After a deadlock or a lost connection there may be no savepoint to go back to.
                self._roll_back()
        finally:
            self._had_errors = connection.errors_occurred
            connection.errors_occurred |= self._earlier_errors

    def _keep_changes(self) -> None:
        connection = self.db.connection
        if self.savepoint:
            self.savepoints.release(self.savepoint)
        if added := connection.run_on_commit[self._earlier_callback_count :]:
            # The callbacks run in the turn's context, not in that of the code that commits.
            execution_context = ExecutionContext.current()
            connection.run_on_commit[self._earlier_callback_count :] = [
                (savepoints, self._wrap_callback(execution_context, callback), robust)
                for savepoints, callback, robust in added
            ]

    def _wrap_callback(
        self, execution_context: ExecutionContext, callback: Callable[[], object]
    ) -> AfterCommit:
        """Make a callback run with the values that the message carried, such as its tenant."""

        def with_carried_values() -> None:
            with restoring(self.carried.values):
                callback()

        if isinstance(callback, AfterCommit):
            # The library's own callbacks have their context already.
            return callback
        return AfterCommit(execution_context, with_carried_values)

    def _roll_back(self) -> None:
        connection = self.db.connection
        del connection.run_on_commit[self._earlier_callback_count :]
        connection.needs_rollback = False
        if self.savepoint:
            try:
                connection.savepoint_rollback(self.savepoint)
                connection.savepoint_commit(self.savepoint)
            except BaseException:
                connection.needs_rollback = True
                raise


def _write_or_abort(earlier_rows: Buffer) -> None:
    """Insert the rows of earlier turns, or else keep the whole transaction from committing.

    The INSERTs run inside a later turn, whose code may refuse them with any exception, as from an
    execute wrapper. Failing only that turn would commit the earlier turns without their rows.
    """
    try:
        earlier_rows.write()
    except BaseException as error:
        lost = DatabaseError("What earlier turns had enqueued could not be stored.")
        earlier_rows.db.aborts.cause = error if isinstance(error, Error) else lost
        raise


def reminder_statements(db: Database) -> AbstractContextManager[None]:
    """Return a context manager for the SQL with which a turn sets or cancels a reminder.

    That SQL touches only the rows of the turn's own actor, which is locked. So it is allowed in a
    transaction that other actors share.
    """
    scope: TurnScope | None = vars(db.connection).get("actors_scope")
    return scope.not_watching() if scope else nullcontext()


def _replace_method(
    connection: Any, method: str, replacement: Callable[..., Any]
) -> Callable[[], None]:
    """Replace a method on one connection, and return a function that undoes the change.

    A debugging tool may have replaced the method already. Its replacement is then put back.
    """
    attributes = vars(connection)
    before = attributes.get(method)
    attributes[method] = replacement

    def restore() -> None:
        attributes.pop(method, None)
        if before:
            attributes[method] = before

    return restore
