"""List the schedules, with their last and next runs, for the admin and for `actors_status`.

A schedule is listed if the code in this process declares it, or if a live worker does. Workers
record what they declare in the `Schedule` table.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.utils.translation import gettext, ngettext

from django_actors.codec import dumps
from django_actors.db import Database
from django_actors.models import Schedule
from django_actors.models.housekeeping import LIVE_SECONDS
from django_actors.registry.schedules import Declaration, runnable_schedules
from django_actors.schedules.scheduler import next_run
from django_actors.timing import clock
from django_actors.timing.schedules import Cron, Every, from_stored


@dataclass(frozen=True, slots=True)
class ScheduleStatus:
    """One schedule, as an operator sees it. Times are in UTC.

    A next run in the past is overdue: either no worker is running, or enqueuing the run fails.
    """

    name: str
    #: An operation, as in `Billing('all').renew`, or the dotted path of a task's function.
    runs: str
    #: The same work, for code to read. See `Declaration.target`.
    target: dict[str, str]
    timing: Every | Cron
    last_run_at: datetime | None
    next_run_at: datetime | None
    #: Whether a live worker declares the schedule. If so, the other fields are what that worker
    #: stored, which may differ from the code in this process.
    live: bool

    @property
    def when(self) -> str:
        """The timing in words, such as `every 5 minutes`."""
        return timing_in_words(self.timing)


def timing_in_words(timing: Every | Cron) -> str:
    """Describe a schedule or a repeating reminder exactly, as in `every 1 hour 30 minutes`."""
    if isinstance(timing, Cron):
        return f"{timing.expression} ({timing.timezone})"
    interval = timing.interval
    days, hours, minutes = interval.days, interval.seconds // 3600, interval.seconds // 60 % 60
    seconds = (interval % timedelta(minutes=1)).total_seconds()
    parts = [
        (days, ngettext("%s day", "%s days", days)),
        (hours, ngettext("%s hour", "%s hours", hours)),
        (minutes, ngettext("%s minute", "%s minutes", minutes)),
        (seconds, ngettext("%s second", "%s seconds", 1 if seconds == 1 else 2)),
    ]
    words = " ".join(unit % f"{number:.8g}" for number, unit in parts if number)
    single_units = {
        timedelta(days=1): gettext("every day"),
        timedelta(hours=1): gettext("every hour"),
        timedelta(minutes=1): gettext("every minute"),
        timedelta(seconds=1): gettext("every second"),
    }
    return single_units.get(interval) or gettext("every %(time)s") % {"time": words}


def schedules(db: Database) -> list[ScheduleStatus]:
    """Return the schedules by name. A live worker's declaration overrides this process's."""
    now, rows = db.retrying(lambda: (db.now(), {r.name: r for r in Schedule.objects.on(db)}))
    found = {
        name: _declared_here(each, rows.get(name), now)
        for name, each in runnable_schedules(db.alias).items()
    }
    for row in rows.values():
        if row.target and now - clock.utc(row.declared_at) <= timedelta(seconds=LIVE_SECONDS):
            times = _utc(row.last_run_at), _utc(row.next_run_at)
            timing = from_stored(dumps(row.timing))
            found[row.name] = ScheduleStatus(
                row.name, row.runs, row.target, timing, *times, live=True
            )
    return [found[name] for name in sorted(found)]


def _declared_here(declared: Declaration, row: Schedule | None, now: datetime) -> ScheduleStatus:
    """Return the status that a schedule would have if a worker with this code started now."""
    last = _utc(row.last_run_at) if row else None
    following = next_run(declared, row, now) if row else declared.timing_from(now).next_after(now)
    return ScheduleStatus(
        declared.name, declared.runs, declared.target, declared.timing, last, following, live=False
    )


def _utc(moment: datetime | None) -> datetime | None:
    return moment and clock.utc(moment)
