"""Report what is waiting, what has died and which workers are running.

`actors_status`, `actors_doctor`, the admin's overview and the worker's metrics all read their
figures from this package. Every count stops at a *cap*, so the cost does not grow with the tables.

    figures   `Count`, the records that a status consists of, and ages as text
    queues    the figures of each actor type and channel, and the recent throughput
    waiting   why deliveries are waiting
    tasks     the figures of each task function
"""

from django_actors.operating.status.figures import (
    COUNT_CAP,
    ChannelFigures,
    Count,
    QueueFigures,
    Status,
    TaskFigures,
    ThroughputInterval,
    UnrunnableMessages,
    ago,
    from_now,
    holds_tasks,
    in_words,
    task_function,
)
from django_actors.operating.status.queues import channel_named, dead_within, status, throughput
from django_actors.operating.status.tasks import task_functions
from django_actors.operating.status.waiting import (
    BetweenAttempts,
    CannotRun,
    HeldInOrder,
    Reason,
    cannot_run,
    cannot_run_cause,
    held_in_order,
    limits_reached,
    order_group_heads,
    waiting_reasons,
)

__all__ = [
    "COUNT_CAP",
    "BetweenAttempts",
    "CannotRun",
    "ChannelFigures",
    "Count",
    "HeldInOrder",
    "QueueFigures",
    "Reason",
    "Status",
    "TaskFigures",
    "ThroughputInterval",
    "UnrunnableMessages",
    "ago",
    "cannot_run",
    "cannot_run_cause",
    "channel_named",
    "dead_within",
    "from_now",
    "held_in_order",
    "holds_tasks",
    "in_words",
    "limits_reached",
    "order_group_heads",
    "status",
    "task_function",
    "task_functions",
    "throughput",
    "waiting_reasons",
]
