"""How long turns take, as this process has seen them: what a batch or a backlog will come to."""

import time

from django_actors.identifiers import Address

# What bounds a batch, and so how long its first outcome and the next caller are kept waiting.
BATCH_TURNS = 250
BATCH_SECONDS = 0.025

_MOST_ACTORS = 10_000
_TRUSTED_SECONDS = 30

#: Seconds a turn, and until when that is trusted, for actors that were left with mail.
_of_actor: dict[Address, tuple[float, float]] = {}
#: Turns a second. In a mean of rates, one slow batch counts for little.
_of_type: dict[str, float] = {}


def record(address: Address, seconds_each: float, *, has_more: bool) -> None:
    seconds_each = max(seconds_each, BATCH_SECONDS / BATCH_TURNS / 2)
    rate = 1 / seconds_each
    _of_type[address.actor_type] = (2 * _of_type.get(address.actor_type, rate) + rate) / 3
    if len(_of_actor) >= _MOST_ACTORS:
        _of_actor.clear()
    if has_more:
        _of_actor[address] = seconds_each, time.monotonic() + _TRUSTED_SECONDS
    else:
        forget(address)


def forget(address: Address) -> None:
    _of_actor.pop(address, None)


def seconds_each(address: Address) -> float | None:
    seconds, until = _of_actor.get(address, (None, 0))
    return seconds if time.monotonic() < until else None


def turns_to_read(address: Address) -> int:
    """Enough for a batch."""
    seconds = seconds_each(address)
    return _fitting(1 / seconds) if seconds else BATCH_TURNS


def turns_to_mark(address: Address) -> int:
    """The same, for a worker. A crash makes suspects of as many, so it starts with one."""
    seconds = seconds_each(address)
    return _fitting(1 / seconds if seconds else _of_type.get(address.actor_type, 0))


def _fitting(rate: float) -> int:
    return max(1, min(int(2 * BATCH_SECONDS * rate), BATCH_TURNS))
