"""The worker's loop that enqueues the occurrences of schedules when they are due.

A *schedule* is recurring work that the project declares, and an *occurrence* is one run of it. This
module only decides when to check, by the database's clock, and when to retry after a failure.
`schedules/scheduler.py` does the enqueuing, and makes sure that only one worker enqueues each
occurrence.
"""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime

from django_actors.db import Database
from django_actors.exceptions import ActorBusy
from django_actors.models.housekeeping import HEARTBEAT_SECONDS
from django_actors.registry.schedules import Declaration
from django_actors.schedules.scheduler import Scheduler, log_failure
from django_actors.timing import clock
from django_actors.timing.backoff import backoff
from django_actors.worker.loop import Loop
from django_actors.worker.thread_group import ThreadGroup

#: The seconds before a schedule that raised is tried again double from 1 up to this value.
_LONGEST_RETRY_WAIT = 60.0
#: Seconds before the next step, when an occurrence that is due could not be enqueued in this one.
_RECHECK_PAUSE = 0.05
#: The most schedules that are enqueued in one transaction.
_SCHEDULES_PER_COMMIT = 50


class ScheduleLoop(Loop):
    """Enqueues the `declared` schedules, and wakes the `work_loops` that run what was enqueued."""

    name = "schedules"

    def __init__(
        self, group: ThreadGroup, declared: Mapping[str, Declaration], work_loops: Sequence[Loop]
    ) -> None:
        super().__init__(group)
        self._declared = declared
        self._work_loops = work_loops
        #: Created in the first step, because it needs the database's time.
        self._scheduler: Scheduler | None = None
        #: By schedule name: how often in a row enqueuing has raised.
        self._failures = Counter[str]()
        #: By schedule name: the `time.monotonic()` before which a failed schedule is not retried.
        self._retry_at: dict[str, float] = {}
        #: By schedule name: the next run, as last read.
        self._next_runs: dict[str, datetime] = {}
        #: The `time.monotonic()` at which all rows are next read and renewed.
        self._refresh_at = 0.0
        self._has_finished_burst = False

    @property
    def idle(self) -> bool:
        """True once a worker with `--burst` has dealt with all that was due when it started."""
        return self._has_finished_burst

    def step(self, db: Database) -> float | None:
        if self.group.stopping:
            return None
        now, monotonic_now = db.now(), time.monotonic()
        if not clock.is_settled(db, now):
            return _RECHECK_PAUSE
        if self._scheduler is None:
            self._scheduler = Scheduler(self._declared, now)
        scheduler = self._scheduler
        # If the clock has been set back, the scheduler's start must not lie in the future.
        scheduler.since = min(scheduler.since, now)
        next_runs = self._update_next_runs(db, scheduler, now)
        if self.group.burst:
            # A burst enqueues only what was due at its start, and retries no failure. Otherwise a
            # schedule with a short interval could keep the worker from ever exiting.
            next_runs = {
                name: due_at
                for name, due_at in next_runs.items()
                if due_at <= scheduler.since and not self._failures[name]
            }
            if not next_runs:
                self._has_finished_burst = True
                return None
        # Even with nothing due, steps must go on, to renew this worker's rows in `Schedule`.
        pause, due_by = max(0.0, self._refresh_at - time.monotonic()), clock.due_cutoff(now)
        due = []
        for name, due_at in next_runs.items():
            until_retry = self._retry_at.get(name, monotonic_now) - monotonic_now
            wait = max((due_at - due_by).total_seconds(), until_retry)
            if wait > 0:
                pause = min(pause, wait)
            else:
                due.append(name)
        for start in range(0, len(due), _SCHEDULES_PER_COMMIT):
            enqueued = self._enqueue(db, scheduler, due[start : start + _SCHEDULES_PER_COMMIT], now)
            pause = min(pause, 0 if enqueued else _RECHECK_PAUSE)
        return pause

    def _update_next_runs(
        self, db: Database, scheduler: Scheduler, now: datetime
    ) -> dict[str, datetime]:
        """Return each schedule's next run. Between refreshes, only rows that seem due are read.

        Another worker's enqueue can only postpone a run, so the other rows need no reading yet.
        """
        if time.monotonic() >= self._refresh_at:
            self._next_runs = scheduler.refresh(db, now)
            self._refresh_at = time.monotonic() + HEARTBEAT_SECONDS
        else:
            due_by = clock.due_cutoff(now)
            later = {name: at for name, at in self._next_runs.items() if at > due_by}
            due = self._next_runs.keys() - later.keys()
            self._next_runs = later | scheduler.read_next_runs(db, due, now)
        return self._next_runs

    def _enqueue(self, db: Database, scheduler: Scheduler, names: list[str], now: datetime) -> bool:
        """Enqueue the due occurrences. Return False if each raised, or another worker has it."""
        try:
            enqueued = scheduler.enqueue(db, names, now)
        except BaseException as error:
            cause = error.__cause__ if isinstance(error, ActorBusy) else error
            if cause and db.is_transient(cause):
                # A locked or unreachable database is no schedule's fault. `Loop` retries.
                raise
            if len(names) == 1:
                self._note_failure(names[0])
                return False
        else:
            self._note_success(enqueued)
            return bool(enqueued)
        # One schedule's failure has rolled back the others, so each gets a commit of its own.
        return sum(self._enqueue(db, scheduler, [name], now) for name in names) > 0

    def _note_failure(self, name: str) -> None:
        """Log the exception that is being handled, and delay the schedule's next try."""
        log_failure(name)
        self._failures[name] += 1
        wait = backoff(self._failures[name], 1, _LONGEST_RETRY_WAIT)
        self._retry_at[name] = time.monotonic() + wait

    def _note_success(self, enqueued: set[str]) -> None:
        for name in enqueued:
            self._failures.pop(name, None)
        if enqueued:
            self.group.work_ended()
            for loop in self._work_loops:
                loop.wake()
