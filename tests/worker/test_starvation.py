"""No actor starves, under loads that never let up.

The worker's own loop chooses, queues and gives back the actors. What is around the loop is
simulated, so that minutes of load take a moment: the clock, the threads and the message table.
"""

import random
import time
from bisect import bisect_right, insort
from datetime import UTC, datetime
from itertools import count

import pytest

from django_actors.db import database
from django_actors.identifiers import Address
from django_actors.mailbox import start_markers
from django_actors.mailbox.scheduler import MAX_BATCH_COST
from django_actors.mailbox.start_markers import MarkingResult, StartMarker
from django_actors.mailbox.store import polls
from django_actors.timing import clock
from django_actors.worker.process_state import ProcessState
from django_actors.worker.thread_group import ThreadGroup
from django_actors.worker.turns import TurnLoop

RANK = polls.rank_of(0)
#: One type also has a stream of new actors. This many of them have a message at any time.
STREAM = 3


class Simulation:
    def __init__(self, seed):
        rng = random.Random(seed)
        self.now, self.rows, self.threads = 0.0, [], rng.choice([1, 1, 2, 4])
        types = "ABCD"[: rng.randint(2, 4)]
        self.seconds = {name: rng.choice([0.01, 0.1, 0.4, 1, 3]) for name in types}
        #: The actors that always have a message, and when each last started. Some of their ids sort
        #: after those of the stream.
        self.started = {
            Address(name, f"{rng.choice('09m')}{number}"): 0.0
            for name in types
            for number in range(rng.choice([1, 2, 3, 6]))
        }
        self.streaming, self.skew = rng.choice(types), rng.choice([0, 0, 0.05, 2])
        self.ids, self.longest_wait = count(100_000), 0
        #: When the batch of each running actor ends.
        self.running = {}
        group = ThreadGroup("default", "worker", ProcessState(burst=False))
        self.loop = TurnLoop(group, types, self.threads, sends=None)

    def install(self, monkeypatch):
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(clock, "now", self.moment)
        monkeypatch.setattr(polls, "ready_and_next_due", lambda db: (True, None))
        monkeypatch.setattr(polls, "next_due", lambda db: None)
        monkeypatch.setattr(polls, "ready_after", self.ready_after)
        monkeypatch.setattr(polls, "first_rank_between", lambda db, after, before: None)
        monkeypatch.setattr(polls, "types_between", self.types_between)
        monkeypatch.setattr(polls, "last_ready", self.last_ready)
        monkeypatch.setattr(start_markers, "mark_actors", self.mark_actors)
        monkeypatch.setattr(start_markers, "unmark_actors", lambda *args: [])
        monkeypatch.setattr(self.loop.pool, "_start_thread", lambda number: None)

    def moment(self, ahead=0):
        return datetime.fromtimestamp(self.now + ahead, UTC)

    def ready_after(self, db, entry, limit):
        start = bisect_right(self.rows, entry, key=lambda row: row[:3])
        return self.rows[start : start + limit]

    def types_between(self, db, rank, after, before, limit):
        return [row[1] for row in self.rows if after < row[1] < before][:limit]

    def last_ready(self, db, rank, actor_type):
        return max(row[2] for row in self.rows if row[1] == actor_type)

    def mark_actors(self, db, addresses, worker, stale_after):
        return MarkingResult([StartMarker(address, 1) for address in addresses])

    def ideal_round(self):
        """Return the longest that any type needs to run each of its actors, with exact sharing."""

        def of(name):
            actors = sum(a.actor_type == name for a in self.started)
            share = min(self.seconds[name], MAX_BATCH_COST)
            each = sum(max(seconds, share) for seconds in self.seconds.values())
            return (actors + STREAM * (name == self.streaming)) * each

        return max(map(of, self.seconds)) / self.threads + max(self.seconds.values())

    def run(self, seconds):
        """Return the longest time between two starts of one actor."""
        for address in [*self.started, *[None] * STREAM]:
            self._replace_message_of(address)
        next_step = 0
        while self.now < seconds:
            self._end_batches()
            self._start_batches()
            if self.now >= next_step or self.loop.woken.is_set():
                self.loop.woken.clear()
                next_step = self.now + self.loop.step(database())
                self._start_batches()
            self.now = min([max(next_step, self.now), *self.running.values()]) + 1e-6
        return max(self.longest_wait, self.now - min(self.started.values()))

    def _replace_message_of(self, address):
        self.rows = [row for row in self.rows if row[1:3] != address]
        if address in self.started:
            insort(self.rows, (RANK, *address, self.moment()))
        else:
            insort(self.rows, (RANK, self.streaming, str(next(self.ids)), self.moment(self.skew)))

    def _start_batches(self):
        """Do what the pool's free threads would."""
        pool = self.loop.pool
        while pool.queued and len(self.running) < self.threads:
            marker, _ = pool._queue.popleft()
            address = marker.address
            pool._running[address] = marker, self.now
            self.running[address] = self.now + self.seconds[address.actor_type]
            if address in self.started:
                self.longest_wait = max(self.longest_wait, self.now - self.started[address])
                self.started[address] = self.now

    def _end_batches(self):
        for address in [a for a, until in self.running.items() if until <= self.now]:
            del self.running[address]
            self.loop.scheduler.costs.record(address.actor_type, self.seconds[address.actor_type])
            self.loop.pool.throughput.record()
            self.loop.pool._job_ended(address)
            self._replace_message_of(address)


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("seed", range(30))
def test_no_actor_waits_for_more_than_two_ideal_rounds(monkeypatch, seed):
    simulation = Simulation(seed)
    bound = 2 * simulation.ideal_round()

    with monkeypatch.context() as patches:
        simulation.install(patches)
        longest_wait = simulation.run(2 * bound)

    assert longest_wait <= bound
