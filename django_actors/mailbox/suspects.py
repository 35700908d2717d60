"""Trying a message that may have killed a worker. Nothing else may run in the process.

It is charged one crash beforehand, which its own commit takes back. The charge also stands if other
work kills the worker meanwhile. So it ends dead on the word of a witness: a worker that saw the
suspect's own process die or hang.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from django_actors.db import Busy, Database
from django_actors.exceptions import ActorBusy
from django_actors.identifiers import Address
from django_actors.mailbox import outcomes, start_markers
from django_actors.mailbox.batch import Progress
from django_actors.mailbox.store import pending
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import Attempt, MessageRow
from django_actors.mailbox.worker_batch import MarkLost, Overrun, Visit, WorkerRunner

MAX_CRASHES = 3
#: With no witness, as when a suspect takes its whole machine down.
MAX_UNWITNESSED = 12
#: A hung process loses its lock a little before it ends, and so before its worker can speak.
_WITNESS_DELAY = 2.0


class WorkerCrashed(Exception):
    """The stored error of a message that kept killing or hanging its process."""


class Charge(NamedTuple):
    message_id: int
    #: The message's count, with this one.
    crashes: int


class Trial(NamedTuple):
    visit: Visit = Visit()
    #: The suspect neither died nor hung, yet no commit has taken this back.
    unjust: Charge | None = None
    overran: bool = False


def try_suspect(
    db: Database, address: Address, worker: str, on_lock: Callable[[float], None], *, witness: bool
) -> Trial:
    """Run the first message of the mailbox, if it is a suspect. The worker's mark may be left."""
    runner = _SuspectRunner(db, start_markers.Mark(address, 1), worker)
    runner.on_lock, runner.most = on_lock, MAX_CRASHES if witness else MAX_UNWITNESSED
    visit, retrier = Visit(), db.retrier(start_markers.LOCK_WAIT)
    with suppress(MarkLost, Overrun, ActorBusy), retrier.ignoring_transient_errors():
        if _reserve(db, address, worker, witness=witness):
            runner.retrier = retrier = db.retrier(start_markers.LOCK_WAIT)
            if retrier.run(runner.charge):
                visit = retrier.run(runner.visit)
    if visit.ran:
        return Trial(visit)
    if runner.charged and not runner.allowed.remaining:
        return Trial(visit, overran=True)
    return Trial(visit, runner.charged)


def _reserve(db: Database, address: Address, worker: str, *, witness: bool) -> bool:
    def take(stale_after: float = start_markers.STALE_AFTER, *, insists: bool = False) -> bool:
        reservation = start_markers.reserve(db, [address], worker, stale_after)
        if insists and reservation.contended:
            raise Busy(f"{address} is locked by other work.")
        return bool(reservation.marks)

    front = db.retrier(start_markers.LOCK_WAIT).run(lambda: pending.front(db, address, 1))
    awaits_verdict = any(MAX_CRASHES <= (head.crashes or 0) < MAX_UNWITNESSED for head in front)
    if awaits_verdict and witness:
        # Any other worker that has it is only waiting for us, and soon lets go of the lock.
        return db.retrier(_WITNESS_DELAY).run(lambda: take(-1, insists=True))
    is_ours = db.retrier(start_markers.LOCK_WAIT).run(take)
    if not (is_ours and awaits_verdict):
        return is_ours
    # Counted from here, since until now the last trial may have been running.
    time.sleep(_WITNESS_DELAY)
    return db.retrier(start_markers.LOCK_WAIT).run(lambda: take(-1))


def acquit(db: Database, charge: Charge) -> None:
    db.retrying(lambda: MessageStore(db).acquit(*charge))


class _SuspectRunner(WorkerRunner):
    charged: Charge | None = None
    most = MAX_UNWITNESSED

    def charge(self) -> bool:
        with self._holding():
            for head in self._waiting[:1]:
                if head.crashes is not None:
                    # A try that lost its connection may have charged it already.
                    if self.charged is None or self.charged.message_id != head.id:
                        self.charged = Charge(head.id, head.crashes + 1)
                    self.mailboxes.charge(*self.charged)
        return self.charged is not None

    def visit(self) -> Visit:
        visit = super().visit()
        is_next = visit.progress is Progress.MORE and self._waiting[-1].crashes is not None
        return visit._replace(progress=Progress.SUSPECT) if is_next else visit

    def _may_run(self, message: MessageRow) -> bool:
        return self.charged is not None and message.id == self.charged.message_id

    def _attempt(self, message: MessageRow) -> Attempt:
        if (message.crashes or 0) <= self.most:
            return super()._attempt(message)
        error = WorkerCrashed(
            f"A process died, or hung for the turn's time-out, {(message.crashes or 0) - 1} times "
            "while it was trying this message."
        )
        return outcomes.failed(self.db, message, error, final=True)
