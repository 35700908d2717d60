"""Moments and durations. Inside the library every datetime is aware and in UTC."""

import math
from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.utils import timezone

from django_actors.exceptions import InvalidArguments, InvalidPayload
from django_actors.timing.durations import parse_duration

Duration = timedelta | float | str

LONGEST = timedelta(days=100 * 366)
YEARS = range(1971, 9000)


def now() -> datetime:
    return utc(timezone.now())


def utc(moment: datetime) -> datetime:
    """A naive datetime is local time, as it is to Django when `USE_TZ` is off."""
    return moment.astimezone(UTC)


def for_project(moment: datetime) -> datetime:
    """The form that compares with the project's `timezone.now()`."""
    if settings.USE_TZ:
        return moment
    # fromtimestamp() sets `fold`, which tells the two runs of a repeated hour apart.
    local = datetime.fromtimestamp(moment.replace(microsecond=0).timestamp())  # noqa: DTZ006
    return local.replace(microsecond=moment.microsecond)


def duration(value: object, name: str) -> timedelta:
    """Read seconds, a timedelta, or text such as "1h30m"."""
    if isinstance(value, str):
        try:
            value = parse_duration(value)
        except ValueError as error:
            raise InvalidPayload(f"{name}: {error}") from None
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    else:
        raise InvalidArguments(
            f"{name} is {type(value).__name__}, expected seconds, a timedelta or text like '10m'."
        )
    if not 0 <= seconds <= LONGEST.total_seconds() or math.isnan(seconds):
        raise InvalidPayload(f"{name} must be between zero and 100 years.")
    return value if isinstance(value, timedelta) else timedelta(seconds=seconds)


def age(value: object, name: str) -> timedelta:
    """A duration after which something is deleted."""
    if isinstance(value, int | float) and value:
        # Read as seconds, a 30 that meant days would delete a month of data.
        raise InvalidPayload(
            f'{name}, {value!r}, has no unit. Use a timedelta, or text such as "30d" or "12h".'
        )
    return duration(value, name)


def moment(value: object, name: str) -> datetime:
    """Read a datetime, or a duration that counts from now."""
    if isinstance(value, timedelta) and -LONGEST < value < timedelta(0):
        # `deadline - now()` turns negative once the deadline has passed.
        return now() + value
    if not isinstance(value, datetime):
        return now() + duration(value, name)
    if settings.USE_TZ and timezone.is_naive(value):
        raise InvalidPayload(f"{name} is a naive datetime ({value}). Give it a time zone.")
    if value.year not in YEARS:
        raise InvalidPayload(f"{name} must be in the years {YEARS[0]} to {YEARS[-1]}.")
    return utc(value)
