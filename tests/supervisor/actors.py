"""Work that shows where it runs, and that waits, crashes or hangs when a test wants it to.

Each piece of work is given the path of a `Gate`, through which the test sees it and releases it.
"""

import asyncio
import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path

from django.conf import settings
from django.dispatch import receiver

from django_actors import Actor, operation, outbox, schedule, tasks
from django_actors.signals import delivery_finished
from tests.supervisor.gate import Gate
from tests.tasks.framework import task

LEAK = 200 * 2**20
leaked = []


def hold_interpreter_lock():
    """Sleep in C code without releasing the lock, so that no other thread of the process runs."""
    while True:
        ctypes.PyDLL(None).sleep(600)


def misbehave_once(path, how):
    if Gate(path).arrive() > 1:
        return
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "hang":
        hold_interpreter_lock()
    else:
        leaked.append(b"x" * LEAK)


class Subject(Actor):
    actor_type = "supervised.Subject"

    numbers: list[int] = []

    @operation
    def record(self, number: int) -> int:
        self.numbers.append(number)
        return os.getpid()

    @operation
    def wait(self, path: str) -> int:
        Gate(path).pass_through()
        return os.getpid()

    @operation
    def misbehave(self, path: str, how: str) -> int:
        misbehave_once(path, how)
        return os.getpid()


@outbox.channel("supervised.wait")
def wait_on_thread(delivery):
    Gate(delivery.payload).pass_through()
    return {"pid": os.getpid(), "stopping": delivery.stopping()}


@outbox.channel("supervised.slow-receiver")
def name_a_gate(delivery):
    return {"receiver waits at": delivery.payload}


@receiver(delivery_finished)
def wait_in_receiver(channel, result, **details):
    if channel == name_a_gate.name:
        Gate(result["receiver waits at"]).pass_through()


@outbox.channel("supervised.crash")
def crash_on_thread(delivery):
    misbehave_once(delivery.payload, "crash")


@outbox.channel("supervised.leak")
def leak_then_enqueue(delivery):
    leaked.append(b"x" * LEAK)
    Gate(delivery.payload).pass_through()
    Subject.ref("follow-up").record.enqueue(1)


def timed(delivery):
    """Return when the send began and ended. All processes share the monotonic clock."""
    began = time.monotonic()
    time.sleep(0.03)
    return [began, time.monotonic()]


outbox.channel("supervised.ordered")(timed)
outbox.channel("supervised.single", max_in_flight=1)(timed)
outbox.channel("supervised.rated", rate="5/s")(timed)


@task
def wait_in_child(path):
    Gate(path).pass_through()
    return {"pid": os.getpid(), "stopping": tasks.current().stopping()}


@task
def run_program(path):
    """Wait at the gate in another program, and fail if that program does."""
    script = 'touch "$0.program"; until test -e "$0.open"; do sleep 0.05; done'
    Gate(path).arrive()
    subprocess.run(["sh", "-c", script, path], check=True)


@task
def hang_beside_program(path):
    subprocess.Popen(["sleep", "600"])
    Gate(path).arrive()
    hold_interpreter_lock()


@task
def leave_orphans(path):
    """Start programs whose parent exits at once. They run until the gate opens."""
    script = 'for n in 1 2 3; do (until test -e "$0.open"; do sleep 0.05; done) & done'
    subprocess.run(["sh", "-c", script, path], check=True)


@task
@tasks.options(timeout=0.2, max_attempts=1)
async def ignore_cancellation(path):
    while True:
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            Gate(path).arrive()


@task
def export(path, snoozes):
    """Write numbered pages, saving the progress after each, until the gate opens."""
    delivery, gate = tasks.current(), Gate(path)
    gate.arrive()
    page = delivery.progress or 0
    while True:
        page += 1
        with Path(f"{path}.pages").open("a") as pages:
            pages.write(f"{page}\n")
        delivery.save_progress(page)
        if gate.is_open:
            return page
        if snoozes and delivery.stopping():
            return outbox.Snooze(0)
        time.sleep(0.1)


if getattr(settings, "SUPERVISED_SCHEDULE", False):
    schedule(Subject.ref("scheduled").record, name="supervised.tick", every="1s")(0)
