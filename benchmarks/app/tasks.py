"""The benchmarks' tasks. Each takes the number of its stamp (see `stamps.py`)."""

import ctypes
import os
import resource
import signal
import time
from contextlib import suppress

import django

from benchmarks import stamps
from django_actors import tasks

if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task

#: The stamp that a benchmark sets to end the tasks that run until they are released.
RELEASE = stamps.CAPACITY - 1
COMPUTE_SECONDS = 0.05
LOCK_SECONDS = 4


@task
def mark(n):
    stamps.mark(n)


@task
def tally(n):
    stamps.tally(n)


@task
def hold(n):
    """Occupy one of the worker's slots until released."""
    stamps.tally(n)
    while not stamps.started(RELEASE):
        time.sleep(0.002)


@task
def spin(n):
    """Compute until released."""
    stamps.mark(n)
    while not stamps.started(RELEASE):
        sum(range(1000))


@task
def compute(n):
    """Use a fixed amount of processor time, however long that takes, and stamp at the end."""
    enough = time.thread_time() + COMPUTE_SECONDS
    while time.thread_time() < enough:
        sum(range(1000))
    stamps.mark(n)


@task
def export(n):
    """Take steps until released, and return their number. The task never asks `stopping()`."""
    delivery = tasks.current()
    steps = delivery.progress or 0
    while not stamps.started(RELEASE):
        time.sleep(0.1)
        stamps.tally(n)
        steps += 1
        delivery.save_progress(steps)
    return steps


@task
def segfault(n):
    stamps.mark(n)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@task
def get_killed(n):
    stamps.mark(n)
    os.kill(os.getpid(), signal.SIGKILL)


@task
def leak(n):
    """Take 500 MB a second. The task returns at 1 GB, so a broken limit harms no machine."""
    stamps.mark(n)
    kept = []
    for _ in range(100):
        kept.append(b"x" * 10_000_000)
        time.sleep(0.02)


@task
def keep_interpreter_lock(n):
    stamps.mark(n)
    # A function of a `PyDLL` is called with the lock held.
    ctypes.PyDLL(None).sleep(LOCK_SECONDS)


@task
@tasks.options(timeout=0.5)
def ignore_time_limit(n):
    stamps.mark(n)
    while True:
        with suppress(BaseException):
            time.sleep(60)
