"""The records that a status is made of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import dropwhile, islice

from django.utils.translation import gettext as _

from django_actors.registry.queues import PREFIX, is_queue
from django_actors.timing import clock

CAP = 10_000


@dataclass(frozen=True, slots=True)
class Count:
    """`capped` means "at least": counting stopped early. As text, `12` or `10,000+`."""

    value: int = 0
    capped: bool = False
    #: An estimate of how many were not counted, where one can be made.
    beyond: float = field(default=0, compare=False)

    def __add__(self, other: Count) -> Count:
        capped = self.capped or other.capped
        return Count(self.value + other.value, capped, self.beyond + other.beyond)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __str__(self) -> str:
        return f"{self.value:,}{'+' * self.capped}"


def total_of(numbers: Iterable[int], cap: int) -> Count:
    return sum((Count(number, number >= cap) for number in numbers), Count())


class Tally:
    """Counts by name among the first `cap` rows. Past them, any name may have more."""

    def __init__(self, found: Mapping[str, tuple[int, int]], cap: int) -> None:
        self.names = {name: count for name, (count, _id) in found.items()}
        self.total = total_of([sum(self.names.values())], cap)

    def of(self, name: str) -> Count:
        return Count(self.names.get(name, 0), self.total.capped)


def in_words(age: timedelta) -> str:
    """Its two largest units, such as `3h 5m`."""
    # Translators: a number of seconds, as short as it can be written. The next three are alike.
    seconds = _("%(number)ss")
    if age < timedelta(seconds=1):
        fraction = age.total_seconds() if age >= timedelta(milliseconds=1) else 0
        return seconds % {"number": f"{fraction:.2g}"}
    parts = [
        (_("%(number)sd"), age.days),
        (_("%(number)sh"), age.seconds // 3600),
        (_("%(number)sm"), age.seconds // 60 % 60),
        (seconds, age.seconds % 60),
    ]
    units = dropwhile(lambda part: not part[1], parts)
    return " ".join(unit % {"number": number} for unit, number in islice(units, 2) if number)


def ago(age: timedelta) -> str:
    words = _("%(time)s ago") if age >= timedelta(0) else _("in %(time)s")
    return words % {"time": in_words(abs(age))}


def from_now(when: datetime) -> str:
    return ago(clock.now() - clock.utc(when))


@dataclass(frozen=True, slots=True)
class Queue:
    """An actor type or a channel. `backlog` is due and unfinished; `scheduled` is not yet due.

    `retrying` has failed and is unfinished, so each of those is in another figure as well.
    """

    name: str
    defined: bool
    backlog: Count
    scheduled: Count
    oldest_wait: timedelta | None
    dead: Count
    retrying: Count


@dataclass(frozen=True, slots=True)
class ChannelQueue(Queue):
    """`in_flight` is held under a claim. A delivery whose claim has expired is backlog again."""

    in_flight: Count
    paused_at: datetime | None

    @property
    def holds_tasks(self) -> bool:
        return is_queue(self.name) if self.defined else self.name.startswith(PREFIX)


@dataclass(frozen=True, slots=True)
class TaskFunction:
    """One function's stored tasks on one queue's channel, by their status."""

    function: str
    channel: str
    pending: Count
    in_flight: Count
    success: Count
    dead: Count


@dataclass(frozen=True, slots=True)
class Stranded:
    """Unfinished messages that no code in this process can run."""

    actor_type: str
    operation: str
    count: Count
    reason: str


@dataclass(frozen=True, slots=True)
class LiveWorker:
    name: str
    actor_types: tuple[str, ...]
    channels: tuple[str, ...]
    started_at: datetime
    heartbeat_at: datetime
    heartbeat_age: timedelta


@dataclass(frozen=True, slots=True)
class Bucket:
    """What finished from `start` until `end`. Dead work is counted apart from the rest."""

    start: datetime
    end: datetime
    messages: Count
    deliveries: Count
    dead: Count
    dead_messages: Count
    dead_deliveries: Count


@dataclass(frozen=True, slots=True)
class Status:
    actor_types: tuple[Queue, ...]
    channels: tuple[ChannelQueue, ...]
    dead_messages: Count
    dead_deliveries: Count
    unrunnable: tuple[Stranded, ...]
    workers: tuple[LiveWorker, ...]
