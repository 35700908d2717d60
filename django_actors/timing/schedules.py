"""Validate the timing options of a reminder or a schedule, and work out when it is next due.

A reminder is a message that an actor gets at a later time, once or repeatedly. `plan` reads the
options `after`, `at`, `every` and `cron`. A repeating series is an `Every` or a `Cron`, which is
stored as JSON and read back by `from_stored`.
"""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from django.conf import settings

from django_actors.codec import dumps, loads
from django_actors.exceptions import InvalidArguments, InvalidPayload
from django_actors.timing import clock

SHORTEST_INTERVAL = timedelta(milliseconds=100)
MAX_CRON_LENGTH = 1000

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
#: For each of cron's five fields: its unit, its values, and the step that equals one whole cycle,
#: such as `*/60` for minutes. That step is allowed although it goes past the last value.
_FIELDS = (
    ("minutes", range(60), 60),
    ("hours", range(24), 24),
    ("days", range(1, 32), None),
    ("months", range(1, 13), 12),
    ("days", range(8), 7),
)
_MONTHS = "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"
_WEEKDAYS = "sun", "mon", "tue", "wed", "thu", "fri", "sat"
#: The number, as text, for each name of a month or a weekday.
_NUMBERS = {name: str(n) for n, name in (*enumerate(_MONTHS, start=1), *enumerate(_WEEKDAYS))}
#: Matches a range of weekdays that ends on Sunday, such as `fri-sun`. Sunday is both 0 and 7, but
#: cronsim always reads `sun` as 0, so such a range is rewritten to end in 7.
_RANGE_TO_SUNDAY = re.compile(
    r"(?<=[ ,])(mon|tue|wed|thu|fri|sat|0*[1-7])-(?:sun|0+)(?=(?:[,/]\S*)?$)", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class Every:
    """A series that is due at `start`, and after each further `interval`."""

    interval: timedelta
    start: datetime

    def next_after(self, now: datetime) -> datetime | None:
        """Return the first due time after `now`, counted from `start` so late runs do not drift."""
        return self.start + self.interval * max(0, (now - self.start) // self.interval + 1)

    def begun_by(self, now: datetime) -> "Every":
        """Return the series with its start moved back by whole intervals to `now` or before.

        This repairs a series whose start was stored by a clock that was ahead.
        """
        return Every(self.interval, min(self.start, now - (now - self.start) % self.interval))

    def stored(self) -> str:
        return dumps({"every": self.interval.total_seconds(), "start": self.start.isoformat()})


@dataclass(frozen=True, slots=True)
class Cron:
    """A series that is due whenever a five-field cron expression matches, in a named time zone."""

    expression: str
    timezone: str

    def next_after(self, now: datetime) -> datetime | None:
        """Return the first due time after `now`, or None if there will never be one."""
        times = map(clock.utc, CronSim(self.expression, now.astimezone(ZoneInfo(self.timezone))))
        # When daylight saving ends an hour occurs twice. During the second occurrence, cronsim
        # first returns times in the first occurrence, which are in the past.
        return next((time for time in times if time > now), None)

    def begun_by(self, now: datetime) -> "Cron":
        """Return this series unchanged. Unlike `Every`, it has no start to move."""
        return self

    def stored(self) -> str:
        return dumps({"cron": self.expression, "timezone": self.timezone})


def from_stored(text: str) -> Every | Cron:
    """Return the series for JSON that `Every.stored` or `Cron.stored` wrote."""
    stored = loads(text)
    if "cron" in stored:
        return Cron(stored["cron"], stored["timezone"])
    return Every(timedelta(seconds=stored["every"]), datetime.fromisoformat(stored["start"]))


def plan(
    *, after: Any, at: Any, every: Any, cron: Any, timezone: Any, db: clock.Server | None = None
) -> tuple[datetime, str | None]:
    """Validate the options. Return the first due time, and the series' JSON if it repeats."""
    options = {"after": after, "at": at, "every": every, "cron": cron}
    given = [name for name, value in options.items() if value is not None]
    if len(given) != 1 and given not in (["after", "every"], ["at", "every"]):
        raise InvalidArguments(
            "A reminder takes one of after, at, every and cron (every may start with after or at), "
            f"but got {' and '.join(given) or 'none'}."
        )
    if timezone is not None and cron is None:
        raise InvalidArguments("A reminder takes timezone only with cron.")
    if cron is not None:
        return _plan_cron(cron, settings.TIME_ZONE if timezone is None else timezone, db)
    if at is not None and not isinstance(at, datetime):
        raise InvalidArguments(f"at is {type(at).__name__}, expected a datetime.")
    first = clock.moment(options[given[0]], given[0], db)
    if every is None:
        return first, None
    interval = clock.duration(every, "every")
    if interval < SHORTEST_INTERVAL:
        raise InvalidPayload(f"every must be at least {SHORTEST_INTERVAL.total_seconds()} seconds.")
    return first, Every(interval, first).stored()


def _plan_cron(
    expression: object, timezone: object, db: clock.Server | None
) -> tuple[datetime, str]:
    if not isinstance(expression, str) or len(expression) > MAX_CRON_LENGTH:
        raise InvalidArguments(f"cron must be text of at most {MAX_CRON_LENGTH:,} characters.")
    tidy = _RANGE_TO_SUNDAY.sub(r"\1-7", " ".join(expression.split()))
    schedule = Cron(_NICKNAMES.get(tidy.lower(), tidy), _zone_name(timezone))
    if len(schedule.expression.split()) != len(_NICKNAMES["@daily"].split()):
        # Some dialects put a sixth field first, for seconds, and others last, for the year.
        raise InvalidPayload(
            f"cron {expression!r} needs five fields (minute, hour, day, month, weekday), "
            f"or one of {', '.join(_NICKNAMES)}."
        )
    try:
        first = schedule.next_after(clock.now(db))
    except (CronSimError, ValueError) as error:
        raise InvalidPayload(f"cron {expression!r} is not valid: {error}.") from None
    _refuse_long_steps(expression, schedule.expression)
    if first is None:
        raise InvalidPayload(f"cron {expression!r} never comes due.")
    return first, schedule.stored()


def _refuse_long_steps(given: str, expression: str) -> None:
    """Refuse a step that exceeds its range: `*/90` would run hourly, and not every 90 minutes."""
    for text, (unit, values, cycle) in zip(expression.lower().split(), _FIELDS, strict=True):
        for term in text.split(","):
            span, _, step = term.partition("/")
            if step and int(step) != cycle and int(step) > _width(span, values):
                raise InvalidPayload(
                    f"cron {given!r} would not run every {int(step)} {unit}: the step in {term!r} "
                    "goes past the end of its range, where counting starts again. Use a smaller "
                    "step, or every= for a fixed interval."
                )


def _width(span: str, values: range) -> int:
    """Return the distance from the first value to the last of `*`, of `5` onwards, or of `5-20`."""
    if span == "*":
        return values[-1] - values[0]
    first, _, last = (_NUMBERS.get(word, word) for word in span.partition("-"))
    return int(last or values[-1]) - int(first) if first.isdigit() else 0


@cache
def _zones() -> dict[str, str]:
    """Return the names of the known time zones, keyed by their lower-case spelling."""
    # "localtime" is whatever each host is set to, and some hosts lack it.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


def _zone_name(timezone: object) -> str:
    """Return a time zone's exact name, accepting any case, and spaces for underscores."""
    name = _zones().get("_".join(str(timezone).lower().split()))
    if name is None:
        raise InvalidPayload(
            f"timezone {str(timezone)[:100]!r} is not known. Use a name such as 'Europe/Berlin'."
        )
    return name
