"""A schedule that each of the bank's workers declares, and the check on its occurrences."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from django.dispatch import receiver

import django_actors
from django_actors.models import Delivery, Schedule
from tests.chaos import config, coordination
from tests.chaos.models import Note
from tests.chaos.task_framework import signals, task

#: The channel of the deliveries in which the library stores the schedule's tasks.
TASK_CHANNEL = "task:default"
#: The seconds by which two times may differ, since some databases' clocks count in milliseconds.
_TOLERANCE = 0.002


class Occurrence(NamedTuple):
    """One enqueued occurrence. Both times are Unix timestamps."""

    due_at: float
    enqueued_at: float


@task
def tick():
    pass


django_actors.schedule(tick, name="tick", every=config.SCHEDULE_INTERVAL)()


@receiver(signals.task_enqueued)
def note_occurrence(task_result, **kwargs):
    """Record the task's id, and when its occurrence was due.

    This runs in the transaction that enqueues the task, before the schedule's row is moved on.
    """
    if task_result.task.func is not tick.func:
        return
    due_at = Schedule.objects.get(name="tick").next_run_at.timestamp()
    Note.objects.create(kind="occurrence", key=task_result.id.replace("-", ""), at=due_at)
    coordination.pause_point(coordination.SCHEDULING)


def each_occurrence_is_enqueued_once(evidence):
    """Check that no occurrence was doubled, early or dropped, and that the schedule kept going."""
    due = dict(Note.objects.filter(kind="occurrence").values_list("key", "at"))
    rows = Delivery.objects.filter(channel=TASK_CHANNEL)
    enqueued = {row.delivery_id.hex: row.created_at.timestamp() for row in rows}
    for id_ in due.keys() ^ enqueued.keys():
        yield f"The task {id_} and the note of its occurrence did not commit together."
    runs = sorted(Occurrence(due[id_], enqueued[id_]) for id_ in due.keys() & enqueued.keys())
    if not runs or evidence.stopped_at.timestamp() - runs[-1].enqueued_at > config.LONGEST_WAIT:
        yield f"The schedule stopped after {len(runs)} occurrences."
    yield from _timing_violations(runs)


def _timing_violations(runs):
    start = Schedule.objects.get(name="tick").created_at.timestamp()

    def number(run):
        return round((run.due_at - start) / config.SCHEDULE_INTERVAL)

    for occurrence, times in Counter(map(number, runs)).items():
        if times > 1:
            yield f"Occurrence {occurrence} was enqueued {times} times."
    for run in runs:
        if run.enqueued_at < run.due_at - _TOLERANCE:
            yield f"Occurrence {number(run)} was enqueued before it was due."
    # An enqueue stands for all occurrences that were due by then, but not for the next one.
    for previous, run in pairwise([Occurrence(start, start), *runs]):
        if run.due_at > previous.enqueued_at + config.SCHEDULE_INTERVAL + _TOLERANCE:
            yield f"The occurrence before {number(run)} was dropped."
