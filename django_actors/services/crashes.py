"""Counting crashes, which roll back any counter that is written with the turn.

A worker commits a mark on each instance before it runs the mailbox, and the turns' own commit
removes it. A mark that has grown old on an unlocked row was left by a worker that died or hung.
The messages that it may have been running become suspects. Each of those runs alone in its worker,
and is charged one crash beforehand, which its commit takes back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from django_actors.conf import settings
from django_actors.db import Busy, Database, statements
from django_actors.db.rows import INSTANCE, MESSAGE, NO_MARK, InstanceRow, MessageRow
from django_actors.identifiers import Address
from django_actors.models import Delivery, Message
from django_actors.records import ClaimedDelivery
from django_actors.services.batch import Batch
from django_actors.services.endings import Ending, failed
from django_actors.services.runner import BATCH_TURNS, Progress, Runner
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
    with db.transaction(LOCK_WAIT, opened=False):
        locked = statements.lock_instances(db, addresses)
        free = {address: row for address, row in locked.items() if _is_free(row, worker)}
        with_mail = statements.mark_started(db, sorted(row.id for row in free.values()), worker)
        emptied = [row for row in free.values() if row.id not in with_mail]
        db.update(INSTANCE, [row.id for row in emptied], NO_MARK)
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
    mail = statements.read_mailbox(db, address, BATCH_TURNS)
    if mail[0].crashes is None:
        db.update(MESSAGE, [m.id for m in mail if m.id and m.crashes is None], {"crashes": 0})


def release(db: Database, addresses: Sequence[Address], worker: str) -> list[Address]:
    """Take back marks that this worker has not started on. Gives those that it could not."""
    with db.transaction(LOCK_WAIT):
        locked = statements.lock_instances(db, addresses)
        db.delete(INSTANCE, [row.id for row in locked.values() if row.created])
        mine = [row.id for row in locked.values() if row.started_by == worker]
        db.update(INSTANCE, mine, NO_MARK)
        return [a for a in addresses if a not in locked and statements.started_by(db, a) == worker]


def suspected_deliveries(records: Sequence[ClaimedDelivery]) -> set[int]:
    """The ids of those that have lost so many claims running that they may be killing workers."""
    ids = [record.id for record in records if record.claim_count - record.attempts > MAX_CRASHES]
    suspects = Delivery.objects.filter(pk__in=ids, lost_claims__gte=MAX_CRASHES)
    return set(suspects.values_list("pk", flat=True)) if ids else set()


class WorkerRunner(Runner):
    """Runs a mailbox that its worker has marked."""

    parks = True

    def __init__(self, db: Database, address: Address, worker: str) -> None:
        super().__init__(db, address, Deadline(LOCK_WAIT))
        self.worker = worker
        self.on_lock: Callable[[], None] = lambda: None
        self.allowed = Deadline(settings.TURN_TIMEOUT)
        self._savepoints = db.connection.savepoint_state

    @property
    def used_connection(self) -> bool:
        """Whether a turn ran SQL of its own, as it does to enqueue a delivery."""
        return bool(self.db.connection.savepoint_state != self._savepoints)

    def lock(self) -> InstanceRow:
        instance = statements.lock_with_mail(self.db, self.address, self.batch_size + 1)
        if instance is None and statements.started_by(self.db, self.address) == self.worker:
            raise Busy(f"{self.address} is locked by other work.")
        if instance is None or instance.started_by != self.worker:
            raise MarkLost
        self.allowed = Deadline(settings.TURN_TIMEOUT)
        self.on_lock()
        return instance

    def run(self, batch: Batch, message: MessageRow) -> Ending:
        try:
            return super().run(batch, message)
        finally:
            if not self.allowed.remaining:
                raise Overrun(f"{self.address}.{message.operation} ({message.request_id})")

    def save(self, batch: Batch, progress: Progress) -> None:
        batch.save(keep_mark=self.sorting_out)


class SuspectRunner(WorkerRunner):
    """Runs the suspect at the front of a marked mailbox. Nothing else may run in the process."""

    runs_suspects = True

    def __init__(self, db: Database, address: Address, worker: str) -> None:
        super().__init__(db, address, worker)
        self.limit = 1
        #: The suspect's id and its count with this charge, which is safe to write twice.
        self.charged: tuple[int, int] | None = None

    def charge(self) -> None:
        with self.db.transaction(LOCK_WAIT, opened=False):
            for head in (self.lock().mail or [])[:1]:
                if head.id and head.crashes is not None:
                    if self.charged is None or self.charged[0] != head.id:
                        self.charged = head.id, head.crashes + 1
                    self.db.update(MESSAGE, [head.id], {"crashes": self.charged[1]})

    def is_innocent(self) -> bool:
        """The suspect neither died nor hung, yet no commit has taken its charge back."""
        return bool(self.charged and not self.endings and self.allowed.remaining)

    def acquit(self) -> None:
        if self.charged:
            id_, crashes = self.charged
            still_charged = Message.objects.filter(pk=id_, crashes=crashes)
            self.db.retrying(lambda: still_charged.update(crashes=crashes - 1))

    def run(self, batch: Batch, message: MessageRow) -> Ending:
        if (message.crashes or 0) <= MAX_CRASHES:
            return super().run(batch, message)
        statements.arguments_of(self.db, message)
        error = WorkerCrashed(
            f"A worker died, or hung for TURN_TIMEOUT, {MAX_CRASHES} times while it ran this "
            "message and nothing else."
        )
        return batch.add(failed(message, error, final=True))
