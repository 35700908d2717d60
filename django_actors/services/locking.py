"""Holding actors for something other than a turn."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from django_actors.db import Database, database, statements
from django_actors.db.rows import InstanceRow
from django_actors.identifiers import Address
from django_actors.timing.backoff import Deadline

T = TypeVar("T")


def with_actor_locked(address: Address, work: Callable[[Database, InstanceRow], T]) -> T:
    db = database()
    return db.in_own_transaction(lambda: work(db, statements.lock_instance(db, address)))


@contextmanager
def holding(addresses: Iterable[Address], deadline: Deadline) -> Iterator[None]:
    """A transaction that holds these actors. Everyone locks in one order, so none deadlocks."""
    db = database()
    with ExitStack() as stack:
        db.retrying(lambda: stack.enter_context(db.transaction(deadline.remaining)), deadline)
        for address in sorted(set(addresses)):
            lock = partial(statements.lock_instance, db, address, unless_started=True)
            db.retrying(lock, deadline)
        yield
