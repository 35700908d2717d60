"""Decides whether a caller runs the messages ahead of its own, or leaves them to a worker.

Normally the caller runs them, so that a call needs no worker. There are two exceptions:

- The next message cannot run here. Either this process lacks its code, or the message is a
  *suspect*: it may have crashed a worker, so only a worker may run it, in a child process.
- The caller is inside its own transaction, and the messages would outlast its time-out. The caller
  would then roll back all that it had run, and would have kept the worker out meanwhile.

A *caller* is a process that has called one of the actor's operations, and waits for the result. A
*turn* is one run of an operation, for one message, and a *batch* is the turns of one actor that
share a transaction. A mailbox runs in the order of its messages' *sort keys*.
"""

import math
import time
from typing import NamedTuple

from django_actors import carried
from django_actors.db import Busy, Database, Retrier
from django_actors.identifiers import Address
from django_actors.mailbox import batch_size
from django_actors.mailbox.store import pending
from django_actors.models import Worker
from django_actors.models.housekeeping import live_at
from django_actors.registry import find_operation
from django_actors.timing.backoff import Deadline

#: A caller starts on earlier messages if they should fit in this fraction of its remaining time.
_FRACTION_TO_START = 0.5
#: Once it has started, the caller goes on while the rest should fit in this fraction.
_FRACTION_TO_CONTINUE = 0.8
#: A first turn can be unusually slow, so a caller runs this many batches before it judges.
_BATCHES_TO_MEASURE = 3
#: A worker that is running a mailbox finishes a message within one turn plus this many seconds.
_WORKER_DELAY = 0.5


class LeftForWorker(Busy):
    """The caller must wait without the actor's lock, so that a worker can run the next message."""


class _FinishedBatch(NamedTuple):
    ended_at: float
    turns: int


class EarlierMessages:
    """What one caller knows about the messages that are ahead of its own."""

    def __init__(self, retrier: Retrier, address: Address) -> None:
        self.retrier, self.address = retrier, address
        #: Only messages with a lower sort key are earlier. None means the whole mailbox. A call
        #: sets this when it first locks the actor, so that later messages cannot keep it waiting.
        self.cutoff: int | None = None
        self._batches: list[_FinishedBatch] = []
        #: The first message at the last look, and when a running worker should have finished it.
        self._head_id: int | None = None
        self._head_deadline = Deadline(0)

    @property
    def has_run_any(self) -> bool:
        return bool(self._batches)

    def record_batch(self, turns: int) -> None:
        """Note that the caller has run this many of the earlier messages in one batch."""
        if turns:
            self._batches.append(_FinishedBatch(time.monotonic(), turns))

    def record_all_run(self) -> None:
        """Note that the mailbox has been emptied, so that no message counts as earlier any more."""
        self.cutoff = 0

    def require_runnable_here(self) -> None:
        """Raise `LeftForWorker`, unless the caller should lock the actor and run the messages."""
        address = self.address
        if self.has_run_any and self.retrier.in_callers_transaction:
            # The caller's transaction has the actor's lock until it ends, so no worker could help.
            return
        head = next(iter(pending.first_messages(self.retrier.db, address, 1)), None)
        if head is None or (self.cutoff is not None and head.sort_key >= self.cutoff):
            return
        if head.is_suspect:
            raise LeftForWorker(f"{head.operation} may have crashed, and needs a worker")
        if find_operation(address.actor_type, head.operation) is None:
            lacking = f"{address.actor_type} has no operation {head.operation!r}"
            raise LeftForWorker(f"in this process, {lacking}")
        # A message that was sent for a tenant also needs the project's code that restores that
        # tenant, which is called a *carrier*.
        if why := carried.missing_carrier_reason(head.carried.isolated_by):
            raise LeftForWorker(f"in this process, {why}")
        if self.are_left_for_worker():
            raise LeftForWorker(
                "a worker is running more earlier messages than fit in the time-out"
            )

    def are_left_for_worker(self) -> bool:
        """Return True if the messages are too many for this caller, and a worker runs them."""
        return self._need_more_than(_FRACTION_TO_START) and self._is_worker_making_progress()

    def have_proved_too_slow(self) -> bool:
        """Return True if the caller should stop, having timed a few batches of the messages."""
        batches = self._batches
        if len(batches) < _BATCHES_TO_MEASURE or not self._need_more_than(_FRACTION_TO_CONTINUE):
            return False
        # This measurement includes the time between batches. With the turns' time alone, the next
        # caller in this process would start on the messages, and then give up too.
        seconds = batches[-1].ended_at - batches[0].ended_at
        turns = sum(batch.turns for batch in batches[1:])
        batch_size.record(self.address, seconds / turns, has_more=True)
        return True

    def _need_more_than(self, fraction: float) -> bool:
        """Return True if the messages need more than this fraction of the caller's remaining time.

        The answer is False wherever stopping would not help: outside a caller's transaction, on
        SQLite, where that transaction blocks every worker anyway, and if no worker is alive.
        """
        retrier, address = self.retrier, self.address
        db, seconds = retrier.db, batch_size.seconds_per_turn(address)
        if not seconds or not retrier.in_callers_transaction or db.has_single_writer:
            return False
        too_many = math.floor(fraction * retrier.remaining / seconds) + 1
        return pending.has_at_least(db, address, too_many, self.cutoff) and _has_worker(db, address)

    def _is_worker_making_progress(self) -> bool:
        """Return False once the first message has stayed the same for longer than a turn takes.

        A live worker may be unable to run the mailbox: the caller's own transaction may have
        enqueued the messages, or may have locked the actor before.
        """
        first = pending.first_messages(self.retrier.db, self.address, 1)
        head_id = first[0].id if first else None
        if head_id != self._head_id:
            turn_seconds = batch_size.seconds_per_turn(self.address) or 0
            self._head_id, self._head_deadline = head_id, Deadline(turn_seconds + _WORKER_DELAY)
        return bool(self._head_deadline.remaining)


def _has_worker(db: Database, address: Address) -> bool:
    """Return whether a worker with a recent heartbeat serves the actor's type.

    A stopping worker does not count, because it takes no new work.
    """
    live = Worker.objects.on(db).filter(live_at(db.now()), stopping_at=None)
    return any(address.actor_type in types for types in live.values_list("actor_types", flat=True))
