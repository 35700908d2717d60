import threading
import time
from contextlib import contextmanager, nullcontext

from dbos import DBOS, DBOSClient, SetWorkflowID, SQLAlchemyDatasource
from sqlalchemy import text

from benchmarks import stamps
from benchmarks.contenders import POLL_SECONDS, Contender
from benchmarks.stage import expect
from benchmarks.tables import sql

APP = "bench"
ACCOUNTS = 100
_ADD = text(
    "UPDATE bench_dbos_account SET state = "
    "jsonb_build_object('count', (state->>'count')::int + 1) WHERE id = :id "
    "RETURNING (state->>'count')::int"
)


@contextmanager
def launched(url, declare=lambda: None):
    config = {"name": APP, "system_database_url": url, "application_version": "1"}
    DBOS(config={**config, "log_level": "WARNING"})
    try:
        declared = declare()
        DBOS.launch()
        yield declared
    finally:
        DBOS.destroy(destroy_registry=True)


def work(url, actors):
    def declare():
        DBOS.listen_queues([_queue(actors)])

        @DBOS.workflow(name="mark")
        def mark(n):
            stamps.mark(n)

        @DBOS.step()
        def step(n):
            stamps.mark(n)

        @DBOS.workflow(name="chain")
        def chain(first, chains, steps):
            for n in range(first, steps, chains):
                step(n)
            stamps.mark(n + chains)

    with launched(url, declare):
        threading.Event().wait()


def _queue(actors):
    return "ordered" if actors else "plain"


class Dbos(Contender):
    name = "DBOS"
    package = "dbos"
    items = {
        "keyed-call": 150,
        "keyed-enqueue": 400,
        "distant-call": 30,
        "distant-enqueue": 100,
        "call": 150,
        "enqueue": 400,
        "many": 250,
        "spread": 250,
        "one": 60,
        "chain": 1000,
        "steps": 300,
        "deliveries": 250,
        "latency": 40,
    }

    @property
    def url(self):
        return self.stage.url.replace("postgres:", "postgresql+psycopg:", 1)

    def install(self):
        sql("CREATE TABLE bench_dbos_account (id int PRIMARY KEY, state jsonb NOT NULL)")
        SQLAlchemyDatasource.create(self.url).engine.dispose()
        with launched(self.url):
            DBOS.register_queue("plain", polling_interval_sec=POLL_SECONDS)
            DBOS.register_queue(
                "ordered", partition_concurrency=1, polling_interval_sec=POLL_SECONDS
            )
        found = sql(
            "SELECT table_name FROM information_schema.columns "
            "WHERE table_schema = 'dbos' AND column_name IN ('workflow_uuid', 'workflow_id')"
        )
        self.tables = [*{f'"dbos"."{name}"' for (name,) in found}, "bench_dbos_account"]

    def worker(self, actors=None):
        return self.stage.python(f"from {__name__} import work; work({self.url!r}, {actors})")

    def fill(self, count, actors):
        self.enqueue_each(range(count), actors=actors)

    def start_chains(self, steps, actors):
        self.enqueue_each(range(actors), workflow="chain", arguments=(actors, steps))

    def check_chains(self, steps, actors):
        self.check(actors, None)
        expect("Steps", self.count("dbos.operation_outputs"), steps)

    def enqueue_each(self, numbers, keys=None, actors=None, workflow="mark", arguments=()):
        client = DBOSClient(system_database_url=self.url, application_name=APP)
        options = {"workflow_name": workflow, "queue_name": _queue(actors), "app_version": "1"}
        try:
            for n in numbers:
                partition = {"queue_partition_key": f"a{n % actors}"} if actors else {}
                key = {"workflow_id": keys[n]} if keys else {}
                client.enqueue(options | partition | key, n, *arguments)
                if actors:
                    # It orders by the millisecond of the enqueue.
                    time.sleep(0.001)
        finally:
            client.destroy()

    def call_each(self, numbers, keys=None):
        sql(
            """INSERT INTO bench_dbos_account SELECT n, '{"count": 0}' """
            f"FROM generate_series(0, {ACCOUNTS - 1}) n"
        )
        source = SQLAlchemyDatasource.create(self.url)

        def declare():
            @source.transaction(isolation_level="READ COMMITTED")
            def change(account):
                return source.sql_session().execute(_ADD, {"id": account}).scalar_one()

            @DBOS.workflow()
            def add(account):
                return change(account)

            DBOS.listen_queues([])
            return add

        with launched(self.url, declare) as add:
            results = []
            for n in numbers:
                with SetWorkflowID(keys[n]) if keys else nullcontext():
                    results.append(add(n % ACCOUNTS))
        source.engine.dispose()
        expect("Results", results, [n // ACCOUNTS + 1 for n in range(numbers.total)])
        self.check(numbers.total, None)

    def waiting(self):
        return self.count("dbos.workflow_status WHERE status IN ('ENQUEUED', 'PENDING')")

    def check(self, count, actors):
        expect("Succeeded", self.count("dbos.workflow_status WHERE status = 'SUCCESS'"), count)
