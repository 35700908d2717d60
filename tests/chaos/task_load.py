"""The chaos run's tasks, and the *task producer*, which enqueues them.

All of these tasks share one queue, and so share the children of the task workers:

- A *bad task* misbehaves in its first attempt, and would succeed in a second. Every other bad task
  has started a subprocess by then.
- A *quick task* only sleeps for a moment.
- A *long task* has a subprocess, and saves its progress after each step. It never hands its work
  back, so a deploy has to kill it. Faults for the task workers hit while a long task runs.

Quick and long tasks are *innocent*. A task's only argument is its idempotency key, such as "bad3".
No fault is aimed at the producer. `task_checks.py` judges the result.
"""

import ctypes
import os
import resource
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

from django_actors import tasks
from django_actors.exceptions import TimeLimitExceeded
from django_actors.models import Delivery
from tests.chaos import config, coordination, journal, overlaps, process_tree
from tests.chaos.scenarios import repeat_until_done
from tests.chaos.task_framework import task

#: The journal of the tasks' runs, and of the steps that they have saved.
RUNS = "task-runs"
#: The `timeout` of the bad tasks that overrun, in seconds.
TIME_LIMIT = 1

#: A bad task that nothing has stopped after this many seconds gives up, and succeeds.
_MISBEHAVING_SECONDS = 30
_PAUSE_SECONDS = 0.25
_LONG_TASKS_AT_ONCE = 2
_LONG_TASK_STEPS = 40

chaos_task = task(queue_name=config.TASK_QUEUE)


@contextmanager
def _run_of(key, *, with_subprocess):
    """Journal the start of a run, have it watched for overlaps, and yield its delivery."""
    delivery = tasks.current()
    journal.write(
        RUNS,
        "began",
        key=key,
        claim=delivery.claim_count,
        claimed_at=delivery.claimed_at.timestamp(),
        progress=delivery.progress,
        member=process_tree.this_process(),
    )
    with ExitStack() as stack:
        stack.enter_context(overlaps.watching(delivery))
        if with_subprocess:
            sleeper = stack.enter_context(subprocess.Popen(["sleep", "600"]))
            member = process_tree.register_subprocess(sleeper.pid)
            stack.enter_context(overlaps.watching(delivery, member))
            stack.callback(sleeper.kill)
        yield delivery


# Innocent tasks


@chaos_task
def sleep_briefly(key):
    with _run_of(key, with_subprocess=False):
        time.sleep(_PAUSE_SECONDS)


@chaos_task
def work_in_steps(key):
    with _run_of(key, with_subprocess=True) as delivery:
        last_step = _LONG_TASK_STEPS
        for step in count((delivery.progress or 0) + 1):
            time.sleep(_PAUSE_SECONDS)
            repeat_until_done(delivery.save_progress, step)
            journal.write(RUNS, "saved", key=key, claim=delivery.claim_count, step=step)
            if coordination.pause_point(coordination.IN_LONG_TASK):
                # A fault has just hit, and this run must outlast the fault.
                last_step = step + _LONG_TASK_STEPS
            is_done = step >= last_step and not delivery.stopping()
            if is_done or coordination.is_winding_down():
                return


# Bad tasks


def _misbehave_once(key, misbehave):
    with _run_of(key, with_subprocess=int(key.removeprefix("bad")) % 2 == 0) as delivery:
        if not delivery.attempts:
            misbehave()


def _sleep_through_time_limits():
    for _ in range(_MISBEHAVING_SECONDS * 10):
        with suppress(TimeLimitExceeded):
            time.sleep(0.1)


@chaos_task
@tasks.options(timeout=TIME_LIMIT)
def ignore_the_time_limit(key):
    _misbehave_once(key, _sleep_through_time_limits)


@chaos_task
@tasks.options(timeout=TIME_LIMIT, max_attempts=1)
def hold_the_interpreter_lock(key):
    # Unlike `CDLL`, `PyDLL` keeps the lock while the C function runs.
    _misbehave_once(key, lambda: ctypes.PyDLL(None).sleep(_MISBEHAVING_SECONDS))


@chaos_task
def segfault(key):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _misbehave_once(key, lambda: ctypes.string_at(0))


@chaos_task
@tasks.options(max_attempts=1)
def get_killed(key):
    _misbehave_once(key, lambda: os.kill(os.getpid(), signal.SIGKILL))


@chaos_task
def leak_memory(key):
    def leak():
        leaked = b"x" * config.TASK_MAX_MEMORY
        _sleep_through_time_limits()
        return leaked

    _misbehave_once(key, leak)


#: The slow ones come first, so that they delay the end of a short run less.
BAD_TASKS = [ignore_the_time_limit, hold_the_interpreter_lock, segfault, get_killed, leak_memory]


# The producer


def run(options, progress):
    """Enqueue innocent tasks until the wind-down, and bad ones in step with the callers."""
    bad_tasks = [(BAD_TASKS[n % len(BAD_TASKS)], f"bad{n}") for n in range(options.bad_tasks)]
    long_keys, enqueued_bad = [], 0
    for number in count():
        is_last_round = coordination.is_winding_down()
        # The last bad task is due before the end, so that the wind-down need not wait for it.
        share = 1 if is_last_round else 1.25 * progress.sent / options.messages
        due = 1 + int(share * options.bad_tasks)
        for bad_task, key in bad_tasks[enqueued_bad:due]:
            _enqueue(bad_task.using(priority=1), key)
        enqueued_bad = max(enqueued_bad, due)
        if is_last_round:
            return
        long_keys, _ = repeat_until_done(_unfinished_among, long_keys)
        if len(long_keys) < _LONG_TASKS_AT_ONCE:
            long_keys.append(f"long{number}")
            _enqueue(work_in_steps.using(priority=2), long_keys[-1])
        if coordination.is_side_load_time():
            _enqueue(sleep_briefly, f"quick{number}")
        time.sleep(2 * _PAUSE_SECONDS)


def _enqueue(task, key):
    journal.write(config.TASK_PRODUCER, "enqueueing", key=key, task=task.func.__name__)
    repeat_until_done(tasks.using(task, idempotency_key=key).enqueue, key)


def _unfinished_among(keys):
    rows = Delivery.objects.filter(channel=config.TASK_CHANNEL, idempotency_key__in=keys)
    return list(rows.filter(finished_at=None).values_list("idempotency_key", flat=True))
