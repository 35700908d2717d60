"""Trying a message that may have killed a worker. Nothing else may run in the process.

It is charged one crash beforehand, which its own commit takes back.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from django_actors.db import Database
from django_actors.db.rows import Attempt, MessageRow
from django_actors.exceptions import ActorBusy
from django_actors.identifiers import Address
from django_actors.models.mailboxes import Mailboxes
from django_actors.services.messages import marks, outcomes
from django_actors.services.messages.run import Progress
from django_actors.services.messages.visits import MarkLost, Overrun, Visit, WorkerRunner

MAX_CRASHES = 3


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


def try_suspect(
    db: Database, address: Address, worker: str, on_lock: Callable[[float], None]
) -> Trial:
    """Run the first message of the mailbox, if it is a suspect. The worker's mark may be left."""
    runner = _SuspectRunner(db, marks.Mark(address, 1), worker)
    runner.on_lock, visit, tries = on_lock, Visit(), db.tries(marks.LOCK_WAIT)
    with suppress(MarkLost, Overrun, ActorBusy), tries.passing_over_trouble():
        is_ours = bool(tries.run(lambda: marks.reserve(db, [address], worker)).marks)
        if is_ours and tries.run(runner.charge):
            visit = tries.run(runner.visit)
    is_settled = visit.ran or not runner.allowed.remaining
    return Trial(visit, None if is_settled else runner.charged)


def acquit(db: Database, charge: Charge) -> None:
    db.retrying(lambda: Mailboxes(db).acquit(*charge))


class _SuspectRunner(WorkerRunner):
    charged: Charge | None = None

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
        if (message.crashes or 0) <= MAX_CRASHES:
            return super()._attempt(message)
        error = WorkerCrashed(
            f"A process died, or hung for the turn's time-out, {MAX_CRASHES} times while it ran "
            "this message and nothing else."
        )
        return outcomes.failed(message, error, final=True)
