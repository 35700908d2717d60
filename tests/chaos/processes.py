"""Start, signal, restart and measure the child processes of the chaos run.

The children are forked from the run's own process, in which Django is already set up, so a restart
takes no time. `faults.py` decides which child to kill or freeze, and calls `Supervisor.poll` often.
"""

import ctypes
import gc
import math
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median

import psutil
from django.conf import settings
from django.core.management import CommandError, call_command
from django.db import connections

from tests.chaos import (
    config,
    coordination,
    feature_scenarios,
    journal,
    live_queries,
    message_scenarios,
    ordered_deliveries,
    probes,
)
from tests.chaos.bank import Caller

#: The exit code of a worker that has stopped itself after a time-out, as a freeze can make it do.
_TIMED_OUT = 3
#: The option of Linux's `prctl` that has a process signalled when its parent dies.
_PR_SET_PDEATHSIG = 1

MIB = 1024 * 1024
#: The most bytes by which the steady worker may grow between the run's second and last quarter.
MOST_GROWTH = 8 * MIB
#: The most connections that the steady worker may hold: one for each of its threads. Those are the
#: threads that run turns, as many again that may wait for a locked actor, the threads that send,
#: and one each for polling messages, polling deliveries, schedules, maintenance and listening.
MOST_CONNECTIONS = 2 * config.WORKER_THREADS + config.RECEIPT_CONCURRENCY + 5


class Progress:
    """Shared memory through which the callers and the faults keep pace with each other."""

    def __init__(self):
        self._allowed = multiprocessing.RawValue("d")
        self._sent_by_caller = multiprocessing.RawArray("q", len(config.CALLERS))

    @property
    def allowed(self):
        """The fraction of its messages that a caller may have sent by now."""
        return self._allowed.value

    def allow(self, fraction):
        self._allowed.value = fraction

    def report(self, caller, sent):
        self._sent_by_caller[config.CALLERS.index(caller)] = sent

    @property
    def sent(self):
        """The number of messages that all callers have sent."""
        return sum(self._sent_by_caller)


@dataclass
class Child:
    name: str
    pid: int
    #: The offset at which this process's output begins, in the log that its restarts share.
    log_start: int
    #: When the child is due for SIGCONT, on the monotonic clock. None unless it is frozen.
    frozen_until: float | None = None
    killed: bool = False
    ever_frozen: bool = False


def _log_of(name):
    return journal.folder() / f"{name}.log"


def _run_worker(name):
    """Run `actors_worker`, and return the process's exit code."""
    if name == config.STEADY_WORKER:
        # This worker is measured throughout, so a slow machine must not make it stop itself.
        settings.DJANGO_ACTORS["TURN_TIMEOUT"] = 60
    try:
        call_command("actors_worker", threads=config.WORKER_THREADS)
    except CommandError as error:
        if "TURN_TIMEOUT" not in str(error) and "got no answer" not in str(error):
            raise
        return _TIMED_OUT
    return 0


class Supervisor:
    """A context manager that forks all children on entry, and kills any that remain on exit."""

    def __init__(self, options, sabotage):
        self.progress = Progress()
        self.sabotage = sabotage
        #: Each `Child` that has not exited, by name.
        self.children = {}
        #: Figures for the report, by label.
        self.counts = Counter()
        #: A sentence for each child that exited when it should not have.
        self.failures = []
        self.stopping = False
        self.main_functions = {name: partial(_run_worker, name) for name in config.WORKERS} | {
            config.MESSAGE_SCENARIOS: message_scenarios.run,
            config.PROBER: probes.run,
            config.ORDERED_PRODUCER: ordered_deliveries.run,
            config.FEATURE_SCENARIOS: feature_scenarios.run,
            config.WATCHER: live_queries.run,
        }
        for index, name in enumerate(config.CALLERS):
            quota = len(range(index, options.messages, len(config.CALLERS)))
            self.main_functions[name] = Caller(name, options, quota, self.progress).run

    def __enter__(self):
        # Without this, each child's garbage collector would copy the pages shared with the parent.
        gc.freeze()
        for name in self.main_functions:
            self._fork(name)
        return self

    def __exit__(self, *exc_info):
        for child in self.children.values():
            os.kill(child.pid, signal.SIGKILL)
            os.waitpid(child.pid, 0)

    def is_any_running(self, *names):
        return any(name in self.children for name in names)

    @property
    def frozen(self):
        return [child for child in self.children.values() if child.frozen_until]

    def kill(self, child):
        child.killed = True
        os.kill(child.pid, signal.SIGKILL)

    def freeze(self, child, seconds):
        child.ever_frozen = True
        os.kill(child.pid, signal.SIGSTOP)
        child.frozen_until = time.monotonic() + seconds

    def stop(self):
        """Ask every child to exit, and restart none from now on."""
        self.stopping = True
        for child in self.children.values():
            os.kill(child.pid, signal.SIGTERM)

    def poll(self):
        """Resume the children whose freeze is over, and deal with those that have exited."""
        for child in self.frozen:
            if time.monotonic() > child.frozen_until:
                child.frozen_until = None
                os.kill(child.pid, signal.SIGCONT)
        for child in list(self.children.values()):
            pid, status = os.waitpid(child.pid, os.WNOHANG)
            if pid:
                del self.children[child.name]
                self._handle_exit(child, os.waitstatus_to_exitcode(status))

    def _handle_exit(self, child, code):
        """Restart a child that had not finished, and record an exit that no fault explains."""
        # A worker that has only just been forked has no handler for SIGTERM yet.
        if code in (0, -signal.SIGTERM) and (self.stopping or child.name not in config.WORKERS):
            return
        with _log_of(child.name).open("rb") as file:
            file.seek(child.log_start)
            log = file.read().decode(errors="replace")
        # `faulthandler` writes this text at a worker's hard time-out, which a freeze can cause.
        timed_out = code == _TIMED_OUT or "Timeout (0:" in log
        if child.name in config.TARGET_WORKERS and timed_out:
            self.counts["workers that timed out"] += 1
            if not child.ever_frozen:
                self.counts["  of which never frozen"] += 1
        elif not child.killed:
            self.failures.append(f"{child.name} exited with {code}: ...{log[-1500:]}")
        if not self.stopping and child.name != config.STEADY_WORKER:
            self._fork(child.name)

    def _fork(self, name):
        connections.close_all()
        sys.stdout.flush()
        _log_of(name).touch()
        log_start = _log_of(name).stat().st_size
        if pid := os.fork():
            self.children[name] = Child(name, pid, log_start)
            return
        code = 1
        try:
            code = self._run_child(name) or 0
        except BaseException:
            traceback.print_exc()
        finally:
            # Unwinding would run the parent's clean-up, and remove the database server.
            os._exit(code)

    def _run_child(self, name):
        # In a session of its own, the child gets no Ctrl-C or job control from the terminal.
        os.setsid()
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        log = os.open(_log_of(name), os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        if name not in (config.STEADY_WORKER, config.PROBER):
            coordination.pausable_pid = os.getpid()
        if self.sabotage and self.sabotage.only_in in (None, name):
            self.sabotage.install()
        return self.main_functions[name]()


class ResourceMonitor:
    """Samples the memory and the connections of the steady worker, to find leaks."""

    def __init__(self, pid, messages):
        self.process = psutil.Process(pid)
        #: The samples, in bytes and in open connections.
        self.memory = []
        self.connections = []
        # Listing connections is slow, and a run with many messages has samples to spare.
        self._seconds_between_samples = max(0.25, messages / 500_000)
        self._next_sample = 0

    def sample_if_due(self):
        if time.monotonic() < self._next_sample:
            return
        self._next_sample = time.monotonic() + self._seconds_between_samples
        with suppress(psutil.Error):
            memory, sqlite_path = self.process.memory_info(), settings.DATABASES["default"]["NAME"]
            files = [file for file in self.process.open_files() if file.path == sqlite_path]
            self.connections.append(len(self.process.net_connections("tcp")) + len(files))
            # Shared pages are left out. A forked process maps the libraries' pages in again as it
            # touches them, which would look like growth.
            self.memory.append(memory.rss - getattr(memory, "shared", 0))

    def stop(self):
        self._next_sample = math.inf

    def status(self):
        latest = self.memory[-1] if self.memory else 0
        return f"the steady worker has {latest / MIB:.1f} MiB"

    def figures(self):
        memory = " ".join(f"{median(part) / MIB:.1f}" for part in _quarters(self.memory))
        connections = " ".join(str(max(part)) for part in _quarters(self.connections))
        return {
            "steady worker's MiB, by quarter": memory,
            "its most connections, by quarter": connections,
        }

    def violations(self):
        if not self.memory or not any(self.connections):
            yield "Its memory and connections could not be read."
        # The first quarter is the worker's warm-up.
        _, early, _, late = map(median, _quarters(self.memory))
        if late - early > MOST_GROWTH:
            yield f"Its memory grew from {early / MIB:.1f} to {late / MIB:.1f} MiB."
        if max(self.connections, default=0) > MOST_CONNECTIONS:
            yield f"It held {max(self.connections)} connections, for {MOST_CONNECTIONS} threads."


def _quarters(samples):
    """Split the samples into four lists, none of which is empty even if there are too few."""
    size = len(samples)
    return [samples[size * i // 4 : size * (i + 1) // 4] or samples or [0] for i in range(4)]
