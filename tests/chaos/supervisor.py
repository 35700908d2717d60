"""Forks the callers and workers from this prepared process, and restarts those that end."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from functools import partial

from django.conf import settings
from django.core.management import CommandError, call_command
from django.db import connections

from tests.chaos import clerk, journal, parcels, porter, probes, rules, traps, watcher
from tests.chaos.caller import Caller

STEADY = "steady"
MORTAL_WORKERS = ["worker0", "worker1"]
WORKERS = [STEADY, *MORTAL_WORKERS]
_TIMED_OUT = 3
_PR_SET_PDEATHSIG = 1


class Progress:
    """Shared memory, through which the callers and the faults keep pace with each other."""

    def __init__(self):
        self._values = multiprocessing.RawArray("d", len(rules.CALLERS) + 1)

    @property
    def allowed(self):
        """The share of its messages that a caller may have sent by now."""
        return self._values[-1]

    def allow(self, share):
        self._values[-1] = share

    def report(self, name, sent):
        self._values[rules.CALLERS.index(name)] = sent

    @property
    def sent(self):
        return int(sum(self._values[:-1]))


@dataclass
class Child:
    name: str
    pid: int
    log_start: int
    frozen_until: float | None = None
    killed: bool = False
    ever_frozen: bool = False


def _log(name):
    return journal.folder() / f"{name}.log"


def work(*, steady):
    if steady:
        # A slow machine must not make this one wind down, since it is measured throughout.
        settings.DJANGO_ACTORS["TURN_TIMEOUT"] = 60
    try:
        call_command("actors_worker", threads=rules.THREADS)
    except CommandError as error:
        if "TURN_TIMEOUT" not in str(error) and "got no answer" not in str(error):
            raise
        return _TIMED_OUT
    return 0


class Supervisor:
    def __init__(self, options, patch):
        self.progress = Progress()
        self.patch = patch
        self.children = {}
        self.counts = Counter()
        self.findings = []
        self.stopping = False
        self.jobs = {name: partial(work, steady=name == STEADY) for name in WORKERS}
        self.jobs |= {rules.CLERK: clerk.run, rules.PROBER: probes.run, rules.SHIPPER: parcels.run}
        self.jobs |= {rules.PORTER: porter.run, rules.WATCHER: watcher.run}
        for index, name in enumerate(rules.CALLERS):
            quota = len(range(index, options.messages, len(rules.CALLERS)))
            self.jobs[name] = Caller(name, options, quota, self.progress).run

    def __enter__(self):
        gc.freeze()
        for name in self.jobs:
            self._fork(name)
        return self

    def __exit__(self, *exc_info):
        for child in self.children.values():
            os.kill(child.pid, signal.SIGKILL)
            os.waitpid(child.pid, 0)

    def runs(self, *names):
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
        self.stopping = True
        for child in self.children.values():
            os.kill(child.pid, signal.SIGTERM)

    def tend(self):
        for child in self.frozen:
            if time.monotonic() > child.frozen_until:
                child.frozen_until = None
                os.kill(child.pid, signal.SIGCONT)
        for child in list(self.children.values()):
            pid, status = os.waitpid(child.pid, os.WNOHANG)
            if pid:
                del self.children[child.name]
                self._ended(child, os.waitstatus_to_exitcode(status))

    def _ended(self, child, code):
        # A worker that has only just been forked has no handler for SIGTERM yet.
        if code in (0, -signal.SIGTERM) and (self.stopping or child.name not in WORKERS):
            return
        with _log(child.name).open("rb") as file:
            file.seek(child.log_start)
            log = file.read().decode(errors="replace")
        # That text is from the worker's last resort, which a freeze can outlast as well.
        if child.name in MORTAL_WORKERS and (code == _TIMED_OUT or "Timeout (0:" in log):
            self.counts["workers that wound down"] += 1
            self.counts["  of which never frozen"] += not child.ever_frozen
        elif not child.killed:
            self.findings.append(f"{child.name} exited with {code}: ...{log[-1500:]}")
        if not self.stopping and child.name != STEADY:
            self._fork(child.name)

    def _fork(self, name):
        connections.close_all()
        sys.stdout.flush()
        _log(name).touch()
        log_start = _log(name).stat().st_size
        if pid := os.fork():
            self.children[name] = Child(name, pid, log_start)
            return
        code = 1
        try:
            code = self._run_child(name) or 0
        except BaseException:
            traceback.print_exc()
        finally:
            # Unwinding would run the parent's clean-up, and remove the server.
            os._exit(code)

    def _run_child(self, name):
        # Like the harness's other children: a terminal's Ctrl-C or job control is not for them.
        os.setsid()
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        log = os.open(_log(name), os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        traps.mortal = None if name in (STEADY, rules.PROBER) else os.getpid()
        if self.patch:
            self.patch()
        return self.jobs[name]()
