"""Runs an actor's mailbox, one transaction at a time, for a caller or for a worker."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable
from typing import TypeVar
from uuid import UUID

from django.db import Error

from django_actors.db import Database, statements
from django_actors.db.rows import InstanceRow, MessageRow
from django_actors.identifiers import Address
from django_actors.registry import Unrunnable
from django_actors.services import mailbox
from django_actors.services.batch import Batch
from django_actors.services.endings import Ending, conflicted, failed
from django_actors.services.turn import Interrupted, prepare, run_turn
from django_actors.timing import clock
from django_actors.timing.backoff import Deadline

T = TypeVar("T")

# What bounds a batch, and so how long its first outcome and the next caller are kept waiting.
BATCH_TURNS = 250
BATCH_SECONDS = 0.025
BATCH_BYTES = 1024 * 1024
# PostgreSQL slows down for everyone once a transaction has more than 64 savepoints that wrote.
BATCH_SAVEPOINTS = 50


class Progress(enum.Enum):
    EMPTY = "every message that was waiting has ended"
    MORE = "there is more to run"
    BLOCKED = "the next message waits to be tried again"
    SUSPECT = "the next message is suspected of a crash"
    UNRUNNABLE = "this process lacks the code for the next message"


class Runner:
    """Remembers, from one transaction to the next, what a failed commit has shown."""

    runs_suspects = False
    parks = False

    def __init__(
        self, db: Database, address: Address, deadline: Deadline, own: UUID | None = None
    ) -> None:
        self.db = db
        self.address = address
        self.deadline = deadline
        self.own = own
        self.limit = BATCH_TURNS
        #: What the last transaction committed.
        self.endings: list[Ending] = []
        #: Why the last batch could not go on, in words.
        self.held_up_by = ""
        self.commit_in_doubt = False
        self._run_alone = 0
        self._started: list[MessageRow] = []
        self._failure: Ending | None = None

    def lock(self) -> InstanceRow:
        """A caller keeps off an actor that a worker is about to run, or died running."""
        return statements.lock_instance(self.db, self.address, unless_started=True)

    def commit(self, work: Callable[[Batch], T]) -> T:
        """Do `work` in a transaction that holds the actor. Raises `Busy` if it cannot be had."""
        while True:
            self._started, self.endings = [], []
            try:
                with self.db.transaction(self.deadline.remaining, opened=False):
                    batch = Batch(self.db, self.address, self.lock())
                    answer = work(batch)
            except Interrupted as interrupted:
                error = interrupted.error
                if not self.db.recover(error):
                    raise error from error.__cause__
                self._blame(conflicted, error)
            except Error as error:
                # Readers can hold up SQLite's commit, through no fault of the turn.
                not_its_fault = self.db.one_writer and self.db.is_lock_failure(error)
                if not self._started or self.db.in_transaction or not_its_fault:
                    raise
                transient = self.db.recover(error)
                self.commit_in_doubt |= transient
                self._blame(conflicted if transient else failed, error)
            else:
                self.endings = batch.endings
                return answer

    def _blame(
        self, ending: Callable[[MessageRow, BaseException], Ending], error: BaseException
    ) -> None:
        """A rollback takes the record of its cause with it, so the next transaction writes that."""
        if len(self._started) > 1:
            self._run_alone = len(self._started)
        elif self._failure:
            # Not even the record could be written.
            self._failure = None
            raise error
        else:
            self._failure = ending(self._started[0], error)

    def run(self, batch: Batch, message: MessageRow) -> Ending:
        runnable = prepare(self.db, message, batch.state)
        runnable.ended_before = len(batch.endings)
        self._started.append(message)
        ending = self._failure
        if ending and _attempt(ending.message) == _attempt(message):
            ending.message = message
        else:
            self._failure = None
            ending = run_turn(self.db, runnable, own=message.request_id == self.own)
        return batch.add(ending)

    def run_mailbox(self, until: UUID | None = None) -> Progress:
        """Commit one batch from the front of the mailbox."""
        return self.commit(lambda batch: self.run_batch(batch, until))

    def run_batch(self, batch: Batch, until: UUID | None = None) -> Progress:
        limit, mail = self.batch_size, batch.instance.mail
        if mail is None:
            mail = statements.read_mailbox(self.db, self.address, limit + 1)
        progress = self._run_in_order(batch, mail[:limit], until)
        rest = mail[len(batch.endings) :]
        if batch.endings and batch.endings[-1].changed_reminders:
            # It may have deleted mail that was read above.
            done = {ending.message.id for ending in batch.endings}
            mail = statements.read_mailbox(self.db, self.address, len(done) + 1)
            rest = [message for message in mail if message.id not in done]
        if batch.endings and not batch.endings[-1].finished:
            progress = Progress.BLOCKED
        elif not rest:
            progress = Progress.EMPTY
        elif progress is Progress.BLOCKED and self.parks:
            mailbox.park(self.db, rest[0])
        elif batch.endings:
            mailbox.unpark(self.db, rest[0])
        self._run_alone = max(0, self._run_alone - 1) if progress is Progress.MORE else 0
        self.save(batch, progress)
        return progress

    def save(self, batch: Batch, progress: Progress) -> None:
        if batch.endings:
            batch.save()
        elif batch.instance.created or not self.parks:
            # Leaves no row for an actor that was just destroyed, and no lock with a waiter.
            self.db.connection.set_rollback(True)

    @property
    def batch_size(self) -> int:
        return 1 if self._run_alone else self.limit

    @property
    def sorting_out(self) -> bool:
        """Messages that failed at a shared commit are still being run one by one."""
        return self._run_alone > 0

    def _run_in_order(self, batch: Batch, mail: list[MessageRow], until: UUID | None) -> Progress:
        stop_at = time.monotonic() + BATCH_SECONDS
        savepoints = self.db.connection.savepoint_state + BATCH_SAVEPOINTS
        size, self.held_up_by = 0, ""
        for message in mail:
            if message.due_at and message.due_at > clock.now():
                self.held_up_by = f"{message.operation} failed, and waits to be tried again"
                return Progress.BLOCKED
            if message.crashes is not None and not self.runs_suspects:
                self.held_up_by = f"{message.operation} may have crashed, and needs a worker"
                return Progress.SUSPECT
            try:
                ending = self.run(batch, message)
            except Unrunnable as lacking:
                self.held_up_by = f"in this process, {lacking}"
                return Progress.UNRUNNABLE
            size += len(message.arguments) + len(ending.result or "")
            if (
                not ending.finished
                or message.request_id == until
                # Later turns must see reminders as they now are, and the reverse.
                or ending.changed_reminders
                or message.reminder is not None
                or size > BATCH_BYTES
                or self.db.connection.savepoint_state >= savepoints
                or time.monotonic() > stop_at
            ):
                break
        return Progress.MORE


def _attempt(message: MessageRow) -> tuple[UUID, int, int]:
    return message.request_id, message.attempts, message.conflicts
