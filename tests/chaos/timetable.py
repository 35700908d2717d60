"""A schedule that every worker declares, and the check that each occurrence was enqueued once."""

from collections import Counter
from itertools import pairwise

import django
from django.dispatch import receiver

import django_actors
from django_actors.models import Delivery, Schedule
from tests.chaos import rules, traps
from tests.chaos.models import Note

if django.VERSION >= (6, 0):
    from django.tasks import signals, task
else:
    from django_tasks import signals, task

EVERY = 0.5
#: For a database whose clock counts in milliseconds.
_SLACK = 0.002


@task
def tick():
    pass


django_actors.schedule(tick, name="tick", every=EVERY)()


@receiver(signals.task_enqueued)
def note_occurrence(task_result, **kwargs):
    """In the transaction that enqueues it, where the schedule's row still names the occurrence."""
    due_at = Schedule.objects.get(name="tick").next_run_at.timestamp()
    Note.objects.create(kind="occurrence", key=task_result.id.replace("-", ""), at=due_at)
    traps.reach(traps.SCHEDULING)


def each_occurrence_is_enqueued_once(evidence):
    due = dict(Note.objects.filter(kind="occurrence").values_list("key", "at"))
    rows = Delivery.objects.filter(channel="task:default")
    enqueued = {row.delivery_id.hex: row.created_at.timestamp() for row in rows}
    for id_ in due.keys() ^ enqueued.keys():
        yield f"The task {id_} and the note of its occurrence did not commit together."
    runs = sorted((due[id_], enqueued[id_]) for id_ in due.keys() & enqueued.keys())
    if not runs or evidence.stopped_at.timestamp() - runs[-1][1] > rules.LONGEST_WAIT:
        yield f"The schedule stopped after {len(runs)} occurrences."
    yield from _follow_the_timing(runs)


def _follow_the_timing(runs):
    """Each run is when it was due, and when it was enqueued."""
    start = Schedule.objects.get(name="tick").created_at.timestamp()

    def number(due_at):
        return round((due_at - start) / EVERY)

    for occurrence, times in Counter(number(due_at) for due_at, _ in runs).items():
        if times > 1:
            yield f"Occurrence {occurrence} was enqueued {times} times."
    for due_at, enqueued_at in runs:
        if enqueued_at < due_at - _SLACK:
            yield f"Occurrence {number(due_at)} was enqueued before it was due."
    # Only those that came due before the last enqueue may have collapsed into it.
    for (_, enqueued_at), (due_at, _) in pairwise([(start, start), *runs]):
        if due_at > enqueued_at + EVERY + _SLACK:
            yield f"The occurrence before {number(due_at)} was dropped."
