"""Readings of a worker's processes: its supervisor, its worker processes, and their children.

Each function takes a `worker` as `Stage.command` gives it, whose process is the supervisor.
"""

import time
from contextlib import suppress

import psutil

#: Seconds between two listings of worker processes. None starts and ends in less.
_LISTING_INTERVAL = 0.2


def tree(worker):
    """Return the supervisor and every process below it."""
    supervisor = psutil.Process(worker.pid)
    return [supervisor, *supervisor.children(recursive=True)]


def _total(worker, read):
    total = 0
    for process in tree(worker):
        with suppress(psutil.NoSuchProcess):
            total += read(process)
    return total


def resident_bytes(worker):
    """Return the sum of the processes' RSS, which counts a shared page once for each process."""
    return _total(worker, lambda process: process.memory_info().rss)


def proportional_bytes(worker):
    """Return the sum of the processes' PSS, which divides a shared page among its users."""
    return _total(worker, lambda process: process.memory_full_info().pss)


def open_connections(worker):
    """Return the number of TCP connections. A worker has none but those to its databases."""
    return _total(worker, lambda process: len(process.net_connections("tcp")))


class LostProcesses:
    """Counts the worker processes that end. A supervisor replaces them, so no command exits."""

    def __init__(self):
        self._seen = set()
        self._next_listing = 0

    def watch(self, workers):
        """Note the present worker processes. Call this often, so that none goes unseen."""
        if time.monotonic() >= self._next_listing:
            self._next_listing = time.monotonic() + _LISTING_INTERVAL
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    self._seen.update(psutil.Process(worker.pid).children())

    def count(self):
        return sum(map(_has_ended, self._seen))


def _has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
