"""The worker's background jobs, which run no turn and send no delivery.

`MaintenanceLoop` is a thread that each worker has for each database. It writes the worker's
heartbeat, and takes turns at three jobs from `operating/`: pruning old rows, destroying idle actors
(expiry), and repairing times that a wrong clock stored. Each step does little, so that the
heartbeat stays on time and the worker can stop promptly.

`backlog_sizes` reads how much work is waiting, for the worker's metrics.
"""

import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import chain

from django.db.models import QuerySet
from django.db.models.expressions import RawSQL

from django_actors.db import Database, database
from django_actors.logs import worker_logger as logger
from django_actors.models import Worker
from django_actors.models.housekeeping import HEARTBEAT_SECONDS
from django_actors.operating.clock_repair import repair
from django_actors.operating.expiry import idle_actors
from django_actors.operating.prune import BATCH, ExpiredRows, expired_rows, prune_rate_limit_rows
from django_actors.operating.status import status
from django_actors.registry.channels import limits_of
from django_actors.schedules.removal import RemovalMarker
from django_actors.telemetry import Work
from django_actors.timing import clock
from django_actors.worker.loop import Loop
from django_actors.worker.thread_group import ThreadGroup

#: The usual time between two rounds of each job, in seconds.
_PRUNE_INTERVAL = 60.0
_EXPIRY_INTERVAL = 60.0
_CLOCK_REPAIR_INTERVAL = 300.0
#: The share of the worker's time that a job may spend on steps that find nothing to do. Each round
#: of expiry reads the idle actors that must stay, and each round of repair reads all waiting work.
_EXPIRY_TIME_SHARE = 0.01
_CLOCK_REPAIR_TIME_SHARE = 0.001
#: The pause between two batches of pruning or expiry, in seconds.
_PAUSE_BETWEEN_BATCHES = 0.02
#: Seconds between a stopping worker's checks of whether its work has ended.
_PAUSE_WHILE_STOPPING = 0.02
#: A `Worker` row whose heartbeat is older than this is deleted when another worker registers.
_FORGET_WORKERS_AFTER = timedelta(days=1)


class MaintenanceLoop(Loop):
    """Writes the heartbeat, prunes, expires idle actors and repairs times, on one database."""

    name = "maintenance"

    def __init__(
        self,
        group: ThreadGroup,
        actor_types: Sequence[str],
        channels: Sequence[str],
        work_loops: Sequence[Loop],
    ) -> None:
        super().__init__(group)
        self._actor_types, self._channels = list(actor_types), list(channels)
        #: The loops that run turns and sends. A stopping worker keeps its row until they end.
        self._work_loops = work_loops
        self._is_marked_as_stopping = False
        #: Both are values of `time.monotonic()`.
        self._next_heartbeat_at = self._next_prune_at = 0.0
        #: What the current round of pruning has left to do.
        self._to_prune: list[ExpiredRows] = []
        self._must_prune_rate_limits = False
        self._expiry = _Rounds(_EXPIRY_TIME_SHARE)
        self._clock_repair = _Rounds(_CLOCK_REPAIR_TIME_SHARE)
        self._clock_jumps_seen = 0
        self._removed_schedules = RemovalMarker()
        self._has_caught_up = False

    @property
    def idle(self) -> bool:
        """True once every job has finished a round. `actors_worker --burst` waits for that."""
        return self._has_caught_up

    def step(self, db: Database) -> float | None:
        if self.group.stopping:
            return self._step_while_stopping(db)
        now = time.monotonic()
        self._write_heartbeat_if_due(db)
        self._removed_schedules.check_if_due(db)
        has_more_to_repair = self._repair_times(db)
        if self._prune(db, now) or self._expire_actors(db):
            return _PAUSE_BETWEEN_BATCHES
        if has_more_to_repair:
            return 0
        self._has_caught_up = True
        next_job_at = min(self._next_heartbeat_at, self._next_prune_at, self._expiry.next_round_at)
        return max(0, next_job_at - now)

    def _own_row(self, db: Database) -> QuerySet[Worker]:
        return Worker.objects.on(db).filter(name=self.group.name)

    def _stamp_own_row(self, db: Database, column: str) -> bool:
        """Set a column of this worker's row to the present. Return False if there is no row."""
        retrier = db.retrier()

        def stamp() -> int:
            # On SQLite a turn may hold the write lock. A long wait for that lock would look like a
            # database that does not answer.
            with db.single_write(retrier.remaining):
                return self._own_row(db).update(**{column: RawSQL(db.NOW, [])})

        return bool(retrier.run(stamp))

    def _step_while_stopping(self, db: Database) -> float | None:
        """Show the worker as stopping until its work has ended, and then delete its row.

        That state also says that the worker's death would be no crash. So it is not shown by a
        process that is being replaced, and a worker that has failed deletes its row at once.
        """
        if self.group.failure or all(loop.has_ended for loop in self._work_loops):
            db.retrier().commit(lambda: _delete_workers(db, self._own_row(db)))
            return None
        self._write_heartbeat_if_due(db)
        if self.group.process.is_told_to_stop and not self._is_marked_as_stopping:
            self._stamp_own_row(db, "stopping_at")
            self._is_marked_as_stopping = True
        return _PAUSE_WHILE_STOPPING

    def _write_heartbeat_if_due(self, db: Database) -> None:
        """Stamp this worker's row with the database's time, or create the row if it is missing."""
        now = time.monotonic()
        if now < self._next_heartbeat_at:
            return
        if not self._stamp_own_row(db, "heartbeat_at"):
            db.retrier().commit(lambda: self._register(db))
        self._next_heartbeat_at = now + HEARTBEAT_SECONDS

    def _register(self, db: Database) -> None:
        now, workers = db.now(), Worker.objects.on(db)
        _delete_workers(db, workers.filter(heartbeat_at__lt=now - _FORGET_WORKERS_AFTER))
        workers.create(
            name=self.group.name,
            started_at=now,
            heartbeat_at=now,
            actor_types=self._actor_types,
            channels=self._channels,
        )

    def _prune(self, db: Database, now: float) -> bool:
        """Prune until one batch is full or nothing is left. Return True if there may be more."""
        if now >= self._next_prune_at:
            self._to_prune = expired_rows(db)
            self._must_prune_rate_limits = any(
                limits_of(channel).rate_per_key for channel in self._channels
            )
            retentions = [rows.age for rows in self._to_prune]
            self._next_prune_at = now + _interval(_PRUNE_INTERVAL, retentions)
        while self._to_prune:
            if self._to_prune[0].delete_batch() == BATCH:
                # The other tables and statuses go next, so that one backlog delays none of them.
                self._to_prune.append(self._to_prune.pop(0))
                return True
            del self._to_prune[0]
        if self._must_prune_rate_limits:
            self._must_prune_rate_limits = prune_rate_limit_rows(db) == BATCH
        return self._must_prune_rate_limits

    def _expire_actors(self, db: Database) -> bool:
        """Take one step of expiry, if a round is due. Return True if there may be more."""
        if self._expiry.is_due:
            idle_by_type = idle_actors(db, self._actor_types)
            steps = chain.from_iterable(actors.destroy() for actors in idle_by_type)
            ages = [actors.age for actors in idle_by_type]
            self._expiry.start(steps, _interval(_EXPIRY_INTERVAL, ages))
        return self._expiry.step() is not None

    def _repair_times(self, db: Database) -> bool:
        """Take one step of clock repair, if a round is due. Return True if there may be more.

        A round runs when the worker starts, after each jump of the clock, and every few minutes.
        """
        if (jumps := clock.jumps_seen(db)) != self._clock_jumps_seen:
            self._clock_jumps_seen = jumps
            self._clock_repair.reset()
        # A project's tests move the clock back on purpose, so nothing is repaired in a test.
        if self._clock_repair.is_due and not clock.is_test():
            self._clock_repair.start(repair(db), _CLOCK_REPAIR_INTERVAL)
        try:
            repaired = self._clock_repair.step()
        except BaseException:
            # The error has ended the generator, which would otherwise pass for a finished round.
            self._clock_repair.reset()
            raise
        if repaired:
            logger.warning("Repaired %d row(s) that a clock which was ahead had dated.", repaired)
            # A repaired row may be due now, so the other loops must not count as idle.
            self.group.work_ended()
        return repaired is not None


class _Rounds:
    """Runs a recurring job one step at a time, and decides when its next round is due.

    A round is an iterator that yields how many rows each step changed. If the steps that changed
    nothing took long, the next round is put off until they make up only `time_share` of the time.
    """

    def __init__(self, time_share: float) -> None:
        #: A value of `time.monotonic()`.
        self.next_round_at = 0.0
        self._time_share = time_share
        self._steps: Iterator[int] | None = None
        self._interval = self._wasted_seconds = 0.0

    @property
    def is_due(self) -> bool:
        """True if no round is running, and it is time to `start` one."""
        return self._steps is None and time.monotonic() >= self.next_round_at

    def start(self, steps: Iterator[int], interval: float) -> None:
        """Begin a round. The next round is due at least `interval` seconds after this one ends."""
        self._steps, self._interval, self._wasted_seconds = steps, interval, 0.0

    def reset(self) -> None:
        """Abandon the running round, if there is one, and make the next round due now."""
        self._steps, self.next_round_at = None, 0.0

    def step(self) -> int | None:
        """Take one step, and return how many rows it changed. Return None if no step is left."""
        if self._steps is None:
            return None
        began = time.monotonic()
        changed = next(self._steps, None)
        if changed is None:
            self._steps = None
            self.next_round_at = began + max(
                self._interval, self._wasted_seconds / self._time_share
            )
        elif changed == 0:
            self._wasted_seconds += time.monotonic() - began
        return changed


def _interval(usual: float, ages: Sequence[timedelta]) -> float:
    """Return the seconds between two rounds of a job that deletes rows of the given ages.

    If an age is shorter than the usual interval, the job runs that often, but at most each second.
    """
    return max(1, min([usual, *(age.total_seconds() for age in ages)]))


def forget_worker(db: Database, name: str) -> None:
    """Delete the rows of a worker process that has died. All its names start with `name`."""
    rows = Worker.objects.on(db).filter(name__startswith=name)
    db.retrier().commit(lambda: _delete_workers(db, rows))


def _delete_workers(db: Database, workers: QuerySet[Worker]) -> None:
    # `QuerySet.delete()` would call a project's catch-all receivers of the delete signals.
    db.delete(Worker._meta.db_table, list(workers.values_list("pk", flat=True)))


def backlog_sizes(alias: str) -> dict[Work, int]:
    """Return the backlog of each actor type and each channel, for the metrics.

    This runs on the thread that collects metrics. Nothing else closes that thread's connection, so
    a connection that is opened here is closed here.
    """
    db = database(alias)
    was_closed = db.connection.connection is None
    try:
        found = status(db)
    finally:
        if was_closed:
            db.connection.close()
    types: dict[Work, int] = {(queue.name, ""): queue.backlog.value for queue in found.actor_types}
    return types | {(queue.name,): queue.backlog.value for queue in found.channels}
