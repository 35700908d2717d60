"""The records that a status consists of, and functions that write an age as text.

`actors_status --json` prints the fields of these records under their own names, so the field names
are public.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from django.utils.translation import gettext as _

from django_actors.registry import channels
from django_actors.registry.channels import TASK_CHANNEL_PREFIX, is_task_queue
from django_actors.timing import clock

#: The number of rows after which a count stops, unless the caller gives another `cap`.
COUNT_CAP = 10_000
#: How many rows are read where the rows themselves are examined, and not only counted.
SAMPLE_SIZE = 1_000


@dataclass(frozen=True, slots=True)
class Count:
    """A number of rows, from a count that may have stopped at a limit.

    If `capped` is true, the number means "at least this many". As text, a count is `12` or
    `10,000+`.
    """

    value: int = 0
    capped: bool = False
    #: An estimate of the rows beyond the cap. Only `throughput` makes one, for the admin's charts.
    estimated_rest: float = field(default=0, compare=False)

    def __add__(self, other: Count) -> Count:
        capped = self.capped or other.capped
        return Count(self.value + other.value, capped, self.estimated_rest + other.estimated_rest)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __str__(self) -> str:
        return f"{self.value:,}+" if self.capped else f"{self.value:,}"


def total_of(numbers: Iterable[int], cap: int) -> Count:
    """Add up the results of several counts, each of which stopped at `cap` rows."""
    return sum((Count(number, capped=number >= cap) for number in numbers), Count())


def holds_tasks(channel: str) -> bool:
    """Return whether a channel is a task queue. Without the channel's code, its name decides."""
    if channel in channels:
        return is_task_queue(channel)
    return channel.startswith(TASK_CHANNEL_PREFIX)


def task_function(channel: str, recipient: str) -> str | None:
    """Return the dotted path of a task's function, or None for a delivery that is not a task."""
    return recipient if holds_tasks(channel) else None


def in_words(age: timedelta) -> str:
    """Return a length of time in its two largest units, such as `3h 5m`."""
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
    largest = next(index for index, (_unit, number) in enumerate(parts) if number)
    shown = parts[largest : largest + 2]
    return " ".join(unit % {"number": number} for unit, number in shown if number)


def ago(age: timedelta) -> str:
    """Return an age as `3h 5m ago`, or a negative age as `in 3h 5m`."""
    words = _("%(time)s ago") if age >= timedelta(0) else _("in %(time)s")
    return words % {"time": in_words(abs(age))}


def from_now(when: datetime) -> str:
    """Return a moment as `3h 5m ago` or as `in 3h 5m`."""
    return ago(clock.now() - clock.utc(when))


@dataclass(frozen=True, slots=True)
class QueueFigures:
    """The figures of one actor type's messages, or of one channel's deliveries."""

    name: str
    #: Whether this process has the code of the actor type or the channel.
    defined: bool
    #: Work that is due, and has not finished.
    backlog: Count
    #: Work that is not yet due.
    scheduled: Count
    #: How long the oldest work in the backlog has been due. None if there is no backlog.
    oldest_wait: timedelta | None
    dead: Count
    #: Unfinished work that has failed before. Each such row is counted in another field as well.
    retrying: Count


@dataclass(frozen=True, slots=True)
class ChannelFigures(QueueFigures):
    """The figures of one channel's deliveries."""

    #: Deliveries under a live claim. A delivery whose claim has expired counts as backlog.
    in_flight: Count
    #: Deliveries in flight whose code still runs after its time-out.
    overrunning: Count
    #: Pending deliveries that the last worker to claim them could not run, as for lack of code.
    cannot_run: Count
    paused_at: datetime | None


@dataclass(frozen=True, slots=True)
class TaskFigures:
    """The numbers of one function's stored tasks on one task queue's channel, by status."""

    function: str
    channel: str
    pending: Count
    in_flight: Count
    #: Tasks in flight whose code still runs after its time-out.
    overrunning: Count
    success: Count
    dead: Count


@dataclass(frozen=True, slots=True)
class UnrunnableMessages:
    """The unfinished messages for one operation that the code in this process cannot run."""

    actor_type: str
    operation: str
    count: Count
    reason: str


@dataclass(frozen=True, slots=True)
class LiveWorker:
    """A worker with a recent heartbeat, and the actor types and channels that it serves."""

    name: str
    actor_types: tuple[str, ...]
    channels: tuple[str, ...]
    started_at: datetime
    heartbeat_at: datetime
    heartbeat_age: timedelta
    #: Whether the worker has been told to stop. It finishes what it runs, and takes nothing new.
    stopping: bool


@dataclass(frozen=True, slots=True)
class ThroughputInterval:
    """The work that finished from `start` until just before `end`."""

    start: datetime
    end: datetime
    #: Completed and rejected messages.
    messages: Count
    #: Sent and suppressed deliveries.
    deliveries: Count
    #: The sum of the next two fields.
    dead: Count
    dead_messages: Count
    dead_deliveries: Count


@dataclass(frozen=True, slots=True)
class Status:
    """The state of one database's work, as `status()` returns it."""

    actor_types: tuple[QueueFigures, ...]
    channels: tuple[ChannelFigures, ...]
    dead_messages: Count
    dead_deliveries: Count
    unrunnable: tuple[UnrunnableMessages, ...]
    workers: tuple[LiveWorker, ...]

    @property
    def active_workers(self) -> tuple[LiveWorker, ...]:
        """The live workers that take new work, which are those that are not stopping."""
        return tuple(worker for worker in self.workers if not worker.stopping)
