"""Run a message now, in the caller: after the actor's earlier mail, and with no worker."""

from __future__ import annotations

from contextlib import nullcontext
from uuid import UUID

from django.db import Error

from django_actors.db import Busy, Database, statements
from django_actors.db.rows import MessageRow
from django_actors.exceptions import ActorBusy, MessageGone
from django_actors.registry import Unrunnable, actor_types
from django_actors.services.batch import Batch
from django_actors.services.endings import log
from django_actors.services.enqueue import enqueue, is_stored, require_room
from django_actors.services.keys import find_original
from django_actors.services.mailbox import mend
from django_actors.services.runner import Progress, Runner
from django_actors.services.state import State
from django_actors.services.turn import Interrupted, prepare, run_turn
from django_actors.services.wait import Answer, wait
from django_actors.timing.backoff import Deadline

#: A lock is polled, which is not fair. After this long a call takes its place in the mailbox.
QUEUE_AFTER = 0.5
_STORE_SECONDS = 0.1


def call(db: Database, message: MessageRow, deadline: Deadline) -> Answer:
    unstored = message.is_query and not (message.idempotency_key or message.reply_to)
    if unstored and (answer := db.retrying(lambda: _read(db, message), deadline)):
        return answer
    # A call that waits to be tried again is stored, and ActorBusy must take that back.
    undoable = db.in_transaction and message.max_attempts != 1
    with db.transaction(deadline.remaining) if undoable else nullcontext():
        return _Call(db, message, deadline).answer()


def _read(db: Database, message: MessageRow) -> Answer | None:
    """Answer a query from committed state, if no mail is ahead of it."""
    instance = statements.read_instance(db, message.address)
    if instance.has_mail:
        return None
    state = State(actor_types[message.address.actor_type], instance.state, instance.state_version)
    try:
        ending = run_turn(db, prepare(db, message, state), own=True)
    except Unrunnable:
        return None
    except Interrupted as interrupted:
        raise interrupted.error from interrupted.error.__cause__
    log(ending)
    return Answer.of(ending) if ending.finished else None


class _Call:
    def __init__(self, db: Database, message: MessageRow, deadline: Deadline) -> None:
        self.db = db
        self.message = message
        self.deadline = deadline
        self.runner = Runner(db, message.address, deadline, own=message.request_id)
        self.in_callers_transaction = db.in_transaction
        self.caught_up = False
        self.looked = False

    def answer(self) -> Answer:
        try:
            return wait(self.runner, self._run_here() or self._queue())
        except MessageGone:
            # Raises MessagePruned, if that is why.
            find_original(self.message)
            raise

    def _run_here(self) -> UUID | None:
        """The request id once the message is stored; None if it has to queue."""
        while True:
            try:
                step = self.runner.commit(self._step)
            except Busy:
                if self._need_not_wait():
                    return None
                step = None
            except Error as error:
                if not self.db.recover(error):
                    raise
                step = None
            if isinstance(step, UUID):
                return step
            # Whatever is in the mailbox from then on was sent after this call began.
            self.caught_up |= step is Progress.EMPTY
            if step in (Progress.MORE, Progress.EMPTY):
                if not self.deadline.remaining:
                    return None
            elif self._should_queue(step) or not self.deadline.pause(self.db.longest_pause):
                return None

    def _step(self, batch: Batch) -> UUID | Progress:
        """One transaction: either some of the earlier mail, or the message itself."""
        message = self.message
        if self.runner.commit_in_doubt and is_stored(message):
            return message.request_id
        if original := find_original(message):
            return original.request_id
        if batch.instance.has_mail and not self.caught_up:
            require_room(message)
            return self.runner.run_batch(batch)
        try:
            ending = self.runner.run(batch, message)
        except Unrunnable:
            return Progress.UNRUNNABLE
        if ending.changed_reminders:
            mend(self.db, message.address, batch.instance)
        batch.save()
        return message.request_id

    def _need_not_wait(self) -> bool:
        """The key has a message already, or a worker has the actor and will run this too."""
        if self.looked:
            return False
        self.looked = True
        db, message = self.db, self.message
        return db.retrying(
            lambda: bool(
                find_original(message)
                or (not db.in_transaction and statements.started_by(db, message.address))
            ),
            self.deadline,
        )

    def _should_queue(self, step: Progress | None) -> bool:
        if self.in_callers_transaction:
            return False
        return step is not None or self.deadline.elapsed > QUEUE_AFTER

    def _queue(self) -> UUID:
        if not self.in_callers_transaction:
            # Storing it is what makes a time-out safe, so it gets a moment of its own.
            deadline = Deadline(max(self.deadline.remaining, _STORE_SECONDS))
            return enqueue(self.db, self.message, deadline, again=self.runner.commit_in_doubt)
        if original := find_original(self.message):
            return original.request_id
        raise ActorBusy(
            f"{self.message.address} was not free within {self.deadline.seconds:g} s, and a call "
            "inside a transaction cannot be left for later. Nothing was stored."
        )
