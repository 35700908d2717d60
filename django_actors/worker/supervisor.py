"""The supervisor: the command's own process, which keeps the worker processes running.

The supervisor runs no turn and no send, so no code of the project's can hang it or crash it. Its
main thread starts `--processes` worker processes, replaces any that dies, hangs or grows too large,
and stops them all at SIGTERM or SIGINT. `supervised.py` has the dealings with one process.

The main thread never queries a database. When a process has died, a short-lived thread frees that
process's claims on deliveries, so that they need not expire first.

A *burst* is a run with `--burst`, in which each process exits once it finds nothing due.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from django.db import Error, connections

from django_actors.db import database
from django_actors.deliveries.recovery import free_claims, record_stop
from django_actors.exceptions import ActorBusy
from django_actors.logs import worker_logger as logger
from django_actors.timing.backoff import Deadline, backoff
from django_actors.worker.children import Launcher, reap_orphans
from django_actors.worker.maintenance import forget_worker
from django_actors.worker.signals import StopSignals
from django_actors.worker.supervised import State, SupervisedProcess, WorkerFactory

#: Seconds between the supervisor's checks: normally, and while a process is exiting.
_CHECK_INTERVAL, _CHECK_INTERVAL_NEAR_EXIT = 0.1, 0.01
#: The seconds before a process is replaced double between these values, while processes keep
#: ending within `_HEALTHY_AFTER` seconds of their start.
_FIRST_RESTART_WAIT, _LONGEST_RESTART_WAIT, _HEALTHY_AFTER = 0.1, 5.0, 30.0
#: The supervisor gives up after this many replacements in a row have failed to start.
_MAX_FAILED_STARTS = 5
#: The most seconds that an exit, or a burst's next process, waits for claims to be freed.
_CLEANUP_TIMEOUT = 3.0


@dataclass(frozen=True, slots=True, kw_only=True)
class SupervisorOptions:
    aliases: Sequence[str]
    processes: int
    burst: bool
    #: Seconds after which a process that has been told to stop is killed. It may be infinity.
    grace: float
    #: The bytes of memory at which a worker process is replaced.
    max_memory: int | None
    #: For `--reload`: returns the name of a file that has changed since the last call, or None.
    changed_file: Callable[[], object] | None


class Supervisor:
    """`build` makes the worker in each new process, and `say` prints a line for the operator."""

    def __init__(
        self,
        build: WorkerFactory,
        launcher: Launcher,
        options: SupervisorOptions,
        say: Callable[[str], None],
    ) -> None:
        self._build, self._launcher, self._options, self._say = build, launcher, options, say
        self._processes: list[SupervisedProcess] = []
        #: How many processes should be taking work. It is 0 once the worker stops, and in a burst
        #: it falls as the processes run out of work.
        self._wanted = options.processes
        self._restarts = _RestartBackoff()
        self._cleanups: list[_Cleanup] = []
        #: The `time.monotonic()` at which a process last ended that may have left work undone.
        self._work_left_at = -math.inf
        self._failure: str | None = None

    def run(self) -> str | None:
        """Supervise until told to stop, or in a burst until nothing is due.

        Return a description of what failed, or None. Raise `SystemExit` at a second stop signal.
        """
        signals = StopSignals()
        with signals.handled():
            while self._wanted or self._processes or self._cleanups:
                self._wait_for_news()
                if signals.has_first:
                    self._shut_down(grace=0 if signals.second else self._options.grace)
                self._reload_if_changed()
                for process in self._processes.copy():
                    self._check(process)
                reap_orphans([process.child for process in self._processes])
                self._cleanups = [each for each in self._cleanups if each.is_worth_waiting_for]
                self._start_missing_processes()
        if signals.second:
            raise SystemExit(128 + signals.second)
        return self._failure

    def _wait_for_news(self) -> None:
        """Wait for a message from a process, or until the next check is due."""
        connected: list[Any] = [each.child for each in self._processes if each.result is None]
        is_one_exiting = len(connected) < len(self._processes) or self._cleanups
        if self._processes or self._cleanups or not self._restarts.allows_start:
            wait(connected, _CHECK_INTERVAL_NEAR_EXIT if is_one_exiting else _CHECK_INTERVAL)

    # Starting and stopping processes

    def _start_missing_processes(self) -> None:
        # With `--reload`, the old code finishes its work before the new code starts.
        awaits_old_code = any(process.is_told_to_stop for process in self._processes)
        # A burst would find nothing due, and exit, if it started before the claims were freed.
        awaits_claims = self._options.burst and self._cleanups
        if awaits_old_code or awaits_claims or not self._restarts.allows_start:
            return
        for _ in range(self._wanted - sum(process.is_active for process in self._processes)):
            try:
                process = SupervisedProcess(self._build, self._launcher, self._options.max_memory)
            except OSError as error:
                self._after_failed_start(f"A worker process could not start: {error}.")
                return
            self._processes.append(process)

    def _reload_if_changed(self) -> None:
        changed_file = self._options.changed_file
        if changed_file and self._wanted and (path := changed_file()):
            self._say(f"{path} changed. Restarting once current work has finished.")
            self._restarts = _RestartBackoff()
            for process in self._processes:
                process.stop(self._options.grace)

    def _shut_down(self, grace: float) -> None:
        self._wanted = 0
        for process in self._processes:
            process.stop(grace)

    # Reacting to what a process does

    def _check(self, process: SupervisedProcess) -> None:
        had_name, was_active = process.name is not None, process.is_active
        process.update()
        if process.name and not had_name:
            self._say(f"Worker {process.name} started.")
        if was_active and not process.is_active and process.has_started:
            self._restarts.after_ending(lifetime=time.monotonic() - process.child.started_at)
        if process.state is State.ENDED:
            self._processes.remove(process)
            if process.has_started:
                self._after_work(process)
            elif not process.is_told_to_stop:
                self._after_failed_start(f"A worker process could not start. {process.failure}")

    def _after_work(self, process: SupervisedProcess) -> None:
        """Report the end of a process that had started, and free any claims that it has left."""
        name, was_stopping = str(process.name), process.is_told_to_stop
        if process.failure:
            log = logger.warning if was_stopping else logger.error
            log("The worker %s has ended. %s", name, process.failure)
            self._cleanups += [_Cleanup(name, each, was_stopping) for each in self._options.aliases]
        else:
            self._say(f"Worker {name} stopped.")
        if self._options.burst and not was_stopping:
            self._plan_rest_of_burst(process)

    def _plan_rest_of_burst(self, ended: SupervisedProcess) -> None:
        """End a burst only after a process that started after the last crash found nothing due."""
        if ended.result is None or ended.result.is_caused_by_work:
            self._wanted, self._work_left_at = max(self._wanted, 1), time.monotonic()
        elif ended.failure or ended.child.started_at > self._work_left_at:
            # No turn or send caused such a failure, so another process would repeat it.
            self._failure = self._failure or ended.failure
            self._wanted = max(self._wanted - 1, 0)

    def _after_failed_start(self, failure: str) -> None:
        if self._options.changed_file:
            self._say(f"{failure} It starts again when a file changes.")
            self._restarts.wait_for_ever()
            return
        self._restarts.after_failed_start()
        is_another_working = any(process.state is State.WORKING for process in self._processes)
        if self._restarts.is_hopeless and not is_another_working:
            self._failure = self._failure or failure
            self._shut_down(self._options.grace)
        else:
            logger.error("%s", failure)


class _RestartBackoff:
    """Decides when the next worker process may start, and when to stop trying."""

    def __init__(self) -> None:
        self._no_start_before = -math.inf
        self._has_one_started = False
        #: Both count events in a row.
        self._quick_endings = self._failed_starts = 0

    @property
    def allows_start(self) -> bool:
        return time.monotonic() >= self._no_start_before

    @property
    def is_hopeless(self) -> bool:
        """True if the first process has failed to start, or several replacements in a row have."""
        return self._failed_starts >= (_MAX_FAILED_STARTS if self._has_one_started else 1)

    def after_ending(self, lifetime: float) -> None:
        """Record that a process which had started takes no more work."""
        self._has_one_started, self._failed_starts = True, 0
        self._quick_endings = 1 if lifetime > _HEALTHY_AFTER else self._quick_endings + 1
        self._wait(backoff(self._quick_endings, _FIRST_RESTART_WAIT, _LONGEST_RESTART_WAIT))

    def after_failed_start(self) -> None:
        # These waits are longer, which gives a deploy the time to finish replacing the files.
        self._failed_starts += 1
        self._wait(backoff(self._failed_starts, 1, _LONGEST_RESTART_WAIT))

    def wait_for_ever(self) -> None:
        self._wait(math.inf)

    def _wait(self, seconds: float) -> None:
        self._no_start_before = max(self._no_start_before, time.monotonic() + seconds)


class _Cleanup:
    """A thread that frees the claims of an ended worker process on one database."""

    def __init__(self, name: str, alias: str, was_stopping: bool) -> None:
        self._deadline = Deadline(_CLEANUP_TIMEOUT)
        self._thread = threading.Thread(
            target=self._run, args=(name, alias, was_stopping), name="actors-cleanup", daemon=True
        )
        self._thread.start()

    @property
    def is_worth_waiting_for(self) -> bool:
        return self._thread.is_alive() and self._deadline.remaining > 0

    @staticmethod
    def _run(name: str, alias: str, was_stopping: bool) -> None:
        db = database(alias)
        try:
            if was_stopping:
                record_stop(db, name)
            else:
                forget_worker(db, name)
            free_claims(db, name, was_stopping=was_stopping)
        except (ActorBusy, Error) as error:
            logger.warning("The claims of the worker %s on %r must expire: %s", name, alias, error)
        finally:
            connections.close_all()
