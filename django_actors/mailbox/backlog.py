"""The earlier mail that a caller should keep its hands off."""

import math
import time

from django_actors import carried
from django_actors.db import Busy, Database, Retrier
from django_actors.identifiers import Address
from django_actors.mailbox import pace
from django_actors.mailbox.store import pending
from django_actors.models import Worker
from django_actors.models.workers import live_at
from django_actors.registry import find_operation
from django_actors.timing.backoff import Deadline

#: The share of its time that a caller's earlier mail may need: to start on it, and to go on.
_TO_START, _TO_GO_ON = 0.5, 0.8
#: A first turn can be slow for reasons of its own, so a backlog is judged by this many batches.
_TRIAL_BATCHES = 3
#: A worker that is draining a mailbox ends a message within a turn and this many seconds.
_WORKERS_DELAY = 0.5


class LeftForWorker(Busy):
    """The caller waits without the actor's lock, which would only keep a worker out."""


class Backlog:
    """What one caller makes of the mail ahead of it."""

    def __init__(self, retrier: Retrier, address: Address) -> None:
        self.retrier, self.address = retrier, address
        #: Only mail before this place counts. None is all of it.
        self.before: int | None = None
        #: When each batch that the caller has run ended, and how many turns it had.
        self.batches: list[tuple[float, int]] = []
        self._head: list[int] = []
        self._patience = Deadline(0)

    def require_passable(self) -> None:
        """Raises `LeftForWorker` unless the caller should take the actor, and run that mail."""
        address = self.address
        if self.batches and self.retrier.in_callers_transaction:
            # What it has locked stays locked, and so no worker can come to its help.
            return
        head = next(iter(pending.front(self.retrier.db, address, 1)), None)
        if head is None or (self.before is not None and head.place >= self.before):
            return
        if head.crashes is not None:
            raise LeftForWorker(f"{head.operation} may have crashed, and needs a worker")
        if find_operation(address.actor_type, head.operation) is None:
            lacking = f"{address.actor_type} has no operation {head.operation!r}"
            raise LeftForWorker(f"in this process, {lacking}")
        if why := carried.lacking(head.carried.isolated_by):
            raise LeftForWorker(f"in this process, {why}")
        if self.is_left_for_worker():
            raise LeftForWorker("a worker is running more earlier mail than fits in the time-out")

    def is_left_for_worker(self) -> bool:
        return self._is_too_long(_TO_START) and self._is_moving()

    def ran(self, turns: int) -> None:
        if turns:
            self.batches.append((time.monotonic(), turns))

    def has_proved_too_long(self) -> bool:
        if len(self.batches) < _TRIAL_BATCHES or not self._is_too_long(_TO_GO_ON):
            return False
        # With the time between its turns, or the next caller would start on it and give up too.
        took = self.batches[-1][0] - self.batches[0][0]
        turns = sum(turns for _, turns in self.batches[1:])
        pace.record(self.address, took / turns, has_more=True)
        return True

    def _is_too_long(self, share: float) -> bool:
        """Whether the caller's transaction would run out of time, and undo what a worker keeps."""
        retrier, address = self.retrier, self.address
        db, seconds = retrier.db, pace.seconds_each(address)
        if not seconds or not retrier.in_callers_transaction or db.has_single_writer:
            return False
        too_many = math.floor(share * retrier.remaining / seconds) + 1
        return pending.has_at_least(db, address, too_many, self.before) and _has_worker(db, address)

    def _is_moving(self) -> bool:
        """No worker can run mail that the caller's transaction has sent, or whose actor it has."""
        head = [message.id for message in pending.front(self.retrier.db, self.address, 1)]
        if head != self._head:
            turn = pace.seconds_each(self.address) or 0
            self._head, self._patience = head, Deadline(turn + _WORKERS_DELAY)
        return bool(self._patience.remaining)


def _has_worker(db: Database, address: Address) -> bool:
    live = Worker.objects.on(db).filter(live_at(db.now()))
    return any(address.actor_type in types for types in live.values_list("actor_types", flat=True))
