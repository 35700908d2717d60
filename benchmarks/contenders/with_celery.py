import shutil
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import redis
from celery import Celery

from benchmarks import stamps
from benchmarks.app import tasks
from benchmarks.contenders import Contender
from benchmarks.stage import expect, wait_for_starts
from tests.harness.server import HOST, Server, Unavailable


class RedisServer(Server):
    scheme = "redis"
    ready_line = "Ready to accept connections"

    @classmethod
    def find_program(cls):
        if program := shutil.which("redis-server"):
            return Path(program)
        raise Unavailable("redis-server is not on PATH")

    def _initialize(self):
        """It starts on an empty folder."""

    def _command(self):
        return [self.program, "--bind", HOST, "--port", str(self.port)]


def make_app(port):
    url = f"redis://{HOST}:{port}"
    app = Celery(broker=url, backend=url, set_as_current=False, fixups=[])

    @app.task(name="mark", ignore_result=True, shared=False)
    def mark(n):
        stamps.mark(n)
        return n

    for task in tasks.hold, tasks.compute:
        app.task(name=task.name, ignore_result=True, shared=False)(task.func)
    return app


def work(port, actors):
    one_at_a_time = ["--concurrency=1"] if actors == 1 else []
    make_app(port).worker_main(["worker", "--without-mingle", *one_at_a_time])


def work_tuned(port, processes, prefetch):
    pool = ["--pool=prefork", f"--concurrency={processes}", f"--prefetch-multiplier={prefetch}"]
    quiet = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    make_app(port).worker_main(["worker", *pool, *quiet])


class CeleryOnRedis(Contender):
    name = "Celery on Redis"
    package = "celery"
    tables = []
    items = {
        "keyed-call": 400,
        "keyed-enqueue": 1000,
        "distant-call": 100,
        "distant-enqueue": 300,
        "call": 400,
        "enqueue": 1000,
        "one": 1500,
        "deliveries": 3000,
        "latency": 40,
    }

    def install(self):
        self.server = self.stage.keep(RedisServer())

    @cached_property
    def redis(self):
        return redis.Redis(HOST, self.server.port)

    @property
    def port(self):
        return self.stage.port_of(self.server)

    def empty(self):
        self.redis.flushall()
        stamps.clear()

    def worker(self, actors=None):
        return self.stage.python(f"from {__name__} import work; work({self.port}, {actors})")

    def tuned_worker(self, processes, prefetch):
        """A worker with a prefork pool, which exchanges no events with other workers."""
        call = f"work_tuned({self.port}, {processes}, {prefetch})"
        return self.stage.python(f"from {__name__} import work_tuned; {call}")

    def enqueue_tasks(self, task, numbers, *, stores_results):
        """Enqueue Celery's counterpart of a task of `benchmarks.app.tasks`."""
        with make_app(self.port) as app:
            for n in numbers:
                app.tasks[task.name].apply_async([n], ignore_result=not stores_results)

    def stored_results(self):
        return len(self.redis.keys("celery-task-meta-*"))

    def fill(self, count, actors):
        self.enqueue_each(range(count))

    def enqueue_each(self, numbers, keys=None):
        with make_app(self.port) as app:
            task = app.tasks["mark"]
            for n in numbers:
                task.apply_async([n], task_id=keys and keys[n])

    def call_each(self, numbers, keys=None):
        with ExitStack() as stack:
            worker = stack.enter_context(self.worker())
            task = stack.enter_context(make_app(self.port)).tasks["mark"]
            for n in numbers:
                result = task.apply_async([n], task_id=keys and keys[n], ignore_result=False)
                if n == 0:
                    wait_for_starts([0], [worker])
                expect("Result", result.get(), n)

    def waiting(self):
        return self.redis.llen("celery") + self.redis.hlen("unacked")

    def check(self, count, actors):
        """Redis keeps no trace of a finished task."""
        expect("Started", sum(bool(stamps.started(n)) for n in range(count)), count)
