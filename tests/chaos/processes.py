"""Start, signal and restart the programs of the chaos run.

A *program* is a direct child of the run's own process, with all its descendants. The callers and
side-loads are single processes. They are forked with Django already set up, so a restart takes no
time. A worker is a tree of processes that starts from a command line (`workers.py`). `faults.py`
decides what to kill or freeze, and calls `Programs.poll` often.
"""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import psutil
from django.db import connections

from tests.chaos import (
    config,
    coordination,
    fault_history,
    feature_scenarios,
    journal,
    live_queries,
    message_scenarios,
    ordered_deliveries,
    probes,
    process_tree,
    queries,
    sabotages,
    shared_commits,
    task_load,
    workers,
)
from tests.chaos.bank import Caller
from tests.chaos.process_tree import WHOLE_TREE

#: The option of Linux's `prctl` that has a process signalled when its parent dies.
_PR_SET_PDEATHSIG = 1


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
class Program:
    name: str
    #: Names this start of the program, such as "worker0.3".
    tree: str
    #: The id of its first process, which for a worker is the supervisor.
    pid: int
    #: The offset at which this start's output begins, in the log that its restarts share.
    log_start: int
    #: None unless the program is a worker.
    watch: workers.TreeWatch | None
    is_killed: bool = False
    is_told_to_stop: bool = False

    def log(self):
        return journal.read_log(self.name, self.log_start)


class Target(NamedTuple):
    """What a fault hits: one process with the role `scope`, or a program's `WHOLE_TREE`."""

    program: Program
    scope: str
    pid: int

    def for_history(self):
        return {"tree": self.program.tree, "scope": self.scope, "pid": self.pid}


class Freeze(NamedTuple):
    target: Target
    processes: list[psutil.Process]
    #: The Unix time of its start.
    since: float
    is_over: Callable[[], bool]
    #: True if one of the processes holds the one write lock of an SQLite database.
    blocks_all_writes: bool


class Programs:
    """A context manager that starts the workers on entry, and kills all that remains on exit."""

    def __init__(self, options):
        self.progress = Progress()
        #: Each `Program` whose first process has not exited, by name.
        self.running = {}
        #: Each `Freeze` that is going on.
        self.freezes = []
        #: A sentence for each program that exited when it should not have. `workers.py` judges the
        #: workers after the run, since their reasons depend on the faults.
        self.failures = []
        self._is_stopping = False
        self._starts = Counter()
        #: The `TreeWatch` of each worker whose supervisor has ended, until all its processes have.
        self._dying_trees = []
        self.worker_names = [*config.BANK_WORKERS, config.QUICK_WORKER]
        self._main_functions = {
            config.MESSAGE_SCENARIOS: message_scenarios.run,
            config.PROBER: probes.run,
            config.ORDERED_PRODUCER: ordered_deliveries.run,
            config.FEATURE_SCENARIOS: feature_scenarios.run,
            config.WATCHER: live_queries.run,
            config.QUICK_PRODUCER: partial(shared_commits.run, options.seed),
        }
        for index, name in enumerate(config.CALLERS):
            quota = len(range(index, options.messages, len(config.CALLERS)))
            self._main_functions[name] = Caller(name, options, quota, self.progress).run
        if options.bad_tasks or options.deploys or options.task_faults:
            self.worker_names += config.TASK_WORKERS
            producer = partial(task_load.run, options, self.progress)
            self._main_functions[config.TASK_PRODUCER] = producer

    def __enter__(self):
        # Without this, each fork's garbage collector would copy the pages shared with the parent.
        gc.freeze()
        for name in self.worker_names:
            self._start(name)
        return self

    def __exit__(self, *exc_info):
        for program in self.running.values():
            _kill_all(process_tree.freeze_with_descendants(program.pid))
            os.waitpid(program.pid, 0)
            if program.watch:
                program.watch.look(is_stopping=True, at_once=True)
        while not all(watch.has_no_survivors() for watch in self._dying_trees):
            time.sleep(0.1)

    def start_loads(self):
        for name in self._main_functions:
            self._start(name)

    def is_any_running(self, *names):
        return any(name in self.running for name in names)

    def is_frozen(self, *names):
        """Return whether any process of these programs is frozen."""
        return any(freeze.target.program.name in names for freeze in self.freezes)

    def kill(self, target, kind=fault_history.KILL):
        with fault_history.recording(kind, **target.for_history()):
            target.program.is_killed |= target.pid == target.program.pid
            if target.scope == WHOLE_TREE:
                # Freezing them first keeps each process from acting on the death of another.
                _kill_all(process_tree.freeze_with_descendants(target.pid))
            else:
                process_tree.send_signal(target.pid, signal.SIGKILL)

    def freeze(self, target, seconds, is_long_enough=lambda: False):
        """Stop the target for that many seconds, or until `is_long_enough()`."""
        since, processes = time.time(), []
        if target.scope == WHOLE_TREE:
            processes = process_tree.freeze_with_descendants(target.pid)
        else:
            with suppress(psutil.NoSuchProcess):
                processes = [psutil.Process(target.pid)]
                processes[0].suspend()
        blocks_all_writes = queries.is_write_lock_held()

        def is_over():
            # No other process can bring `is_long_enough` about while nothing can be written.
            limit = min(seconds, config.LONG_TASK_FREEZE) if blocks_all_writes else seconds
            return time.time() > since + limit or is_long_enough()

        self.freezes.append(Freeze(target, processes, since, is_over, blocks_all_writes))

    def tell_to_stop(self, program):
        program.is_told_to_stop = True
        os.kill(program.pid, signal.SIGTERM)

    def stop(self):
        """Ask every program to exit, and restart none from now on."""
        self._is_stopping = True
        for program in self.running.values():
            self.tell_to_stop(program)

    def poll(self):
        """End the freezes that are over, and deal with the processes that have exited."""
        for freeze in [each for each in self.freezes if each.is_over()]:
            self._thaw(freeze)
        for program in list(self.running.values()):
            pid, status = os.waitpid(program.pid, os.WNOHANG)
            if pid:
                del self.running[program.name]
                self._handle_exit(program, os.waitstatus_to_exitcode(status))
            elif program.watch:
                program.watch.look(is_stopping=program.is_killed or program.is_told_to_stop)
        self._dying_trees = [watch for watch in self._dying_trees if not watch.has_no_survivors()]

    def _thaw(self, freeze):
        self.freezes.remove(freeze)
        for process in reversed(freeze.processes):
            # A supervisor may have killed a frozen worker process.
            with suppress(psutil.NoSuchProcess):
                process.resume()
        fault_history.record(fault_history.FREEZE, freeze.since, **freeze.target.for_history())
        if freeze.blocks_all_writes:
            fault_history.record(fault_history.UNREACHABLE, freeze.since)
            now, seconds = time.monotonic(), time.time() - freeze.since
            journal.write(journal.FAULTS, "outage", since=now - seconds, until=now)

    def _handle_exit(self, program, code):
        """Restart a program that had not finished, and record how it ended."""
        # A program that has only just started has no handler for SIGTERM yet.
        is_done = code in (0, -signal.SIGTERM) and (program.is_told_to_stop or not program.watch)
        is_expected = is_done or (program.is_killed and code == -signal.SIGKILL)
        if program.watch:
            log_range = program.log_start, journal.log_of(program.name).stat().st_size
            program.watch.supervisor_has_ended(code, log_range, is_expected=is_expected)
            self._dying_trees.append(program.watch)
        elif not is_expected:
            self.failures.append(f"{program.name} exited with {code}: ...{program.log()[-1500:]}")
        should_run = program.name != config.STEADY_WORKER and (program.watch or not is_done)
        if should_run and not self._is_stopping:
            self._start(program.name)

    def _start(self, name):
        connections.close_all()
        sys.stdout.flush()
        self._starts[name] += 1
        tree, log = f"{name}.{self._starts[name]}", journal.log_of(name)
        log.touch()
        log_start = log.stat().st_size
        watch = workers.TreeWatch(tree) if name in self.worker_names else None
        if pid := os.fork():
            self.running[name] = Program(name, tree, pid, log_start, watch)
            return
        code = 1
        try:
            code = self._run_in_fork(name, tree) or 0
        except BaseException:
            traceback.print_exc()
        finally:
            # Unwinding would run the parent's clean-up, and remove the database server.
            os._exit(code)

    def _run_in_fork(self, name, tree):
        # In a session of its own, the program gets no Ctrl-C or job control from the terminal.
        os.setsid()
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        log = os.open(journal.log_of(name), os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        if name in self.worker_names:
            return workers.become_supervisor(name, tree)
        coordination.may_pause = name in (*config.CALLERS, *config.SIDE_LOADS)
        sabotages.install_in(name)
        return self._main_functions[name]()


def _kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
