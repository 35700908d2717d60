"""Parse a channel's rate limit, such as "10/s", and work out when sends may start under it.

A *start* is the start of one send. Starts are spread evenly: under "10/s" one comes due every 100
ms. The only stored state is the time at which the last used start was due, which the deliveries
engine keeps in a rate-limit row and passes in as `last`.

Integer times here are nanoseconds since 1970, and integer lengths are nanoseconds.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Self

from django_actors.exceptions import InvalidArguments, InvalidPayload
from django_actors.timing import clock

MAX_COUNT = 1_000_000
SHORTEST_PERIOD, LONGEST_PERIOD = timedelta(milliseconds=10), timedelta(days=31)

# The manual promises that no period holds over 10% more starts than the rate's count. The next two
# fractions of the period must add up to less than that.

#: A start that was not used when it came due can still be used for this fraction of the period, so
#: that a worker which polls a little late still reaches the full rate.
_CATCH_UP = 0.04
#: A send may begin up to this fraction of the period after a worker has claimed its delivery.
_LATEST_START = 0.055

_FORM = re.compile(
    r"([0-9]{1,9}|[0-9]{1,3}(?:[,_][0-9]{3}){1,2})\s*(?:/|per\s)\s*(.+)", re.IGNORECASE
)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def nanoseconds(since: datetime | timedelta) -> int:
    """Return a timedelta in nanoseconds, or a datetime in nanoseconds since 1970."""
    length = since - _EPOCH if isinstance(since, datetime) else since
    return length // timedelta(microseconds=1) * 1000


_LARGEST_SKEW = nanoseconds(clock.LARGEST_SKEW)


@dataclass(frozen=True)
class Rate:
    """A limit of `count` starts in each `period`. `text` is the form to show to people."""

    count: int
    period: timedelta
    text: str

    @classmethod
    def parse(cls, value: object, name: str) -> Self:
        """Parse text such as "10/s" or "500 per 5m". `name` is the option's name, for errors."""
        advice = 'Write a whole count and a duration, as in "10/s" or "500/5m".'
        if not isinstance(value, str):
            raise InvalidArguments(f"{name} is {type(value).__name__}. {advice}")
        found = _FORM.fullmatch(value.strip())
        if found is None:
            raise InvalidPayload(f"{name} is {value[:100]!r}. {advice}")
        count, length = int(found[1].replace(",", "")), found[2]
        period = clock.duration(f"1{length}" if length.isalpha() else length, name)
        if not 1 <= count <= MAX_COUNT:
            raise InvalidPayload(f"{name} is {value!r}, expected a count of 1 to {MAX_COUNT:,}.")
        if not SHORTEST_PERIOD <= period <= LONGEST_PERIOD:
            raise InvalidPayload(f"{name} is {value!r}, expected a period of 10 ms to 31 days.")
        return cls(count, period, f"{count}/{length}")

    def __str__(self) -> str:
        return self.text

    @cached_property
    def interval(self) -> int:
        """The nanoseconds between two starts, rounded up."""
        return -(-nanoseconds(self.period) // self.count)

    @property
    def latest_start(self) -> float:
        """The most seconds that may pass between claiming a delivery and starting to send it."""
        return self.period.total_seconds() * _LATEST_START

    def next_start(self, last: int, now: int) -> int:
        """Return when the next unused start is due, which may be in the past.

        Starts that have been due for longer than the `_CATCH_UP` fraction are skipped, so that an
        idle channel does not save up a burst.
        """
        if last > now + _LARGEST_SKEW:
            # A start is never used before it is due, so a `last` in the future was stored by a
            # clock that was ahead, and is ignored.
            return now
        due = last + self.interval
        catch_up = int(nanoseconds(self.period) * _CATCH_UP)
        if now - due <= catch_up:
            return due
        return now - catch_up // self.interval * self.interval

    def starts_due(self, last: int, now: int) -> int:
        """Return how many sends may start now."""
        return max(0, (now - self.next_start(last, now)) // self.interval + 1)
