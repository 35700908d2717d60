"""The rows of the main table. Every contender goes through the same functions."""

import random
import time
from contextlib import nullcontext
from functools import partial
from statistics import median
from uuid import uuid4

from benchmarks import stamps, tables, yardsticks
from benchmarks.app.models import Account
from benchmarks.catalogue import DISTANT
from benchmarks.figures import OURS, Figure
from benchmarks.stage import expect, wait_for_starts, wait_until
from benchmarks.yardsticks import ROWS, Bracket, Timed
from django_actors.models import Delivery

MESSAGES_EACH = 5


def _keys(numbers):
    return [str(uuid4()) for _ in range(numbers.total)]


def call(contender, count, *, keyed=False, **options):
    # Every actor has its state before the clock starts, as the yardstick's rows do.
    numbers = Timed(count, warm_up=ROWS if contender.name == OURS else yardsticks.WARM_UP)
    contender.call_each(numbers, _keys(numbers) if keyed else None, **options)
    return numbers.rate


def order(contender, count):
    tables.empty([Account._meta.db_table])
    rate = call(contender, count, keyed=True, operation="order")
    expect(
        "Rows and deliveries", {Account.objects.count(), Delivery.objects.count()}, {count + ROWS}
    )
    return rate


def enqueue(contender, count, *, keyed=False):
    numbers = Timed(count)
    contender.enqueue_each(numbers, _keys(numbers) if keyed else None)
    expect("Stored", contender.waiting(), numbers.total)
    return numbers.rate


def finish(contender, count, actors, workers):
    """Items a second, from the first one's start until the database holds all as finished."""
    wait_for_starts(range(count), workers)
    wait_until(lambda: not contender.unfinished(), workers)
    ended = time.monotonic()
    starts = [stamps.started(n) for n in range(count)]
    contender.check(count, actors)
    if actors:
        early = [n for n in range(actors, count) if starts[n] < starts[n - actors]]
        expect(f"{contender.name}'s items that started out of order", early, [])
    return count / (ended - min(starts))


def drain(contender, count, actors):
    contender.fill(count, actors)
    tables.analyze(contender.tables)
    with contender.worker(actors) as worker:
        return finish(contender, count, actors, [worker])


def idle_gap(stage):
    """Return the range of the seconds between two items that are each to find the worker idle."""
    # Without notifications, a worker is idle only once it has slowed to its longest poll.
    return (0.05, 0.1) if stage.name == "postgres" else (0.6, 1.1)


def latency(contender, count):
    gap = idle_gap(contender.stage)
    warm_up, waits = 2, []

    def numbers():
        for n in range(warm_up + count):
            time.sleep(random.uniform(*gap))
            began = time.monotonic()
            yield n
            wait_for_starts([n], [worker])
            waits.append(stamps.started(n) - began)

    with contender.worker(None) as worker:
        contender.enqueue_each(numbers())
        wait_until(lambda: not contender.unfinished(), [worker])
    contender.check(warm_up + count, ROWS)
    return 1000 * median(waits[warm_up:])


_YARDSTICKS = {
    "H": yardsticks.hand_written_update,
    "W": yardsticks.hand_written_order,
    "C": yardsticks.create,
}
#: name: what it is, its unit, our least ratio, and how to measure it.
_ROWS = {
    "keyed-call": ("a call with a key", "H", 0.8, partial(call, keyed=True)),
    "keyed-order": ("the same, with an ORM write and a delivery", "W", 0.8, order),
    "keyed-enqueue": ("an enqueue with a key", "C", 0.75, partial(enqueue, keyed=True)),
    "distant-call": ("a call with a key, 1 ms away", "H", None, partial(call, keyed=True)),
    "distant-enqueue": (
        "an enqueue with a key, 1 ms away",
        "C",
        None,
        partial(enqueue, keyed=True),
    ),
    "call": ("a call with no key", "H", 1.1, call),
    "enqueue": ("an enqueue with no key", "C", 0.95, enqueue),
    "many": (
        "drain, 5 messages for each actor",
        "H",
        4.8,
        lambda contender, count: drain(contender, count, count // MESSAGES_EACH),
    ),
    "spread": ("drain, 1 message for each actor", "H", 1.0, lambda c, n: drain(c, n, n)),
    "one": ("drain, all on one actor", "H", 11.6, lambda c, n: drain(c, n, 1)),
    "deliveries": ("send no-op deliveries", "H", None, lambda c, n: drain(c, n, None)),
    "latency": ("enqueue to start, idle worker", "ms", None, latency),
}


def measure(row, stage, contenders):
    with stage.at_a_distance() if row in DISTANT else nullcontext():
        figures = _measure(row, stage, contenders)
    by_name = {figure.contender: figure for figure in figures}
    if row == "latency" and {OURS, "Procrastinate"} <= by_name.keys():
        by_name[OURS].at_most = by_name["Procrastinate"].value
    pgqueuer = [figure.value for figure in figures if figure.contender.startswith("PgQueuer")]
    if row == "deliveries" and OURS in by_name and pgqueuer:
        by_name[OURS].at_least = 0.8 * max(pgqueuer)
    return figures


def _measure(row, stage, contenders):
    work, unit, least, function = _ROWS[row]
    figures = {
        contender: Figure(
            work,
            unit,
            contender.name,
            stage.sized(contender.items[row], least=MESSAGES_EACH),
            at_least=least if contender.name == OURS else None,
        )
        for contender in contenders
        if row in contender.items
    }
    yardstick = _YARDSTICKS.get(unit)
    bracket = yardstick and Bracket(stage, yardstick)
    for _ in range(stage.repeats):
        for contender, figure in figures.items():
            contender.empty()
            value = function(contender, figure.items)
            # Or the server would vacuum these rows during the next measurement.
            contender.empty()
            if bracket:
                figure.add_ratio(value, bracket.close())
            else:
                figure.values.append(value)
    return list(figures.values())
