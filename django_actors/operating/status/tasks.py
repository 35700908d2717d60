"""Tasks by function. A task is a delivery whose recipient is its function's path."""

from collections import Counter
from collections.abc import Sequence

from django_actors.db import Database
from django_actors.db.inspection import counts
from django_actors.db.lanes import UNFINISHED, Lane
from django_actors.db.ranges import Range
from django_actors.db.rows import DELIVERY
from django_actors.operating.status.figures import CAP, ChannelQueue, Count, TaskFunction


def task_functions(
    db: Database, queues: Sequence[ChannelQueue], cap: int = CAP
) -> tuple[TaskFunction, ...]:
    """Among each queue's first `cap` unfinished rows, and the last `cap` deliveries to end."""

    def sample(rows: Range) -> Counter[tuple[str, str]]:
        return Counter(map(tuple, db.rows(*rows.select("recipient, channel", cap))))

    names = [queue.name for queue in queues if queue.holds_tasks]
    if not names:
        return ()
    ended = {status: sample(counts.ended(DELIVERY, status)) for status in ("success", "dead")}
    functions = []
    for name in names:
        found = {status: sample(Lane(name, False).rows(status)) for status in UNFINISHED} | ended
        capped = {status: tally.total() >= cap for status, tally in found.items()}
        for key in {key for tally in found.values() for key in tally if key[1] == name}:
            figures = {status: Count(found[status][key], capped[status]) for status in found}
            functions.append(TaskFunction(key[0], name, **figures))
    return tuple(sorted(functions, key=lambda each: (each.function, each.channel)))
