"""Start markers, by which workers find out that another worker crashed while running an actor.

A crash rolls back everything that the batch of turns wrote, so the batch cannot count its own
crashes. Instead a worker first commits a *start marker* on the actor's row: the worker's name, the
time, and the most turns that the batch may hold. The batch's commit removes the marker.

A marker that is old, on a row that nobody has locked, was left by a worker that died or hung. The
worker that finds it flags that many messages as *suspects*, and `mailbox.suspects` reruns each of
them alone. A *caller*, which is any other process that calls the actor's operations, runs nothing
on an actor that has a marker.

A *turn* is one run of an operation, for one message, and a *batch* is the turns of one actor that
share a transaction.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from django_actors.conf import settings
from django_actors.db import Database, Retrier
from django_actors.identifiers import Address
from django_actors.mailbox import batch_size, wait_lock
from django_actors.mailbox.store import instances, pending
from django_actors.mailbox.store.instances import LockIf
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.models.housekeeping import was_stopping
from django_actors.registry import find_operation

#: Seconds. A live worker locks an actor that it has marked, or removes the marker, well before
#: this.
STALE_AFTER = 1.0
#: A value of `stale_after` that takes over any marker, however new.
TAKE_ANY_MARKER = -1.0
#: How many seconds a worker tries to lock an actor.
LOCK_WAIT = 0.25


class StartMarker(NamedTuple):
    """A start marker that this worker has committed."""

    address: Address
    #: The most turns that the batch may hold.
    turns: int
    #: A place in the mailbox's order, from `pending.next_position`. Each batch renews the marker
    #: while the mailbox has a message before that place.
    renew_below_sort_key: int = 0
    #: The operation and the tenant of one of the actor's messages, and the size of its state. From
    #: these, `mailbox.sharing` decides which actors share a commit. An actor with no `operation`
    #: gets a commit of its own.
    operation: str | None = None
    isolated_by: str | None = None
    state_bytes: int = 0

    def alone(self) -> "StartMarker":
        """Return the marker for a batch that shares its commit with no other actor."""
        return self._replace(operation=None)


@dataclass(slots=True)
class MarkingResult:
    markers: list[StartMarker] = field(default_factory=list)
    #: The actors that are locked, have a waiting caller, or have another worker's fresh marker.
    contended: list[Address] = field(default_factory=list)


def mark_actors(
    db: Database, addresses: Sequence[Address], worker: str, stale_after: float = STALE_AFTER
) -> MarkingResult:
    """Commit a start marker on each of the actors that is available and has a pending message.

    Another worker's marker is replaced once it is `stale_after` seconds old.
    """
    with instances.lock_for_marking(db, addresses, LOCK_WAIT) as locked:
        result, is_deploy = MarkingResult(), cache(partial(was_stopping, db))
        turns_by_id, empty = {}, []
        for address in addresses:
            row = locked.get(address)
            if row is None or not _is_available(db, address, row, worker, stale_after):
                result.contended.append(address)
            elif row.next_operation is None:
                empty.append(row)
            else:
                turns = turns_by_id[row.id] = batch_size.turns_to_mark(address)
                result.markers.append(
                    StartMarker(
                        address, turns, 0, row.next_operation, row.next_isolated_by, row.state_bytes
                    )
                )
                if row.started_by and row.started_by != worker:
                    _flag_suspects(db, address, row.started_turns, is_deploy(row.started_by))
        instances.clear_markers(db, [row.id for row in empty if row.started_by])
        # Locking inserts a row for an actor that has none. An actor that was destroyed since the
        # worker's poll must not come back as an empty row.
        instances.delete(db, [row.id for row in empty if row.created])
        instances.mark_and_commit(db, turns_by_id, worker)
    return result


def queue_and_mark(
    retrier: Retrier, address: Address, worker: str, is_wanted: Callable[[], bool]
) -> list[StartMarker]:
    """Queue for a busy actor as a caller does, and mark it if it still has a pending message.

    If `is_wanted()` is false after the wait, as when the worker is stopping, nothing is marked. The
    marker is renewed until all the messages that are pending now have run, since queueing again for
    every batch would make almost no progress.
    """
    db, turns = retrier.db, batch_size.turns_to_mark(address)
    with wait_lock.lock_actor(retrier, address, LockIf.UNMARKED) as instance:
        if is_wanted() and pending.has_at_least(db, address, 1):
            marker = StartMarker(address, turns, pending.next_position(db, address))
            instances.mark_and_commit(db, {instance.id: turns}, worker)
            return [marker]
        db.roll_back()
        return []


def unmark_actors(db: Database, addresses: Sequence[Address], worker: str) -> list[Address]:
    """Remove this worker's markers from actors that it will not run.

    Return the actors that still have the marker, because another transaction has locked them.
    """
    with instances.lock_for_marking(db, addresses, LOCK_WAIT) as locked:
        instances.delete(db, [row.id for row in locked.values() if row.created])
        instances.clear_markers(db, [row.id for row in locked.values() if row.started_by == worker])
        return [a for a in addresses if a not in locked and instances.marked_by(db, a) == worker]


def turn_timeout(actor_type: str, operation_name: str) -> float:
    """Return how many seconds a turn of the operation may take in a worker."""
    operation = find_operation(actor_type, operation_name)
    return operation.turn_timeout if operation else settings.TURN_TIMEOUT


def _is_available(
    db: Database, address: Address, instance: InstanceRow, worker: str, stale_after: float
) -> bool:
    """Return whether this worker may put its marker on an actor that it has locked."""
    if instance.started_by is None:
        # A waiting caller goes first, and runs the pending messages itself.
        return not instance.has_waiters
    if instance.started_by == worker or stale_after == TAKE_ANY_MARKER:
        return True
    # A marker from the future means that the database's clock was set back, and is stale too.
    overdue = abs(instance.marker_age) - stale_after
    return overdue > 0 and overdue > _allowance_for_other_nodes(db, address)


def _allowance_for_other_nodes(db: Database, address: Address) -> float:
    """Return the extra seconds before a marker is stale, on a cluster such as Galera.

    A lock on one node of such a cluster is invisible on the others, where a slow turn therefore
    looks like a crash. The first time, its message becomes a suspect. A suspect then gets its whole
    time-out, so that the actor is not taken from it again and again.
    """
    first = pending.first_messages(db, address, 1) if db.is_multi_primary else []
    return turn_timeout(*first[0].work) if first and first[0].is_suspect else 0


def _flag_suspects(db: Database, address: Address, turns: int, is_deploy: bool) -> None:
    """Flag the messages that a crashed batch may have held, unless it was rerunning a suspect.

    `is_deploy` says that the batch's worker had been told to stop. Its death then counts for
    nothing, and a suspect gets back the crash that was counted before its rerun.
    """
    messages, store = pending.first_messages(db, address, turns), MessageStore(db)
    if not messages:
        # The mailbox was emptied just before the actor was locked.
        return
    if is_deploy and messages[0].crashes:
        store.undo_crash_count(messages[0].id, messages[0].crashes)
    elif not (is_deploy or messages[0].is_suspect):
        store.flag_suspects([m.id for m in messages if not m.is_suspect])
