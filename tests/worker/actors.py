"""Actors and channels that let a test see, and hold, what a worker process is doing."""

import os
import threading
from pathlib import Path

from django_actors import Actor, operation, outbox
from tests.harness.concurrency import eventually

_three_at_once = threading.Barrier(3, timeout=15)


def hold(folder):
    """Say that the work has begun, and go on when the test says so."""
    with Path(folder, "entered").open("a") as entered:
        entered.write("x")
    eventually(Path(folder, "released").exists, 30)


class Probe(Actor):
    actor_type = "worker.Probe"

    numbers: list[int] = []

    @operation
    def record(self, number: int) -> int:
        self.numbers.append(number)
        return os.getpid()

    @operation
    def linger(self, folder: str) -> None:
        hold(folder)
        self.numbers.append(0)

    @operation
    def thread(self) -> int:
        return threading.get_native_id()

    @operation
    def meet(self) -> int:
        _three_at_once.wait()
        return threading.get_ident()


@outbox.channel("worker.held")
def held(delivery):
    hold(delivery.payload)


@outbox.channel("worker.plain")
def plain(delivery):
    return "sent"
