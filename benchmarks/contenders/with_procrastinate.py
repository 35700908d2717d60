import procrastinate

from benchmarks import stamps
from benchmarks.contenders import POLL_SECONDS, Contender
from benchmarks.stage import expect

CONCURRENCY = 8


def make_app(connector):
    app = procrastinate.App(connector=connector)

    @app.task(name="mark")
    async def mark(n):
        stamps.mark(n)

    return app


def work(url, actors):
    app = make_app(procrastinate.PsycopgConnector(conninfo=url, max_size=CONCURRENCY + 2))
    # A freed lock sends no notification, so spare slots would wait for the next poll.
    polling = {"fetch_job_polling_interval": POLL_SECONDS} if actors else {}
    app.run_worker(concurrency=1 if actors == 1 else CONCURRENCY, **polling)


class Procrastinate(Contender):
    name = "Procrastinate"
    package = "procrastinate"
    tables = ["procrastinate_jobs", "procrastinate_events", "procrastinate_workers"]
    items = {
        "keyed-enqueue": 1000,
        "distant-enqueue": 200,
        "enqueue": 1000,
        "many": 500,
        "spread": 500,
        "one": 300,
        "deliveries": 500,
        "latency": 40,
    }

    def _open(self):
        return make_app(procrastinate.SyncPsycopgConnector(conninfo=self.stage.url)).open()

    def install(self):
        with self._open() as app:
            app.schema_manager.apply_schema()

    def worker(self, actors=None):
        return self.stage.python(f"from {__name__} import work; work({self.stage.url!r}, {actors})")

    def fill(self, count, actors):
        with self._open() as app:
            task = app.tasks["mark"]
            locks = [f"a{n % actors}" if actors else None for n in range(count)]
            jobs = [task.configure(lock=lock).make_new_job(n=n) for n, lock in enumerate(locks)]
            app.job_manager.batch_defer_jobs(jobs)

    def enqueue_each(self, numbers, keys=None):
        with self._open() as app:
            task = app.tasks["mark"]
            for n in numbers:
                (task.configure(queueing_lock=keys[n]) if keys else task).defer(n=n)

    def waiting(self):
        return self.count("procrastinate_jobs WHERE status IN ('todo', 'doing')")

    def check(self, count, actors):
        expect("Succeeded", self.count("procrastinate_jobs WHERE status = 'succeeded'"), count)
