"""Run a message now, in the caller: after the actor's earlier mail, and with no worker.

A call is stored only with its outcome, or once its time is up. Until then nobody else can run it.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from uuid import UUID

from django.db import Error

from django_actors import tenants
from django_actors.db import Busy, Database, Retrier
from django_actors.exceptions import ActorBusy, MessageGone
from django_actors.mailbox import enqueue, ownership, pace, wait_lock
from django_actors.mailbox.backlog import Backlog, LeftForWorker
from django_actors.mailbox.batch import Batch, Progress, Runner
from django_actors.mailbox.idempotency import find_original, is_plainly_new
from django_actors.mailbox.peek import peek
from django_actors.mailbox.store import instances, pending
from django_actors.mailbox.store.instances import Only
from django_actors.mailbox.store.rows import InstanceRow, MessageRow
from django_actors.mailbox.wait import LONGEST_PAUSE, CallResult, result_in, wait_for
from django_actors.registry import Unrunnable

_STORE_SECONDS = 0.1
#: The operations whose last call here needed a savepoint. The next gets it with its lock.
_using_connection: set[tuple[str, str]] = set()


def call(db: Database, message: MessageRow, timeout: float) -> CallResult:
    retrier = db.retrier(timeout)
    unstored = message.is_query and not (message.idempotency_key or message.reply_to)
    if unstored and (result := retrier.run(lambda: _read(db, message))):
        return result
    # A call that waits to be tried again is stored, and ActorBusy must take that back.
    undoable = retrier.in_callers_transaction and message.max_attempts != 1
    with db.transaction(retrier.remaining) if undoable else nullcontext():
        batch = _Call(retrier, message).run()
        request_id = batch.stored_as or _leave_for_later(retrier, message, batch)
        if result := result_in(batch, request_id):
            return result
        is_new = request_id == message.request_id and not (batch.stored_as or retrier.in_doubt)
        if is_new and not retrier.remaining:
            return CallResult(request_id, None, held_up_by=batch.held_up_by)
        try:
            result = wait_for(retrier, message.address, request_id, own=message.request_id)
            return replace(result, held_up_by=result.held_up_by or batch.held_up_by)
        except MessageGone:
            # Raises MessagePruned, if that is why.
            find_original(db, message)
            raise


def _read(db: Database, message: MessageRow) -> CallResult | None:
    """Answer a query from committed state, if no mail is ahead of it."""
    instance = instances.read(db, message.address)
    if instance.has_mail:
        return None
    try:
        return peek(db, message, instance)
    except Unrunnable:
        return None


class _Call(Runner):
    def __init__(self, retrier: Retrier, message: MessageRow) -> None:
        super().__init__(retrier, message.address, own=message.request_id)
        self.message = message
        self._tenant = tenants.of_carried(message.carried)
        self._found_busy = False
        #: It runs first. Where it ends is fixed when the actor is first held.
        self._ahead = Backlog(retrier, message.address)

    def run(self) -> Batch:
        """Commit the earlier mail and then the message. Gives the last batch."""
        retrier, batch = self.retrier, Batch()
        while True:
            was_busy = self._found_busy
            try:
                batch = self._commit(self._run_next)
            except (Busy, Error) as error:
                if not retrier.recover(error):
                    raise
                left = isinstance(error, LeftForWorker)
                # What holds up the mail still does, while someone else looks at it.
                batch = Batch(held_up_by=str(error) if left else batch.held_up_by)
                self._found_busy |= isinstance(error, Busy)
            if self._found_busy and not was_busy:
                if request_id := retrier.run(self._look_before_waiting):
                    return Batch(stored_as=request_id)
            elif batch.progress is Progress.EMPTY and not batch.stored_as:
                self._ahead.before = 0
            elif batch.stored_as or self._is_hopeless(batch):
                return batch
            elif not batch.moves:
                retrier.pause(LONGEST_PAUSE if batch.held_up_by else self.db.longest_pause)

    def _look_before_waiting(self) -> UUID | None:
        ownership.require_use(self.db, self.address, self._tenant)
        request_id = enqueue.stored_as(self.retrier, self.message)
        if request_id is None:
            enqueue.require_room(self.db, self.message)
        return request_id

    def _is_hopeless(self, batch: Batch) -> bool:
        if not self.retrier.remaining or batch.progress is Progress.OWN_UNRUNNABLE:
            return True
        if not self.retrier.in_callers_transaction:
            return False
        # What it has locked now stays locked, and so no worker can come to its help.
        if batch.progress in (Progress.SUSPECT, Progress.UNRUNNABLE):
            return bool(self._ahead.batches) or not self.db.savepoints_release_locks
        return self._ahead.has_proved_too_long()

    def _holding(self) -> AbstractContextManager[InstanceRow]:
        retrier, address, key = self.retrier, self.address, self.message.idempotency_key
        if not self._found_busy and self._ahead.before is None:
            # A transaction may not be able to let go again, so it looks at any mail first.
            wary = retrier.in_callers_transaction and not self.db.has_single_writer
            only = Only.IDLE if wary else Only.UNMARKED
            ahead = self._savepoints if self.message.work in _using_connection else None
            return wait_lock.holding(retrier, address, only, key=key, savepoints=ahead, waits=False)
        self._ahead.require_passable()
        return wait_lock.holding(retrier, address, Only.UNMARKED, key=key)

    def _run_next(self) -> Batch:
        """Some of the earlier mail or, if there is none, the message."""
        db, message = self.db, self.message
        ownership.require_use(db, self.address, self._tenant, self._instance)
        is_new = (
            is_plainly_new(self._instance, message.idempotency_key) and not self.retrier.in_doubt
        )
        if not is_new and (request_id := enqueue.stored_as(self.retrier, message)):
            return Batch(stored_as=request_id)
        if self._instance.has_mail and (waiting := self._front()):
            self._savepoints.spoil()
            if self._ahead.before is None:
                enqueue.require_room(db, message)
                self._ahead.before = pending.next_position(db, self.address)
            if earlier := sum(other.place < self._ahead.before for other in waiting):
                batch = self._run_mail(waiting, earlier)
                self._ahead.ran(len(batch.attempts))
                return batch
        else:
            pace.forget(self.address)
        try:
            attempt = self._run(message)
        except Unrunnable as lacking:
            return Batch(Progress.OWN_UNRUNNABLE, held_up_by=f"in this process, {lacking}")
        note = _using_connection.add if self._savepoints.were_used else _using_connection.discard
        note(message.work)
        if attempt.changed_reminders:
            self.mailboxes.unpark(pending.front(db, self.address, 1))
        self._save()
        return Batch(Progress.EMPTY, [attempt], stored_as=message.request_id)


def _leave_for_later(retrier: Retrier, message: MessageRow, batch: Batch) -> UUID:
    if not retrier.in_callers_transaction:
        # Storing it is what makes a time-out safe, so it gets a moment of its own.
        return enqueue.store(retrier.with_at_least(_STORE_SECONDS), message)
    ownership.require_use(retrier.db, message.address, tenants.of_carried(message.carried))
    if original := find_original(retrier.db, message):
        return original.request_id
    why = batch.held_up_by or ("it has too much earlier mail" if batch.moves else "it is locked")
    raise ActorBusy(
        f"{message.address} cannot be had within {retrier.seconds:g} s ({why}), and a call inside "
        "a transaction cannot be left for later. Nothing was stored."
    )
