"""Whether batching shows: what other actors and callers feel beside a busy or troubled one."""

import random
import time
from statistics import median

from benchmarks import stamps, tables
from benchmarks.app.actors import Bother, Counter
from benchmarks.contenders.ours import Actors, check_progress, counters
from benchmarks.figures import Figure
from benchmarks.parts.rows import MESSAGES_EACH, finish
from benchmarks.stage import expect, wait_for_starts, wait_until
from django_actors.models import Message

PROBES = 20
BRIEF_MS = 250
NOT_DELAYED = 1.3


def _waits(work):
    return Figure(f"{work}, median", "ms"), Figure(f"{work}, longest", "ms", at_most=BRIEF_MS)


def _record(figures, seconds):
    for figure, summary in zip(figures, (median, max), strict=True):
        figure.values.append(1000 * summary(seconds))


def flood(stage):
    count = stage.sized(100_000, least=30_000)
    figures = _waits("enqueue to start beside a flooded actor")
    late = Figure("of those, started only after the flood", "messages", at_most=0)
    probes = range(count, count + PROBES)
    for _ in range(stage.repeats):
        tables.refill(count, 1)
        with stage.command("actors_worker") as worker:
            wait_for_starts([0], [worker])
            sent = {}
            for n in probes:
                sent[n] = time.monotonic()
                # Workers go round in the order of addresses, so try both sides of the flood's.
                Counter.ref(f"{'Az'[n % 2]}{n}").add.enqueue(n)
                time.sleep(0.025)
            wait_for_starts(probes, [worker])
            others = Message.objects.filter(actor_id__in=[f"{'Az'[n % 2]}{n}" for n in probes])
            done = others.filter(actor_type="Counter", status="completed")
            wait_until(lambda done=done: done.count() == PROBES, [worker], pause=0.02)
        check_progress()
        _record(figures, [stamps.started(n) - sent[n] for n in probes])
        flood_ended = stamps.started(count - 1) or float("inf")
        late.values.append(sum(stamps.started(n) > flood_ended for n in probes))
    return [*figures, late]


def call_behind_worker(stage):
    """Half of the calls go to the actor that the worker has only just started on."""
    actors = stage.sized(4000, least=2000)
    count = actors * MESSAGES_EACH
    figures = _waits("a call to an actor that a worker is draining")
    for _ in range(stage.repeats):
        tables.refill(count, actors)
        seconds = []
        with stage.command("actors_worker") as worker:
            wait_for_starts([0], [worker])
            for n in range(2 * PROBES):
                time.sleep(0.01)
                actor = (
                    max(range(actors), key=stamps.started) if n % 2 else random.randrange(actors)
                )
                began = time.monotonic()
                Counter.ref(f"a{actor}").touch()
                seconds.append(time.monotonic() - began)
                last = actor + count - actors
                expect("Earlier mail ran before the call", stamps.started(last) > 0, True)
            expect("Still draining after the last call", Actors(stage).unfinished(), True)
        check_progress()
        expect("Calls", sum(state["calls"] for state in counters().values()), 2 * PROBES)
        _record(figures, seconds)
    return list(figures)


def bothered(stage):
    ours = Actors(stage)
    actors = stage.sized(500, least=20)
    count = actors * MESSAGES_EACH

    def seconds(operation):
        tables.refill(count, actors)
        if operation:
            getattr(Bother.ref("b"), operation).enqueue(count)
        with ours.worker() as worker:
            took = count / finish(ours, count, actors, [worker])
        if not operation:
            return took
        starts, trouble = [stamps.started(n) for n in range(count)], stamps.started(count)
        expect("The troubled turn started before the others ended", 0 < trouble < max(starts), True)
        # A turn that holds up even the first of the others has delayed them too.
        return took + max(0, min(starts) - trouble)

    figures = {
        operation: Figure(f"time to drain beside {what}", "x", items=count, at_most=NOT_DELAYED)
        for operation, what in [("stall", "a 10 s turn"), ("fail", "a failing turn")]
    }
    for _ in range(stage.repeats):
        stalled, undisturbed, failing = seconds("stall"), seconds(None), seconds("fail")
        figures["stall"].values.append(stalled / undisturbed)
        figures["fail"].values.append(failing / undisturbed)
    return list(figures.values())
