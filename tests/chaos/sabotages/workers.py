"""Sabotages of a worker's processes: claims of long tasks, bad tasks, deploys and orphans.

Each function is a deliberate bug that the named check of the chaos run must catch. The package's
`__init__.py` explains sabotages, and `hooks.py` has the decorators.
"""

import fcntl
import os

import psutil
from django.db.models import F

from tests.chaos import config
from tests.chaos.sabotages.hooks import (
    DELIVERY,
    Statement,
    after_statements,
    caught_by,
    replace_method,
    rewrite_statements,
    stored_rows,
)


@caught_by("runs overlap only if a host was away", messages=150, bad_tasks=1)
def claim_not_extended():
    """Let a delivery's first claims expire while it runs, so that another run starts beside it."""
    extension = "SET claim_expires_at = %s WHERE"
    broken = (
        "SET claim_expires_at = CASE WHEN claim_count > 3 THEN %s ELSE claim_expires_at END WHERE"
    )

    @rewrite_statements
    def keep_the_expiry(statement):
        if extension in statement.sql:
            return Statement(statement.sql.replace(extension, broken), statement.params)
        return None


@caught_by("runs overlap only if a host was away", messages=150, bad_tasks=1)
def subprocess_spared():
    """Kill a task's child and not what the task has started, which then overlaps the retry."""

    @replace_method(os, "killpg")
    def kill_only_the_leader(note_effect, killpg, group, number):
        note_effect()
        os.kill(group or os.getpid(), number)

    @replace_method(psutil.Process, "children")
    def find_no_descendants(note_effect, children, process, **options):
        note_effect()
        return []

    _ask_the_kernel_to_kill_nothing()


@caught_by("no process outlives its supervisor", messages=150, task_faults=1)
def orphans_live_on():
    """Kill no process group when its parent dies, neither through the kernel nor from a thread."""

    @replace_method(os, "killpg")
    def spare_the_own_group(note_effect, killpg, group, number):
        return killpg(group, number) if group else note_effect()

    _ask_the_kernel_to_kill_nothing()


def _ask_the_kernel_to_kill_nothing():
    """On Linux, turn off the signal that a process group gets when a pipe to its parent closes."""
    if hasattr(fcntl, "F_SETSIG"):

        @replace_method(fcntl, "fcntl")
        def ask_for_no_signal(note_effect, control, descriptor, command, *arguments):
            if (command, *arguments) == (fcntl.F_SETFL, os.O_ASYNC):
                return note_effect()
            return control(descriptor, command, *arguments)


@caught_by("only a crash counts as one", messages=150, deploys=1)
def deploy_counts_as_a_crash():
    """Overlook that the worker whose claim is taken over had been told to stop."""

    @rewrite_statements
    def find_no_stopping_worker(statement):
        return statement.replace(r"[\w.]*stopping_at IS NOT NULL", "1 = 0")


@caught_by("long tasks resume where they were", messages=150, deploys=1)
def progress_not_saved():
    """Store no progress. Only the child that runs a task sends this statement."""

    @rewrite_statements
    def keep_the_old_progress(statement):
        return statement.replace("SET progress = %s", "SET progress = progress")


@caught_by("bad tasks fail one attempt for their cause", messages=150, bad_tasks=5)
def memory_not_measured():
    """Find that a child uses no memory, so that a leak never passes `max_memory`."""

    @replace_method(psutil.Process, "memory_info")
    def report_nothing_resident(note_effect, memory_info, process):
        note_effect()
        return memory_info(process)._replace(rss=0)


@caught_by("innocent tasks pay only for faults", messages=150, bad_tasks=5)
def crash_charged_to_all():
    """Count an attempt for every unfinished innocent task when the child of a bad one has died."""

    @after_statements(f"UPDATE {DELIVERY} ", mentioning="ProcessDied")
    def charge_the_others(statement):
        unfinished = stored_rows("Delivery", channel=config.TASK_CHANNEL, finished_at=None)
        innocent = unfinished.exclude(idempotency_key__startswith="bad")
        return innocent.update(attempts=F("attempts") + 1)
