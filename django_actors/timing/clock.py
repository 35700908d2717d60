"""Tell the current time, and validate the durations and datetimes that a project passes in.

The current time is the database's, so that all hosts share one clock even if their own clocks are
wrong. Each process reads the database's clock now and then, and `database_clock.py` works out the
time between readings. In a test the time is `timezone.now()` instead, which the test can move.

A *jump* is a change of the database's clock by more than a few seconds. The clock has *settled*
once the new time has lasted long enough to be trusted.

Datetimes returned here are aware and in UTC, except by `for_project`. An argument called `name` is
what an error message calls the value.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Protocol, TypeVar

from django.conf import settings
from django.db import Error
from django.utils import timezone

from django_actors.exceptions import InvalidArguments, InvalidPayload
from django_actors.logs import logger
from django_actors.timing.database_clock import JUMP, DatabaseClock
from django_actors.timing.durations import parse_duration

T = TypeVar("T")
Duration = timedelta | float | str

#: The longest duration, and the years of a datetime, that a project may pass.
LONGEST = timedelta(days=100 * 366)
YEARS = range(1971, 9000)
#: A stored time that is further in the future than this was written by a wrong clock.
LARGEST_SKEW = timedelta(seconds=JUMP)
#: Scheduled work waits for a host's clock that is behind the database's by at most this much.
LONGEST_HOST_LAG = timedelta(minutes=1)


class Server(Protocol):
    """The part of `db.Database` that the clock uses. This package may not import that class."""

    alias: str

    @property
    def in_transaction(self) -> bool: ...
    def now(self) -> datetime: ...
    def is_broken(self) -> bool: ...
    def recover(self, error: BaseException) -> bool: ...
    def retrying(self, work: Callable[[], T]) -> T: ...


class _LastUsed(threading.local):
    """The clock of the database that this thread last passed to `now`."""

    clock: DatabaseClock | None = None


#: One clock for each database alias.
_clocks: dict[str, DatabaseClock] = {}
_last_used = _LastUsed()
#: One item for each worker that is running in this process. See `in_worker`.
_running_workers: list[object] = []


def now(db: Server | None = None) -> datetime:
    """Return the database's time. About once a minute in a process, this sends a statement.

    Pass `db` for any time that is stored or that a decision depends on. Without `db` no statement
    is sent. The time is then that of the database which this thread last passed, or failing that of
    the first database that this process used, or failing that the host's.
    """
    host_time = utc(timezone.now())
    if is_test():
        return host_time
    seconds = host_time.timestamp()
    if db is None:
        clock = _last_used.clock or next(iter([*_clocks.values()]), None)
    else:
        clock = _last_used.clock = _clock_of(db)
        if clock.needs_reading(seconds):
            _read(db, clock)
            host_time = utc(timezone.now())
            seconds = host_time.timestamp()
    if clock is None:
        return host_time
    # A worker starts nothing while a jump settles, so all of its work began under the old time.
    corrected = clock.now(seconds, keep_old_time=bool(_running_workers))
    return host_time if corrected is None else datetime.fromtimestamp(corrected, UTC)


def due_cutoff(database_time: datetime) -> datetime:
    """Return the time to compare with a due time: the earlier of the database's and the host's.

    A reminder's code may compare its due time with `timezone.now()`, and must find that the time
    has passed. A host's clock that is more than `LONGEST_HOST_LAG` behind is ignored.
    """
    host_time = utc(timezone.now())
    is_slightly_behind = database_time - LONGEST_HOST_LAG <= host_time < database_time
    return host_time if is_slightly_behind and not is_test() else database_time


def now_for_deleting(db: Server) -> datetime:
    """Return the time from which retention and expiry count back.

    Recent forward jumps are left out, so that a clock set ahead by mistake deletes nothing early.
    """
    present = now(db)
    earlier = None if is_test() else _clock_of(db).time_before_jumps()
    return present if earlier is None else min(present, datetime.fromtimestamp(earlier, UTC))


def is_settled(db: Server, *readings: datetime) -> bool:
    """Return False for some seconds after a jump, when nothing should come due or expire.

    `readings` are times that the caller has just read from the database and is about to act on. If
    one is far from the expected time, the database's clock is read again to check for a jump.
    """
    if is_test():
        return True
    present, clock = now(db), _clock_of(db)
    if clock.is_settled and any(abs(reading - present) > LARGEST_SKEW for reading in readings):
        _read(db, clock)
        # A reading may be behind just because its statement was slow. A reading that is ahead can
        # only come from a jump.
        return clock.is_settled and max(readings) <= present + LARGEST_SKEW
    return clock.is_settled


def jumps_seen(db: Server) -> int:
    """Return how many jumps of this database's clock this process has seen."""
    return _clock_of(db).jumps


@contextmanager
def in_worker() -> Iterator[None]:
    """Mark this process as a worker while the block runs."""
    _running_workers.append(None)
    try:
        yield
    finally:
        _running_workers.pop()


def is_test() -> bool:
    """Return whether the time should be `timezone.now()`, so that a test can move it.

    That is so under Django's test runner and pytest-django. It is also so in a process that runs no
    worker and has imported both `django_actors.testing` and time-machine or freezegun.
    """
    modules = sys.modules
    if hasattr(getattr(modules.get("django.test.utils"), "_TestState", None), "saved_data"):
        return True
    if _running_workers or "django_actors.testing" not in modules:
        return False
    return "time_machine" in modules or "freezegun" in modules


def _clock_of(db: Server) -> DatabaseClock:
    return _clocks.get(db.alias) or _clocks.setdefault(db.alias, DatabaseClock())


def _read(db: Server, clock: DatabaseClock) -> None:
    """Ask the database for its time, and record the answer in `clock`."""

    def ask() -> None:
        asked_at = time.monotonic()
        database_time = db.now().timestamp()
        if jump := clock.record(database_time, asked_at, timezone.now().timestamp()):
            logger.warning("The clock of the database %r has jumped by %+.0f s.", db.alias, jump)

    if db.is_broken():
        return
    if not clock.has_reading:
        db.retrying(ask)
        return
    try:
        ask()
    except Error as error:
        # After a lost connection, keep using the last reading. There is no need to retry here,
        # since the caller's own statements will wait for the database.
        if db.in_transaction or not db.recover(error):
            raise


def utc(moment: datetime) -> datetime:
    """Convert to UTC. A naive datetime is taken as local time, as Django does without `USE_TZ`."""
    return moment.astimezone(UTC)


def for_project(moment: datetime) -> datetime:
    """Return a datetime that compares with `timezone.now()`: naive and local without `USE_TZ`."""
    if settings.USE_TZ:
        return moment
    # fromtimestamp() sets `fold`, which is needed in the hour that repeats when daylight saving
    # ends.
    local = datetime.fromtimestamp(moment.replace(microsecond=0).timestamp())  # noqa: DTZ006
    return local.replace(microsecond=moment.microsecond)


def duration(value: object, name: str) -> timedelta:
    """Return a timedelta for seconds, a timedelta, or text such as "1h30m"."""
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
    """Return a retention period. Unlike `duration`, refuse a bare number other than zero."""
    if isinstance(value, int | float) and value:
        # Read as seconds, a 30 that meant days would delete a month of data.
        raise InvalidPayload(
            f'{name}, {value!r}, has no unit. Use a timedelta, or text such as "30d" or "12h".'
        )
    return duration(value, name)


def moment(value: object, name: str, db: Server | None = None) -> datetime:
    """Return the UTC time for a datetime, or for a duration that counts from `now(db)`."""
    if isinstance(value, timedelta) and -LONGEST < value < timedelta(0):
        # A negative timedelta is allowed, since a project's `deadline - now()` is negative once the
        # deadline has passed.
        return now(db) + value
    if not isinstance(value, datetime):
        return now(db) + duration(value, name)
    if settings.USE_TZ and timezone.is_naive(value):
        raise InvalidPayload(f"{name} is a naive datetime ({value}). Give it a time zone.")
    if value.year not in YEARS:
        raise InvalidPayload(f"{name} must be in the years {YEARS[0]} to {YEARS[-1]}.")
    return utc(value)
