"""The rows of the main table. Every contender goes through the same functions."""

import random
import time
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from statistics import median
from uuid import uuid4

from django.db import connection

from benchmarks import stamps, tables, yardsticks
from benchmarks.app.models import Account
from benchmarks.catalogue import DATABASES, DISTANT, POOLED, WRAPPED
from benchmarks.figures import OURS, Figure
from benchmarks.stage import expect, wait_for_starts, wait_until
from benchmarks.yardsticks import ROWS, Bracket, Timed
from django_actors.models import Delivery

MESSAGES_EACH = 5
STEPS_EACH = 5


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


def _seconds_to_finish(contender, count, actors, workers):
    """From the first item's start until the database holds all as finished."""
    wait_for_starts(range(count), workers)
    wait_until(lambda: not contender.unfinished(), workers)
    ended = time.monotonic()
    starts = [stamps.started(n) for n in range(count)]
    if actors:
        early = [n for n in range(actors, count) if starts[n] < starts[n - actors]]
        expect(f"{contender.name}'s items that started out of order", early, [])
    return ended - min(starts)


def finish(contender, count, actors, workers):
    """Wait for the items, check the work, and return the items a second."""
    seconds = _seconds_to_finish(contender, count, actors, workers)
    contender.check(count, actors)
    return count / seconds


def drain(contender, count, actors, **options):
    contender.fill(count, actors, **options)
    tables.analyze(contender.tables)
    with contender.worker(actors) as worker:
        return finish(contender, count, actors, [worker])


def drain_with_writes(contender, count):
    tables.empty([Account._meta.db_table])
    rate = drain(contender, count, count, operation="insert")
    written = Account.objects.values_list("state", flat=True)
    expect("Written rows", sorted(state["n"] for state in written), list(range(count)))
    return rate


def _run_chains(contender, count, actors):
    """Return the steps a second. A step is a turn, its delivery, and that delivery's report."""
    contender.start_chains(count, actors)
    tables.analyze(contender.tables)
    with contender.worker(None) as worker:
        # The end of each chain is stamped too.
        seconds = _seconds_to_finish(contender, count + actors, actors, [worker])
    contender.check_chains(count, actors)
    return count / seconds


def chain(contender, count):
    return _run_chains(contender, count, count // STEPS_EACH)


def steps(contender, count):
    """Return the mean milliseconds of one actor's steps, once its worker has connected."""
    first, last = yardsticks.WARM_UP, yardsticks.WARM_UP + count
    _run_chains(contender, last, 1)
    return 1000 * (stamps.started(last) - stamps.started(first)) / count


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
    "O": yardsticks.hand_written_insert,
    "W": yardsticks.hand_written_order,
    "C": yardsticks.create,
}
_keyed_call, _keyed_enqueue = partial(call, keyed=True), partial(enqueue, keyed=True)
#: name: what it is, its unit, and how to measure it.
_ROWS = {
    "keyed-call": ("a call with a key", "H", _keyed_call),
    "keyed-order": ("the same, with an ORM write and a delivery", "W", order),
    "keyed-enqueue": ("an enqueue with a key", "C", _keyed_enqueue),
    "distant-call": ("a call with a key, 1 ms away", "H", _keyed_call),
    "distant-enqueue": ("an enqueue with a key, 1 ms away", "C", _keyed_enqueue),
    "pooled-call": ("a call with a key, behind PgBouncer", "H", _keyed_call),
    "pooled-enqueue": ("an enqueue with a key, behind PgBouncer", "C", _keyed_enqueue),
    "wrapped-call": ("a call with a key, with an execute wrapper", "H", _keyed_call),
    "wrapped-enqueue": ("an enqueue with a key, with an execute wrapper", "C", _keyed_enqueue),
    "call": ("a call with no key", "H", call),
    "enqueue": ("an enqueue with no key", "C", enqueue),
    "many": ("drain, 5 messages for each actor", "H", lambda c, n: drain(c, n, n // MESSAGES_EACH)),
    "spread": ("drain, 1 message for each actor", "H", lambda c, n: drain(c, n, n)),
    "spread-orm": ("the same, with an ORM write", "O", drain_with_writes),
    "one": ("drain, all on one actor", "H", lambda c, n: drain(c, n, 1)),
    "chain": ("turn, delivery, report: 5 steps for each actor", "H", chain),
    "steps": ("the same on one actor, each step", "ms", steps),
    "deliveries": ("send no-op deliveries", "H", lambda c, n: drain(c, n, None)),
    "latency": ("enqueue to start, idle worker", "ms", latency),
}

#: A target: the figure of PgQueuer's best set-up, in a run that has one.
_PGQUEUER = object()
#: name: our least ratio, or our longest time, on each database.
_TARGETS = {
    "keyed-call": {"postgres": 1.1, "mariadb": 0.95, "sqlite": 0.8},
    "keyed-order": dict.fromkeys(DATABASES, 0.8),
    "keyed-enqueue": {"postgres": 0.95, "mariadb": 0.7, "sqlite": 0.75},
    "call": dict.fromkeys(DATABASES, 1.1),
    "enqueue": dict.fromkeys(DATABASES, 0.95),
    "many": {"postgres": 9, "mariadb": 6, "sqlite": 4.8},
    "spread": {"postgres": 5, "mariadb": 3.5, "sqlite": 1},
    "spread-orm": {"postgres": 1.2, "mariadb": 1},
    "one": dict.fromkeys(DATABASES, 11.6),
    "chain": {"postgres": 2, "mariadb": 1.5},
    "steps": {"postgres": 5, "mariadb": 7},
    "deliveries": {"postgres": _PGQUEUER, "mariadb": 13},
    "latency": {"postgres": _PGQUEUER, "mariadb": 50, "sqlite": 20},
}
#: name: the same work on a plain connection. The target is a share of that row's ratio.
_PLAIN_ROWS = {
    "pooled-call": "keyed-call",
    "pooled-enqueue": "keyed-enqueue",
    "wrapped-call": "keyed-call",
    "wrapped-enqueue": "keyed-enqueue",
}
_SHARE_OF_PLAIN = 0.85


def measure(row, stage, contenders):
    with _connection_for(row, stage):
        figures = _measure(row, stage, contenders)
    if ours := next((figure for figure in figures if figure.contender == OURS), None):
        stage.measured[row] = ours
        ours.aim_at(_target(row, stage, figures))
    return figures


def _connection_for(row, stage):
    """Return a context manager that sets up the connection, for the row and for its yardstick."""
    if row in DISTANT:
        return stage.at_a_distance()
    if row in POOLED:
        return stage.behind_pgbouncer()
    if row in WRAPPED:
        return connection.execute_wrapper(lambda execute, *arguments: execute(*arguments))
    return nullcontext()


def _target(row, stage, figures):
    if plain := _PLAIN_ROWS.get(row):
        if plain not in stage.measured:
            measure(plain, stage, [stage.contenders["actors"]])
        return _SHARE_OF_PLAIN * stage.measured[plain].value
    target = _TARGETS.get(row, {}).get(stage.name)
    if target is _PGQUEUER:
        set_ups = [figure for figure in figures if figure.contender.startswith("PgQueuer")]
        return max(set_ups, key=attrgetter("merit")).value if set_ups else None
    return target


def _measure(row, stage, contenders):
    work, unit, function = _ROWS[row]
    figures = {
        contender: Figure(
            work,
            unit,
            contender.name,
            stage.sized(contender.items[row], least=MESSAGES_EACH),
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
