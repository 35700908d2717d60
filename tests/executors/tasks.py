"""Tasks that behave well, and tasks that misbehave in each way that a worker must survive."""

import asyncio
import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import psutil
from django.db import connection, transaction
from django.utils import timezone, translation

from django_actors import current_database, outbox, tasks
from django_actors.exceptions import AckError, TimeLimitExceeded
from django_actors.models import Delivery
from tests.executors import actors
from tests.executors.probes import Probe
from tests.tasks.framework import signals, task
from tests.testapp.models import Note

MIB = 1024**2
kept_memory = []


@task
def process_id():
    return os.getpid()


@task
def block(probe):
    actors.block(probe)
    return os.getpid()


@task
def write(text, probe=None):
    Note.objects.create(text=text)
    if probe:
        actors.block(probe)


@task
def write_around(text, how):
    """Write once before a transaction, and once inside it unless `how` says "read"."""
    Note.objects.create(text=f"{text} before")
    if "raw" in how:
        connection.cursor().execute("BEGIN")
    else:
        actors.spoil_connection("open atomic block" if "atomic" in how else "autocommit off")
    if "read" in how:
        Note.objects.exists()
    elif "comment" in how:
        connection.cursor().execute(f"/* why */ UPDATE {Note._meta.db_table} SET text = text")
    else:
        Note.objects.create(text=f"{text} inside")
    if how == "commit":
        transaction.commit()


@task
def note_start(probe):
    Probe(probe).note("quick")


@task
def spoil_connection(how):
    actors.spoil_connection(how)


@task
def context_values():
    values = [actors.tenant.get(), translation.get_language(), current_database()]
    actors.tenant.set("left behind")
    return values


@task
async def use_client():
    return await actors.client.get()


@task
def overhear_signals(probe, verdict):
    """Note the `task_finished` signal that this very attempt causes, in the attempt's process."""

    def note(task_result, **details):
        signals.task_finished.disconnect(note)
        Probe(probe).note(task_result.status)

    signals.task_finished.connect(note, weak=False)
    return answer.call(verdict)


class CannotBePickled(Exception):
    def __init__(self, *, lock):
        super().__init__("locked")
        self.lock = lock


@task
def answer(verdict):
    return {
        "success": outbox.Success({"pages": 3}),
        "retry": outbox.Retry("busy", after="1h"),
        "snooze": outbox.Snooze("1h"),
        "dead": outbox.Dead(CannotBePickled(lock=threading.Lock())),
        "suppressed": outbox.Suppressed("opted out"),
        "no JSON": {"a set"},
    }[verdict]


# Crashes and leaks


def start_sleeper(probe, **options):
    Probe(probe).note("sleeper", subprocess.Popen(["sleep", "600"], **options).pid)


@task
def die(probe, how):
    Probe(probe).note("start")
    start_sleeper(probe)
    if how == "segfault":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    elif how == "exit":
        os._exit(3)
    elif how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "leak":
        kept_memory.append(b"x" * 300 * MIB)
    elif how == "leak in a subprocess":
        code = f"import time; kept = b'x' * {300 * MIB}; time.sleep(600)"
        subprocess.run([sys.executable, "-S", "-c", code], check=False)
    time.sleep(600)


@task
@tasks.options(timeout=0.5)
def outlast_limit_with_a_detached_program(probe):
    start_sleeper(probe, start_new_session=True)
    time.sleep(600)


@task
def signal_own_process_group(probe):
    Probe(probe).note("start")
    subprocess.run(["sh", "-c", "kill 0"], check=True)


@task
def call_sys_exit():
    sys.exit(3)


@task
def grow_to(mebibytes):
    kept_memory.append(b"x" * (mebibytes * MIB - psutil.Process().memory_info().rss))
    return os.getpid()


@task
@tasks.options(max_attempts=2, backoff=lambda attempts: f"{attempts * 7}h")
def die_with_own_options():
    os._exit(3)


# Time limits and cancels


async def sleep_until_cancelled():
    """Tell a cancel from a time-out, in the way that the manual shows."""
    try:
        await asyncio.sleep(600)
    except asyncio.CancelledError:
        if tasks.current().interrupted():
            return outbox.Suppressed("Stopped.")
        raise


@task
@tasks.options(timeout=0.5)
def hold_interpreter_lock(probe):
    Probe(probe).note("start")
    # A function of a `PyDLL` is called without releasing the lock.
    ctypes.PyDLL(None).sleep(600)


@task
@tasks.options(timeout=0.5)
def ignore_time_limit(probe):
    start_sleeper(probe)
    start_sleeper(probe, start_new_session=True)
    actors.block(probe)


@task
@tasks.options(timeout=0.5)
def sleep_past_time_limit(answers=False):
    try:
        time.sleep(600)
    except TimeLimitExceeded:
        if not answers:
            raise
    return {"interrupted": tasks.current().interrupted(), "pid": os.getpid()}


@task
@tasks.options(timeout=0.5)
async def await_past_time_limit():
    return await sleep_until_cancelled()


@task
@tasks.options(timeout=0.5)
async def leave_thread_running(probe):
    await asyncio.to_thread(actors.block, probe)


@task
def wait_until_interrupted(probe):
    Probe(probe).note("start")
    while not tasks.current().interrupted():
        time.sleep(0.02)
    return "stopped early"


@task
@tasks.options(timeout=0.5)
def wait_until_time_limit(probe):
    return wait_until_interrupted.call(probe)


@task
async def await_cancel(probe, answers):
    Probe(probe).note("start")
    return await (sleep_until_cancelled() if answers else asyncio.sleep(600))


# Progress


@task
@tasks.options(max_attempts=5, backoff=0)
def count_pages(crashes=False):
    """Do one page in each attempt, and return at the third."""
    delivery = tasks.current()
    pages = [*(delivery.progress or []), delivery.attempts]
    delivery.save_progress(pages)
    if len(pages) == 3:
        return pages
    if crashes and len(pages) == 1:
        os._exit(1)
    raise LookupError("There are more pages.")


@task
async def acount_pages():
    delivery = tasks.current()
    await delivery.asave_progress((delivery.progress or 0) + 1)
    if delivery.progress == 2:
        return [delivery.interrupted(), delivery.stopping()]
    return outbox.Snooze(0)


@task
def save_progress_after_gate(probe):
    actors.block(probe)
    try:
        tasks.current().save_progress("late")
    except AckError:
        Probe(probe).note("AckError")


@task
def save_progress_with_claim_left(seconds):
    """Return by how many seconds the save has extended a claim that had this long to go."""
    delivery = tasks.current()
    row, expiry = Delivery.objects.filter(pk=delivery.id), timezone.now() + timedelta(0, seconds)
    # The transaction keeps the worker from extending the claim, or taking it over.
    with transaction.atomic():
        row.update(claim_expires_at=expiry)
        delivery.save_progress(1)
        extended = row.get().claim_expires_at - expiry
        transaction.set_rollback(True)
    return extended.total_seconds()


@task
def export_until_stopping(probe):
    delivery = tasks.current()
    Probe(probe).note("start")
    while not delivery.stopping():
        time.sleep(0.02)
    delivery.save_progress("page 7")
    return outbox.Snooze(0)
