"""The memory and connections of the worker that is never killed or frozen."""

import math
import time
from contextlib import suppress
from statistics import median

import psutil
from django.conf import settings

from tests.chaos import rules

MIB = 1024 * 1024
MOST_GROWTH = 8 * MIB
# Threads connect when they first have work, so the count may rise to one each and no further.
# The five are the threads for messages, deliveries, schedules, upkeep and listening. As many as
# run turns may stand in line for an actor.
MOST_CONNECTIONS = 2 * rules.THREADS + rules.SENDERS + 5


class Vitals:
    def __init__(self, pid, messages):
        self.process = psutil.Process(pid)
        self.memory = []
        self.connections = []
        # Listing connections is slow, and a long run has samples to spare.
        self._every = max(0.25, messages / 500_000)
        self._next = 0

    def sample(self):
        if time.monotonic() < self._next:
            return
        self._next = time.monotonic() + self._every
        with suppress(psutil.Error):
            memory, file = self.process.memory_info(), settings.DATABASES["default"]["NAME"]
            files = [opened for opened in self.process.open_files() if opened.path == file]
            self.connections.append(len(self.process.net_connections("tcp")) + len(files))
            # A forked process maps the libraries' pages in again as it touches them.
            self.memory.append(memory.rss - getattr(memory, "shared", 0))

    def close(self):
        self._next = math.inf

    def latest(self):
        return f"the steady worker has {sum(self.memory[-1:]) / MIB:.1f} MiB"

    def figures(self):
        memory = " ".join(f"{median(part) / MIB:.1f}" for part in _quarters(self.memory))
        connections = " ".join(str(max(part)) for part in _quarters(self.connections))
        return {
            "steady worker's MiB, by quarter": memory,
            "its most connections, by quarter": connections,
        }

    def findings(self):
        if not self.memory or not any(self.connections):
            yield "Its memory and connections could not be read."
        # The first quarter is its warm-up.
        _, early, _, late = map(median, _quarters(self.memory))
        if late - early > MOST_GROWTH:
            yield f"Its memory grew from {early / MIB:.1f} to {late / MIB:.1f} MiB."
        if max(self.connections, default=0) > MOST_CONNECTIONS:
            yield f"It held {max(self.connections)} connections, for {MOST_CONNECTIONS} threads."


def _quarters(samples):
    size = len(samples)
    return [samples[size * i // 4 : size * (i + 1) // 4] or samples or [0] for i in range(4)]
