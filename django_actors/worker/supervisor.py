"""The supervisor: the command's own process, which keeps the worker processes running.

The supervisor runs no turn and no send, so no code of the project's can hang it or crash it. Its
main thread starts `--processes` worker processes, replaces any that dies, hangs or grows too large,
and stops them all at SIGTERM or SIGINT. `supervised.py` has the dealings with one process.

The main thread never queries a database. When a process has died, a short-lived thread frees that
process's claims on deliveries, so that they need not expire first.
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
from django_actors.deliveries.recovery import free_claims
from django_actors.exceptions import ActorBusy
from django_actors.logs import worker_logger as logger
from django_actors.sizes import in_mebibytes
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
#: Seconds for which an exiting supervisor waits for claims to be freed.
_FREEING_TIMEOUT = 3.0


@dataclass(frozen=True, slots=True, kw_only=True)
class SupervisorOptions:
    aliases: Sequence[str]
    processes: int
    #: Whether to exit once nothing is due.
    burst: bool
    #: Seconds after which a process that is finishing its work is killed. It may be infinity.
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
        #: How many processes should be taking work. In a burst, each clean exit lowers it.
        self._wanted = options.processes
        #: The processes whose start has been announced, and those whose replacement is planned.
        self._announced, self._replaced = set[SupervisedProcess](), set[SupervisedProcess]()
        self._has_ever_started = self._is_stopping = self._is_reloading = False
        self._quick_endings = self._failed_starts = 0
        self._no_start_before = 0.0
        self._freeing_threads: list[threading.Thread] = []
        self._failure: str | None = None

    def run(self) -> str | None:
        """Supervise until told to stop, or in a burst until nothing is due.

        Return a description of what failed, or None. Raise `SystemExit` at a second stop signal.
        """
        signals = StopSignals()
        with signals.handled():
            while self._processes or (self._wanted and not self._is_stopping):
                self._is_stopping |= signals.has_first
                self._supervise(grace=0 if signals.second else self._options.grace)
            deadline = Deadline(_FREEING_TIMEOUT)
            for thread in self._freeing_threads:
                thread.join(deadline.remaining)
        if signals.second:
            raise SystemExit(128 + signals.second)
        return self._failure

    def _supervise(self, grace: float) -> None:
        """Make one round of checks, and wait for a message or for the next round."""
        self._reload_if_changed()
        self._start_missing_processes()
        for process in self._processes.copy():
            process.update()
            self._check(process, grace)
            if process.state is State.ENDED:
                self._processes.remove(process)
                self._after_end(process)
        reap_orphans([process.child for process in self._processes])
        self._freeing_threads = [thread for thread in self._freeing_threads if thread.is_alive()]
        talking: list[Any] = [each.child for each in self._processes if each.result is None]
        is_near_exit = len(talking) < max(len(self._processes), 1) and not self._is_waiting
        wait(talking, _CHECK_INTERVAL_NEAR_EXIT if is_near_exit else _CHECK_INTERVAL)

    @property
    def _is_waiting(self) -> bool:
        return time.monotonic() < self._no_start_before

    def _reload_if_changed(self) -> None:
        changed_file = self._options.changed_file
        if changed_file and not self._is_stopping and (path := changed_file()):
            self._say(f"{path} changed. Restarting once current work has finished.")
            self._is_reloading, self._no_start_before = True, 0.0
        self._is_reloading &= bool(self._processes)

    def _start_missing_processes(self) -> None:
        # A burst would find nothing due, and exit, if it started before the claims were freed.
        awaits_claims = self._options.burst and self._freeing_threads
        if self._is_stopping or self._is_reloading or self._is_waiting or awaits_claims:
            return
        serving = [process for process in self._processes if process not in self._replaced]
        for _ in range(self._wanted - len(serving)):
            try:
                self._processes.append(SupervisedProcess(self._build, self._launcher))
            except OSError as error:
                self._after_failed_start(f"A worker process could not be started: {error}")
                return

    def _check(self, process: SupervisedProcess, grace: float) -> None:
        """Announce, stop, replace or kill a process, as its state requires."""
        if process.name and process not in self._announced:
            self._announced.add(process)
            self._say(f"Worker {process.name} started.")
        if self._is_stopping or self._is_reloading:
            process.stop()
        elif process.state is State.WORKING and process.result is None:
            self._check_memory(process)
        if process.state is State.FINISHING:
            if not process.is_told_to_stop:
                self._plan_replacement(process)
            if process.result is None and time.monotonic() >= process.finishing_since + grace:
                process.kill("still had running work when its time to stop was up, and was killed")

    def _check_memory(self, process: SupervisedProcess) -> None:
        limit = self._options.max_memory
        if not limit or (used := process.child.memory()) <= limit:
            self._has_ever_started = True
            return
        over = f"uses {in_mebibytes(used)}, which is over --max-memory of {in_mebibytes(limit)}"
        if self._has_ever_started:
            process.retire(f"It {over}.")
        else:
            self._give_up(f"A new worker process {over}.")

    def _plan_replacement(self, process: SupervisedProcess) -> None:
        """Let another process start in this one's place, after a wait that grows in a bad spell."""
        if process not in self._replaced:
            self._replaced.add(process)
            was_healthy = time.monotonic() - process.child.started_at > _HEALTHY_AFTER
            self._quick_endings = 1 if was_healthy else self._quick_endings + 1
            pause = backoff(self._quick_endings, _FIRST_RESTART_WAIT, _LONGEST_RESTART_WAIT)
            self._no_start_before = max(self._no_start_before, time.monotonic() + pause)

    def _after_end(self, process: SupervisedProcess) -> None:
        result, name = process.result, process.name
        failure = result.failure if result else f"The process {process.cause_of_death}."
        if name and failure:
            self._start_freeing_claims(name, was_stopping=process.is_told_to_stop)
        if result and result.could_not_start:
            self._after_failed_start(str(failure))
        elif not name and not process.is_told_to_stop:
            self._after_failed_start(f"A worker process could not start. {failure}")
        elif name:
            self._failed_starts = 0
            self._after_work(process, failure)
        self._announced.discard(process)
        self._replaced.discard(process)

    def _after_work(self, process: SupervisedProcess, failure: str | None) -> None:
        """Report the end of a process that had started, and decide whether another follows it."""
        if failure:
            log = logger.warning if process.is_told_to_stop else logger.error
            log("The worker %s has ended. %s", process.name, failure)
        else:
            self._say(f"Worker {process.name} stopped.")
        if process.is_told_to_stop:
            return
        if self._options.burst and process.result and not process.result.is_caused_by_work:
            # The process has run out of work, or has failed in a way that another would repeat.
            self._wanted -= 1
            self._failure = self._failure or failure
        else:
            self._plan_replacement(process)

    def _after_failed_start(self, failure: str) -> None:
        self._failed_starts += 1
        is_serving = any(process.state is State.WORKING for process in self._processes)
        is_hopeless = self._failed_starts >= _MAX_FAILED_STARTS or not self._has_ever_started
        if self._options.changed_file:
            self._say(f"{failure} It starts again when a file changes.")
            self._no_start_before = math.inf
        elif is_hopeless and not is_serving:
            self._give_up(failure)
        else:
            logger.error("%s", failure)
            pause = backoff(self._failed_starts, 1, _LONGEST_RESTART_WAIT)
            self._no_start_before = time.monotonic() + pause

    def _give_up(self, failure: str) -> None:
        self._failure, self._is_stopping = self._failure or failure, True

    def _start_freeing_claims(self, name: str, *, was_stopping: bool) -> None:
        for alias in self._options.aliases:
            thread = threading.Thread(
                target=_clean_up_after, args=(name, alias, was_stopping), daemon=True
            )
            thread.start()
            self._freeing_threads.append(thread)


def _clean_up_after(name: str, alias: str, was_stopping: bool) -> None:
    """Free the claims of an ended worker process on one database, and remove its heartbeat."""
    db = database(alias)
    try:
        # The row of a stopping worker stays. It tells other workers that the turns which this
        # worker left unfinished did not crash it.
        if not was_stopping:
            forget_worker(db, name)
        free_claims(db, name, was_stopping=was_stopping)
    except (ActorBusy, Error) as error:
        logger.warning("The claims of the worker %s on %r must expire: %s", name, alias, error)
    finally:
        connections.close_all()
