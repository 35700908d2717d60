"""Waiting for an actor, first come, first served.

Waiters stand in a line, which is a named lock of the database's, and only the first of them asks
for the actor's row. Waiting on the row itself would serve worse: PostgreSQL forgets the order of
the waiters at every update, and InnoDB ends a deadlock by undoing the caller's whole transaction.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from django_actors.db.database import Contention, Database
from django_actors.db.retry import Busy, Retrier
from django_actors.db.savepoints import Savepoints
from django_actors.identifiers import Address
from django_actors.mailbox.store import instances
from django_actors.mailbox.store.instances import Only
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.timing.backoff import Deadline

#: A worker that can reach the database has locked what it marked within this many seconds.
_IDLE_MARK = 0.3


@contextmanager
def holding(
    retrier: Retrier,
    address: Address,
    only: Only = Only.FREE,
    key: str | None = None,
    savepoints: Savepoints | None = None,
    *,
    waits: bool = True,
) -> Iterator[InstanceRow]:
    """A transaction that has the actor's row. Raises `Busy` if that does not come in time."""
    db, nested = retrier.db, retrier.in_callers_transaction
    _give_way(db, address)
    # One try comes before the line, since the caller's transaction may hold the row already.
    first = (
        instances.locking(db, address, only, key),
        *(savepoints.making_ahead() if savepoints else ()),
    )
    with db.transaction(retrier.remaining, *first) as [rows, *_]:
        if savepoints and not rows:
            savepoints.spoil()
        instance = instances.locked_or_created(db, address, only, rows)
        contended = instance is None or instance.awaited
        if instance is None and waits and retrier.remaining and not db.has_single_writer:
            instance = _wait(retrier, address, only, nested=nested)
        if instance is None:
            raise Busy(f"{address} stayed locked by other work.")
        if contended:
            db.contention = Contention(address, time.monotonic(), db.connection.run_on_commit)
        yield instance


def _wait(retrier: Retrier, address: Address, only: Only, *, nested: bool) -> InstanceRow | None:
    db = retrier.db
    locking = instances.locking(db, address, only)
    with db.in_line(address, retrier.remaining, locking) as answers:
        [rows], first_for = answers, Deadline(retrier.remaining)
        while not rows:
            marked_for = instances.marked_for(db, address)
            if marked_for is None:
                if instance := instances.locked_or_created(db, address, only, rows):
                    return instance
            elif marked_for > _IDLE_MARK and not nested:
                # Behind a pooler, the worker that must clear the mark may need this connection.
                for row in db.rows(*instances.locking(db, address, Only.FREE)):
                    return None if (instance := InstanceRow(*row)).started_by else instance
            if not first_for.sleep(_pause(first_for.elapsed)):
                return None
            rows = db.rows(*locking)
        return InstanceRow(*rows[0])


def _pause(waited: float) -> float:
    """An actor stands idle for at most a fiftieth of the turn before."""
    return min(0.0005 + waited / 50, 0.01)


def _give_way(db: Database, address: Address) -> None:
    """Whoever has just let go of an actor would be back before the first in line has asked."""
    last = db.contention
    # Django starts a new list of callbacks when a transaction ends.
    if last is None or last.address != address or last.callbacks is db.connection.run_on_commit:
        return
    db.contention = None
    if db.is_awaited(address):
        time.sleep(0.002 + _pause(time.monotonic() - last.since))
