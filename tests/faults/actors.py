"""Actors and channels that kill, hang or hold the process that runs them."""

import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from django.db import connection, transaction
from django.dispatch import receiver

from django_actors import Actor, operation, outbox
from django_actors.signals import delivery_finished, message_finished
from tests.harness.concurrency import eventually
from tests.testapp.models import Note

BALLAST = "x" * 200_000
LONG_STATEMENT = {
    "postgresql": "SELECT pg_sleep(600)",
    "mysql": "SELECT SLEEP(600)",
    "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n",
}


class Gate:
    """A file that counts who came, since no rollback or kill can undo that, and one that opens."""

    def __init__(self, path):
        self.path = str(path)

    def arrive(self):
        with Path(self.path).open("a") as file:
            file.write(f"{os.getpid()}\n")

    @property
    def arrivals(self):
        path = Path(self.path)
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    def open(self):
        Path(f"{self.path}.open").touch()

    def pass_through(self):
        self.arrive()
        eventually(Path(f"{self.path}.open").exists, 120)


def run(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


class Subject(Actor):
    actor_type = "faults.Subject"

    entries: list[str] = []
    ballast: str = ""

    @operation
    def write(self, entry: str) -> int:
        Note.objects.create(text=f"{self.actor_id} {entry}")
        self.entries.append(entry)
        return len(self.entries)

    @operation
    def hold(self, gate: str) -> int:
        self.write("held")
        Gate(gate).pass_through()
        return os.getpid()

    @operation
    def take(self, seconds: float) -> None:
        time.sleep(seconds)

    @operation(turn_timeout="1m")
    def take_long(self, seconds: float) -> None:
        self.write("long")
        time.sleep(seconds)

    @operation(turn_timeout=0.2)
    def take_short(self, seconds: float) -> None:
        time.sleep(seconds)

    @operation
    def hold_and_kill(self, gate: str) -> None:
        Gate(gate).pass_through()
        os.kill(os.getpid(), signal.SIGKILL)

    @operation
    def alone(self, entry: str, folder: str) -> None:
        """Fails if another turn of this actor is running, in any process."""
        token = Path(folder, f"running {self.actor_id}")
        token.touch(exist_ok=False)
        self.write(entry)
        time.sleep(0.002)
        token.unlink()

    @operation
    def kill(self, gate: str) -> None:
        self.write("killed")
        Gate(gate).arrive()
        os.kill(os.getpid(), signal.SIGKILL)

    @operation
    def hang(self, how: str, gate: str) -> None:
        Gate(gate).arrive()
        self.write("hung")
        while True:
            if how == "sleeping":
                time.sleep(600)
            elif how == "spinning":
                run("SELECT 1")
                time.sleep(0.02)
            elif how == "on another thread":
                ThreadPoolExecutor().submit(time.sleep, 600).result()
            elif how == "in one statement":
                run(LONG_STATEMENT[connection.vendor])
            else:
                # The match never lets go of the interpreter's lock.
                re.match(r"(a+)+$", "a" * 100 + "!")

    @operation
    def exit(self) -> None:
        self.write("exited")
        sys.exit(0)

    @operation
    def upset(self, error: str) -> str:
        """Its callback, and the receivers of both signals, raise the error of that name."""
        transaction.on_commit(lambda: raise_named(error))
        outbox.enqueue("echo", payload=error)
        return error

    @operation
    def swell(self) -> None:
        self.ballast = BALLAST
        Note.objects.filter(text=BALLAST).exists()
        outbox.enqueue("faults.swell", payload=None)


def raise_named(name):
    for error in RuntimeError, SystemExit:
        if name == f"raise {error.__name__}":
            raise error(name)


@receiver(message_finished, sender=Subject)
def on_message(outcome, **details):
    raise_named(outcome.result)


@receiver(delivery_finished)
def on_delivery(result, **details):
    raise_named(result)


@outbox.channel("faults.held", concurrency=8)
def held(delivery):
    Note.objects.exists()
    Gate(delivery.payload).pass_through()


@outbox.channel("faults.slow")
def slow(delivery):
    time.sleep(0.3)
    if delivery.payload == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.1)


@outbox.channel("faults.swell")
def swell(delivery):
    Note.objects.filter(text=BALLAST).exists()
