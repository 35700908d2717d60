"""Run an actor's messages: lock it, take turns on its state, and commit them together."""

import enum
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.db import Error

from django_actors import tenants
from django_actors.db import Busy, Retrier
from django_actors.db.savepoints import Savepoints
from django_actors.db.statements import SQL
from django_actors.exceptions import Unauthorized
from django_actors.identifiers import Address
from django_actors.mailbox import outcomes, ownership, pace, remembered_keys, reminders
from django_actors.mailbox.changes import announce_change
from django_actors.mailbox.state import State
from django_actors.mailbox.store import instances, pending
from django_actors.mailbox.store.instances import Only
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import Attempt, InstanceRow, MessageRow
from django_actors.mailbox.turn import Interrupted, PreparedTurn
from django_actors.records import MessageStatus
from django_actors.registry import Unrunnable
from django_actors.timing import clock

BATCH_BYTES = 1024 * 1024
# PostgreSQL slows down for everyone once a transaction has more than 64 savepoints that wrote.
BATCH_SAVEPOINTS = 50


class Progress(enum.Enum):
    EMPTY = "every message that was waiting has ended"
    MORE = "there is more to run"
    BLOCKED = "the next message waits to be tried again"
    SUSPECT = "the next message is suspected of a crash"
    UNRUNNABLE = "this process lacks the code for the next message"
    OWN_UNRUNNABLE = "this process lacks the code for the caller's own message"
    BUSY = "the actor could not be had"


@dataclass(frozen=True, slots=True)
class Batch:
    """What one transaction committed, and how it left the mailbox."""

    progress: Progress = Progress.BUSY
    attempts: Sequence[Attempt] = ()
    #: Why it could not go on, in words.
    held_up_by: str = ""
    #: For a call, once there is one: the request id of the message that stands for it.
    stored_as: UUID | None = None

    @property
    def moves(self) -> bool:
        return self.progress in (Progress.MORE, Progress.EMPTY)


class Runner:
    """Runs one actor, one transaction at a time. A call's is in `call`, a worker's in `visits`."""

    def __init__(self, retrier: Retrier, address: Address, own: UUID | None = None) -> None:
        self.db, self.retrier, self.address, self.own = retrier.db, retrier, address, own
        self.mailboxes = MessageStore(self.db)
        self.limit = pace.BATCH_TURNS
        self._size = 1
        # What a failed commit has shown: how many must run one by one, or whose fault it was.
        self._alone = 0
        self._blamed: Attempt | None = None

    def run_mailbox(self, until: UUID | None = None) -> Batch:
        """Commit some messages from the front of the mailbox."""
        return self._commit(lambda: self._run_mail(self._front(), self._size, until))

    def _commit(self, work: Callable[[], Batch]) -> Batch:
        """One transaction: lock the actor, `work`, commit. Raises `Busy` if it cannot be had."""
        while True:
            self._started: list[MessageRow] = []
            self._turns: list[PreparedTurn] = []
            self._attempts: list[Attempt] = []
            self._savepoints = Savepoints(self.db, lazy=True)
            self._size = 1 if self._alone else self._batch_size()
            try:
                with self._holding() as self._instance:
                    self._state = State.of(self.address, self._instance)
                    return work()
            except Interrupted as interrupted:
                error = interrupted.error
                if not self.retrier.recover(error):
                    raise error from error.__cause__
                self._blame(outcomes.conflicted, error)
            except Error as error:
                # Readers can hold up SQLite's commit, through no fault of the turn.
                not_its_fault = self.db.has_single_writer and self.db.is_lock_failure(error)
                if not self._started or self.retrier.in_callers_transaction or not_its_fault:
                    raise
                passing = self.retrier.recover(error)
                self._blame(outcomes.conflicted if passing else outcomes.failed, error)

    def _holding(self) -> AbstractContextManager[InstanceRow]:
        """A caller keeps off an actor that a worker is about to run, or died running."""
        return instances.holding(self.db, self.address, self.retrier.remaining, Only.UNMARKED)

    def _blame(self, ending: Callable[..., Attempt], error: BaseException) -> None:
        """A rollback takes the record of its cause with it, so the next transaction writes that."""
        if len(self._started) > 1:
            self._alone = len(self._started)
        elif self._blamed:
            # Not even the record could be written.
            self._blamed = None
            raise error
        else:
            for turn in self._turns:
                error = turn.secrets.masked_error(error)
            self._blamed = ending(self.db, self._started[0], error)

    def _run_mail(self, waiting: list[MessageRow], most: int, until: UUID | None = None) -> Batch:
        attempts, began = self._attempts, time.monotonic()
        progress, held_up_by = self._run_in_order(waiting[: min(most, self._size)], until)
        took = time.monotonic() - began
        if attempts and attempts[-1].changed_reminders:
            # It may have deleted mail that was read above.
            waiting = pending.front(self.db, self.address, len(attempts) + 1)
        ran = {attempt.message.id for attempt in attempts}
        rest = [message for message in waiting if message.id not in ran]
        if attempts and not attempts[-1].finished:
            progress = Progress.BLOCKED
        elif not rest:
            progress = Progress.EMPTY
        elif progress is Progress.BLOCKED:
            self._on_blocked(rest[0])
        elif attempts:
            self.mailboxes.unpark(rest)
        if attempts:
            pace.record(self.address, took / len(attempts), has_more=bool(rest))
        self._alone = max(0, self._alone - 1) if progress is Progress.MORE else 0
        self._save()
        return Batch(progress, attempts, held_up_by)

    def _batch_size(self) -> int:
        return min(self.limit, pace.turns_to_read(self.address))

    def _front(self) -> list[MessageRow]:
        return pending.front(self.db, self.address, self._size + 1)

    def _may_run(self, message: MessageRow) -> bool:
        return message.crashes is None

    def _on_blocked(self, head: MessageRow) -> None:
        """Parking is left to workers: it is their polls that it spares."""

    def _run_in_order(self, waiting: list[MessageRow], until: UUID | None) -> tuple[Progress, str]:
        stop_at, size = time.monotonic() + pace.BATCH_SECONDS, 0
        savepoints = self.db.connection.savepoint_state + BATCH_SAVEPOINTS
        for message in waiting:
            name = message.operation
            if message.carried.isolated_by != waiting[0].carried.isolated_by:
                # Two tenants never share a commit.
                break
            if message.due_at and message.due_at > clock.now(self.db):
                return Progress.BLOCKED, f"{name} failed, and waits to be tried again"
            if not self._may_run(message):
                return Progress.SUSPECT, f"{name} may have crashed, and needs a worker"
            try:
                attempt = self._run(message)
            except Unrunnable as lacking:
                return Progress.UNRUNNABLE, f"in this process, {lacking}"
            size += len(message.arguments) + len(attempt.result or "")
            if (
                not attempt.finished
                or (until and message.request_id == until)
                # Later turns must see reminders as they now are, and the reverse.
                or attempt.changed_reminders
                or message.reminder is not None
                or size > BATCH_BYTES
                or self.db.connection.savepoint_state >= savepoints
                or time.monotonic() > stop_at
            ):
                break
        return Progress.MORE, ""

    def _run(self, message: MessageRow) -> Attempt:
        attempt = self._attempt(message)
        # At once, so that it keeps its place among what the following turns send.
        outcomes.report(self.db, attempt)
        self._attempts.append(attempt)
        return attempt

    def _attempt(self, message: MessageRow) -> Attempt:
        if (blamed := self._blamed) and _which_try(blamed.message) == _which_try(message):
            self._started.append(message)
            blamed.message = message
            return blamed
        self._blamed = None
        turn = PreparedTurn(
            self._savepoints, message, self._state, ended_before=len(self._attempts)
        )
        self._started.append(message)
        try:
            tenant = tenants.of_carried(message.carried)
            ownership.take(self.db, self.address, tenant, self._instance)
        except Unauthorized as refusal:
            return outcomes.failed(self.db, message, refusal, final=True)
        try:
            self._turns.append(turn)
            return turn.run(own=self.own is not None and message.request_id == self.own)
        except Unrunnable:
            self._started.pop()
            raise

    def _save(self) -> None:
        """Write state and outcomes. Nothing may follow: the COMMIT can travel with them."""
        around = self._attempts[-1].around if self._attempts else None
        if around and around.schemas:
            around.for_commit().run(self._write)
        else:
            self._write()

    def _write(self) -> None:
        db, attempts, now = self.db, self._attempts, clock.now(self.db)
        if not self._has_news():
            # Leaves no row for an actor that was just destroyed, and no lock with a waiter.
            db.roll_back()
            return
        reminders.repeat(db, attempts, now)
        self.mailboxes.delete(
            [a.message.id for a in attempts if a.finished and a.message.is_deleted_when_finished]
        )
        changes = {"updated_at": now, **self._changes()}
        if self._state.kind.is_live and any(a.status is MessageStatus.COMPLETED for a in attempts):
            changes.update(revision=SQL("COALESCE(revision, 0) + 1"))
            announce_change(db)
        instance = instances.saving(db, self._instance.id, changes)
        if not self.mailboxes.record(attempts, [*self._savepoints.releasing(), instance], now):
            raise Busy("The same key was enqueued while its call ran.")
        outcomes.announce(db, attempts)

    def _has_news(self) -> bool:
        return bool(self._attempts)

    def _changes(self) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if self._state.changed:
            changes.update(self._state.columns)
        if self._instance.tenant:
            changes["tenant"] = self._instance.tenant
        if self._instance.started_by and not self._alone:
            changes.update(instances.NO_MARK)
        finished = (attempt.message for attempt in self._attempts if attempt.finished)
        if keyed := [m for m in finished if m.idempotency_key and not m.erased_arguments]:
            changes["remembered_keys"] = remembered_keys.with_keys_of(
                self._instance.remembered_keys, keyed
            )
        return changes


def _which_try(message: MessageRow) -> tuple[UUID, int, int]:
    return message.request_id, message.attempts, message.conflicts
