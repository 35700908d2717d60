"""A worker's costs, and what more of them bring."""

import re
import time
from contextlib import ExitStack, contextmanager

from django.db import transaction

from benchmarks import processes, tables
from benchmarks.app.actors import Counter
from benchmarks.catalogue import app_settings
from benchmarks.contenders.ours import Actors, check_progress
from benchmarks.figures import Figure
from benchmarks.parts.rows import MESSAGES_EACH, finish
from benchmarks.stage import expect, wait_for_starts, wait_until
from benchmarks.yardsticks import Bracket
from django_actors.models import Instance, Message, Worker

#: Seconds until a worker is idle. It polls faster for a moment after it starts, and after work.
SETTLE_SECONDS = 1.5
#: The most queries a second. SQLite has no target, since its polls reach no server.
_IDLE_QUERIES = {"postgres": 5, "mariadb": 25}
_LOGGED = re.compile(r"LOG:  (statement|execute)")


@contextmanager
def team(stage, size=None, **overrides):
    """Workers on empty tables, by default the stage's number of them.

    All are up before there is work, or the slowest start would be timed.
    """
    size = size or stage.workers
    tables.empty(tables.OURS)
    with ExitStack() as stack:
        workers = [
            stack.enter_context(stage.command("actors_worker", **overrides)) for _ in range(size)
        ]
        wait_until(lambda: Worker.objects.count() == size, workers, pause=0.05)
        yield workers


class _Turns(Actors):
    def unfinished(self):
        """A drain of turns does not wait for the tasks that run beside it."""
        return Message.objects.filter(status="pending").exists()


def drain_rate(stage, workers, count):
    """Give running workers `count` messages, five for each actor, and return the turns a second."""
    ours, actors = _Turns(stage), count // MESSAGES_EACH
    with transaction.atomic():
        ours.fill(count, actors)
        tables.analyze([Message._meta.db_table])
    return finish(ours, count, actors, workers)


def several(stage):
    count = stage.sized(2000, least=20) * MESSAGES_EACH
    figures = {
        n: Figure(f"drain, 5 messages for each actor, {n} worker{'s' * (n > 1)}", "H", items=count)
        for n in (1, 2, 4)
    }
    bracket = Bracket(stage)
    for _ in range(stage.repeats):
        for n, figure in figures.items():
            with team(stage, n) as workers:
                rate = drain_rate(stage, workers, count)
            figure.add_ratio(rate, bracket.close())
    return list(figures.values())


def _peak_memory(worker, has_begun, samples):
    """From its start until `samples` readings after its work has begun."""
    sizes = []

    def read():
        sizes.append(processes.resident_bytes(worker))
        return len(sizes)

    wait_until(lambda: read() and has_begun(), [worker], pause=0.02)
    enough = len(sizes) + samples
    wait_until(lambda: read() >= enough, [worker], pause=0.02)
    return max(sizes)


def memory(stage):
    count = stage.sized(1_000_000, least=50_000)
    figure = Figure("a worker's peak memory, messages waiting", "MB", items=count, at_most=150)
    tables.refill(count, count // MESSAGES_EACH)
    completed = Message.objects.filter(status="completed")
    for _ in range(stage.repeats):
        # The last worker was killed, and this one would spend its time on the suspects.
        Instance.objects.exclude(started_by=None).update(
            started_by=None, started_at=None, started_turns=None
        )
        before = completed.count()
        with stage.command("actors_worker") as worker:
            peak = _peak_memory(
                worker, lambda n=before: completed.count() > n, stage.sized(250, least=25)
            )
        figure.values.append(peak / 1e6)
    check_progress()
    return [figure]


def idle(stage):
    """Counts what the database receives, from every connection of the worker."""
    tables.empty(tables.OURS)
    figure = Figure("an idle worker's queries", "a second", at_most=_IDLE_QUERIES.get(stage.name))
    if stage.name == "sqlite":
        running = stage.command("actors_worker", settings=app_settings("WithTracing"))
    else:
        running = stage.command("actors_worker", env={"PGOPTIONS": "-c log_statement=all"})

    def received():
        if stage.name == "mariadb":
            return int(tables.sql("SHOW GLOBAL STATUS LIKE 'Questions'")[0][1])
        return len(_LOGGED.findall(stage.server.log.read_text() if stage.server else worker.output))

    with running as worker:
        wait_until(Worker.objects.exists, [worker], pause=0.05)
        time.sleep(SETTLE_SECONDS)
        seconds = stage.sized(5, least=2)
        for _ in range(stage.repeats):
            before = received()
            time.sleep(seconds)
            # MariaDB counts our own question too.
            queries = received() - before - (stage.name == "mariadb")
            expect("Some queries were seen", queries > 0, True)
            figure.values.append(queries / seconds)
        Counter.ref("a0").add.enqueue(0)
        wait_for_starts([0], [worker])
    return [figure]
