"""A simulated worker, on a simulated clock and index, under loads that never let up."""

import random
from bisect import bisect_right, insort
from collections import deque
from datetime import UTC, datetime
from itertools import count

import pytest

from django_actors.identifiers import Address
from django_actors.mailbox.scheduler import ActorScheduler
from django_actors.mailbox.store import polls
from django_actors.mailbox.time_sharing import HIGHEST_COST
from django_actors.timing import clock
from django_actors.worker.loop import Pace
from django_actors.worker.turns import LONGEST_QUEUE_WAIT

RANK = 1
#: How many new actors of one type always have a message.
STREAM = 3


class Simulation:
    def __init__(self, seed):
        rng = random.Random(seed)
        self.now, self.rows, self.threads = 0.0, [], rng.choice([1, 1, 2, 4])
        types = "ABCD"[: rng.randint(2, 4)]
        self.seconds = {name: rng.choice([0.01, 0.1, 0.4, 1, 3]) for name in types}
        #: Those that always have mail, and when each last started. Some sort after the stream.
        self.started = {
            Address(name, f"{rng.choice('09m')}{number}"): 0.0
            for name in types
            for number in range(rng.choice([1, 2, 3, 6]))
        }
        self.streaming, self.skew = rng.choice(types), rng.choice([0, 0, 0.05, 2])
        self.ids, self.rotation = count(100_000), ActorScheduler(types)
        self.running, self.queue, self.ended = {}, deque(), deque(maxlen=200)
        self.longest_wait = 0

    def moment(self, ahead=0):
        return datetime.fromtimestamp(self.now + ahead, UTC)

    def ready_after(self, db, entry, limit):
        start = bisect_right(self.rows, entry, key=lambda row: row[:3])
        return self.rows[start : start + limit]

    def last_ready(self, db, rank, actor_type):
        return max(row[2] for row in self.rows if row[1] == actor_type)

    def ideal_round(self):
        """Of the type whose actors take longest to go round, if time were shared exactly."""

        def of(name):
            actors = sum(a.actor_type == name for a in self.started)
            share = min(self.seconds[name], HIGHEST_COST)
            each = sum(max(seconds, share) for seconds in self.seconds.values())
            return (actors + STREAM * (name == self.streaming)) * each

        return max(map(of, self.seconds)) / self.threads + max(self.seconds.values())

    def run(self, seconds):
        for address in [*self.started, *[None] * STREAM]:
            self._replace_mail_of(address)
        while self.now < seconds:
            self._end_visits()
            self._start_visits()
            self._look()
            self._start_visits()
            self.now = min([self.now + 0.05, *self.running.values()]) + 1e-6
        return max(self.longest_wait, self.now - min(self.started.values()))

    def _replace_mail_of(self, address):
        self.rows = [row for row in self.rows if row[1:3] != address]
        if address in self.started:
            insort(self.rows, (RANK, *address, self.moment()))
        else:
            insort(self.rows, (RANK, self.streaming, str(next(self.ids)), self.moment(self.skew)))

    def _end_visits(self):
        for address in [a for a, until in self.running.items() if until <= self.now]:
            del self.running[address]
            self.ended.append(self.now)
            self.rotation.costs.record(address.actor_type, self.seconds[address.actor_type])
            self._replace_mail_of(address)

    def _start_visits(self):
        while self.queue and len(self.running) < self.threads:
            address, _ = self.queue.popleft()
            self.running[address] = self.now + self.seconds[address.actor_type]
            if address in self.started:
                self.longest_wait = max(self.longest_wait, self.now - self.started[address])
                self.started[address] = self.now

    def _look(self):
        while self.queue and self.queue[0][1] <= self.now - LONGEST_QUEUE_WAIT:
            self.rotation.give_back([self.queue.popleft()[0]])
        in_hand = {*self.running, *(address for address, _ in self.queue)}
        idle = self.threads - len(in_hand)
        room = idle + sum(moment > self.now - Pace.SECONDS for moment in self.ended)
        if room >= max(1, len(self.queue)):
            found = self.rotation.step(None, room, (), in_hand, idle)
            self.queue.extend((address, self.now) for address in found)


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("seed", range(30))
def test_no_actor_waits_for_more_than_two_ideal_rounds(monkeypatch, seed):
    simulation = Simulation(seed)
    monkeypatch.setattr(clock, "now", simulation.moment)
    monkeypatch.setattr(polls, "ready_after", simulation.ready_after)
    monkeypatch.setattr(polls, "last_ready", simulation.last_ready)
    bound = 2 * simulation.ideal_round()

    assert simulation.run(2 * bound) <= bound
