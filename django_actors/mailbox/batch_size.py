"""Estimates how many turns fit in a batch, from the turns that this process has timed.

A *turn* is one run of an operation, for one message, and a *batch* is the turns of one actor that
share a transaction. Its size is limited, because the first turn's outcome and the actor's next
caller both wait until the whole batch has committed.
"""

import time

from django_actors.identifiers import Address

MAX_TURNS = 250
#: A batch starts no further turn after this many seconds.
MAX_SECONDS = 0.025
#: Past this many actors, all the timings of single actors are dropped.
_MAX_TIMED_ACTORS = 10_000
#: How many seconds an actor's own timing is used for.
_TIMING_LIFETIME = 30

#: For each actor that was left with pending messages: seconds per turn, and when that expires.
_actor_timings: dict[Address, tuple[float, float]] = {}
#: A moving average for each actor type. One slow batch moves an average of rates much less than it
#: would move an average of durations.
_turns_per_second: dict[str, float] = {}


def record(address: Address, turn_seconds: float, *, has_more: bool) -> None:
    """Note the average length of a batch's turns. `has_more` says whether messages are left."""
    turn_seconds = max(turn_seconds, MAX_SECONDS / MAX_TURNS / 2)
    rate, actor_type = 1 / turn_seconds, address.actor_type
    _turns_per_second[actor_type] = (2 * _turns_per_second.get(actor_type, rate) + rate) / 3
    if len(_actor_timings) >= _MAX_TIMED_ACTORS:
        _actor_timings.clear()
    if has_more:
        _actor_timings[address] = turn_seconds, time.monotonic() + _TIMING_LIFETIME
    else:
        forget(address)


def forget(address: Address) -> None:
    """Drop the timing of an actor whose mailbox is empty. Its next messages may differ."""
    _actor_timings.pop(address, None)


def seconds_per_turn(address: Address) -> float | None:
    seconds, expires_at = _actor_timings.get(address, (None, 0))
    return seconds if time.monotonic() < expires_at else None


def turns_to_read(address: Address) -> int:
    """Return how many messages to read for the actor's next batch."""
    seconds = seconds_per_turn(address)
    return _turns_at(1 / seconds) if seconds else MAX_TURNS


def turns_to_mark(address: Address) -> int:
    """Return the most turns that a worker's next batch may hold.

    The worker records this number on the actor's row first (see `mailbox.start_markers`). If it
    then crashes, each of that many messages must be rerun by itself, to find the one at fault. That
    is slow, so with no timing the answer is 1.
    """
    seconds = seconds_per_turn(address)
    return _turns_at(1 / seconds if seconds else _turns_per_second.get(address.actor_type, 0))


def _turns_at(turns_per_second: float) -> int:
    """Return twice as many turns as should fit in `MAX_SECONDS`, in case the next are quicker."""
    return max(1, min(int(2 * MAX_SECONDS * turns_per_second), MAX_TURNS))
