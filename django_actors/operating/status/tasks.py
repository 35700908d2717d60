"""Count tasks by function. A task is a delivery whose recipient is its function's path.

Only dead tasks have an index by function. The other statuses are counted in two samples: the first
rows of each queue, and the newest rows of each function, which no other function can crowd out.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from django.apps import apps

from django_actors.db import Database, ranges
from django_actors.db.ranges import Range
from django_actors.db.tables import DELIVERY
from django_actors.deliveries.store import counts
from django_actors.deliveries.store.queues import UNFINISHED, DeliveryQueue
from django_actors.operating.status.figures import CAP, ChannelQueue, Count, TaskFunction, total_of

#: How many of one function's newest tasks are read.
OWN_SAMPLE = 1_000

#: Numbers of tasks, by function, channel and status.
_Sample = Counter[tuple[str, ...]]

_SAMPLED = *UNFINISHED, "success"
_COLUMNS = "recipient, channel, status"


def task_functions(
    db: Database, queues: Sequence[ChannelQueue], cap: int = CAP
) -> tuple[TaskFunction, ...]:
    """Return the figures of each function that has stored tasks on one of the task queues."""
    names = [queue.name for queue in queues if queue.holds_tasks]
    if not names:
        return ()
    dead = {
        (function, name): number
        for name in names
        for function, number in counts.dead_by_recipient(db, name, cap).items()
    }
    found, cut_short = _sample_queues(db, names, cap)
    fully_read = set[str]()
    if cut_short:
        functions = _all_functions(db, {key[0] for key in (*found, *dead)})
        own, fully_read = _sample_functions(db, functions, min(cap, OWN_SAMPLE))
        found |= own

    def figures(function: str, name: str) -> TaskFunction:
        sampled = {
            status: Count(
                found[function, name, status],
                capped=(name, status) in cut_short and function not in fully_read,
            )
            for status in _SAMPLED
        }
        died = total_of([dead.get((function, name), 0)], cap)
        return TaskFunction(function, name, **sampled, dead=died)

    seen = {key[:2] for key in found if key[1] in names and key[2] in _SAMPLED}
    return tuple(figures(*key) for key in sorted({*seen, *dead}))


def _sample_queues(
    db: Database, names: Sequence[str], cap: int
) -> tuple[_Sample, set[tuple[str, str]]]:
    """Return the sample, and the (channel, status) pairs that may have rows beyond the sample."""
    parts: list[tuple[Range, str, Sequence[str]]] = [
        (DeliveryQueue(name, False).rows(status), status, [name])
        for name in names
        for status in UNFINISHED
    ]
    parts.append((ranges.ended(DELIVERY, "success"), "success", names))
    found, cut_short = _Sample(), set[tuple[str, str]]()
    for rows, status, channels in parts:
        sample = ranges.count_first(db, rows, _COLUMNS, cap)
        found.update({key: number for key, number in sample.items() if key[1] in channels})
        if sum(sample.values()) >= cap:
            cut_short |= {(name, status) for name in channels}
    return found, cut_short


def _all_functions(db: Database, seen: Collection[str]) -> list[str]:
    """Add the functions that the samples missed, by looking under each likely top-level package."""
    paths = *seen, *(app.name for app in apps.get_app_configs())
    return counts.recipients_under(db, {path.partition(".")[0] for path in paths}, seen)


def _sample_functions(
    db: Database, functions: Sequence[str], limit: int
) -> tuple[_Sample, set[str]]:
    """Return the sample, and the functions that have no rows beyond the sample."""
    found, fully_read = _Sample(), set[str]()
    for function in functions:
        own = ranges.count_first(db, counts.sent_to(db, function), _COLUMNS, limit)
        found.update(own)
        if sum(own.values()) < limit:
            fully_read.add(function)
    return found, fully_read
