"""Decides which actors' turns share a commit in a worker.

A *turn* is one run of an operation. The commit is most of the cost of a quick turn, and most actors
have one message at a time. So a worker locks up to `MAX_ACTORS` actors in one transaction, runs
each actor's *batch* of turns, and commits them together. Each of those actors then waits for the
others, so only some turns may share:

- The operation must have proved quick in this process. After a slow turn it must prove so again.
- The turn must run none of the project's SQL, which could wait for a lock, or deadlock. A turn that
  begins to is stopped, and runs again in a transaction of its own (see `db/turn_scope.py`).
- The turns must have one time-out, and be for one tenant. A message's column `isolated_by`
  identifies its tenant.

The worker chooses among the actors that wait for one of its threads. Each of those is *marked*:
its row has a `StartMarker`, which says that this worker is about to run the actor. Each actor is
expected to need a *share* of a commit: a fraction of the time, turns or bytes that one commit may
hold. Actors are added until their shares add up to 1.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from django_actors.conf import MIB
from django_actors.mailbox import batch_size
from django_actors.mailbox.start_markers import StartMarker, turn_timeout
from django_actors.mailbox.store.rows import Attempt, MessageRow

MAX_ACTORS = 100
#: The most stored state that a shared commit reads.
MAX_STATE_BYTES = MIB
#: How many quick turns an operation must run before it first shares a commit.
TURNS_TO_PROVE = 10
#: The same, after a turn that ran SQL.
TURNS_AFTER_SQL = 1000
#: The same, for each second of a slow turn. So however rare its slow turns are, an operation holds
#: up other actors for at most a millisecond for each turn that it runs.
TURNS_PER_SLOW_SECOND = 1000


@dataclass(slots=True)
class _OperationRecord:
    """What this process has seen of the turns of one operation."""

    #: How many more quick turns with no SQL the operation must run before it shares a commit.
    turns_to_prove: int = TURNS_TO_PROVE
    #: A moving average of the share of a commit, for batches that start with the operation.
    share: float | None = None
    last_ran_sql: bool = False


#: By actor type and operation.
_records: dict[tuple[str, str], _OperationRecord] = defaultdict(_OperationRecord)


class SharedCommit:
    """Chooses the marked actors that run in one transaction with the actor of `first`."""

    def __init__(self, first: StartMarker) -> None:
        self._tenant_and_timeout = _tenant_and_timeout(first)
        self._room = 1 - _share_of(first)

    @property
    def has_room(self) -> bool:
        return self._room >= 1 / MAX_ACTORS

    def admit(self, marker: StartMarker) -> bool:
        """Return whether the actor may join the commit, and if so count its share."""
        share = _share_of(marker)
        if share > self._room or _tenant_and_timeout(marker) != self._tenant_and_timeout:
            return False
        self._room -= share
        return True


def _tenant_and_timeout(marker: StartMarker) -> tuple[str | None, float]:
    return marker.isolated_by, turn_timeout(marker.address.actor_type, marker.operation or "")


def _share_of(marker: StartMarker) -> float:
    """Return the share of a commit that the actor needs. At 1 or more, the actor runs alone."""
    record = _records.get((marker.address.actor_type, marker.operation or ""))
    # An actor has its own timing if its last batch left messages. Those can fill a commit.
    if record is None or record.turns_to_prove or batch_size.seconds_per_turn(marker.address):
        return 1
    return max(record.share or 0, marker.state_bytes / MAX_STATE_BYTES, 1 / MAX_ACTORS)


def last_ran_sql(marker: StartMarker) -> bool:
    """Return whether the last turn of the operation that the actor is about to run ran SQL."""
    record = _records.get((marker.address.actor_type, marker.operation or ""))
    return record is not None and record.last_ran_sql


def count_that_may_share(messages: Sequence[MessageRow], isolated_by: str | None) -> int:
    """Count the leading messages whose turns may run in a shared commit of this tenant."""
    for index, message in enumerate(messages):
        record = _records.get(message.work)
        if record is None or record.turns_to_prove or message.carried.isolated_by != isolated_by:
            return index
    return len(messages)


def record_batch(attempts: Sequence[Attempt], callback_seconds: float) -> None:
    """Learn from one actor's committed turns.

    `callback_seconds` is what each turn added after the commit, in `on_commit` callbacks and signal
    receivers. The next commit of the thread waits for those too.
    """
    total = 0.0
    for attempt in attempts:
        record, seconds = _records[attempt.message.work], attempt.seconds + callback_seconds
        total += seconds
        needed = TURNS_AFTER_SQL if attempt.used_connection else 0
        if seconds > batch_size.MAX_SECONDS:
            needed = max(needed, int(seconds * TURNS_PER_SLOW_SECOND))
        record.last_ran_sql = attempt.used_connection
        record.turns_to_prove = max(record.turns_to_prove - 1, needed)
    first = _records[attempts[0].message.work]
    share = min(max(total / batch_size.MAX_SECONDS, len(attempts) / batch_size.MAX_TURNS), 1)
    first.share = share if first.share is None else (3 * first.share + share) / 4


def record_refusal(message: MessageRow) -> None:
    """Learn that a turn was stopped from running SQL in a shared commit."""
    _records[message.work].turns_to_prove = TURNS_AFTER_SQL
