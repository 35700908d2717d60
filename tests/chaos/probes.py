"""Liveness: work that no fault is aimed at must go on starting, whatever else is wrong.

The prober is never killed or frozen. It sends a message to a new actor and a delivery, over and
over. It also keeps a few mills deep in slow mail, so that a fault always finds a backlog.
"""

import time
from collections import defaultdict
from itertools import count

from django.db import Error, connection, transaction

from django_actors import Actor, operation, outbox
from django_actors.exceptions import ActorBusy
from django_actors.models import Message
from tests.chaos import journal, rules, senders, shifts

EVERY = 0.2
#: More than the workers have threads.
MILLS = [f"m{number}" for number in range(8)]
MILL_BACKLOG = 100
MILL_TURN = 0.1


class Mill(Actor):
    actor_type = "chaos.Mill"

    @operation
    def grind(self) -> None:
        if shifts.is_on() and not journal.is_resting():
            time.sleep(MILL_TURN)


class Probe(Actor):
    actor_type = "chaos.Probe"

    @operation
    def start(self) -> None:
        senders.expect(None, "probe")
        journal.write(rules.PROBER, "started", probe=f"Message {self.actor_id}")


@outbox.channel("chaos.probe", concurrency=1)
def start(delivery):
    senders.expect(None, "probe")
    journal.write(rules.PROBER, "started", probe=f"Delivery {delivery.recipient}")


def run():
    for number in count():
        if journal.is_resting():
            return
        try:
            # On SQLite any slow turn holds up every writer.
            if number % 10 == 0 and connection.vendor != "sqlite" and shifts.is_on():
                _fill_mills()
            Probe.ref(str(number)).start.enqueue()
            journal.write(rules.PROBER, "sent", probe=f"Message {number}")
            outbox.enqueue("chaos.probe", recipient=str(number))
            journal.write(rules.PROBER, "sent", probe=f"Delivery {number}")
        except (Error, ActorBusy):
            connection.close()
        time.sleep(EVERY)


def _fill_mills():
    waiting = Message.objects.filter(actor_type=Mill.actor_type, status="pending")
    for name in MILLS:
        with transaction.atomic():
            for _ in range(MILL_BACKLOG - waiting.filter(actor_id=name).count()):
                Mill.ref(name).grind.enqueue()


def waits():
    """The seconds that each probe waited while the database could be used. None is for ever."""
    times = defaultdict(dict)
    for record in journal.read(rules.PROBER):
        times[record["event"]].setdefault(record["probe"], record["at"])
    outages = [(r["since"], r["until"]) for r in journal.read("faults") if r["event"] == "outage"]

    def waited(sent, started):
        met = ((since, until) for since, until in outages if since < started and sent < until)
        away = sum(min(until, started) - max(since, sent) for since, until in met)
        return max(0, started - sent - away) if sent < started else 0

    started = times["started"]
    return {
        probe: waited(sent, started[probe]) if probe in started else None
        for probe, sent in times["sent"].items()
    }


def other_work_starts_in_time(evidence):
    if not evidence.waits:
        yield "No probe was sent."
    for probe, seconds in evidence.waits.items():
        if seconds is None:
            yield f"{probe} never started."
        elif seconds > rules.LONGEST_WAIT:
            yield f"{probe} waited {seconds:.1f} s, and may wait {rules.LONGEST_WAIT}."
