"""Count the stored tasks of each task function, for the admin and for `actors_status`.

A task is a delivery on a task queue's channel, whose recipient is its function's dotted path. Only
dead tasks have an index by status and function. The other statuses are counted in two samples. The
first sample is the start of each queue. If a queue has more tasks than that, one busy function may
have filled the sample, so each function's newest tasks are read as well.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from django.apps import apps

from django_actors.db import Database
from django_actors.deliveries.store import monitoring
from django_actors.deliveries.store.queues import UNFINISHED, Due
from django_actors.operating.status.figures import (
    COUNT_CAP,
    SAMPLE_SIZE,
    ChannelFigures,
    Count,
    TaskFigures,
    holds_tasks,
    total_of,
)
from django_actors.timing import clock

#: Numbers of tasks, by function, channel and status.
_Sample = Counter[tuple[str, ...]]

#: The statuses that are counted in samples. Each is also a field of `TaskFigures`.
_SAMPLED = *UNFINISHED, "success"


def task_functions(
    db: Database, queues: Sequence[ChannelFigures], cap: int = COUNT_CAP
) -> tuple[TaskFigures, ...]:
    """Return the figures of each function that has stored tasks on one of the task queues."""
    by_name = {queue.name: queue for queue in queues if holds_tasks(queue.name)}
    names = list(by_name)
    if not names:
        return ()
    due = Due(db, clock.now(db))
    overrunning = {
        (function, name): len(ids)
        for name in names
        if by_name[name].overrunning
        for function, ids in monitoring.ids_by_recipient("overrunning", due, name, cap).items()
    }
    dead = {
        (function, name): number
        for name in names
        for function, number in monitoring.count_dead_by_recipient(db, name, cap).items()
    }
    found, cut_short = _sample_queues(db, names, cap)
    fully_read = set[str]()
    if cut_short:
        functions = _all_functions(db, {function for function, *_rest in (*found, *dead)})
        own, fully_read = _sample_functions(db, functions, min(cap, SAMPLE_SIZE))
        # For a Counter, `|` keeps the larger of two numbers. The two samples may share rows.
        found |= own

    def figures(function: str, name: str) -> TaskFigures:
        sampled = {
            status: Count(
                found[function, name, status],
                capped=(name, status) in cut_short and function not in fully_read,
            )
            for status in _SAMPLED
        }
        died = total_of([dead.get((function, name), 0)], cap)
        late = Count(overrunning.get((function, name), 0), by_name[name].overrunning.capped)
        return TaskFigures(function, name, **sampled, overrunning=late, dead=died)

    seen = {
        (function, name) for function, name, status in found if name in names and status in _SAMPLED
    }
    return tuple(figures(*key) for key in sorted({*seen, *dead, *overrunning}))


def _sample_queues(
    db: Database, names: Sequence[str], cap: int
) -> tuple[_Sample, set[tuple[str, str]]]:
    """Count the first `cap` tasks of each status on the named channels.

    Also return the (channel, status) pairs that may have more tasks than were read.
    """
    found, cut_short = _Sample(), set[tuple[str, str]]()
    for name in names:
        for status in UNFINISHED:
            sample = monitoring.sample_unfinished(db, name, status, cap)
            found.update(sample)
            if sum(sample.values()) >= cap:
                cut_short.add((name, status))
    # No index has successful deliveries by channel, so all channels share one sample.
    successes = monitoring.sample_successes(db, cap)
    for (function, name, status), number in successes.items():
        if name in names:
            found[function, name, status] += number
    if sum(successes.values()) >= cap:
        cut_short |= {(name, "success") for name in names}
    return found, cut_short


def _all_functions(db: Database, seen: Collection[str]) -> list[str]:
    """Return the functions in `seen`, and any other function that has stored tasks.

    The index by recipient also holds every email address and URL. So only the top-level packages of
    the installed apps, and of the functions in `seen`, are searched.
    """
    paths = *seen, *(app.name for app in apps.get_app_configs())
    return monitoring.recipients_under(db, {path.partition(".")[0] for path in paths}, seen)


def _sample_functions(
    db: Database, functions: Sequence[str], limit: int
) -> tuple[_Sample, set[str]]:
    """Count the newest `limit` tasks of each function.

    Also return the functions whose tasks were all read, so that their counts are exact.
    """
    found, fully_read = _Sample(), set[str]()
    for function in functions:
        own = monitoring.sample_recipient(db, function, limit)
        found.update(own)
        if sum(own.values()) < limit:
            fully_read.add(function)
    return found, fully_read
