"""What a worker's several processes cost: a task's wait, memory, connections and pace."""

import random
import time
from statistics import median

import psutil

from benchmarks import processes, stamps, tables
from benchmarks.app import tasks
from benchmarks.catalogue import OUR_TASKS_SETTINGS
from benchmarks.figures import Figure
from benchmarks.parts.rows import idle_gap
from benchmarks.parts.tasks import our_backend
from benchmarks.parts.workers import SETTLE_SECONDS, drain_rate, team
from benchmarks.stage import wait_for_starts, wait_until
from django_actors.models import Worker

#: The connections of an idle default worker of release 0.2.
CONNECTIONS_BEFORE = {"postgres": 4, "mariadb": 3}


def _wait_of_task(n, workers):
    """Enqueue a task, and return the milliseconds until its first line."""
    began = time.monotonic()
    tasks.mark.enqueue(n)
    wait_for_starts([n], workers)
    return 1000 * (stamps.started(n) - began)


def _import_time(stage):
    """Return the milliseconds that a new interpreter takes to reach a task, with no worker."""
    stamps.clear()
    code = f"from {tasks.__name__} import mark; mark.call(0); import signal; signal.pause()"
    began = time.monotonic()
    with stage.python(code, settings=OUR_TASKS_SETTINGS) as child:
        wait_for_starts([0], [child])
    return 1000 * (stamps.started(0) - began)


def first_task(stage):
    """Measure the wait of the task that has to start a child process, and of those after it."""
    is_notified = stage.name == "postgres"
    later = stage.sized(20 if is_notified else 5, least=3)
    first, imports, beyond, following = figures = [
        Figure("the first task on an idle queue: enqueue to start", "ms"),
        Figure("the project's import time", "ms"),
        Figure("the first task, less the import time", "ms", at_most=1000),
        Figure(
            "the next tasks: enqueue to start",
            "ms",
            items=later,
            at_most=15 if is_notified else None,
        ),
    ]
    for _ in range(stage.repeats):
        imports.values.append(_import_time(stage))
        with team(stage, 1, settings=OUR_TASKS_SETTINGS) as workers, our_backend():
            time.sleep(SETTLE_SECONDS)
            waits = []
            for n in range(1 + later):
                time.sleep(random.uniform(*idle_gap(stage)))
                waits.append(_wait_of_task(n, workers))
        first.values.append(waits[0])
        beyond.values.append(waits[0] - imports.values[-1])
        following.values.append(median(waits[1:]))
    return figures


def footprint(stage):
    """Measure an idle default worker: when new, and while a task's child process is still kept."""
    readings = [
        ("processes", "", lambda worker: len(processes.tree(worker))),
        ("memory (RSS)", "MB", lambda worker: processes.resident_bytes(worker) / 1e6),
        ("memory (PSS)", "MB", lambda worker: processes.proportional_bytes(worker) / 1e6),
        ("connections", "", processes.open_connections),
    ]
    limits = {"connections": CONNECTIONS_BEFORE[stage.name]}
    new, used = (
        [
            (Figure(f"{state}: {name}", unit, at_most=limits.get(name)), read)
            for name, unit, read in readings
            if psutil.LINUX or "PSS" not in name
        ]
        for state in ("an idle worker", "an idle worker, after one task")
    )

    def record(figures, worker):
        time.sleep(SETTLE_SECONDS)
        for figure, read in figures:
            figure.values.append(read(worker))

    for _ in range(stage.repeats):
        with team(stage, 1, settings=OUR_TASKS_SETTINGS) as workers, our_backend():
            record(new, workers[0])
            _wait_of_task(0, workers)
            record(used, workers[0])
    return [figure for figure, _ in new + used]


def two_processes(stage):
    """Compare a drain by one worker that has two processes with a drain by two workers."""
    messages = 5 * stage.sized(2000, least=20)
    figure = Figure("drain with `--processes 2`, against two workers", "x", items=messages)
    for _ in range(stage.repeats):
        tables.empty(tables.OURS)
        with stage.command("actors_worker", "--processes", 2) as worker:
            wait_until(lambda: Worker.objects.count() == 2, [worker], pause=0.05)
            together = drain_rate(stage, [worker], messages)
        with team(stage, 2) as workers:
            figure.add_ratio(together, drain_rate(stage, workers, messages))
    return [figure]
