"""The main thread of a worker process: start the work on each database, watch it, and stop it.

`WorkerProcess.run` starts a `DatabaseWorker`, the set of threads that serves one database, for each
database. The main thread then acts as the *watchdog*: ten times a second it checks whether any
thread has failed or is stuck. It runs no query itself, so no database can make it hang. Normally
the process is a child of the supervisor (`supervisor.py`), to which it sends heartbeats.

A *job* is a turn or a send, which runs the project's code. A *burst* is a run with `--burst`, which
exits once nothing is due.
"""

import gc
import itertools
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from django.db import Error

from django_actors.exceptions import ActorBusy
from django_actors.logs import worker_logger as logger
from django_actors.telemetry import Work, telemetry
from django_actors.timing import clock
from django_actors.timing.backoff import Deadline, backoff
from django_actors.worker.children import Launcher
from django_actors.worker.database_worker import DatabaseWorker, WorkerOptions
from django_actors.worker.maintenance import backlog_sizes
from django_actors.worker.process_state import ProcessState
from django_actors.worker.signals import StopSignals
from django_actors.worker.thread_group import ThreadGroup, new_worker_name

#: After a database worker has failed, its threads that are not stuck get these seconds to finish.
GRACE = 5.0
#: The seconds before a failed database worker is replaced double from 1 up to this value.
_LONGEST_RESTART_WAIT = 30.0
#: A database worker that lasted this many seconds before it failed resets that doubling.
_HEALTHY_AFTER = 2 * _LONGEST_RESTART_WAIT
#: The process ends once this many replaced workers of one database still have threads alive.
_MAX_ABANDONED_GROUPS = 100
#: However short its claims are, a process may be silent for these seconds, as on a busy machine.
_SHORTEST_HANG = 2.5
#: Seconds that the supervisor needs to notice that a process has been silent, and to kill it.
_TIME_TO_KILL = 0.5
#: The most running jobs that a stopping worker names in its log.
_MAX_LOGGED_JOBS = 20
#: Seconds between the watchdog's checks: normally, and when the process may be about to exit.
_CHECK_INTERVAL, _CHECK_INTERVAL_NEAR_EXIT = 0.1, 0.01


class ServedDatabase:
    """One database's current `DatabaseWorker`, and the record of its failures and replacements."""

    def __init__(self, worker: DatabaseWorker) -> None:
        self.worker = worker
        #: The thread groups of replaced workers that still have threads. A thread that waits for
        #: an unresponsive database cannot be stopped, and is left to end when its socket does.
        self.abandoned_groups: list[ThreadGroup] = []
        self._failures_in_a_row = 0
        #: Until when a failed worker's threads are waited for. None unless the worker has failed.
        self._grace: Deadline | None = None
        #: From when a failed worker may be replaced. None unless the worker has failed.
        self._restart_wait: Deadline | None = None

    def record_failure(self) -> None:
        """Start the failed worker's grace period, and the wait before it is replaced."""
        was_healthy = time.monotonic() - self.worker.created_at > _HEALTHY_AFTER
        self._failures_in_a_row = 1 if was_healthy else self._failures_in_a_row + 1
        self._grace = Deadline(GRACE)
        self._restart_wait = Deadline(backoff(self._failures_in_a_row, 1, _LONGEST_RESTART_WAIT))

    @property
    def has_failed(self) -> bool:
        """True from `record_failure` until the worker is replaced."""
        return self._grace is not None

    @property
    def is_worth_waiting_for(self) -> bool:
        """True while the worker is running, unless it has failed and its grace period is over."""
        is_grace_over = self._grace is not None and not self._grace.remaining
        return self.worker.is_running and not is_grace_over

    @property
    def is_unresponsive(self) -> bool:
        """True if a thread has been waiting a long time for this database to answer.

        A replacement that has had no answer yet is too young to tell, so the threads of the
        previous worker count until the replacement has started its work.
        """
        groups = [self.worker.group]
        if self.abandoned_groups and not self.worker.has_started:
            groups.append(self.abandoned_groups[-1])
        return any(group.is_database_unresponsive for group in groups)

    @property
    def needs_replacement(self) -> bool:
        """True once the worker has failed, the restart wait is over, and its work has ended."""
        if self._restart_wait is None or self._restart_wait.remaining:
            return False
        return not self.is_worth_waiting_for

    def replace_worker(self, replacement: DatabaseWorker) -> None:
        """Abandon the failed worker's remaining threads, and start the replacement."""
        for callback in self.worker.group.on_abandon:
            callback()
        groups = [*self.abandoned_groups, self.worker.group]
        self.abandoned_groups = [group for group in groups if group.has_threads]
        self.worker = replacement
        self._grace = self._restart_wait = None
        replacement.check_database_and_start()


class Heartbeat(NamedTuple):
    """Tells the supervisor that a worker process is alive."""

    name: str
    #: The process hangs if no heartbeat follows within these seconds.
    next_within: float
    #: True if the process has failed or is retiring, and so takes no new work.
    needs_replacement: bool


class WorkerResult(NamedTuple):
    """How a worker process has ended."""

    #: Sentences on what went wrong, or None after a clean stop.
    failure: str | None
    #: True if a turn or a send caused the failure, so that another process could go on.
    is_caused_by_work: bool
    #: True if the process refused all its databases, as for migrations that are not applied.
    could_not_start: bool


class WorkerProcess:
    """A worker that serves the databases in `aliases`.

    With one database, any failure ends the process, and the supervisor starts another. With several
    databases, only the `DatabaseWorker` that failed is replaced, so that the other databases are
    still served. A stuck job ends the process in either case, because nothing else can stop its
    thread.
    """

    def __init__(self, aliases: Sequence[str], options: WorkerOptions, *, burst: bool) -> None:
        self.aliases = aliases
        self.options = options
        self.name = new_worker_name()
        self.state = ProcessState(burst)
        self._databases: list[ServedDatabase] = []
        self._replacement_numbers = itertools.count(2)
        self._signals = StopSignals(on_second=lambda number: os._exit(128 + number))
        self._stopping = self._needs_replacement = False
        self._last_news: tuple[bool, float] | None = None

    def stop(self) -> None:
        """Have `run` return once the running jobs have finished. Any thread may call this."""
        self.state.is_told_to_stop = True

    def run_without_supervisor(self) -> WorkerResult:
        """Like `run`, in a process that has no children and must act on stop signals itself."""
        with self._signals.handled(), clock.in_worker():
            # Freezing spares each full garbage collection a walk through all the imported modules.
            gc.freeze()
            try:
                return self.run(None, on_heartbeat=lambda heartbeat: None)
            finally:
                gc.unfreeze()

    def run(
        self, launcher: Launcher | None, on_heartbeat: Callable[[Heartbeat], None]
    ) -> WorkerResult:
        """Work until told to stop, or in a burst until nothing is due."""
        state, options = self.state, self.options
        if launcher:
            state.allow_children(launcher, options.channels, options.threads, len(self.aliases))
        workers = [self._new_database_worker(alias, self.name) for alias in self.aliases]
        self._databases = [ServedDatabase(worker) for worker in workers]
        with state.hard_timeout.armed(GRACE, lambda limit: on_heartbeat(self._heartbeat(limit))):
            telemetry().report_backlog(self._total_backlog)
            for worker in workers:
                if launcher or self._has_several_databases:
                    worker.check_database_and_start()
                else:
                    # The command has just checked the only database.
                    worker.start()
            while self._watch():
                is_near_exit = state.burst or self._stopping
                time.sleep(_CHECK_INTERVAL_NEAR_EXIT if is_near_exit else _CHECK_INTERVAL)
            result = self._result()
            self._end_children(wait=not result.failure)
        return result

    @property
    def _has_several_databases(self) -> bool:
        return len(self.aliases) > 1

    def _new_database_worker(self, alias: str, name: str) -> DatabaseWorker:
        return DatabaseWorker(ThreadGroup(alias, name, self.state), self.options)

    def _heartbeat(self, hard_timeout: float) -> Heartbeat:
        """Return a heartbeat. `hard_timeout` is when the process would end itself if it hung."""
        return Heartbeat(
            self.name, min(hard_timeout + 1, self._claims_safe_for()), self._needs_replacement
        )

    def _claims_safe_for(self) -> float:
        """Return for how many seconds this process may hang before its children must be killed.

        A child would go on sending after this process had stopped extending the child's claim.
        """
        if not any(pool.is_in_use for pool in self.state.children_by_channel.values()):
            return math.inf
        claims_last_for = self.state.claim_ttl - self.state.claim_extension_interval
        return max(claims_last_for - _TIME_TO_KILL, _SHORTEST_HANG)

    def _watch(self) -> bool:
        """Make one round of the watchdog's checks. Return False when the process should exit."""
        state, was_stopping = self.state, self._stopping
        if self._signals.has_first:
            self.stop()
        if state.retirement_reason and not self._stopping:
            logger.critical("The worker is winding down. %s", state.retirement_reason)
            self._stopping = self._needs_replacement = True
        self._stopping |= state.is_told_to_stop or (state.burst and self._is_all_work_done())
        for served in self._databases:
            self._watch_database(served)
        if self._stopping and not was_stopping:
            self._log_running_jobs()
        for pool in state.child_pools:
            pool.end_idle_children()
        self._send_heartbeat_if_due()
        return not self._stopping or any(each.is_worth_waiting_for for each in self._databases)

    def _send_heartbeat_if_due(self) -> None:
        """Restart the hard time-out, which sends a heartbeat: regularly, and at once with news."""
        news = self._needs_replacement, self._claims_safe_for()
        if news != self._last_news:
            self._last_news = news
            self.state.hard_timeout.restart()
        self.state.hard_timeout.postpone()

    def _log_running_jobs(self) -> None:
        jobs = [job for each in self._databases for job in each.worker.group.running_jobs()]
        if jobs:
            more = len(jobs) - _MAX_LOGGED_JOBS
            listed = "; ".join(jobs[:_MAX_LOGGED_JOBS]) + (f"; {more:,} more" if more > 0 else "")
            logger.warning("The worker %s is stopping, and is waiting for: %s.", self.name, listed)

    def _end_children(self, *, wait: bool) -> None:
        """Ask the children to exit. Any that are left end with this process."""
        pools = self.state.child_pools
        for pool in pools:
            pool.close()
        while wait and any(map(len, pools)):
            time.sleep(_CHECK_INTERVAL_NEAR_EXIT)
            self.state.hard_timeout.postpone()
            for pool in pools:
                pool.end_idle_children()

    def _result(self) -> WorkerResult:
        failures = [self.state.retirement_reason, *self._failure_texts()]
        workers = [each.worker for each in self._databases]
        has_stuck_job = any(worker.group.has_stuck_job for worker in workers)
        return WorkerResult(
            failure=" ".join(filter(None, failures)) or None,
            is_caused_by_work=has_stuck_job or bool(self.state.retirement_reason),
            could_not_start=all(each.group.failure and not each.has_started for each in workers),
        )

    def _watch_database(self, served: ServedDatabase) -> None:
        """Notice a failure of the database's worker, and stop or replace the worker as needed."""
        group = served.worker.group
        served.worker.stop_if_stuck()
        if group.failure and not served.has_failed:
            served.record_failure()
            if self._must_end_process(served):
                logger.critical("The worker is winding down. %s", group.failure)
                self._stopping = True
                # A burst goes on in another process only if a job was at fault.
                can_go_on = group.has_stuck_job or not self.state.burst
                self._needs_replacement |= can_go_on and served.worker.has_started
            else:
                logger.critical(
                    "Work on the database %r has stopped. %s", group.alias, group.failure
                )
        if self._stopping and not group.stopping:
            group.stop()
        if served.needs_replacement and not (self._stopping or self.state.burst):
            # The replacement gets a new name. It then treats the actors and deliveries that the
            # failed worker had taken as it would treat those of any other worker that has died.
            name = f"{self.name}-{next(self._replacement_numbers)}"
            served.replace_worker(self._new_database_worker(group.alias, name))

    def _must_end_process(self, failed: ServedDatabase) -> bool:
        """Return whether this failure ends the process, and not only one database's worker."""
        # A job that seems stuck may only be waiting for a query on another database.
        others = (each for each in self._databases if each is not failed)
        is_another_unresponsive = any(other.is_unresponsive for other in others)
        return (
            (failed.worker.group.has_stuck_job and not is_another_unresponsive)
            or not self._has_several_databases
            or len(failed.abandoned_groups) >= _MAX_ABANDONED_GROUPS
        )

    def _is_all_work_done(self) -> bool:
        """Return whether every database is idle or has failed, which ends a burst."""
        count_before = self.state.ended_work_count
        is_idle = all(each.worker.is_idle or each.has_failed for each in self._databases)
        # Work that ended during the check may have enqueued more for a loop that was checked first.
        return is_idle and count_before == self.state.ended_work_count

    def _failure_texts(self) -> Iterator[str]:
        for served in self._databases:
            served.worker.stop_if_stuck()
            group = served.worker.group
            if group.failure and self._has_several_databases:
                yield f"On {group.alias!r}: {group.failure}"
            elif group.failure:
                yield group.failure

    def _total_backlog(self) -> list[tuple[Work, int]]:
        """Return the backlog of each actor type and channel, summed over the working databases.

        The thread that collects metrics calls this, and the main thread never does.
        """
        total: Counter[Work] = Counter()
        for served in self._databases:
            group = served.worker.group
            if not (group.is_database_unresponsive or group.failure):
                with suppress(Error, ActorBusy):
                    total.update(backlog_sizes(group.alias))
        return list(total.items())
