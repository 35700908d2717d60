"""Enqueue each occurrence of a schedule once, however many workers are running.

An *occurrence* is one time at which a schedule comes due. A schedule's *declaration* is in the
project's code, and its `Schedule` row records how far it has got. An occurrence is enqueued in the
transaction that locks and advances that row. The worker's schedule loop and `testing.drain` call
`Scheduler`, and `schedules/__init__.py` has the overview.
"""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any

from django.db.models import QuerySet

from django_actors.codec import loads
from django_actors.db import Database
from django_actors.db.execution_context import ExecutionContext
from django_actors.logs import logger
from django_actors.models import Schedule
from django_actors.models.housekeeping import HEARTBEAT_SECONDS
from django_actors.registry.schedules import Declaration
from django_actors.schedules.removal import settings_module, was_removed
from django_actors.timing import clock

#: A row is deleted when no worker has declared its schedule for this long.
_FORGET_AFTER = timedelta(days=30)
#: A worker renews a row's `declared_at` at this age, which shows that the schedule is in use.
_RENEW_AFTER = timedelta(seconds=HEARTBEAT_SECONDS)
#: When `declared_at` is this old, the worker that last wrote the row is taken to have stopped.
_ABANDONED_AFTER = _RENEW_AFTER * 3


def next_run(declared: Declaration, row: Schedule, since: datetime) -> datetime | None:
    """Return when the schedule is next due, for a process that has declared it from `since` on.

    Normally that is the row's `next_run_at`. During a deploy, this process may declare another
    timing (interval or cron expression) than the row holds. The next run is then this timing's
    first after the last run, but never before `since`: a new timing has missed nothing. Nor has a
    schedule that was removed from the code and is back.
    """
    timing = declared.timing_from(clock.utc(row.created_at))
    if loads(timing.stored()) == row.timing and not was_removed(row, since):
        return row.next_run_at and clock.utc(row.next_run_at)
    return timing.next_after(max(since, clock.utc(row.last_run_at or row.created_at)))


def log_failure(name: str) -> None:
    """Log the exception that is being handled, as the failure of this schedule's enqueue."""
    logger.exception("The schedule %r could not be enqueued. It stays due.", name)


class Scheduler:
    """Maintains the rows of a process's schedules on one database, and enqueues what is due."""

    def __init__(self, declared: Mapping[str, Declaration], since: datetime) -> None:
        self.declared = declared
        #: When this process began to run these schedules.
        self.since = since
        #: The schedules whose rows this process has not written yet. It writes each row once at
        #: its start, even if another worker's different declaration is still being renewed.
        self._not_yet_written = set(declared)
        self._forget_before = since - _FORGET_AFTER

    def refresh(self, db: Database, now: datetime) -> dict[str, datetime]:
        """Create, refresh and delete rows as needed, and return each schedule's next run."""
        # `now_for_deleting` keeps a clock that has jumped ahead from deleting rows early.
        self._forget_before = min(now, clock.now_for_deleting(db)) - _FORGET_AFTER
        rows = _read_rows(db)
        missing = [name for name in self.declared if name not in rows]
        outdated = [row.pk for row in rows.values() if self._is_outdated(row, now)]
        if missing or outdated:
            db.retrier().commit(lambda: self._create_rows(db, missing, now))
            self._not_yet_written -= {*missing}
            refreshed = db.retrier().commit(lambda: self._refresh_rows(db, outdated, now))
            self._not_yet_written -= refreshed
            rows = _read_rows(db)
        return self._next_runs(rows, now)

    def read_next_runs(
        self, db: Database, names: Collection[str], now: datetime
    ) -> dict[str, datetime]:
        """Return the next run of each of these schedules, without writing any row."""
        return self._next_runs(_read_rows(db, name__in=names), now)

    def _next_runs(self, rows: Mapping[str, Schedule], now: datetime) -> dict[str, datetime]:
        known = [rows[name] for name in self.declared if name in rows]
        return {row.name: due_at for row in known if (due_at := self._next_run(row, now))}

    def enqueue(self, db: Database, names: Collection[str], now: datetime) -> set[str]:
        """Enqueue the schedules' due occurrences, and advance their rows, in one transaction.

        Return the names of the schedules that were enqueued. A schedule is left out if it is not
        due after all, or if another process has locked its row.
        """
        due_by = clock.due_cutoff(now)

        def enqueue_those_due() -> set[str]:
            advanced = {}
            for row in _locking_rows(db).filter(name__in=names).order_by("name"):
                declared, due_at = self.declared[row.name], self._next_run(row, now)
                if declared.occurrence is None or due_at is None or due_at > due_by:
                    continue
                # A schedule has no sender, so it must not carry the caller's tenant or language.
                ExecutionContext.empty().on_database(db.alias).run(declared.occurrence.enqueue)
                # The next run is counted from the present, so missed occurrences collapse into one.
                created_at = clock.utc(row.created_at)
                next_run_at = declared.timing_from(created_at).next_after(due_by)
                columns = _declared_columns(declared, created_at, now, next_run_at)
                advanced[row] = columns | {"last_run_at": now}
            _update_rows(db, advanced)
            return {row.name for row in advanced}

        enqueued = db.retrier().commit(enqueue_those_due)
        self._not_yet_written -= enqueued
        return enqueued

    def _next_run(self, row: Schedule, now: datetime) -> datetime | None:
        """Like `next_run`, but a process that is starting also takes over an overdue occurrence."""
        missed = row.next_run_at and clock.utc(row.next_run_at)
        is_taking_over = row.name in self._not_yet_written and not was_removed(row, self.since)
        if is_taking_over and missed and missed <= now:
            # Otherwise a deploy that changes the timing would drop the old timing's occurrence.
            return missed
        return next_run(self.declared[row.name], row, self.since)

    def _is_outdated(self, row: Schedule, now: datetime) -> bool:
        """Whether this process should rewrite the row or, if it lacks the schedule, delete it.

        Workers whose declarations differ do not keep overwriting each other. The last to start
        writes the row, and the others leave the row alone for as long as that worker renews it.
        """
        age, declared = now - clock.utc(row.declared_at), self.declared.get(row.name)
        if declared is None:
            return clock.utc(row.declared_at) < self._forget_before
        timing = loads(declared.timing_from(clock.utc(row.created_at)).stored())
        agrees = (row.target, row.timing) == (declared.target, timing)
        longest_age = _RENEW_AFTER if agrees else _ABANDONED_AFTER
        return row.name in self._not_yet_written or age > longest_age

    def _create_rows(self, db: Database, names: Collection[str], now: datetime) -> None:
        """Insert a row for each schedule, unless another worker has just done so."""
        for name in names:
            declared = self.declared[name]
            first_run_at = declared.timing_from(now).next_after(now)
            columns = _declared_columns(declared, now, now, first_run_at)
            # Unlike `create`, `bulk_create` sends no signals, and can ignore a duplicate.
            row = Schedule(name=name, created_at=now, **columns)
            Schedule.objects.on(db).bulk_create([row], ignore_conflicts=True)

    def _refresh_rows(self, db: Database, ids: Collection[int], now: datetime) -> set[str]:
        """Lock the rows, rewrite or delete those still outdated, and return their names."""
        rows = [row for row in _locking_rows(db).filter(pk__in=ids) if self._is_outdated(row, now)]
        renewed = {}
        for row in rows:
            if declared := self.declared.get(row.name):
                created_at, next_run_at = clock.utc(row.created_at), self._next_run(row, now)
                renewed[row] = _declared_columns(declared, created_at, now, next_run_at)
            else:
                # `delete()` would call the receivers that a project has connected for all models.
                Schedule.objects.on(db).filter(pk=row.pk)._raw_delete(db.alias)
        _update_rows(db, renewed)
        return {row.name for row in rows}


def _read_rows(db: Database, **filters: Any) -> dict[str, Schedule]:
    return db.retrying(lambda: {row.name: row for row in Schedule.objects.on(db).filter(**filters)})


def _locking_rows(db: Database) -> QuerySet[Schedule]:
    """Return a queryset that locks the rows it reads, and skips rows that are locked already."""
    return Schedule.objects.on(db).select_for_update(skip_locked=True)


def _update_rows(db: Database, columns_by_row: Mapping[Schedule, dict[str, Any]]) -> None:
    """Write the values that differ from those of each locked row.

    Rows with the same changes share a statement, so renewing all schedules takes only one.
    """
    alike: dict[str, tuple[dict[str, Any], list[int]]] = {}
    for row, columns in columns_by_row.items():
        changes = {name: new for name, new in columns.items() if new != _value_of(row, name)}
        # The values include dicts, which cannot be part of a key themselves.
        alike.setdefault(repr(changes), (changes, []))[1].append(row.pk)
    for changes, ids in alike.values():
        Schedule.objects.on(db).filter(pk__in=ids).update(**changes)


def _value_of(row: Schedule, name: str) -> Any:
    value = getattr(row, name)
    return clock.utc(value) if isinstance(value, datetime) else value


def _declared_columns(
    declared: Declaration, created_at: datetime, now: datetime, next_run_at: datetime | None
) -> dict[str, Any]:
    """Return the field values that describe this declaration, as of `now`."""
    return {
        "runs": declared.runs,
        "target": declared.target,
        "timing": loads(declared.timing_from(created_at).stored()),
        "next_run_at": next_run_at,
        "declared_at": now,
        "settings_module": settings_module(),
        "removed_at": None,
    }
