"""Enqueues the occurrences of schedules as they come due, by the database's clock."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime

from django_actors.db import Database
from django_actors.exceptions import ActorBusy
from django_actors.models.workers import HEARTBEAT_SECONDS
from django_actors.registry.schedules import Declaration
from django_actors.schedules.scheduler import Scheduler, log_failure
from django_actors.timing import clock
from django_actors.timing.backoff import backoff
from django_actors.worker.loop import Loop
from django_actors.worker.thread_group import ThreadGroup

LONGEST_RETRY_WAIT = 60.0
_CONTENDED_PAUSE = 0.05


class ScheduleLoop(Loop):
    name = "schedules"

    def __init__(
        self, group: ThreadGroup, declared: Mapping[str, Declaration], workers: Sequence[Loop]
    ) -> None:
        super().__init__(group)
        self.declared = declared
        self.workers = workers
        self.scheduler: Scheduler | None = None
        self.failures = Counter[str]()
        self.retry_at: dict[str, float] = {}
        self.has_ended = False

    @property
    def idle(self) -> bool:
        return self.has_ended

    def step(self, db: Database) -> float | None:
        if self.group.stopping:
            return None
        now, began = db.now(), time.monotonic()
        if not clock.is_settled(db, now):
            return _CONTENDED_PAUSE
        scheduler = self.scheduler = self.scheduler or Scheduler(self.declared, now)
        scheduler.since = min(scheduler.since, now)
        runs = scheduler.look(db, now)
        if self.group.burst:
            # Only what was due at its start, or a short interval could keep it going for ever.
            runs = {
                n: at for n, at in runs.items() if at <= scheduler.since and not self.failures[n]
            }
            if not runs:
                self.has_ended = True
                return None
        waits, due_by = [float(HEARTBEAT_SECONDS)], clock.for_waking(now)
        for name, due_at in runs.items():
            wait = max((due_at - due_by).total_seconds(), self.retry_at.get(name, began) - began)
            if wait <= 0:
                wait = 0 if self._enqueue(db, scheduler, name, now) else _CONTENDED_PAUSE
            waits.append(wait)
        return min(waits)

    def _enqueue(self, db: Database, scheduler: Scheduler, name: str, now: datetime) -> bool:
        try:
            enqueued = scheduler.enqueue(db, name, now)
        except BaseException as error:
            cause = error.__cause__ if isinstance(error, ActorBusy) else error
            if cause and db.is_transient(cause):
                # The database's trouble and not this schedule's, so the loop sees to it.
                raise
            log_failure(name)
            self.failures[name] += 1
            wait = backoff(self.failures[name], 1, LONGEST_RETRY_WAIT)
            self.retry_at[name] = time.monotonic() + wait
            return False
        self.failures.pop(name, None)
        if enqueued:
            self.group.work_ended()
            for loop in self.workers:
                loop.wake()
        return enqueued
