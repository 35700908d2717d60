"""A worker's marks, which outlive a crash where any counter written with the turn would not.

A worker commits a mark on each instance before it runs a batch, and the batch's own commit removes
it. A mark that has grown old on an unlocked row was left by a worker that died or hung. It says how
many messages the batch could hold, and those become suspects.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from django_actors.conf import settings
from django_actors.db import Database, Retrier
from django_actors.db.tables import INSTANCE
from django_actors.identifiers import Address
from django_actors.mailbox import pace, wait_lock
from django_actors.mailbox.store import instances, pending
from django_actors.mailbox.store.instances import Only
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import InstanceRow, MessageRow
from django_actors.registry import find_operation

#: A live worker starts on a mark, or takes it back, well within this many seconds.
STALE_AFTER = 1.0
#: How long a worker waits for an actor that it has marked.
LOCK_WAIT = 0.25


class Mark(NamedTuple):
    address: Address
    #: The most that its batch may hold.
    turns: int
    #: The mark is kept from batch to batch while there is mail before this place.
    until: int = 0


@dataclass(slots=True)
class Reservation:
    marks: list[Mark] = field(default_factory=list)
    #: Locked, awaited or freshly marked elsewhere. They may come free.
    contended: list[Address] = field(default_factory=list)


def reserve(
    db: Database, addresses: Sequence[Address], worker: str, stale_after: float = STALE_AFTER
) -> Reservation:
    """Mark those of the actors that are free and have mail."""
    with instances.holding_free(db, addresses, LOCK_WAIT) as locked:
        free = {a: row for a, row in locked.items() if _is_free(db, a, row, worker, stale_after)}
        turns = {row.id: pace.turns_to_mark(address) for address, row in free.items()}
        with_mail = instances.mark(db, turns, worker)
        emptied = [row for row in free.values() if row.id not in with_mail]
        instances.unmark(db, [row.id for row in emptied])
        # An actor that was destroyed since the poll must not come back as an empty row.
        db.delete(INSTANCE, [row.id for row in emptied if row.created])
        reservation = Reservation()
        for address in addresses:
            if (row := free.get(address)) is None:
                reservation.contended.append(address)
            elif row.id in with_mail:
                reservation.marks.append(Mark(address, turns[row.id]))
                if row.started_by not in (None, worker):
                    _suspect(db, address, row.started_turns or pace.BATCH_TURNS)
    return reservation


def reserve_in_line(
    retrier: Retrier, address: Address, worker: str, is_wanted: Callable[[], bool]
) -> list[Mark]:
    """Wait for the actor as a caller would, and mark it if it still has mail.

    Like a caller, it then runs all the mail that it found. With one batch for each time through
    the line, callers that roll back would leave it almost nothing.
    """
    db, turns = retrier.db, pace.turns_to_mark(address)
    with wait_lock.holding(retrier, address, Only.UNMARKED) as instance:
        if is_wanted() and instances.mark(db, {instance.id: turns}, worker):
            return [Mark(address, turns, until=pending.next_position(db, address))]
        db.roll_back()
        return []


def _is_free(
    db: Database, address: Address, instance: InstanceRow, worker: str, stale_after: float
) -> bool:
    if instance.started_by is None:
        # A caller that stands in line goes first, and runs the mail itself.
        return not instance.awaited
    if instance.started_by == worker or stale_after < 0:
        return True
    # A mark from the future means that the database's clock was set back.
    overdue = abs(instance.mark_age) - stale_after
    return overdue > 0 and overdue > _unseen_for(db, address)


def _unseen_for(db: Database, address: Address) -> float:
    """How long a turn may be running on another node, whose locks do not show here.

    A slow turn looks like a dead worker's there. So that it is not taken away again and again, it
    has its whole time-out once it is a suspect.
    """
    heads = pending.front(db, address, 1) if db.is_multi_primary else []
    return time_out(heads[0]) if heads and heads[0].crashes is not None else 0


def time_out(message: MessageRow) -> float:
    operation = find_operation(message.address.actor_type, message.operation)
    return operation.turn_timeout if operation else settings.TURN_TIMEOUT


def _suspect(db: Database, address: Address, turns: int) -> None:
    waiting = pending.front(db, address, turns)
    if waiting[0].crashes is None:
        MessageStore(db).suspect([message.id for message in waiting if message.crashes is None])


def release(db: Database, addresses: Sequence[Address], worker: str) -> list[Address]:
    """Take back marks that this worker has not started on. Gives those that it could not."""
    with instances.holding_free(db, addresses, LOCK_WAIT) as locked:
        db.delete(INSTANCE, [row.id for row in locked.values() if row.created])
        instances.unmark(db, [row.id for row in locked.values() if row.started_by == worker])
        return [a for a in addresses if a not in locked and instances.marked_by(db, a) == worker]
