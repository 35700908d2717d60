"""The same task under our backend and under django-tasks-db, with as many workers for each."""

from contextlib import ExitStack

import psutil
from django.apps import apps
from django.test import override_settings

from benchmarks import tables
from benchmarks.app.tasks import mark
from benchmarks.catalogue import OUR_TASKS_SETTINGS
from benchmarks.contenders.ours import Actors
from benchmarks.figures import Figure
from benchmarks.parts.rows import finish
from benchmarks.parts.workers import team
from benchmarks.stage import wait_until
from django_actors import bulk

WORK = "run no-op tasks"


def _ours(stage, count):
    with team(stage, settings=OUR_TASKS_SETTINGS) as workers:
        with override_settings(TASKS=OUR_TASKS_SETTINGS["TASKS"]), bulk():
            for n in range(count):
                mark.enqueue(n)
        tables.analyze(tables.OURS)
        return finish(Actors(stage), count, None, workers)


def _theirs(stage, count):
    from benchmarks.contenders.with_tasks_db import TasksDb

    peer = TasksDb(stage)
    tables.empty(peer.tables)
    with ExitStack() as stack:
        workers = [stack.enter_context(peer.worker()) for _ in range(stage.workers)]
        for worker in workers if stage.server else ():
            # It has no table of workers, and is up once it has connected.
            wait_until(psutil.Process(worker.pid).net_connections, workers, pause=0.05)
        peer.fill(count, None)
        tables.analyze(peer.tables)
        return finish(peer, count, None, workers)


def throughput(stage):
    ours = Figure(WORK, "a second", items=stage.sized(5000, least=200))
    theirs = Figure(WORK, "a second", "django-tasks-db", stage.sized(400, least=30))
    ratio = Figure(f"{WORK}, against django-tasks-db", "x", at_least=10)
    for _ in range(stage.repeats):
        ours.values.append(_ours(stage, ours.items))
        if apps.is_installed("django_tasks_db"):
            theirs.values.append(_theirs(stage, theirs.items))
            ratio.values.append(ours.values[-1] / theirs.values[-1])
    return [figure for figure in (ours, theirs, ratio) if figure.values]
