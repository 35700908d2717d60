"""Opens a worker's transaction: locks the actors that it has marked, and reads their mailboxes.

The *start marker* is a note on an actor's row that this worker is about to run it: see
`mailbox.start_markers`. A transaction with several actors is a *shared commit* (`mailbox.sharing`),
and waits for no row. A *turn* is one run of an operation.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from django_actors.conf import settings
from django_actors.db import Busy, Database, Retrier
from django_actors.db.turn_scope import Savepoints
from django_actors.identifiers import Address
from django_actors.mailbox.start_markers import turn_timeout
from django_actors.mailbox.store import instances, pending
from django_actors.mailbox.store.rows import InstanceRow, MessageRow
from django_actors.timing.backoff import Deadline

#: Called once the actor is locked, with the seconds that its turns may take. It sets a watchdog.
OnLock = Callable[[float], None]


class MarkerLost(Exception):
    """The worker's start marker is gone: another worker replaced it, or the mailbox was emptied."""


class LockedMailboxes(NamedTuple):
    """The marked actors that a transaction has locked."""

    instances: dict[Address, InstanceRow]
    #: The front of each mailbox. In a shared commit, a mailbox may be left unread.
    messages: dict[Address, list[MessageRow]]
    #: The unread mailboxes that are too long for a shared commit.
    too_long: set[Address]
    #: The time-out of the whole transaction.
    time_limit: Deadline
    savepoints: Savepoints


@contextmanager
def lock_marked_actors(
    retrier: Retrier,
    addresses: Sequence[Address],
    worker: str,
    limit: int,
    on_lock: OnLock,
    *,
    expects_sql: bool = False,
) -> Iterator[LockedMailboxes]:
    """Open a transaction that has locked actors which have this worker's start marker.

    Up to `limit` messages are read, and the first of them decides the time-out. Of several actors,
    any that cannot be locked is left out. With `expects_sql`, the first turn's savepoint is made in
    the same round trip.
    """
    db = retrier.db
    locks = instances.lock_existing_statements(db, addresses)
    read = pending.MailboxRead(db, addresses, limit)
    # Whether a savepoint can travel with other statements is known only once there is a connection.
    db.connection.ensure_connection()
    savepoints = Savepoints(db, lazy=True, is_shared=len(addresses) > 1)
    spare = savepoints.spare_statements() if expects_sql else []
    with db.transaction(retrier.remaining, *locks, *read.statements, *spare) as results:
        locked = instances.by_actor(results[: len(locks)])
        marked = {address: row for address, row in locked.items() if row.started_by == worker}
        if len(addresses) == 1 and not marked:
            if not locked and instances.marked_by(db, addresses[0]) == worker:
                raise Busy(f"{addresses[0]} is locked by other work.")
            raise MarkerLost
        mailboxes = read.messages(results[len(locks) : len(results) - len(spare)])
        if len(addresses) > 1:
            marked = _with_free_messages(db, marked, mailboxes)
        first = next((mailboxes[address][0] for address in marked if mailboxes.get(address)), None)
        seconds = turn_timeout(*first.work) if first else settings.TURN_TIMEOUT
        if seconds != settings.TURN_TIMEOUT:
            # A rollback to the spare savepoint would undo the new time-out.
            savepoints.discard_spare()
            db.set_idle_timeout(seconds)
        time_limit = Deadline(seconds)
        on_lock(seconds)
        yield LockedMailboxes(marked, mailboxes, read.too_long, time_limit, savepoints)


def _with_free_messages(
    db: Database, actors: dict[Address, InstanceRow], mailboxes: dict[Address, list[MessageRow]]
) -> dict[Address, InstanceRow]:
    """Lock the actors' messages, and return the actors whose messages could all be locked.

    An erasure in a project's open transaction may have locked a message. A shared commit must not
    wait for that transaction when it stores the message's outcome.
    """
    ids = {address: {m.id for m in mailboxes.get(address, ())} for address in actors}
    free = pending.lock_if_free(db, [id_ for each in ids.values() for id_ in each])
    return {address: row for address, row in actors.items() if ids[address] <= free}
