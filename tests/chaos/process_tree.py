"""Keep track of the processes that belong to each worker of the chaos run.

A worker is a *tree*: a supervisor, its worker processes, their children, and the subprocesses that
tasks start. Each start of a worker is a new tree, with a name such as "worker0.3". Every process is
recorded in the journal of that name, so it can still be found after its parent has died.
"""

import os
import re
import signal
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil
from django.conf import settings

from tests.chaos import journal

# The roles in a tree. A fault hits one process with one of the first three roles, or `WHOLE_TREE`.
SUPERVISOR = "supervisor"
WORKER_PROCESS = "worker process"
CHILD = "child"
SUBPROCESS = "subprocess"
WHOLE_TREE = "whole tree"

#: The seconds by which two processes' readings of one start time may differ.
_START_TIME_TOLERANCE = 1.5


class Member(NamedTuple):
    """One process of a tree."""

    tree: str
    role: str
    pid: int
    #: The Unix time of its start, which tells it from a later process with the same id.
    started: float
    #: The id of the worker process that it is, or that it descends from. None for a supervisor.
    worker_process: int | None

    def __str__(self):
        return f"{self.tree}'s {self.role} {self.pid}"

    def can_run_code(self):
        """Return whether the process may ever run code again. A frozen process may."""
        try:
            process = psutil.Process(self.pid)
            is_same = abs(process.create_time() - self.started) < _START_TIME_TOLERANCE
            is_dead = process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
            return is_same and not is_dead and not _has_had_sigkill(self.pid)
        except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            return False


def _has_had_sigkill(pid):
    """Return whether a process is dying, which can take a while on a busy machine."""
    if sys.platform != "linux":
        return False
    masks = re.findall(r"(?:Sig|Shd)Pnd:\s+(\w+)", Path(f"/proc/{pid}/status").read_text())
    return any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in masks)


@cache
def this_process():
    """In a process that runs `manage.py`: return its `Member`."""
    pid, parent, supervisor = os.getpid(), os.getppid(), settings.CHAOS_SUPERVISOR_PID
    if pid == supervisor:
        role, worker_process = SUPERVISOR, None
    elif parent == supervisor:
        role, worker_process = WORKER_PROCESS, pid
    else:
        role, worker_process = CHILD, parent
    return Member(settings.CHAOS_TREE, role, pid, psutil.Process().create_time(), worker_process)


def register_this_process():
    """Record this process in its tree's journal, and return its role."""
    return _register(this_process()).role


def register_subprocess(pid):
    """Record a process that a task has started, and return its `Member`."""
    started = psutil.Process(pid).create_time()
    return _register(this_process()._replace(role=SUBPROCESS, pid=pid, started=started))


def _register(member):
    journal.write(member.tree, "started", member=member)
    return member


def members_of(tree):
    """Return each `Member` that the tree has ever had."""
    return [Member(*record["member"]) for record in journal.read(tree)]


def send_signal(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def freeze_with_descendants(pid):
    """Stop a process and all its descendants, as on a paused host. Return each `psutil.Process`."""
    frozen = []
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        # A stopped process starts no further child, so the list below is complete.
        process.suspend()
        frozen.append(process)
        for child in process.children():
            frozen += freeze_with_descendants(child.pid)
    return frozen
