"""What a bad task, a busy task or a deploy costs the worker's other work."""

import time
from contextlib import ExitStack
from itertools import count

from benchmarks import stamps, tables
from benchmarks.app import tasks
from benchmarks.app.actors import Bother
from benchmarks.catalogue import OUR_TASKS_SETTINGS, task_settings
from benchmarks.figures import Figure
from benchmarks.parts.tasks import CONCURRENCY, our_backend
from benchmarks.parts.workers import drain_rate, team
from benchmarks.processes import LostProcesses
from benchmarks.stage import expect, wait_for_starts, wait_until
from django_actors.models import Delivery, Worker

#: description: the task, the status in which it ends, and words of its error.
BAD_TASKS = {
    "segfaults": (tasks.segfault, "dead", "SIGSEGV"),
    "is killed": (tasks.get_killed, "dead", "SIGKILL"),
    "leaks past `max_memory`": (tasks.leak, "dead", "max_memory"),
    "holds the interpreter lock": (tasks.keep_interpreter_lock, "success", ""),
    "ignores its time limit": (tasks.ignore_time_limit, "dead", "TimeLimitExceeded"),
}
BAD_TASK_SETTINGS = task_settings(default={"max_memory": "300MiB"}, threads={"executor": "thread"})
#: Seconds of traffic before the bad tasks, and after the end of each.
BEFORE, AFTER = 2, 1
#: The first stamp of the long tasks. Other work has the numbers below it.
LONG = 200_000
LONG_TASKS = 3
#: Seconds from a deploy's SIGTERM to its SIGKILL.
KILL_AFTER = 2
_UNFINISHED = Delivery.objects.filter(status__in=["pending", "in_flight"])


class _Traffic:
    """Enqueues small work at a steady pace while the benchmark waits for something else."""

    def __init__(self, interval, enqueue):
        self._interval, self._enqueue = interval, enqueue
        self._next = 0

    def run_until(self, condition, workers):
        def is_over():
            if time.monotonic() >= self._next:
                self._next = time.monotonic() + self._interval
                self._enqueue()
            return condition()

        wait_until(is_over, workers, pause=0.03)

    def run_for(self, seconds, workers):
        end = time.monotonic() + seconds
        self.run_until(lambda: time.monotonic() >= end, workers)


def _beside_bad_task(workers, task):
    """Run one bad task, or with None no such task, among other work.

    Return how many other sends started twice, the longest wait of a turn in ms, and the number of
    worker processes that were lost.
    """
    stamps.clear()
    numbers, lost = count(1), LostProcesses()
    messages, sends = {}, list(range(LONG, LONG + 3))

    def enqueue():
        lost.watch(workers)
        messages[n := next(numbers)] = time.monotonic()
        Bother.ref(f"p{n}").note.enqueue(n)
        sends.append(next(numbers))
        tasks.tally.enqueue(sends[-1])

    for n, queue in zip(sends, ["default", "default", "threads"], strict=True):
        tasks.hold.using(queue_name=queue).enqueue(n)
    wait_for_starts(sends, workers)
    traffic = _Traffic(0.1, enqueue)
    lost.watch(workers)
    if task:
        running = _UNFINISHED.filter(delivery_id=task.enqueue(0).id)
        traffic.run_until(lambda: not running.exists(), workers)
    traffic.run_for(AFTER if task else BEFORE, workers)
    stamps.mark(tasks.RELEASE)
    wait_for_starts([*messages, *sends], workers)
    wait_until(lambda: not _UNFINISHED.exists(), workers, pause=0.02)
    longest = 1000 * max(stamps.started(n) - sent for n, sent in messages.items())
    return sum(stamps.tallied(n) > 1 for n in sends), longest, lost.count()


def bad_tasks(stage):
    """Measure what each kind of bad task does to the other work of one worker."""
    figures = {
        kind: (
            Figure(f"a task {kind}: other sends that started twice", "", at_most=0),
            Figure(f"a task {kind}: longest extra wait of a turn", "ms", at_most=1000),
            Figure(f"a task {kind}: worker processes lost", "", at_most=0),
        )
        for kind in BAD_TASKS
    }
    for _ in range(stage.repeats):
        with team(stage, 1, settings=BAD_TASK_SETTINGS) as workers, our_backend(BAD_TASK_SETTINGS):
            _, usual_wait, _ = _beside_bad_task(workers, None)
            for kind, (task, status, words) in BAD_TASKS.items():
                twice, wait, lost = _beside_bad_task(workers, task)
                row = Delivery.objects.get(recipient=task.module_path)
                error = row.error or ""
                found = row.status, words if words in error else error
                expect(f"The end of the task that {kind}", found, (status, words))
                values = twice, max(0, wait - usual_wait), lost
                for figure, value in zip(figures[kind], values, strict=True):
                    figure.values.append(value)
    return [figure for each in figures.values() for figure in each]


def busy_tasks(stage):
    """Compare a drain of turns beside computing tasks with one beside other busy processes."""
    messages = 5 * stage.sized(1000, least=20)
    figure = Figure(
        "turns beside four computing tasks, against beside four busy processes",
        "x",
        items=messages,
        at_least=0.8,
    )
    spinners = range(LONG, LONG + CONCURRENCY)

    def rate(*, as_tasks):
        with ExitStack() as stack, our_backend():
            workers = stack.enter_context(team(stage, 1, settings=OUR_TASKS_SETTINGS))
            for n in spinners:
                if as_tasks:
                    tasks.spin.enqueue(n)
                else:
                    code = f"from {tasks.__name__} import spin; spin.call({n})"
                    workers.append(stack.enter_context(stage.python(code)))
            wait_for_starts(spinners, workers)
            found = drain_rate(stage, workers, messages)
            computing = Delivery.objects.filter(status="in_flight", claim_count=1)
            expect("Tasks that computed throughout", computing.count(), as_tasks * len(spinners))
            return found

    for _ in range(stage.repeats):
        figure.add_ratio(rate(as_tasks=True), rate(as_tasks=False))
    return [figure]


class _Deploys:
    """One worker after another, on a queue that has long tasks and a stream of quick ones."""

    def __init__(self, stage):
        self._stage = stage
        self._long = Delivery.objects.filter(recipient=tasks.export.module_path)
        self._traffic = _Traffic(0.25, self._enqueue_quick_task)
        #: When each quick task was enqueued, by its number.
        self._sent = []
        #: For each worker, when it had started and when it was told to stop.
        self._up = []
        #: The most lost claims that each delivery was seen with. An ack resets the column.
        self._lost_claims = {}

    def _enqueue_quick_task(self):
        self._sent.append(time.monotonic())
        tasks.mark.enqueue(len(self._sent) - 1)

    def run(self, deploys):
        tables.empty(tables.OURS)
        for n in range(LONG, LONG + LONG_TASKS):
            tasks.export.enqueue(n)
        for remaining in range(deploys, -1, -1):
            # The end of the block sends SIGKILL to all of the worker's processes.
            with self._stage.command("actors_worker", settings=OUR_TASKS_SETTINGS) as worker:
                started = self._resume(worker)
                if remaining:
                    self._up.append((started, time.monotonic()))
                    worker.terminate()
                    self._traffic.run_for(KILL_AFTER, [])
                else:
                    stamps.mark(tasks.RELEASE)
                    wait_until(lambda: not _UNFINISHED.exists(), [worker], pause=0.02)
                    self._up.append((started, time.monotonic()))

    def _resume(self, worker):
        """Wait until every long task that is left runs in this worker. Return when it was up."""
        is_up = Worker.objects.exclude(name__in=list(Worker.objects.values_list("name", flat=True)))
        saved = dict(self._long.values_list("pk", "progress"))
        self._traffic.run_until(is_up.exists, [worker])
        started = time.monotonic()

        def have_resumed():
            left = (self._long & _UNFINISHED).values_list("pk", "progress")
            return all(progress != saved[pk] for pk, progress in left)

        self._traffic.run_until(have_resumed, [worker])
        for pk, lost in Delivery.objects.filter(lost_claims__gt=0).values_list("pk", "lost_claims"):
            self._lost_claims[pk] = max(lost, self._lost_claims.get(pk, 0))
        return started

    def finished(self):
        return self._long.filter(status="success").count()

    def crashes(self):
        failures = Delivery.objects.values_list("failures", flat=True)
        return sum(self._lost_claims.values()) + sum(len(each or []) for each in failures)

    def repeated_steps(self):
        taken = sum(map(stamps.tallied, range(LONG, LONG + LONG_TASKS)))
        return taken - sum(steps or 0 for steps in self._long.values_list("progress", flat=True))

    def longest_wait(self):
        """Return the longest wait of a quick task in seconds, counting only a worker's up time."""
        starts = [stamps.started(n) for n in range(len(self._sent))]
        expect("Quick tasks that never started", starts.count(0), 0)
        return max(
            sum(max(0, min(start, stopped) - max(sent, up)) for up, stopped in self._up)
            for sent, start in zip(self._sent, starts, strict=True)
        )


def deploys(stage):
    """Measure what a series of deploys costs long tasks, and the quick tasks on their queue."""
    times = stage.sized(20, least=2)
    work = f"{times} deploys"
    readings = [
        (Figure(f"{work}: long tasks that finish", "", at_least=LONG_TASKS), _Deploys.finished),
        (Figure(f"{work}: crashes counted", "", at_most=0), _Deploys.crashes),
        (Figure(f"{work}: steps taken again", ""), _Deploys.repeated_steps),
        (Figure(f"{work}: longest wait of a quick task", "s", at_most=5), _Deploys.longest_wait),
    ]
    # The deploys are themselves the repeats, and each figure is a total or a maximum over them.
    series = _Deploys(stage)
    with our_backend():
        series.run(times)
    for figure, read in readings:
        figure.values.append(read(series))
    return [figure for figure, _ in readings]
