"""Keeps Django's connections sound on threads that outlive a request or a job.

`clean_up_connections` follows the library's own work. `reset_connections` follows a send, which is
a call of a project's channel or task, and may have left a connection in any state.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from django.conf import settings
from django.db import Error, connections, reset_queries
from django.db.backends.signals import connection_created
from django.db.transaction import TransactionManagementError
from django.dispatch import receiver

from django_actors.db.postgresql.prepared import OUTSIDE_TRANSACTION
from django_actors.db.sessions import SessionWatch, is_pooled

#: libpq's transaction status for a connection that is closed or broken.
_STATUS_UNKNOWN = 4
#: MySQL's error for a statement that is not allowed while a transaction is open.
_TRANSACTION_IN_PROGRESS = 1568


class _Watched(threading.local):
    """The connections that `reset_connections` last found on this thread, and watches.

    Asking Django for a thread's connections takes longer than the rest of a quick send.
    """

    connections: Sequence[Any] = ()


_watched = _Watched()


@receiver(connection_created)
def _track_iterators(connection: Any, **kwargs: Any) -> None:
    """Make a connection remember the cursors that `QuerySet.iterator()` is reading.

    Django keeps no such list, and `is_in_use` needs one.
    """
    if "actors_iterators" in vars(connection):
        return
    chunked_cursor = connection.chunked_cursor
    cursors = connection.actors_iterators = WeakSet[Any]()

    def tracked_chunked_cursor() -> Any:
        cursors.add(cursor := chunked_cursor())
        return cursor

    connection.chunked_cursor = tracked_chunked_cursor


def is_in_use(connection: Any) -> bool:
    """Whether closing the connection would break a transaction or a `QuerySet.iterator()`."""
    if connection.connection is None:
        return False
    return not connection.get_autocommit() or bool(vars(connection).get("actors_iterators"))


def clean_up_connections() -> None:
    """Do between jobs what Django does between requests, but ignore `CONN_MAX_AGE`.

    A pooled connection goes back to its pool, a broken one is closed, and a healthy one is kept.
    """
    if settings.DEBUG:
        reset_queries()
    for connection in connections.all(initialized_only=True):
        if is_pooled(connection):
            connection.close()
        elif connection.errors_occurred and connection.connection is not None:
            if connection.is_usable():
                connection.errors_occurred = False
            else:
                connection.close()


def watch_connections() -> None:
    """Call `reset_connections`, unless this thread has done so before."""
    if not _watched.connections:
        reset_connections()


def reset_connections(*, keep_iterators: bool = False) -> bool:
    """Make this thread's connections sound again, after a send that may have done anything.

    Return True if the send left a transaction open. That transaction has been rolled back.
    django-tenants' schema is not reset here, since `ExecutionContext.run` restores it.

    Call this before a thread's first send too. The first call begins to watch the connections, and
    takes their execute wrappers to be the project's permanent ones.

    Pass `keep_iterators` while other sends share the thread. A connection from which a
    `QuerySet.iterator()` is reading is then closed only if its transaction state is wrong.
    """
    if settings.DEBUG:
        reset_queries()
    _watched.connections = connections.all()
    rolled_back = [_reset(connection, keep_iterators) for connection in _watched.connections]
    return any(rolled_back)


def refuse_uncommitted_writes() -> None:
    """Raise if a send has returned with writes that `reset_connections` is going to roll back."""
    for connection in _watched.connections:
        session = SessionWatch.of(connection)
        is_open = connection.connection is not None or connection.in_atomic_block
        if session.has_written and is_open and _inspect(connection, session)[0]:
            raise TransactionManagementError(
                "The code returned without committing its writes to the database "
                f"{connection.alias!r}, so they are rolled back. Use `with transaction.atomic():`."
            )


def _reset(connection: Any, keep_iterators: bool) -> bool:
    """Reset one connection, and return True if it had a transaction open."""
    session = SessionWatch.of(connection)
    connection.execute_wrappers[:] = session.permanent_wrappers
    if connection.connection is None and not connection.in_atomic_block:
        return False

    was_open, is_sound = _inspect(connection, session)
    iterators: Any = vars(connection).get("actors_iterators", ())
    if is_sound and iterators and keep_iterators:
        return False
    for cursor in list(iterators):
        with suppress(connection.Database.Error):
            cursor.close()
        iterators.discard(cursor)
    if not is_sound:
        _abandon_transaction(connection)

    if connection.vendor == "sqlite" and connection.is_in_memory_db():
        # Closing the connection would delete the database.
        if session.has_changed or not is_sound:
            _restore_in_memory_database(connection)
            session.has_changed = False
    elif session.has_changed or not is_sound or is_pooled(connection):
        with suppress(Error):
            connection.close()
    else:
        # The server may end the connection before the next send. These flags make Django test the
        # connection at its next use, and reconnect if need be.
        connection.health_check_enabled, connection.health_check_done = True, False
    return was_open


def _inspect(connection: Any, session: SessionWatch) -> tuple[bool, bool]:
    """Return whether a transaction is open, and whether the transaction state is a new one's."""
    if connection.in_atomic_block:
        return True, False
    try:
        is_open, driver_autocommits = _ask_driver(connection, session)
    except connection.Database.Error:
        # The connection is broken. With autocommit off, it may have taken writes with it.
        return not connection.autocommit, False
    is_sound = connection.autocommit == driver_autocommits == connection.settings_dict["AUTOCOMMIT"]
    has_leftovers = is_open or connection.needs_rollback or connection.run_on_commit
    return is_open, is_sound and not has_leftovers


def _ask_driver(connection: Any, session: SessionWatch) -> tuple[bool, bool]:
    """Return whether the driver has a transaction open, and whether the driver autocommits.

    Django knows nothing of a raw BEGIN. This raises the driver's error for a broken connection.
    """
    driver = connection.connection
    if connection.vendor == "sqlite":
        return driver.in_transaction, driver.isolation_level is None
    if connection.vendor == "postgresql":
        if (status := driver.info.transaction_status) == _STATUS_UNKNOWN:
            raise connection.Database.InterfaceError("The connection is closed.")
        return status != OUTSIDE_TRANSACTION, driver.autocommit
    if connection.vendor == "mysql":
        autocommits = bool(driver.get_autocommit())
        may_be_open = session.has_changed or not autocommits
        return may_be_open and _mysql_has_transaction(connection), autocommits
    return not connection.autocommit, connection.autocommit


def _mysql_has_transaction(connection: Any) -> bool:
    """Ask the server, with a statement that it refuses in a transaction. The driver cannot tell."""
    try:
        with connection.connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION READ WRITE")
    except connection.Database.Error as error:
        if error.args[0] != _TRANSACTION_IN_PROGRESS:
            raise
        return True
    return False


def _abandon_transaction(connection: Any) -> None:
    """Roll back, and make Django forget the `atomic()` blocks that were never left.

    Inside such a block Django refuses to roll back, and does not reconnect after a `close()`.
    """
    if connection.closed_in_transaction:
        connection.connection = None
    connection.in_atomic_block = connection.closed_in_transaction = False
    connection.needs_rollback, connection.commit_on_exit = False, True
    connection.savepoint_ids, connection.atomic_blocks, connection.run_on_commit = [], [], []
    if db := vars(connection).get("actors_database"):
        db.forget_transaction()
    # Closing would roll back too, but the server might release the locks only some time later.
    with suppress(Error):
        connection.rollback()


def _restore_in_memory_database(connection: Any) -> None:
    """Restore the settings on which an in-memory SQLite database's writes depend."""
    connection.set_autocommit(connection.settings_dict["AUTOCOMMIT"])
    connection.connection.executescript("PRAGMA foreign_keys = ON; PRAGMA query_only = OFF")
