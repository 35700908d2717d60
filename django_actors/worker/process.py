"""The main thread of a worker: start the work on each database, supervise it, and stop it.

The `actors_worker` command calls `WorkerProcess.run`. That starts a `DatabaseWorker`, the set of
threads that serves one database, for each database. The main thread then handles signals, and acts
as the *watchdog*: ten times a second it checks whether any thread has failed or is stuck. It runs
no query itself, so no database can make it hang.

A *job* is a turn or a send, which runs the project's code. A *burst* is a run with `--burst`, which
exits once nothing is due.
"""

import gc
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress

from django.db import Error

from django_actors.exceptions import ActorBusy
from django_actors.logs import worker_logger as logger
from django_actors.telemetry import Work, telemetry
from django_actors.timing import clock
from django_actors.timing.backoff import Deadline, backoff
from django_actors.worker import forks, isolated_reruns, signals
from django_actors.worker.database_worker import DatabaseWorker, WorkerOptions
from django_actors.worker.maintenance import backlog_sizes
from django_actors.worker.thread_group import ProcessState, ThreadGroup, new_worker_name

#: After a database worker has failed, its threads that are not stuck get these seconds to finish.
GRACE = 5.0
#: The seconds before a failed database worker is replaced double from 1 up to this value.
_LONGEST_RESTART_WAIT = 30.0
#: A database worker that lasted this many seconds before it failed resets that doubling.
_HEALTHY_AFTER = 2 * _LONGEST_RESTART_WAIT
#: The process ends once this many replaced workers of one database still have threads alive.
_MAX_ABANDONED_GROUPS = 100
#: Seconds between the watchdog's checks: normally, and when the process may be about to exit.
_CHECK_INTERVAL, _CHECK_INTERVAL_NEAR_EXIT = 0.1, 0.01


class SupervisedDatabase:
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
        groups = [*self.abandoned_groups, self.worker.group]
        self.abandoned_groups = [group for group in groups if group.has_threads]
        self.worker = replacement
        self._grace = self._restart_wait = None
        replacement.check_database_and_start()


class WorkerProcess:
    """A worker that serves the databases in `aliases`.

    With one database, any failure ends the process, and a process manager such as systemd is
    expected to start another. With several databases, only the `DatabaseWorker` that failed is
    replaced, so that the other databases are still served. A stuck job ends the process in either
    case, because nothing else can stop its thread.
    """

    def __init__(self, aliases: Sequence[str], options: WorkerOptions, *, burst: bool) -> None:
        self.aliases = aliases
        self.options = options
        self.name = new_worker_name()
        self._state = ProcessState(burst)
        self._databases: list[SupervisedDatabase] = []
        self._fork_server: forks.ForkServer | None = None
        self._was_signalled = False
        self._stopping = False

    def stop(self) -> None:
        """Have `run` return once the running jobs have finished. Any thread may call this."""
        self._stopping = True

    def run(self, on_start: Callable[[], None]) -> str | None:
        """Work until told to stop, or in a burst until nothing is due.

        `on_start` is called just before the work starts, and may start threads. Return a
        description of what failed, or None after a clean stop.
        """
        with clock.in_worker(), ExitStack() as stack:
            # The fork must come first, because it is only safe while the process has one thread.
            if self.options.actor_types and forks.can_fork(self.aliases):
                self._fork_server = stack.enter_context(
                    closing(forks.ForkServer(isolated_reruns.serve))
                )
            # Freezing spares each full garbage collection a walk through all the imported modules.
            gc.freeze()
            stack.callback(gc.unfreeze)
            stack.enter_context(signals.handling_stop_signals(self._on_signal))
            stack.enter_context(self._state.hard_timeout.armed(GRACE))
            workers = [self._new_database_worker(alias, self.name) for alias in self.aliases]
            self._databases = [SupervisedDatabase(worker) for worker in workers]
            on_start()
            telemetry().report_backlog(self._total_backlog)
            for worker in workers:
                if self._has_several_databases:
                    worker.check_database_and_start()
                else:
                    # The command has already checked the only database.
                    worker.start()
            while self._supervise():
                is_near_exit = self._state.burst or self._stopping
                time.sleep(_CHECK_INTERVAL_NEAR_EXIT if is_near_exit else _CHECK_INTERVAL)
        return " ".join(self._failure_texts()) or None

    @property
    def _has_several_databases(self) -> bool:
        return len(self.aliases) > 1

    def _new_database_worker(self, alias: str, name: str) -> DatabaseWorker:
        group = ThreadGroup(alias, name, self._state)
        return DatabaseWorker(group, self.options, self._fork_server)

    def _supervise(self) -> bool:
        """Make one round of the watchdog's checks. Return False when the process should exit."""
        self._state.hard_timeout.postpone()
        if self._was_signalled or (self._state.burst and self._is_all_work_done()):
            self._stopping = True
        for supervised in self._databases:
            self._supervise_database(supervised)
        return not self._stopping or any(each.is_worth_waiting_for for each in self._databases)

    def _supervise_database(self, supervised: SupervisedDatabase) -> None:
        """Notice a failure of the database's worker, and stop or replace the worker as needed."""
        group = supervised.worker.group
        supervised.worker.stop_if_stuck()
        if group.failure and not supervised.has_failed:
            supervised.record_failure()
            if self._must_end_process(supervised):
                logger.critical("The worker is winding down. %s", group.failure)
                self._stopping = True
            else:
                logger.critical(
                    "Work on the database %r has stopped. %s", group.alias, group.failure
                )
        if self._stopping and not group.stopping:
            group.stop()
        if supervised.needs_replacement and not (self._stopping or self._state.burst):
            # The replacement gets a new name. It then treats the actors and deliveries that the
            # failed worker had taken as it would treat those of any other worker that has died.
            supervised.replace_worker(self._new_database_worker(group.alias, new_worker_name()))

    def _must_end_process(self, failed: SupervisedDatabase) -> bool:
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
        count_before = self._state.ended_work_count
        is_idle = all(each.worker.is_idle or each.has_failed for each in self._databases)
        # Work that ended during the check may have enqueued more for a loop that was checked first.
        return is_idle and count_before == self._state.ended_work_count

    def _failure_texts(self) -> Iterator[str]:
        for supervised in self._databases:
            supervised.worker.stop_if_stuck()
            group = supervised.worker.group
            if group.failure and self._has_several_databases:
                yield f"On {group.alias!r}: {group.failure}"
            elif group.failure:
                yield group.failure

    def _total_backlog(self) -> list[tuple[Work, int]]:
        """Return the backlog of each actor type and channel, summed over the working databases.

        The thread that collects metrics calls this, and the main thread never does.
        """
        total: Counter[Work] = Counter()
        for supervised in self._databases:
            group = supervised.worker.group
            if not (group.is_database_unresponsive or group.failure):
                with suppress(Error, ActorBusy):
                    total.update(backlog_sizes(group.alias))
        return list(total.items())

    def _on_signal(self, number: int, frame: object) -> None:
        """Stop gracefully at the first SIGTERM or SIGINT, and exit at once at the second."""
        if self._was_signalled:
            os._exit(128 + number)
        self._was_signalled = True
