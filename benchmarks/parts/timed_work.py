"""Reminders and cron schedules, against the hand-written update with one new row."""

import time
from datetime import timedelta
from functools import partial

from django.db import transaction
from django.utils import timezone

from benchmarks import by_hand, stamps, tables, yardsticks
from benchmarks.app.interfaces import Order
from benchmarks.catalogue import INTERFACES_SETTINGS
from benchmarks.parts.workers import team
from benchmarks.stage import expect, wait_for_starts, wait_until
from django_actors.models import Instance, Message, Schedule

#: The seconds until reminders come due. An idle worker has learned of them by then.
_NOTICE = 1


def _compare(stage, work, count, ours):
    yardstick = partial(yardsticks.hand_written_insert, stage)
    return by_hand.compare(stage, work, count, ours, yardstick)


def _finish(count, workers):
    """Return the `time.monotonic()` by which each actor has committed one turn."""
    wait_for_starts(range(count), workers)
    completed = Message.objects.filter(operation="expire", status="completed", attempts=1)
    wait_until(lambda: completed.count() == count, workers)
    ended = time.monotonic()
    states = Instance.objects.filter(actor_id__startswith="a").values_list("state", flat=True)
    expect("Each actor's turns", [state["count"] for state in states], [1] * count)
    return ended


def _forget_turns():
    Message.objects.all().delete()
    Instance.objects.all().delete()
    stamps.clear()


def _move_reminder(stage, reminders):
    tables.empty(tables.OURS)
    order, count = Order.ref("a0"), stage.sized(150, least=10)
    order.postpone([str(n) for n in range(reminders)])

    def move(n):
        return order.postpone([str(n % reminders)])

    work = f"a call that moves a reminder, of the actor's {reminders:,}"
    figure = _compare(stage, work, count, partial(by_hand.rate, move, count, yardsticks.WARM_UP))
    expect("Reminders", Message.objects.filter(status="scheduled").count(), reminders)
    return figure


def _run_reminders(workers, count, cron):
    _forget_turns()
    scheduled = Message.objects.filter(status="scheduled")
    Order.ref("pattern").postpone(["expiry"], cron)
    with transaction.atomic():
        # The call's own message is newer than its reminder, which is the row to copy.
        Message.objects.filter(status="completed").delete()
        # The clock starts at the due time, so that adding them to their mailboxes is timed too.
        began, due_at = time.monotonic() + _NOTICE, timezone.now() + timedelta(seconds=_NOTICE)
        scheduled.update(due_at=due_at, queued_at=due_at)
        columns = {"actor_id": tables.text("'a'", "n"), "arguments": tables.numbered()}
        tables.multiply(Message, "request_id", range(count), **columns)
        tables.analyze([Message._meta.db_table])
    seconds = _finish(count, workers) - began
    expect("Next occurrences", scheduled.count(), count if cron else 0)
    return count / seconds


def reminders(stage):
    figures = [_move_reminder(stage, stage.sized(size)) for size in (1, 1000)]
    with team(stage, 1, settings=INTERFACES_SETTINGS) as workers:
        for kind, cron in ("single", None), ("repeating", "@yearly"):
            for count in (stage.sized(size, least=10) for size in (100, 1000)):
                run = partial(_run_reminders, workers, count, cron)
                figures.append(_compare(stage, f"{count:,} {kind} reminders come due", count, run))
    return figures


def _run_schedules(start_worker, count):
    _forget_turns()
    Schedule.objects.update(next_run_at=timezone.now())
    with start_worker() as worker:
        ended = _finish(count, [worker]) + time.time() - time.monotonic()
    expect("Advanced", Schedule.objects.filter(next_run_at__gt=timezone.now()).count(), count)
    # The clock starts when the worker finds the schedules due, so that enqueuing is timed too.
    return count / (ended - Schedule.objects.earliest("last_run_at").last_run_at.timestamp())


def cron(stage):
    figures = []
    for count in (stage.sized(size, least=10) for size in (20, 500)):
        tables.empty([*tables.OURS, Schedule._meta.db_table])
        settings = INTERFACES_SETTINGS | {"BENCH_SCHEDULES": count}
        start_worker = partial(stage.command, "actors_worker", settings=settings)
        with start_worker() as worker:
            wait_until(lambda n=count: Schedule.objects.count() == n, [worker], pause=0.05)
        run = partial(_run_schedules, start_worker, count)
        figures.append(_compare(stage, f"{count:,} cron schedules come due", count, run))
    tables.empty([Schedule._meta.db_table])
    return figures
