"""Files through which a test and the code in a worker tell each other how far they are."""

import asyncio
import os
import time
from pathlib import Path
from typing import NamedTuple

from django.conf import settings

from tests.harness.concurrency import eventually

#: For a machine so loaded that a process takes many seconds to start.
PATIENCE = 45


class Entry(NamedTuple):
    event: str
    pid: int


class Probe(str):
    """The path of a log that a task writes, and of a gate at which the task can wait.

    It is text, so that it can be an argument or a payload.
    """

    __slots__ = ()

    def note(self, event, pid=None):
        with Path(self).open("a") as log:
            log.write(f"{event} {pid or os.getpid()}\n")

    @property
    def entries(self):
        lines = Path(self).read_text().splitlines() if Path(self).exists() else []
        return [Entry(event, int(pid)) for event, pid in map(str.split, lines)]

    @property
    def events(self):
        return [entry.event for entry in self.entries]

    def wait_for(self, event, count=1):
        """Wait until the event has been noted `count` times. Return the last note's process id."""
        eventually(lambda: self.events.count(event) >= count, PATIENCE)
        return [entry.pid for entry in self.entries if entry.event == event][count - 1]

    def open_gate(self):
        Path(f"{self}.open").touch()

    @property
    def is_open(self):
        return Path(f"{self}.open").exists()

    def wait_at_gate(self):
        while not self.is_open:
            time.sleep(0.02)

    async def await_at_gate(self):
        while not self.is_open:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def has_flag(name):
    """Return True in a worker's process while the test's `Worker.flag` of this name is set."""
    folder = getattr(settings, "TEST_FLAGS_FOLDER", None)
    return bool(folder) and (Path(folder) / name).exists()
