"""A worker's visit to an actor that it has marked: one batch, within the turns' time-out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django_actors.conf import settings
from django_actors.db import Busy, Database
from django_actors.mailbox import pace
from django_actors.mailbox.batch import Batch, Progress, Runner
from django_actors.mailbox.start_markers import LOCK_WAIT, Mark, time_out
from django_actors.mailbox.store import instances, pending
from django_actors.mailbox.store.rows import Attempt, InstanceRow, MessageRow
from django_actors.timing.backoff import Deadline


class Overrun(Exception):
    """The transaction outlasted its time-out. It must not commit, and its mark must stay."""


class MarkLost(Exception):
    """Another worker took this one for dead, or the mailbox was emptied."""


class Visit(NamedTuple):
    """What a worker needs to know of a batch. Unlike a `Batch`, a child process can send it."""

    progress: Progress = Progress.BUSY
    held_up_by: str = ""
    ran: bool = False
    #: Whether a turn ran SQL of its own, as it does to enqueue a delivery.
    used_connection: bool = False
    retry_at: datetime | None = None
    conflicted: bool = False


class WorkerRunner(Runner):
    def __init__(self, db: Database, mark: Mark, worker: str) -> None:
        super().__init__(db.retrier(LOCK_WAIT), mark.address)
        self.worker, self.limit, self._until = worker, mark.turns, mark.until
        #: Set if its batch left the actor marked for another.
        self.renewed: Mark | None = None
        #: Told how many seconds the turns may take, once the actor is held.
        self.on_lock: Callable[[float], None] = lambda seconds: None
        self.allowed = Deadline(settings.TURN_TIMEOUT)
        self._savepoint_state = db.connection.savepoint_state

    def visit(self) -> Visit:
        batch = self.run_mailbox()
        used = self.db.connection.savepoint_state != self._savepoint_state
        visit = Visit(batch.progress, batch.held_up_by, bool(batch.attempts), used)
        for last in batch.attempts[-1:]:
            return visit._replace(retry_at=last.retry_at, conflicted=last.conflicted)
        return visit

    @property
    def sorting_out(self) -> bool:
        """Messages that failed at a shared commit are being run one by one, under the mark."""
        return self._alone > 0

    @contextmanager
    def _holding(self) -> Iterator[InstanceRow]:
        db, address, limit = self.db, self.address, self._size + 1
        first = instances.locking_existing(db, address), pending.reading(db, address, limit)
        with db.transaction(self.retrier.remaining, *first) as (locked, rows):
            if not locked and instances.marked_by(db, address) == self.worker:
                raise Busy(f"{address} is locked by other work.")
            if not locked or (instance := InstanceRow(*locked[0])).started_by != self.worker:
                raise MarkLost
            self._waiting = pending.in_order(db, address, rows, limit)
            seconds = next(map(time_out, self._waiting), settings.TURN_TIMEOUT)
            if seconds != settings.TURN_TIMEOUT:
                db.limit_transaction(seconds)
            self.allowed = Deadline(seconds)
            self.on_lock(seconds)
            yield instance

    def _front(self) -> list[MessageRow]:
        return self._waiting

    def _run_mail(self, waiting: list[MessageRow], most: int, until: UUID | None = None) -> Batch:
        """Only turns with the same time-out share a transaction."""
        operations = [message.operation for message in waiting]
        firsts = sorted(map(operations.index, set(operations)))[1:]
        unlike = (index for index in firsts if time_out(waiting[index]) != self.allowed.seconds)
        return super()._run_mail(waiting, next(unlike, len(waiting)), until)

    def _on_blocked(self, head: MessageRow) -> None:
        self.mailboxes.park(head)

    def _has_news(self) -> bool:
        """If nothing else, that the mark is gone."""
        return True

    def _changes(self) -> dict[str, Any]:
        changes, attempts, self.renewed = super()._changes(), self._attempts, None
        following = self._waiting[len(attempts) :]
        may_go_on = attempts and attempts[-1].finished and following and not self.sorting_out
        if may_go_on and following[0].place < self._until:
            self.renewed = Mark(self.address, pace.turns_to_mark(self.address), self._until)
            changes.update(instances.marked(self.db, self.worker, self.renewed.turns))
        return changes

    def _run(self, message: MessageRow) -> Attempt:
        try:
            return super()._run(message)
        finally:
            if not self.allowed.remaining:
                raise Overrun(f"{self.address}.{message.operation} ({message.request_id})")
