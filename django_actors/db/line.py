"""Waiting for an actor, first come, first served.

Waiters stand in a line, which is a named lock of the database's, and only the first of them asks
for the actor's row. Waiting on the row itself would serve worse: PostgreSQL forgets the order of
the waiters at every update, and InnoDB ends a deadlock by undoing the caller's whole transaction.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from django_actors.db import instances
from django_actors.db.database import Contention, Database
from django_actors.db.instances import Only
from django_actors.db.rows import InstanceRow
from django_actors.db.tries import Busy, Tries
from django_actors.identifiers import Address
from django_actors.timing.backoff import Deadline


@contextmanager
def holding(
    tries: Tries, address: Address, only: Only = Only.FREE, *, waits: bool = True
) -> Iterator[InstanceRow]:
    """A transaction that has the actor's row. Raises `Busy` if that does not come in time."""
    _give_way(tries.db, address)
    with _holding(tries, address, only, waits=waits, in_line=True) as instance:
        yield instance


@contextmanager
def holding_again(tries: Tries, address: Address, only: Only) -> Iterator[InstanceRow]:
    """For one who has stood in line, and then spent its turn on others' messages."""
    in_line = not tries.db.is_awaited(address)
    with _holding(tries, address, only, waits=True, in_line=in_line) as instance:
        yield instance


@contextmanager
def _holding(
    tries: Tries, address: Address, only: Only, *, waits: bool, in_line: bool
) -> Iterator[InstanceRow]:
    db = tries.db
    # One try comes before the line, since the caller's transaction may hold the row already.
    with db.transaction(tries.remaining, instances.locking(db, address, only)) as [rows]:
        instance = instances.locked_or_created(db, address, only, rows)
        contended = instance is None or instance.awaited
        if instance is None and waits and tries.remaining and not db.one_writer:
            instance = _wait(tries, address, only, in_line=in_line)
        if instance is None:
            raise Busy(f"{address} stayed locked by other work.")
        if contended:
            db.contention = Contention(address, time.monotonic(), db.connection.run_on_commit)
        yield instance


def _wait(tries: Tries, address: Address, only: Only, *, in_line: bool) -> InstanceRow | None:
    db = tries.db
    ask = instances.locking(db, address, only), instances.existing(address)
    with db.in_line(address, tries.remaining, *ask) if in_line else nullcontext() as first:
        answers, first_for = first, Deadline(tries.remaining)
        while True:
            rows, exists = answers or db.together(*ask)
            if (rows or not exists) and (
                instance := instances.locked_or_created(db, address, only, rows)
            ):
                return instance
            if not first_for.sleep(_pause(first_for.elapsed)):
                return None
            answers = None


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
