"""When each numbered item started, in memory that the benchmark shares with its workers.

A stamp makes no system call, so it lets go of no interpreter lock and slows no contender.
"""

import mmap
import os
import time
from pathlib import Path

VARIABLE = "ACTORS_BENCH_STAMPS"
CAPACITY = 250_000


def _open(path):
    with Path(path).open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


_times = _open(os.environ[VARIABLE]) if VARIABLE in os.environ else []


def create(path):
    """Share the file at `path` with every process that is started from now on."""
    global _times  # noqa: PLW0603
    path.write_bytes(bytes(8 * CAPACITY))
    os.environ[VARIABLE] = str(path)
    _times = _open(path)


def clear():
    _times.cast("B")[:] = bytes(8 * CAPACITY)


def mark(n):
    if n < CAPACITY:
        _times[n] = time.monotonic()


def started(n):
    """The moment, or 0 if the item has not started."""
    return _times[n]


def tally(n):
    """Count one more run of the item, in place of its moment. `started` is then true as well."""
    _times[n] += 1


def tallied(n):
    return int(_times[n])
