"""Counting crashes, which roll back any counter that is written with the turn.

A worker commits a mark on each instance before it runs the mailbox, and the turns' own commit
removes it. A mark that has grown old on an unlocked row was left by a worker that died or hung.
The messages that it may have been running become suspects. Each of those runs alone in its worker,
and is charged one crash beforehand, which its commit takes back.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from django_actors.conf import settings
from django_actors.db import Busy, Database, instances, mail
from django_actors.db.rows import INSTANCE, Attempt, InstanceRow, MessageRow
from django_actors.identifiers import Address
from django_actors.models.mailboxes import Mailboxes
from django_actors.services.messages import outcomes
from django_actors.services.messages.run import BATCH_TURNS, Runner
from django_actors.timing.backoff import Deadline

#: A live worker starts on a mark, or takes it back, well within this many seconds.
STALE_AFTER = 1.0
MAX_CRASHES = 3
#: How long a worker waits for an actor that it has marked.
LOCK_WAIT = 0.25


class WorkerCrashed(Exception):
    """The stored error of a message that kept killing or hanging its worker."""


class Overrun(Exception):
    """The transaction outlasted `TURN_TIMEOUT`. It must not commit, and its mark must stay."""


class MarkLost(Exception):
    """Another worker took this one for dead, or the mailbox was emptied."""


@dataclass(slots=True)
class Reservation:
    marked: list[Address] = field(default_factory=list)
    #: Some were locked or freshly marked elsewhere, and may come free.
    contended: bool = False


def reserve(db: Database, addresses: Sequence[Address], worker: str) -> Reservation:
    """Mark those of the actors that are free and have mail."""
    with instances.holding_free(db, addresses, LOCK_WAIT) as locked:
        free = {address: row for address, row in locked.items() if _is_free(row, worker)}
        with_mail = instances.mark(db, sorted(row.id for row in free.values()), worker)
        emptied = [row for row in free.values() if row.id not in with_mail]
        instances.unmark(db, [row.id for row in emptied])
        # An actor that was destroyed since the poll must not come back as an empty row.
        db.delete(INSTANCE, [row.id for row in emptied if row.created])
        marked = [
            address for address in addresses if address in free and free[address].id in with_mail
        ]
        for address in marked:
            if free[address].started_by not in (None, worker):
                _suspect(db, address)
    return Reservation(marked, contended=len(free) < len(addresses))


def _is_free(instance: InstanceRow, worker: str) -> bool:
    # A mark from the future means that the database's clock was set back.
    return instance.started_by in (None, worker) or abs(instance.mark_age) > STALE_AFTER


def _suspect(db: Database, address: Address) -> None:
    waiting = mail.front(db, address, BATCH_TURNS)
    if waiting[0].crashes is None:
        Mailboxes(db).suspect([message.id for message in waiting if message.crashes is None])


def release(db: Database, addresses: Sequence[Address], worker: str) -> list[Address]:
    """Take back marks that this worker has not started on. Gives those that it could not."""
    with instances.holding_free(db, addresses, LOCK_WAIT) as locked:
        db.delete(INSTANCE, [row.id for row in locked.values() if row.created])
        instances.unmark(db, [row.id for row in locked.values() if row.started_by == worker])
        return [a for a in addresses if a not in locked and instances.marked_by(db, a) == worker]


class WorkerRunner(Runner):
    """Runs a mailbox that its worker has marked."""

    def __init__(self, db: Database, address: Address, worker: str) -> None:
        super().__init__(db.tries(LOCK_WAIT), address)
        self.worker = worker
        self.on_lock: Callable[[], None] = lambda: None
        self.allowed = Deadline(settings.TURN_TIMEOUT)
        self._savepoints = db.connection.savepoint_state

    @property
    def used_connection(self) -> bool:
        """Whether a turn ran SQL of its own, as it does to enqueue a delivery."""
        return bool(self.db.connection.savepoint_state != self._savepoints)

    @property
    def sorting_out(self) -> bool:
        """Messages that failed at a shared commit are being run one by one, under the mark."""
        return self._alone > 0

    @contextmanager
    def _holding(self) -> Iterator[InstanceRow]:
        db, address, limit = self.db, self.address, self._batch_size + 1
        first = instances.locking_existing(db, address), mail.reading(db, address, limit)
        with db.transaction(self.tries.remaining, *first) as (locked, rows):
            if not locked and instances.marked_by(db, address) == self.worker:
                raise Busy(f"{address} is locked by other work.")
            if not locked or (instance := InstanceRow(*locked[0])).started_by != self.worker:
                raise MarkLost
            self._waiting = mail.in_order(db, address, rows, limit)
            self.allowed = Deadline(settings.TURN_TIMEOUT)
            self.on_lock()
            yield instance

    def _front(self) -> list[MessageRow]:
        return self._waiting

    def _on_blocked(self) -> None:
        self.mailboxes.park(self.address)

    def _has_news(self) -> bool:
        """If nothing else, that the mark is gone."""
        return True

    def _run(self, message: MessageRow) -> Attempt:
        try:
            return super()._run(message)
        finally:
            if not self.allowed.remaining:
                raise Overrun(f"{self.address}.{message.operation} ({message.request_id})")


class SuspectRunner(WorkerRunner):
    """Runs the suspect at the front of a marked mailbox. Nothing else may run in the process."""

    def __init__(self, db: Database, address: Address, worker: str) -> None:
        super().__init__(db, address, worker)
        self.limit = 1
        #: The suspect's id, and its count with this charge.
        self.charged: tuple[int, int] | None = None

    def charge(self) -> None:
        with self._holding():
            for head in self._waiting[:1]:
                if head.crashes is not None:
                    if self.charged is None or self.charged[0] != head.id:
                        self.charged = head.id, head.crashes + 1
                    self.mailboxes.charge(*self.charged)

    def acquit(self) -> None:
        if charged := self.charged:
            self.db.retrying(lambda: self.mailboxes.acquit(*charged))

    def _may_run(self, message: MessageRow) -> bool:
        return True

    def _attempt(self, message: MessageRow) -> Attempt:
        if (message.crashes or 0) <= MAX_CRASHES:
            return super()._attempt(message)
        error = WorkerCrashed(
            f"A worker died, or hung for TURN_TIMEOUT, {MAX_CRASHES} times while it ran this "
            "message and nothing else."
        )
        return outcomes.failed(message, error, final=True)
