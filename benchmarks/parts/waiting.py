"""Who waits, and for how long, when an actor or a worker has more than it can do."""

import math
import time
from dataclasses import dataclass
from functools import partial

from django.db import Error, connection, transaction

from benchmarks import stamps, tables, yardsticks
from benchmarks.app.actors import Alarm, Bother, Counter
from benchmarks.app.models import Account
from benchmarks.contenders.ours import check_progress
from benchmarks.figures import Figure
from benchmarks.parts.fairness import BRIEF_MS
from benchmarks.parts.rows import MESSAGES_EACH
from benchmarks.stage import PATIENCE, expect, wait_for_starts, wait_until
from django_actors.exceptions import ActorBusy, ActorError
from django_actors.models import Message, Worker
from tests.harness.concurrency import race

COMPLETED = Message.objects.filter(status="completed")


@dataclass
class Calls:
    results: list[int]
    errors: list[Exception]
    #: Of every call, whether it returned or raised.
    waits: list[float]
    seconds: float = 0

    @property
    def rate(self):
        return len(self.results) / self.seconds

    @property
    def p99(self):
        return sorted(self.waits)[math.ceil(0.99 * len(self.waits)) - 1]

    def check(self, stored):
        """Each call gives the count that it stored. One that raised may yet have counted."""
        expect("Calls with a count of their own", len(set(self.results)), len(self.results))
        expect("The stored count fits", 0 <= stored - len(self.results) <= len(self.errors), True)


def _keep_calling(callers, call, seconds, done=bool):
    """From a thread and a connection each. A call that has begun is waited for."""
    calls, starts = Calls([], [], []), []

    def caller():
        connection.ensure_connection()
        starts.append(time.monotonic())
        while not done() and (began := time.monotonic()) < starts[0] + seconds:
            try:
                calls.results.append(call())
            except (ActorError, Error) as error:
                calls.errors.append(error)
            calls.waits.append(time.monotonic() - began)

    expect(
        "What the callers ended with", race(*[caller] * callers, timeout=PATIENCE), [None] * callers
    )
    calls.seconds = time.monotonic() - starts[0]
    return calls


def hot_actor(stage):
    callers, ms, seconds = 16, 20, stage.sized(3)

    @transaction.atomic
    def update():
        account = Account.objects.select_for_update().get(pk=-1)
        time.sleep(ms / 1000)
        account.state["count"] += 1
        account.save()
        return account.state["count"]

    def by_hand():
        yardsticks.open_accounts()
        calls = _keep_calling(callers, update, seconds)
        expect("The row lock's errors", calls.errors, [])
        calls.check(Account.objects.get(pk=-1).state["count"])
        return calls

    def by_actor(wrap):
        tables.empty(tables.OURS)
        hot = Counter.ref("hot")
        # The actor exists before the clock starts, as the row does.
        hot.add(0)
        calls = _keep_calling(callers, wrap(lambda: hot.touch_slowly(ms)), seconds)
        calls.check(hot.snapshot().calls)
        return calls

    outside, inside = (
        [
            Figure(f"a hot actor{where}: rate against a row lock", "x", at_least=0.85),
            Figure(f"a hot actor{where}: p99 against a row lock", "x", at_most=1.5),
            Figure(f"a hot actor{where}: p99", "ms"),
            Figure(f"a hot actor{where}: errors", "", at_most=0),
        ]
        for where in ("", ", in `atomic()`")
    )
    for _ in range(stage.repeats):
        plain, lock, atomic = by_actor(partial), by_hand(), by_actor(transaction.atomic)
        for (rate, ratio, p99, errors), calls in (outside, plain), (inside, atomic):
            rate.add_ratio(calls.rate, lock.rate)
            ratio.values.append(calls.p99 / lock.p99)
            p99.values.append(1000 * calls.p99)
            errors.values.append(len(calls.errors))
    return [*outside, *inside]


def drain_beside_callers(stage):
    """At first the backlog is longer than a call's time-out, and towards its end it is shorter."""
    count, alone, ms = 190, 30, 50
    pace = Figure("a backlog beside callers: pace against its pace alone", "x", at_least=0.8)
    refused = Figure("a backlog beside callers: calls that raised `ActorBusy`", "")
    errors = Figure("a backlog beside callers: other errors", "", at_most=0)
    committed = COMPLETED.filter(operation="add_slowly").count

    def reaching(turns, worker):
        wait_until(lambda: committed() >= turns, [worker], pause=0.01)
        return time.monotonic()

    for repeat in range(stage.repeats):
        # A new actor each time, since this process remembers how long an actor's turns take.
        tables.refill(count, 1, prefix=f"r{repeat}-", ms=ms)
        busy = Counter.ref(f"r{repeat}-0")
        with stage.command("actors_worker") as worker:
            began, joined = reaching(1, worker), reaching(1 + alone, worker)
            call = transaction.atomic(partial(busy.touch_slowly, ms))
            calls, ended = race(
                partial(_keep_calling, 2, call, 60, done=lambda: committed() == count),
                partial(reaching, count, worker),
                timeout=PATIENCE,
            )
            for outcome in calls, ended:
                if isinstance(outcome, BaseException):
                    raise outcome
        check_progress()
        expect("The stored count", busy.snapshot().calls, len(calls.results))
        pace.add_ratio((count - 1 - alone) / (ended - joined), alone / (joined - began))
        refused.values.append(sum(isinstance(error, ActorBusy) for error in calls.errors))
        errors.values.append(len(calls.errors) - refused.values[-1])
    return [pace, refused, errors]


def overtake(stage):
    count = stage.sized(50_000, least=20_000)
    # In the order of ids, "z" comes after the whole backlog.
    kinds = {
        "another type": lambda n: Bother.ref(f"z{n}").note.enqueue(n),
        "a higher priority": lambda n: Counter.ref(f"z{n}").add.using(priority=10).enqueue(n),
    }
    figures = [
        Figure(f"{kind} behind {count:,}: longest wait", "ms", at_most=BRIEF_MS) for kind in kinds
    ]
    probes = COMPLETED.filter(actor_id__in=[f"z{count + n}" for n in range(10)])
    for _ in range(stage.repeats):
        tables.refill(count, count // MESSAGES_EACH)
        waits = []
        with stage.command("actors_worker") as worker:
            # By then the worker has reached its pace, and marks actors well ahead.
            wait_until(lambda: COMPLETED.count() > 1000, [worker], pause=0.05)
            for n, enqueue in enumerate([*kinds.values()] * 5, count):
                began = time.monotonic()
                enqueue(n)
                wait_for_starts([n], [worker])
                waits.append(stamps.started(n) - began)
                time.sleep(0.03)
            expect("Half of the backlog is left", COMPLETED.count() < count / 2, True)
            wait_until(lambda: probes.count() == 10, [worker], pause=0.02)
        check_progress()
        for index, figure in enumerate(figures):
            figure.values.append(1000 * max(waits[index :: len(kinds)]))
    return figures


def reminder(stage):
    ms, alarm = 300, Alarm.ref("busy")
    late = Figure("a reminder on a busy actor: latest", "ms", at_most=1000 + ms)
    errors = Figure("a reminder on a busy actor: callers' errors", "", at_most=0)
    rung = COMPLETED.filter(operation="ring").count
    for _ in range(stage.repeats):
        tables.empty(tables.OURS)
        with stage.command("actors_worker") as worker:
            wait_until(Worker.objects.exists, [worker], pause=0.05)
            alarm.start(0.5)
            calls = _keep_calling(4, partial(alarm.touch_slowly, ms), stage.sized(5, least=2))
            # One that the callers have kept out all this time must count too.
            before = rung()
            wait_until(lambda before=before: rung() > before, [worker], pause=0.02)
        state = alarm.snapshot()
        calls.check(state.calls)
        expect("The actor was kept busy", calls.rate * ms / 1000 > 0.8, True)
        late.values.append(1000 * max(state.seconds_late))
        errors.values.append(len(calls.errors))
    return [late, errors]
