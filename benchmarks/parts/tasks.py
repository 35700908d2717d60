"""The rate of the same task under our two executors, under Celery, and under django-tasks-db."""

import time
from contextlib import ExitStack, contextmanager
from functools import partial

from django.test import override_settings

from benchmarks import stamps, tables
from benchmarks.app import tasks
from benchmarks.catalogue import OUR_TASKS_SETTINGS, task_settings
from benchmarks.contenders.ours import Actors
from benchmarks.figures import Figure
from benchmarks.parts.workers import team
from benchmarks.stage import wait_for_starts, wait_until
from django_actors import bulk

#: A queue's default `concurrency`.
CONCURRENCY = 4
#: The set-ups of Celery's prefork pool that are tried on no-op tasks: its processes, and the tasks
#: that it prefetches for each.
CELERY_SET_UPS = [(2, 256), (CONCURRENCY, 64)]


@contextmanager
def our_backend(settings=OUR_TASKS_SETTINGS):
    """Let this process enqueue tasks for workers that have these settings."""
    with override_settings(TASKS=settings["TASKS"]):
        yield


def _rate(contender, workers, slots, enqueue, task, count):
    """Return the tasks a second, for a backlog on workers that have `slots` slots together.

    Every slot is held while the backlog is enqueued. So neither the start of a process nor the
    enqueuing is timed.
    """
    for n in range(count, count + slots):
        enqueue(tasks.hold, [n])
        wait_for_starts([n], workers)
    enqueue(task, range(count))
    tables.analyze(contender.tables)
    stamps.mark(tasks.RELEASE)
    wait_for_starts(range(count), workers)
    wait_until(lambda: not contender.unfinished(), workers)
    took = time.monotonic() - stamps.started(tasks.RELEASE)
    contender.check(count + slots, None)
    return count / took


def _ours(stage, task, count, *, workers=1, **queue_options):
    def enqueue(task, numbers):
        with bulk():
            for n in numbers:
                task.enqueue(n)

    settings = task_settings(default=queue_options)
    with team(stage, workers, settings=settings) as running, our_backend(settings):
        return _rate(Actors(stage), running, CONCURRENCY * workers, enqueue, task, count)


def _tasks_db(stage, count, workers):
    peer = stage.contenders["tasks-db"]
    peer.empty()
    with ExitStack() as stack:
        running = [stack.enter_context(peer.worker()) for _ in range(workers)]
        return _rate(peer, running, workers, peer.enqueue_tasks, tasks.mark, count)


def _celery(stage, task, count, processes, prefetch, *, stores_results):
    peer = stage.contenders["celery"]
    peer.empty()
    enqueue = partial(peer.enqueue_tasks, stores_results=stores_results)
    with peer.tuned_worker(processes, prefetch) as worker:
        rate = _rate(peer, [worker], processes, enqueue, task, count)
        wait_until(lambda: peer.stored_results() == stores_results * (count + processes), [worker])
    return rate


class _Comparison:
    """The rates of several ways to run one kind of task, and ratios between them."""

    def __init__(self, stage, work):
        self._stage, self._work = stage, work
        self._rates, self._ratios = {}, []

    def add(self, name, measure, count, peer=None):
        """Add a way, whose rate is `measure(count)`. It is left out if its `peer` was."""
        if peer is None or peer in self._stage.contenders:
            figure = Figure(f"{self._work}: {name}", "a second", items=count)
            self._rates[name] = figure, measure

    def compare(self, name, other, at_least):
        if other in self._rates:
            figure = Figure(f"{self._work}: {name}, against {other}", "x", at_least=at_least)
            self._ratios.append((figure, self._rates[name][0], self._rates[other][0]))

    def measure(self):
        """Let the ways take turns in each repeat, and return all figures."""
        for _ in range(self._stage.repeats):
            for figure, measure in self._rates.values():
                figure.values.append(measure(figure.items))
            for figure, ours, theirs in self._ratios:
                figure.add_ratio(ours.values[-1], theirs.values[-1])
        return [figure for figure, *_ in (*self._rates.values(), *self._ratios)]


def _executors(stage, work, task, count, workers=1):
    comparison = _Comparison(stage, work)
    ours = partial(_ours, stage, task, workers=workers)
    comparison.add("processes", ours, count)
    comparison.add("threads", partial(ours, executor="thread"), count)
    return comparison


def throughput(stage):
    """Compare no-op tasks on the stage's number of workers, for each backend."""
    count = stage.sized(5000, least=200)
    comparison = _executors(stage, "no-op tasks", tasks.mark, count, stage.workers)
    tasks_db = partial(_tasks_db, stage, workers=stage.workers)
    comparison.add("django-tasks-db", tasks_db, stage.sized(400, least=30), "tasks-db")
    comparison.compare("processes", "django-tasks-db", at_least=5)
    comparison.compare("threads", "django-tasks-db", at_least=10)
    return comparison.measure()


def no_op(stage):
    """Compare no-op tasks on one default worker with each peer at its best."""

    def celery(count, **options):
        return max(_celery(stage, tasks.mark, count, *each, **options) for each in CELERY_SET_UPS)

    comparison = _executors(stage, "no-op tasks", tasks.mark, stage.sized(6000, least=200))
    for name, stores_results in ("Celery with results", True), ("Celery without", False):
        measure = partial(celery, stores_results=stores_results)
        comparison.add(name, measure, stage.sized(4000, least=200), "celery")
        comparison.compare("processes", name, at_least=2)
    tasks_db = partial(_tasks_db, stage, workers=CONCURRENCY)
    comparison.add("django-tasks-db", tasks_db, stage.sized(800, least=30), "tasks-db")
    comparison.compare("processes", "django-tasks-db", at_least=5)
    return comparison.measure()


def computing(stage):
    """Compare tasks that compute, at the same concurrency."""

    def celery(count):
        return _celery(stage, tasks.compute, count, CONCURRENCY, 4, stores_results=True)

    count = stage.sized(300, least=12)
    comparison = _executors(stage, "tasks of 50 ms", tasks.compute, count)
    comparison.add("Celery", celery, count, "celery")
    comparison.compare("processes", "threads", at_least=1.8)
    # Two rates count as level if they are within 5%.
    comparison.compare("processes", "Celery", at_least=0.95)
    return comparison.measure()
