"""Locks an actor's row for a caller, and serves the callers of a busy actor in order of arrival.

A *caller* is any process that calls an operation of the actor, or otherwise needs it locked. The
callers queue for the actor's *wait lock*, which is a named lock that the database grants in
order: an advisory lock on PostgreSQL, and `GET_LOCK` on MySQL. Only the holder of the wait lock
polls for the actor's row.

Waiting on the row itself would be simpler, but has two faults. PostgreSQL forgets the order of the
waiters each time that the row is updated. MySQL ends a deadlock between row locks by rolling back
the caller's whole transaction.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from django_actors.db import Busy, Database, Retrier
from django_actors.db.turn_scope import Savepoints
from django_actors.identifiers import Address
from django_actors.mailbox.store import instances
from django_actors.mailbox.store.instances import LockIf
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.timing.backoff import Deadline

#: Seconds. Before a worker locks an actor, it commits a *start marker* (the column `started_by`),
#: which tells callers to keep off. A worker that can reach the database then takes the lock within
#: this time.
_MARKER_TO_LOCK_SECONDS = 0.3


class _ContendedLock(NamedTuple):
    """An actor that a connection locked while other connections wanted it too."""

    address: Address
    locked_at: float
    #: The connection's list of `on_commit` callbacks. Django starts a new list when a transaction
    #: ends, so this list identifies the transaction that took the lock.
    transaction: object


#: The attribute of Django's connection that has its last `_ContendedLock`. The callbacks in that
#: object refer to the connection, so a global dict would keep the connection alive for ever.
_LAST_CONTENDED = "actors_last_contended"


@contextmanager
def lock_actor(
    retrier: Retrier,
    address: Address,
    condition: LockIf = LockIf.FREE,
    key: str | None = None,
    savepoints: Savepoints | None = None,
    *,
    waits: bool = True,
) -> Iterator[InstanceRow]:
    """Open a transaction that has locked the actor's row. Raise `Busy` if the time runs out.

    To save round trips, the first try also looks up the idempotency `key`, and with `savepoints`
    it makes a *spare* savepoint in advance, which the first operation that runs SQL will use.
    """
    db, in_callers_transaction = retrier.db, retrier.in_callers_transaction
    _let_waiter_go_first(db, address)
    # The row is tried once before queueing, since the caller's transaction may have locked it
    # already. The queue would then be waiting for this very transaction.
    statements = (
        instances.lock_statement(db, address, condition, key),
        *(savepoints.spare_statements() if savepoints else ()),
    )
    with db.transaction(retrier.remaining, *statements) as [rows, *_]:
        if savepoints and not rows:
            # A rollback to that savepoint would undo the lock that is taken below.
            savepoints.discard_spare()
        instance = instances.locked_or_created(db, address, condition, rows)
        is_contended = instance is None or instance.has_waiters
        if instance is None and waits and retrier.remaining and not db.has_single_writer:
            instance = _queue(retrier, address, condition, in_callers_transaction)
        if instance is None:
            raise Busy(f"{address} stayed locked by other work.")
        if is_contended:
            transaction = db.connection.run_on_commit
            contended = _ContendedLock(address, time.monotonic(), transaction)
            vars(db.connection)[_LAST_CONTENDED] = contended
        yield instance


def _queue(
    retrier: Retrier, address: Address, condition: LockIf, in_callers_transaction: bool
) -> InstanceRow | None:
    """Take the wait lock, and poll until the actor's row is locked. Return None on giving up."""
    db = retrier.db
    with instances.take_wait_lock(db, address, retrier.remaining, condition) as [rows]:
        instance, deadline = InstanceRow(*rows[0]) if rows else None, Deadline(retrier.remaining)
        while instance is None:
            marker_age = instances.marker_age(db, address)
            if marker_age is None:
                # The actor has no committed row, so this caller may be the one to create it.
                if instance := instances.locked_or_created(db, address, condition, rows=()):
                    return instance
            elif (
                marker_age > _MARKER_TO_LOCK_SECONDS
                and not in_callers_transaction
                and (instance := instances.try_lock(db, address, LockIf.FREE))
            ):
                # If the row is marked but not locked, its worker may be waiting for a connection
                # from a pooler. Giving up ends this transaction, and so frees a connection.
                return None if instance.started_by else instance
            if not deadline.sleep(_poll_interval(deadline.elapsed)):
                return None
            instance = instances.try_lock(db, address, condition)
        return instance


def _poll_interval(waited: float) -> float:
    """Return the seconds until the next poll: about 2% of the wait so far, and at most 10 ms."""
    return min(0.0005 + waited / 50, 0.01)


def _let_waiter_go_first(db: Database, address: Address) -> None:
    """Pause for one poll if this connection has just unlocked the actor, and someone is waiting.

    Otherwise a caller in a loop would lock the row again before the waiter's next poll.
    """
    last: _ContendedLock | None = vars(db.connection).get(_LAST_CONTENDED)
    if last is None or last.address != address or last.transaction is db.connection.run_on_commit:
        return
    del vars(db.connection)[_LAST_CONTENDED]
    if instances.has_waiters(db, address):
        time.sleep(0.002 + _poll_interval(time.monotonic() - last.locked_at))
