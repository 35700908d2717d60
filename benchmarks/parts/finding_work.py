"""What it costs to find work: among many types, in many workers, and past many dead rows."""

import random
import time
from contextlib import closing, contextmanager, nullcontext, suppress
from itertools import chain
from statistics import median

import psutil
from django.db import connection, transaction

from benchmarks import processes, stamps, tables
from benchmarks.app.actors import Counter
from benchmarks.app.large_project import TYPES
from benchmarks.catalogue import SETTINGS
from benchmarks.figures import Figure
from benchmarks.parts.rows import idle_gap
from benchmarks.parts.workers import SETTLE_SECONDS, team
from benchmarks.stage import expect, wait_for_starts, wait_until
from django_actors import outbox
from django_actors.models import Message, Schedule

_MESSAGES = Message._meta.db_table


def _settings(config):
    apps = ["django_actors", f"benchmarks.app.large_project.{config}"]
    return SETTINGS | {"INSTALLED_APPS": apps}


def _drain(stage, count, warm_up=0, **overrides):
    """Start a worker on `count` waiting messages, and return how many it runs in a second.

    The first `warm_up` messages that it runs are not timed.
    """
    tables.analyze([_MESSAGES])
    with stage.command("actors_worker", **overrides) as worker:
        wait_for_starts(range(count), [worker])
        starts = sorted(stamps.started(n) for n in range(count))[warm_up:]
        completed = Message.objects.filter(status="completed", attempts=1)
        wait_until(lambda: completed.count() == count, [worker], pause=0.05)
    return len(starts) / (starts[-1] - starts[0])


def many_types(stage):
    """Each operation first runs alone, until it has proved quick. That part is not timed."""
    count, warm_up = stage.sized(40_000, least=2 * TYPES), stage.sized(40 * TYPES)
    figure = Figure(f"{TYPES} busy actor types, against one", "x", items=count, at_least=0.8)

    def pace(types):
        tables.empty(tables.OURS)
        Counter.ref("pattern").add.enqueue(0)
        columns = {
            "actor_type": tables.text("'Counter'", f"n % {types}"),
            "actor_id": tables.text("'a'", "n"),
            "arguments": tables.text("""'{"n":'""", "n", "'}'"),
        }
        with transaction.atomic():
            tables.multiply(Message, "request_id", range(count), **columns)
        return _drain(stage, count, warm_up, settings=_settings("WithManyTypes"))

    for _ in range(stage.repeats):
        figure.add_ratio(pace(TYPES), pace(1))
    return [figure]


@contextmanager
def _held_snapshot(dead_rows):
    """Keep a snapshot open, behind which that many messages have come and gone."""
    with closing(connection.copy()) as reader, reader.cursor() as cursor:
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        tables.fill_messages(dead_rows, dead_rows)
        tables.sql(f"DELETE FROM {_MESSAGES}")
        yield


def held_snapshot(stage):
    """The dead rows are what 150 s at 3,000 messages a second leave."""
    if stage.name != "postgres":
        return []
    count, dead_rows = stage.sized(20_000, least=100), stage.sized(450_000)
    figure = Figure("messages behind a held snapshot, against none", "x", items=count, at_least=0.5)

    def pace(*, is_held):
        tables.empty(tables.OURS)
        with _held_snapshot(dead_rows) if is_held else nullcontext():
            tables.fill_messages(count, count)
            return _drain(stage, count)

    for _ in range(stage.repeats):
        figure.add_ratio(pace(is_held=True), pace(is_held=False))
    return [figure]


def _enqueue_message(n):
    Counter.ref(f"a{n}").add.enqueue(n)


def _enqueue_delivery(n):
    outbox.enqueue("nothing", payload={"n": n})


def _waits(workers, enqueues, gap):
    """Make the enqueues at random, and return the milliseconds until each started.

    `gap` is the least and the most seconds between two of them.
    """
    began = []
    for n, enqueue in enumerate(enqueues):
        began.append(time.monotonic())
        enqueue(n)
        time.sleep(max(0, began[-1] + random.uniform(*gap) - time.monotonic()))
    wait_for_starts(range(len(enqueues)), workers)
    return [1000 * (stamps.started(n) - moment) for n, moment in enumerate(began)]


def first_send(stage):
    """The main table's row "latency", for a delivery."""
    count = stage.sized(30, least=3)
    most = {"mariadb": 50, "sqlite": 20}.get(stage.name)
    figure = Figure("a delivery's enqueue to start, idle worker", "ms", items=count, at_most=most)
    for _ in range(stage.repeats):
        with team(stage, 1) as workers:
            waits = _waits(workers, [_enqueue_delivery] * count, idle_gap(stage))
        figure.values.append(median(waits))
    return [figure]


@contextmanager
def _counting_cores(stage, workers, figure):
    """Add to the figure how many cores the workers and the database server use during the block."""
    roots = [*workers, stage.server] if stage.server else workers

    def cpu_seconds():
        total = 0
        for process in chain.from_iterable(map(processes.tree, roots)):
            with suppress(psutil.NoSuchProcess):
                # The third and fourth are the times of the children that have ended.
                total += sum(process.cpu_times()[:4])
        return total

    began, used = time.monotonic(), cpu_seconds()
    yield
    figure.values.append((cpu_seconds() - used) / (time.monotonic() - began))


def fleet(stage):
    """Many workers of a large project, which all hear of each enqueue."""
    size, pairs = stage.sized(16, least=2) if stage.server else 1, stage.sized(50, least=10)
    enqueues, gap = [_enqueue_message, _enqueue_delivery], (0.05, 0.15)
    name = f"{size} workers of a large project"
    idle = Figure(f"{name}: CPU when idle", "cores")
    busy = Figure(f"{name}: CPU at ten enqueues a second", "cores")
    longest = Figure(f"{name}: longest wait", "ms", at_most=250)
    for _ in range(stage.repeats):
        with team(stage, size, settings=_settings("WithManyOfAll")) as workers:
            wait_until(Schedule.objects.exists, workers, pause=0.1)
            time.sleep(2 * SETTLE_SECONDS)
            with _counting_cores(stage, workers, idle):
                time.sleep(pairs / 10)
            # The first work of each kind starts threads, and opens their connections.
            _waits(workers, enqueues * 5, gap)
            stamps.clear()
            with _counting_cores(stage, workers, busy):
                waits = _waits(workers, enqueues * pairs, gap)
            expect("Workers that ended", [w for w in workers if not w.running], [])
        longest.values.append(max(waits))
    tables.empty([Schedule._meta.db_table])
    return [idle, busy, longest]
