"""The chaos run's check of liveness: new work must keep starting, whatever else is wrong.

The *prober* is a process that is never killed or frozen. Five times a second it sends two
*probes*: a message to a new actor, and a delivery. The journal records when each probe was sent and
when it started. The prober also keeps some *backlogged* actors supplied with slow messages, so that
the probes always compete with a backlog.
"""

import time
from collections import defaultdict
from itertools import count

from django.db import Error, connection, transaction

from django_actors import Actor, operation, outbox
from django_actors.exceptions import ActorBusy
from django_actors.models import Message
from tests.chaos import carried_context, config, coordination, journal, process_tree

SECONDS_BETWEEN_PROBES = 0.2
#: The ids of the backlogged actors. There are more of them than the workers have threads.
BACKLOGGED_IDS = [f"m{number}" for number in range(10)]
#: The number of pending messages that each backlogged actor is topped up to.
BACKLOG_LENGTH = 100
SLOW_TURN_SECONDS = 0.1
#: When this process began and finished loading, on the monotonic clock. `manage.py` fills it in.
loading_period = []


class Backlogged(Actor):
    actor_type = config.BACKLOGGED_TYPE

    @operation
    def work_slowly(self) -> None:
        if coordination.is_side_load_time() and not coordination.is_winding_down():
            time.sleep(SLOW_TURN_SECONDS)


class Probe(Actor):
    actor_type = config.PROBE_TYPE

    @operation
    def start(self) -> None:
        carried_context.expect_sender(None, "probe")
        _journal_start(f"Message {self.actor_id}")


@outbox.channel(config.PROBE_CHANNEL, concurrency=1)
def send_probe(delivery):
    carried_context.expect_sender(None, "probe")
    _journal_start(f"Delivery {delivery.recipient}")


def _journal_start(probe):
    """Journal a probe's start and, for a suspect, when its child process loaded the project."""
    is_in_child = process_tree.this_process().role == process_tree.CHILD
    journal.write(config.PROBER, "started", probe=probe, loading=is_in_child and loading_period)


def run():
    """Send probes until the run winds down. This is the prober's main function."""
    # SQLite gets no backlog, because there any slow turn holds up every writer.
    wants_backlog = connection.vendor != "sqlite"
    for number in count():
        if coordination.is_winding_down():
            return
        try:
            if number % 10 == 0 and wants_backlog and coordination.is_side_load_time():
                _top_up_backlogs()
            Probe.ref(str(number)).start.enqueue()
            journal.write(config.PROBER, "sent", probe=f"Message {number}")
            outbox.enqueue(config.PROBE_CHANNEL, recipient=str(number))
            journal.write(config.PROBER, "sent", probe=f"Delivery {number}")
        except (Error, ActorBusy):
            connection.close()
        time.sleep(SECONDS_BETWEEN_PROBES)


def _top_up_backlogs():
    pending = Message.objects.filter(actor_type=Backlogged.actor_type, status="pending")
    for actor_id in BACKLOGGED_IDS:
        with transaction.atomic():
            for _ in range(BACKLOG_LENGTH - pending.filter(actor_id=actor_id).count()):
                Backlogged.ref(actor_id).work_slowly.enqueue()


def waits():
    """Return the seconds that each probe waited to start, or None for one that has not started.

    Outages, in which the database could commit nothing, do not count as waiting. Nor does the time
    that a suspect's own child process took to load the project, which every other probe counts.
    """
    times, loading = defaultdict(dict), {}
    for record in journal.read(config.PROBER):
        times[record["event"]].setdefault(record["probe"], record["at"])
        if record["event"] == "started":
            loading.setdefault(record["probe"], record["loading"])
    outages = [(r["since"], r["until"]) for r in journal.read(journal.FAULTS, "outage")]

    def waited(sent, started, child_loading):
        # A worker can start a probe before the prober has journalled that it was sent.
        if started <= sent:
            return 0
        excused, counted_to = 0, sent
        for since, until in sorted([*outages, *([tuple(child_loading)] if child_loading else [])]):
            excused += max(0, min(until, started) - max(since, counted_to))
            counted_to = max(counted_to, until)
        return started - sent - excused

    started = times["started"]
    return {
        probe: waited(sent, started[probe], loading[probe]) if probe in started else None
        for probe, sent in times["sent"].items()
    }


def other_work_starts_in_time(evidence):
    if not evidence.probe_waits:
        yield "No probe was sent."
    for probe, seconds in evidence.probe_waits.items():
        if seconds is None:
            yield f"{probe} never started."
        elif seconds > config.LONGEST_WAIT:
            yield f"{probe} waited {seconds:.1f} s, and may wait {config.LONGEST_WAIT}."
