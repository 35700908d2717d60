from contextlib import asynccontextmanager
from datetime import timedelta

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Queries, QueueManager
from pgqueuer.core.completion import CompletionWatcher

from benchmarks import stamps
from benchmarks.contenders import Contender
from benchmarks.stage import expect, wait_for_starts


@asynccontextmanager
async def connect(url):
    connection = await asyncpg.connect(url)
    try:
        yield Queries(AsyncpgDriver(connection))
    finally:
        await connection.close()


def work(url, batch_size, actors):
    async def run():
        async with connect(url) as queries:
            manager = QueueManager(queries)

            @manager.entrypoint("mark", concurrency_limit=1 if actors == 1 else 0)
            async def mark(job):
                stamps.mark(int(job.payload))

            await manager.run(batch_size=batch_size)

    uvloop.run(run())


class PgQueuerInTens(Contender):
    name = "PgQueuer, batch 10"
    package = "pgqueuer"
    tables = ["pgqueuer", "pgqueuer_log", "pgqueuer_statistics"]
    items = {
        "keyed-enqueue": 1000,
        "distant-enqueue": 300,
        "enqueue": 1000,
        "deliveries": 8000,
        "latency": 40,
    }
    batch_size = 10

    def _run(self, function):
        async def run():
            async with connect(self.stage.url) as queries:
                await function(queries)

        uvloop.run(run())

    def install(self):
        if not self.count("pg_tables WHERE tablename = 'pgqueuer'"):
            self._run(Queries.install)
            self._run(Queries.optimize_autovacuum)

    def worker(self, actors=None):
        arguments = f"{self.stage.url!r}, {self.batch_size}, {actors}"
        return self.stage.python(f"from {__name__} import work; work({arguments})")

    def fill(self, count, actors):
        payloads = [b"%d" % n for n in range(count)]
        self._run(lambda queries: queries.enqueue(["mark"] * count, payloads, [0] * count))

    def enqueue_each(self, numbers, keys=None):
        async def enqueue(queries):
            for n in numbers:
                await queries.enqueue("mark", b"%d" % n, dedupe_key=keys and keys[n])

        self._run(enqueue)

    def call_each(self, numbers, keys=None):
        async def call(queries):
            watcher = CompletionWatcher(queries.driver, queries=queries, debounce=timedelta(0))
            async with watcher:
                for n in numbers:
                    [job] = await queries.enqueue("mark", b"%d" % n, dedupe_key=keys and keys[n])
                    if n == 0:
                        # A worker that failed to start would leave the watcher waiting for ever.
                        wait_for_starts([0], [worker])
                    expect("Status", await watcher.wait_for(job), "successful")

        with self.worker() as worker:
            self._run(call)
        self.check(numbers.total, None)

    def waiting(self):
        return self.count("pgqueuer")

    def check(self, count, actors):
        expect("Successful", self.count("pgqueuer_log WHERE status = 'successful'"), count)


class PgQueuerSingly(PgQueuerInTens):
    """It reports jobs as done once a batch is full, or after 100 ms. So larger batches would
    hold work that goes one at a time to ten jobs a second.
    """

    name = "PgQueuer, batch 1"
    items = {"keyed-call": 200, "distant-call": 50, "call": 200, "one": 200}
    batch_size = 1


class PgQueuerInHundreds(PgQueuerInTens):
    name = "PgQueuer, batch 100"
    items = {"deliveries": 20_000}
    batch_size = 100


class PgQueuerInThousands(PgQueuerInHundreds):
    name = "PgQueuer, batch 1,000"
    batch_size = 1000
