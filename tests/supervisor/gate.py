"""A place where work in another process waits until the test lets it go on."""

import os
from pathlib import Path

from tests.harness.concurrency import eventually


class Gate:
    """Its state is in files whose names start with `path`."""

    def __init__(self, path):
        self.path = str(path)

    @property
    def arrivals(self):
        """The process id of each run that has come to the gate, in order."""
        file = Path(self.path)
        return list(map(int, file.read_text().split())) if file.exists() else []

    @property
    def is_open(self):
        return Path(f"{self.path}.open").exists()

    def open(self):
        Path(f"{self.path}.open").touch()

    def wait_for_arrivals(self, count=1):
        """Return the process id of the last run, once this many have come."""
        eventually(lambda: len(self.arrivals) >= count, 30)
        return self.arrivals[-1]

    def arrive(self):
        """Record this run, and return how many there have been."""
        with Path(self.path).open("a") as file:
            file.write(f"{os.getpid()}\n")
        return len(self.arrivals)

    def pass_through(self):
        self.arrive()
        eventually(lambda: self.is_open, 60)
