"""Estimates how many turns fit in a batch, from the turns that this process has timed.

A *turn* is one run of an operation, for one message, and a *batch* is the turns of one actor that
share a transaction. Its size is limited, because the first turn's outcome and the actor's next
caller both wait until the whole batch has committed.

An actor with a large state has a *setup time*: its batch's first turn converts the whole state,
which the later turns need not do. Such a batch may last longer, or it would hold only that turn.
"""

import time
from typing import NamedTuple

from django_actors.identifiers import Address

MAX_TURNS = 250
#: A batch starts no further turn after this many seconds.
MAX_SECONDS = 0.025
#: The most seconds for which a batch goes on after its setup time.
_MAX_SECONDS_AFTER_SETUP = 0.25
#: No turn counts as quicker than this.
_QUICKEST_TURN = MAX_SECONDS / MAX_TURNS / 2
#: Past this many actors, all the timings of single actors are dropped.
_MAX_TIMED_ACTORS = 10_000
#: How many seconds an actor's own timing is used for.
_TIMING_LIFETIME = 30


class _Timing(NamedTuple):
    seconds_per_turn: float
    turns_per_batch: int
    expires_at: float


#: The timing of each actor that was left with pending messages.
_actor_timings: dict[Address, _Timing] = {}
#: A moving average for each actor type. One slow batch moves an average of rates much less than it
#: would move an average of durations.
_turns_per_second: dict[str, float] = {}


def max_seconds(setup_seconds: float) -> float:
    """Return the seconds after which a batch with this setup time starts no further turn.

    The batch goes on for twice its setup time, so that the setup takes only a third of the whole.
    """
    return setup_seconds + max(MAX_SECONDS, min(2 * setup_seconds, _MAX_SECONDS_AFTER_SETUP))


def record(
    address: Address,
    turn_seconds: float,
    *,
    has_more: bool,
    turns: int = 1,
    setup_seconds: float = 0,
) -> None:
    """Note the average length of a batch's `turns`. `has_more` says whether messages are left."""
    turn_seconds = max(turn_seconds, _QUICKEST_TURN)
    rate, actor_type = 1 / turn_seconds, address.actor_type
    _turns_per_second[actor_type] = (2 * _turns_per_second.get(actor_type, rate) + rate) / 3
    if len(_actor_timings) >= _MAX_TIMED_ACTORS:
        _actor_timings.clear()
    if has_more:
        without_setup = max(turn_seconds - setup_seconds / turns, _QUICKEST_TURN)
        size = _size_for((max_seconds(setup_seconds) - setup_seconds) / without_setup)
        _actor_timings[address] = _Timing(turn_seconds, size, time.monotonic() + _TIMING_LIFETIME)
    else:
        forget(address)


def forget(address: Address) -> None:
    """Drop the timing of an actor whose mailbox is empty. Its next messages may differ."""
    _actor_timings.pop(address, None)


def _timing(address: Address) -> _Timing | None:
    timing = _actor_timings.get(address)
    return timing if timing and time.monotonic() < timing.expires_at else None


def seconds_per_turn(address: Address) -> float | None:
    return timing.seconds_per_turn if (timing := _timing(address)) else None


def turns_to_read(address: Address) -> int:
    """Return how many messages to read for the actor's next batch."""
    return timing.turns_per_batch if (timing := _timing(address)) else MAX_TURNS


def turns_to_mark(address: Address) -> int:
    """Return the most turns that a worker's next batch may hold.

    The worker records this number on the actor's row first (see `mailbox.start_markers`). If it
    then crashes, each of that many messages must be rerun by itself, to find the one at fault. That
    is slow, so with no timing the answer is 1.
    """
    if timing := _timing(address):
        return timing.turns_per_batch
    return _size_for(MAX_SECONDS * _turns_per_second.get(address.actor_type, 0))


def _size_for(turns_that_fit: float) -> int:
    """Return twice as many turns as should fit in a batch, in case the next are quicker."""
    return max(1, min(int(2 * turns_that_fit), MAX_TURNS))
