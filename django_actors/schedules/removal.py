"""Tell a schedule that was removed from the code from one that had no worker to run it.

Both leave a `Schedule` row whose next run is overdue. A schedule that had no worker is owed that
run. A schedule that was removed, and is declared again, is not. So a worker that lacks a schedule
stores the time in the row's `removed_at`, and a worker that declares the schedule clears it.

Several projects may share a database, and each lacks the others' schedules. So a worker marks only
the rows that were last declared under its own settings module.
"""

import os
import time
from datetime import datetime, timedelta

from django.conf import ENVIRONMENT_VARIABLE

from django_actors.db import Database
from django_actors.models import Schedule
from django_actors.models.housekeeping import HEARTBEAT_SECONDS, LIVE_SECONDS
from django_actors.registry.schedules import runnable_schedules
from django_actors.timing import clock

#: A schedule that is declared again within this time was not removed. After an outage in the middle
#: of a deploy, a worker that lacks the schedule may merely have been the first to start.
_SHORTEST_REMOVAL = timedelta(minutes=10)
#: The seconds between two checks, unless a schedule's last workers may be about to stop.
_CHECK_INTERVAL = 60.0


def settings_module() -> str:
    """Return the name by which this project is told from others on the same database."""
    # `settings.SETTINGS_MODULE` is None under `override_settings`.
    return os.environ.get(ENVIRONMENT_VARIABLE, "")


def was_removed(row: Schedule, declared_again_at: datetime) -> bool:
    """Return True if the schedule was out of the code before that time, and so missed nothing."""
    removed_at = _removed_at(row)
    return removed_at is not None and declared_again_at - removed_at > _SHORTEST_REMOVAL


def _removed_at(row: Schedule) -> datetime | None:
    """Return the row's `removed_at`, unless a worker has declared the schedule since then."""
    # A worker of release 0.2 renews `declared_at` without clearing `removed_at`.
    removed_at = row.removed_at and clock.utc(row.removed_at)
    return removed_at if removed_at and removed_at >= clock.utc(row.declared_at) else None


class RemovalMarker:
    """Marks the schedules that one worker lacks as removed, on one database.

    The worker marks such a row when it starts. In a rolling deploy, the old workers still declare
    the schedule and clear that mark. So the worker marks the row a second time once no other worker
    renews it. If that mark is cleared too, a later deploy has brought the schedule back, and this
    worker never marks the row again.
    """

    def __init__(self) -> None:
        self._is_starting = True
        #: The names of the schedules that have had their second mark.
        self._marked_twice: set[str] = set()
        #: A value of `time.monotonic()`.
        self._next_check_at = 0.0

    def check_if_due(self, db: Database) -> None:
        """Call `check`, unless the last check was recent."""
        if time.monotonic() >= self._next_check_at:
            interval = HEARTBEAT_SECONDS if self.check(db) else _CHECK_INTERVAL
            self._next_check_at = time.monotonic() + interval

    def check(self, db: Database) -> bool:
        """Mark the rows that are due for it. Return True if a row may soon need a mark."""
        ours = Schedule.objects.on(db).filter(settings_module=settings_module())
        lacked = ours.exclude(name__in=[*runnable_schedules(db.alias), *self._marked_twice])
        unmarked = [row for row in db.retrying(lambda: list(lacked)) if not _removed_at(row)]
        for row in unmarked:
            now = clock.now(db)
            is_abandoned = now - clock.utc(row.declared_at) > timedelta(seconds=LIVE_SECONDS)
            if (is_abandoned or self._is_starting) and _mark(db, row, now) and is_abandoned:
                self._marked_twice.add(row.name)
        self._is_starting = False
        return bool(unmarked)


def _mark(db: Database, row: Schedule, now: datetime) -> bool:
    """Set `removed_at` and return True, unless the row is locked or has been renewed meanwhile."""
    unchanged = Schedule.objects.on(db).filter(pk=row.pk, declared_at=row.declared_at)
    removed_at = max(now, clock.utc(row.declared_at))

    def mark_if_free() -> bool:
        is_free = unchanged.select_for_update(skip_locked=True).first() is not None
        return is_free and bool(unchanged.update(removed_at=removed_at))

    return db.retrier().commit(mark_if_free)
