"""How fast `bulk()` enqueues, and in how much memory."""

import time

import psutil

from benchmarks import stamps, tables, yardsticks
from benchmarks.app.actors import Counter
from benchmarks.figures import Figure
from benchmarks.stage import WrongResult, expect
from django_actors import bulk, outbox
from django_actors.models import Delivery, Message

FLAT = 1.1


def _message(n):
    Counter.ref(f"a{n}").add.enqueue(n)


def _delivery(n):
    outbox.enqueue("nothing", payload={"n": n})


def rate(stage):
    count = stage.sized(10_000, least=1000)
    kinds = {Message: ("messages", _message), Delivery: ("deliveries", _delivery)}
    figures = {
        model: Figure(f"enqueue {name} in `bulk()`", "C", items=count, at_least=4)
        for model, (name, _) in kinds.items()
    }
    bracket = yardsticks.Bracket(stage, yardsticks.create)
    for _ in range(stage.repeats):
        for model, (_, enqueue) in kinds.items():
            tables.empty(tables.OURS)
            began = time.monotonic()
            with bulk():
                for n in range(count):
                    enqueue(n)
            took = time.monotonic() - began
            expect("Stored", model.objects.count(), count)
            figures[model].add_ratio(count / took, bracket.close())
    return list(figures.values())


def enqueue_many(few, many):
    """Runs in a process of its own. It stamps 0 after the first few, and 1 after its commit."""
    with bulk():
        for n in range(many):
            (_message, _delivery)[n % 2](n)
            if n + 1 == few:
                stamps.mark(0)
    stamps.mark(1)
    time.sleep(60)


def memory(stage):
    """Measured once, whatever the repeats: it is the slowest part, and memory does not drift."""
    many = stage.sized(1_000_000, least=20_000)
    few, peak, peaks = many // 10, 0, []
    tables.empty(tables.OURS)
    with stage.python(f"import {__name__} as part; part.enqueue_many({few}, {many})") as child:
        for stamp in 0, 1:
            while not stamps.started(stamp):
                if not child.running:
                    raise WrongResult(f"The enqueues failed.\n{child.report()[-2000:]}")
                peak = max(peak, psutil.Process(child.pid).memory_info().rss / 1e6)
                time.sleep(0.02)
            peaks.append(peak)
    expect("Stored", Message.objects.count() + Delivery.objects.count(), many)
    tables.empty(tables.OURS)
    work = "peak memory of one `bulk()`"
    return [
        Figure(f"{work}, after a tenth", "MB", items=few, values=peaks[:1]),
        Figure(f"{work}, at its end", "MB", items=many, values=peaks[1:], at_most=peaks[0] * FLAT),
    ]
