"""Measure the worker process of the chaos run's steady worker, to find leaks."""

import math
import time
from contextlib import suppress
from statistics import median

import psutil
from django.conf import settings

from tests.chaos import config

MIB = 1024 * 1024
#: The most bytes by which the steady worker may grow between the run's second and last quarter.
MOST_GROWTH = 8 * MIB
#: The most connections that the steady worker may hold: one for each of its threads. Those are the
#: threads that run turns, as many again that may wait for a locked actor, the threads that send,
#: and one each for polling messages, polling deliveries, schedules, maintenance and listening.
MOST_CONNECTIONS = 2 * config.WORKER_THREADS + config.RECEIPT_CONCURRENCY + 5


class ResourceMonitor:
    """Samples the memory and the connections of the steady worker, to find leaks."""

    def __init__(self, messages):
        self.process = None
        #: The samples, in bytes and in open connections.
        self.memory = []
        self.connections = []
        # Listing connections is slow, and a run with many messages has samples to spare.
        self._seconds_between_samples = max(0.25, messages / 500_000)
        self._next_sample = math.inf

    def start(self, pid):
        self.process, self._next_sample = psutil.Process(pid), 0

    def sample_if_due(self):
        if time.monotonic() < self._next_sample:
            return
        self._next_sample = time.monotonic() + self._seconds_between_samples
        with suppress(psutil.Error):
            memory, sqlite_path = self.process.memory_info(), settings.DATABASES["default"]["NAME"]
            files = [file for file in self.process.open_files() if file.path == sqlite_path]
            self.connections.append(len(self.process.net_connections("tcp")) + len(files))
            # Shared pages are left out. A process maps its libraries' pages in as it first
            # touches them, which would look like growth.
            self.memory.append(memory.rss - getattr(memory, "shared", 0))

    def stop(self):
        self._next_sample = math.inf

    def status(self):
        latest = self.memory[-1] if self.memory else 0
        return f"the steady worker has {latest / MIB:.1f} MiB"

    def figures(self):
        memory = " ".join(f"{median(part) / MIB:.1f}" for part in _quarters(self.memory))
        connections = " ".join(str(max(part)) for part in _quarters(self.connections))
        return {
            "steady worker's MiB, by quarter": memory,
            "its most connections, by quarter": connections,
        }

    def violations(self):
        if not self.memory or not any(self.connections):
            yield "Its memory and connections could not be read."
        # The first quarter is the worker's warm-up.
        _, early, _, late = map(median, _quarters(self.memory))
        if late - early > MOST_GROWTH:
            yield f"Its memory grew from {early / MIB:.1f} to {late / MIB:.1f} MiB."
        if max(self.connections, default=0) > MOST_CONNECTIONS:
            yield f"It held {max(self.connections)} connections, for {MOST_CONNECTIONS} threads."


def _quarters(samples):
    """Split the samples into four lists, none of which is empty even if there are too few."""
    size = len(samples)
    return [samples[size * i // 4 : size * (i + 1) // 4] or samples or [0] for i in range(4)]
