"""Enqueue each occurrence of a schedule once, with any number of workers and no leader.

An occurrence is enqueued in the transaction that advances the schedule's row, under its lock.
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
from django_actors.models.workers import HEARTBEAT_SECONDS
from django_actors.registry.schedules import Declaration
from django_actors.timing import clock

FORGET_AFTER = timedelta(days=30)
_RENEW_AFTER = timedelta(seconds=HEARTBEAT_SECONDS)
_ABANDONED_AFTER = _RENEW_AFTER * 3
_TABLE = Schedule._meta.db_table


def next_run(declared: Declaration, row: Schedule, since: datetime) -> datetime | None:
    """When it is due, to a process that has declared it from `since` on.

    The row has the answer for its own timing. In a deploy another timing may stand beside that. It
    counts from the last run too, but owes nothing for the time before it was declared.
    """
    timing = declared.timing_from(clock.utc(row.created_at))
    if loads(timing.stored()) == row.timing:
        return row.next_run_at and clock.utc(row.next_run_at)
    return timing.next_after(max(since, clock.utc(row.last_run_at or row.created_at)))


def log_failure(name: str) -> None:
    logger.exception("The schedule %r could not be enqueued. It stays due.", name)


class Scheduler:
    """One process's part in the schedules that it declares."""

    def __init__(self, declared: Mapping[str, Declaration], since: datetime) -> None:
        self.declared = declared
        self.since = since
        self._unannounced = set(declared)
        self._forget_before = since - FORGET_AFTER

    def look(self, db: Database, now: datetime) -> dict[str, datetime]:
        """Keep the rows up to date, and give each schedule's next run."""
        self._forget_before = min(now, clock.now_for_deleting(db)) - FORGET_AFTER
        rows = _rows(db)
        missing = [name for name in self.declared if name not in rows]
        outdated = [row.pk for row in rows.values() if self._is_outdated(row, now)]
        if missing or outdated:
            db.retrier().commit(lambda: self._create(db, missing, now))
            self._unannounced -= {*missing}
            self._unannounced -= db.retrier().commit(lambda: self._update(db, outdated, now))
            rows = _rows(db)
        known = [rows[name] for name in self.declared if name in rows]
        return {row.name: due_at for row in known if (due_at := self._next_run(row, now))}

    def enqueue(self, db: Database, name: str, now: datetime) -> bool:
        """False if it is not due after all, or another process is seeing to it."""
        declared, due_by = self.declared[name], clock.for_waking(now)

        def once() -> bool:
            row = _lock(db).filter(name=name).first()
            due_at = row and self._next_run(row, now)
            if not (row and due_at and due_at <= due_by and declared.occurrence):
                return False
            ExecutionContext.clean().on(db.alias).run(declared.occurrence.enqueue)
            # Counted from the present, so that missed occurrences collapse into this one.
            columns = _described(declared, clock.utc(row.created_at), due_by)
            columns |= {"declared_at": now, "last_run_at": now}
            return bool(db.update(_TABLE, [row.pk], columns))

        enqueued = db.retrier().commit(once)
        if enqueued:
            self._unannounced.discard(name)
        return enqueued

    def _next_run(self, row: Schedule, now: datetime) -> datetime | None:
        missed = row.next_run_at and clock.utc(row.next_run_at)
        if row.name in self._unannounced and missed and missed <= now:
            # A deploy that changes the timing drops no occurrence either.
            return missed
        return next_run(self.declared[row.name], row, self.since)

    def _is_outdated(self, row: Schedule, now: datetime) -> bool:
        """Workers that disagree do not take turns to rewrite a row: the last to start has it."""
        age, declared = now - clock.utc(row.declared_at), self.declared.get(row.name)
        if declared is None:
            return clock.utc(row.declared_at) < self._forget_before
        timing = loads(declared.timing_from(clock.utc(row.created_at)).stored())
        agrees = (row.runs, row.timing) == (declared.runs, timing)
        return row.name in self._unannounced or age > (_RENEW_AFTER if agrees else _ABANDONED_AFTER)

    def _create(self, db: Database, names: Collection[str], now: datetime) -> None:
        for name in names:
            columns = _described(self.declared[name], now, now)
            db.insert(_TABLE, {"name": name, "created_at": now, **columns}, unique=True)

    def _update(self, db: Database, ids: Collection[int], now: datetime) -> set[str]:
        rows = [row for row in _lock(db).filter(pk__in=ids) if self._is_outdated(row, now)]
        for row in rows:
            if declared := self.declared.get(row.name):
                columns = _described(declared, clock.utc(row.created_at), now)
                db.update(_TABLE, [row.pk], {**columns, "next_run_at": self._next_run(row, now)})
            else:
                db.delete(_TABLE, [row.pk])
        return {row.name for row in rows}


def _rows(db: Database) -> dict[str, Schedule]:
    return db.retrying(lambda: {row.name: row for row in Schedule.objects.on(db)})


def _lock(db: Database) -> QuerySet[Schedule]:
    return Schedule.objects.on(db).select_for_update(skip_locked=True)


def _described(declared: Declaration, created_at: datetime, now: datetime) -> dict[str, Any]:
    timing = declared.timing_from(created_at)
    return {
        "runs": declared.runs,
        "timing": timing.stored(),
        "next_run_at": timing.next_after(now),
        "declared_at": now,
    }
