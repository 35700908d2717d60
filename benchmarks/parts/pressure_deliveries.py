"""Deliveries under pressure: a flood that comes due, old statistics, and a held snapshot."""

import time
from contextlib import closing, contextmanager
from datetime import timedelta
from io import StringIO

from django.core.management import call_command
from django.db import connection
from django.utils import timezone

from benchmarks import stamps, tables
from benchmarks.contenders.ours import Actors
from benchmarks.figures import Figure
from benchmarks.parts.rows import finish
from benchmarks.stage import wait_for_starts, wait_until
from django_actors import bulk, outbox
from django_actors.models import Delivery, Worker

_TABLE = Delivery._meta.db_table


def due_flood(stage):
    """Measure how late other tenants' deliveries are, if they come due just after a flood."""
    count = stage.sized(200_000, least=5000)
    behind = f"behind {count:,} delayed deliveries of one fairness key"
    options = {count: {"fairness_key": "b", "priority": 1}, count + 1: {"fairness_key": "c"}}
    figures = {
        count: Figure(f"wait of another key's urgent delivery, {behind}", "ms", at_most=1000),
        count + 1: Figure("the same, with no priority", "ms", at_most=1000),
    }
    for _ in range(stage.repeats):
        tables.empty(tables.OURS)
        due = timezone.now() + timedelta(seconds=1)
        later = due + timedelta(milliseconds=1)
        for n, its_options in options.items():
            outbox.enqueue("nothing", payload={"n": n}, run_after=later, **its_options)
        tables.fill_deliveries(count, run_after=due, fairness_key="a")
        tables.analyze([_TABLE])
        wait_until(lambda later=later: timezone.now() > later, [])
        # The pause makes all of them come due for the running worker at a known moment.
        call_command("actors_pause", "nothing", stdout=StringIO())
        with stage.command("actors_worker") as worker:
            wait_until(Worker.objects.exists, [worker], pause=0.05)
            call_command("actors_resume", "nothing", stdout=StringIO())
            resumed = time.monotonic()
            wait_for_starts([0, *figures], [worker])
        for n, figure in figures.items():
            figure.values.append(1000 * (stamps.started(n) - resumed))
    return list(figures.values())


def _drain(stage, count):
    with stage.command("actors_worker") as worker:
        return finish(Actors(stage), count, None, [worker])


@contextmanager
def _keeping_statistics():
    """Keep the server from analyzing the table by itself."""
    off, on = {
        "postgresql": ("SET (autovacuum_enabled = off)", "RESET (autovacuum_enabled)"),
        "mysql": ("STATS_AUTO_RECALC = 0", "STATS_AUTO_RECALC = DEFAULT"),
    }[connection.vendor]
    tables.sql(f"ALTER TABLE {_TABLE} {off}")
    try:
        yield
    finally:
        tables.sql(f"ALTER TABLE {_TABLE} {on}")


def old_statistics(stage):
    """Compare a burst of order keys in a table that was analyzed before it, and after it."""
    if not stage.server:
        return []
    count = stage.sized(50_000, least=1000)
    work = "order keys in a table that was analyzed while nearly empty, against just now"
    figure = Figure(work, "x", items=count, at_least=0.8)

    def rate(*, is_analyzed):
        tables.empty(tables.OURS)
        for _ in range(3):
            outbox.cancel(outbox.enqueue("nothing").delivery_id)
        tables.analyze([_TABLE], vacuum=True)
        with bulk():
            for n in range(count):
                outbox.enqueue("nothing", payload={"n": n}, order_key=n)
        tables.analyze([_TABLE] if is_analyzed else [])
        return _drain(stage, count)

    with _keeping_statistics():
        for _ in range(stage.repeats):
            figure.add_ratio(rate(is_analyzed=False), rate(is_analyzed=True))
    return [figure]


def held_snapshot(stage):
    """Compare the pace with and without the old row versions that a long transaction keeps."""
    if stage.name != "postgres":
        return []
    count, sent = stage.sized(40_000, least=5000), stage.sized(1_000_000)
    work = f"deliveries beside a snapshot that was held while {sent:,} were sent, against none"
    figure = Figure(work, "x", items=count, at_least=0.5)

    def rate():
        tables.fill_deliveries(count)
        tables.analyze([_TABLE])
        return _drain(stage, count)

    for _ in range(stage.repeats):
        tables.empty(tables.OURS)
        usual = rate()
        tables.empty(tables.OURS)
        with closing(connection.copy()) as reader, reader.cursor() as cursor:
            cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            # Each delivery that is sent leaves a pending version and a version in flight.
            for status in "pending", "in_flight":
                outbox.enqueue("nothing")
                tables.multiply(Delivery, "delivery_id", range(sent), status=f"'{status}'")
                tables.sql(f"DELETE FROM {_TABLE}")
            figure.add_ratio(rate(), usual)
    return [figure]
