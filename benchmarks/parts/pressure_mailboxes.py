"""An actor whose state grows with every message, and very many messages that come due at once."""

import time
from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from benchmarks import stamps, tables
from benchmarks.app.actors import Bother, Counter
from benchmarks.app.collector.actors import Collector
from benchmarks.catalogue import SETTINGS
from benchmarks.contenders.ours import check_progress
from benchmarks.figures import Figure
from benchmarks.stage import expect, wait_for_starts, wait_until
from django_actors.models import Message, Worker

#: The seconds over which a pace is measured.
WINDOW = 3
_WITH_COLLECTOR = SETTINGS | {
    "INSTALLED_APPS": [*SETTINGS["INSTALLED_APPS"], "benchmarks.app.collector"]
}
_NUMBERED = ("""'{"n":'""", "n", "'}'")


def large_state(stage):
    """Times the last 500 of the reports, when the state is at its largest."""
    kept, count = stage.sized(20_000, least=1000), 500
    pace = Figure(f"turns that each add to a state of {kept:,} reports", "a second", items=count)
    gain = Figure("the same, against calls that each convert the whole state", "x", at_least=5)
    collector = Collector.ref("c")
    for _ in range(stage.repeats):
        tables.empty(tables.OURS)
        collector.fill(kept - count)
        began = time.monotonic()
        for n in range(5):
            collector.keep(stamps.CAPACITY + n)
        call_seconds = (time.monotonic() - began) / 5
        collector.keep.enqueue(0)
        tables.multiply(Message, "request_id", range(count), arguments=tables.text(*_NUMBERED))
        with stage.command("actors_worker", settings=_WITH_COLLECTOR) as worker:
            pending = Message.objects.filter(status="pending")
            wait_for_starts([count - 1], [worker])
            wait_until(lambda pending=pending: not pending.exists(), [worker])
            rate = count / (time.monotonic() - stamps.started(0))
        numbers = [report.number for report in collector.snapshot().reports[-count:]]
        expect("The reports in the state", numbers, list(range(count)))
        pace.values.append(rate)
        gain.values.append(rate * call_seconds)
    return [pace, gain]


@transaction.atomic
def _fill(handle, numbers, **options):
    """One message for each number, each to an actor of its own."""
    handle.using(**options).enqueue(0)
    columns = {"actor_id": tables.text("'a'", "n"), "arguments": tables.text(*_NUMBERED)}
    tables.multiply(Message, "request_id", numbers, **columns)


def _paces(stage, flood, others, *, is_scheduled):
    """Return the turns a second of both types, and how soon an urgent message started."""
    tables.empty(tables.OURS)
    later = {"run_after": timezone.now() + timedelta(seconds=1)} if is_scheduled else {}
    _fill(Bother.ref("pattern").note, range(others))
    _fill(Counter.ref("pattern").add, range(stamps.CAPACITY, stamps.CAPACITY + flood), **later)
    tables.analyze(tables.OURS)
    with stage.command("actors_worker") as worker:
        wait_until(Worker.objects.exists, [worker], pause=0.05)
        time.sleep(1)
        finished = Message.objects.filter(status="completed")
        began = timezone.now()
        time.sleep(WINDOW)
        window = finished.filter(finished_at__range=(began, began + timedelta(seconds=WINDOW)))
        soon = timedelta(seconds=0.1)
        due_at = time.monotonic() + soon.total_seconds()
        urgent = Counter.ref("urgent").add.using(run_after=soon, priority=10)
        urgent.enqueue(others)
        wait_for_starts([others], [worker])
        late = stamps.started(others) - due_at
    check_progress()
    counts = [window.filter(actor_type=kind.actor_type).count() for kind in (Counter, Bother)]
    return *(count / WINDOW for count in counts), late


def due_at_once(stage):
    """Each is compared with the same work when the messages are in their mailboxes already."""
    count, others = stage.sized(1_000_000, least=100_000), 100_000
    pace = Figure("pace of messages that came due at once", "x", items=count, at_least=0.7)
    other = Figure("pace of another type beside them", "x", at_least=0.7)
    urgent = Figure("an urgent message that comes due after them is late by", "ms", at_most=1000)
    for _ in range(stage.repeats):
        usual = _paces(stage, others, others, is_scheduled=False)
        due = _paces(stage, count, others, is_scheduled=True)
        pace.add_ratio(due[0], usual[0])
        other.add_ratio(due[1], usual[1])
        urgent.values.append(1000 * due[2])
    return [pace, other, urgent]
