"""Behaviour that needs a worker to itself: its own settings, or the end of its process."""

import random

import psutil
import pytest
from django.db import connection, transaction
from opentelemetry import trace

from django_actors import on_database
from django_actors.models import Delivery
from tests.executors import actors, tasks
from tests.executors.probes import PATIENCE
from tests.executors.workers import counts, ended, on, result_of, rows, stored, stored_once
from tests.harness import environment
from tests.harness.children import MANAGE
from tests.harness.concurrency import eventually
from tests.harness.janitor import is_alive
from tests.several.conftest import add_database, template  # noqa: F401
from tests.testapp.models import Note

WITHOUT_RESTART_BACKOFF = f"""
from unittest import mock
mock.patch("django_actors.worker.supervisor._LONGEST_RESTART_WAIT", 0.1).start()
{MANAGE}
"""


def outcome_of(message):
    eventually(lambda: message.outcome().status != "pending", PATIENCE)
    return message.outcome()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_dozen_crashes_by_sends_on_threads_do_not_end_a_long_innocent_send(start_worker, probe):
    innocent = actors.crashing.enqueue(payload=probe)
    worker = start_worker(launcher=WITHOUT_RESTART_BACKOFF)
    probe.wait_for("start")
    for _ in range(12):
        process = worker.process
        stored_once(innocent, claimed_by__contains=f":{process.pid}:")
        actors.crashing.enqueue(payload="once")
        worker.supervisor.wait_for_worker_process(other_than=process, timeout=PATIENCE)
    assert stored(innocent).lost_claims <= 2
    probe.open_gate()
    assert result_of(innocent) != worker.process.pid
    assert stored(innocent).attempts == 1


def test_a_stuck_thread_gets_a_new_worker_process_while_the_old_one_finishes(start_worker, probes):
    stuck, innocent = probes("stuck"), probes("innocent")
    worker = start_worker(actors={"TURN_TIMEOUT": 1})
    old = worker.process
    long_task = on("threads", tasks.block).enqueue(innocent)
    innocent.wait_for("start")
    hung = actors.plain.enqueue(payload=stuck)
    new = worker.supervisor.wait_for_worker_process(other_than=old, timeout=PATIENCE)
    assert result_of(actors.plain.enqueue()) == new.pid
    assert (stuck.events, stored(hung).status) == (["start"], "in_flight")

    innocent.open_gate()
    assert result_of(long_task) == old.pid
    rerun_in = stuck.wait_for("start", 2)
    assert not is_alive(old)
    assert rerun_in not in (old.pid, new.pid)
    stuck.open_gate()
    assert (ended(hung).status, innocent.events) == ("success", ["start", "end"])


@pytest.mark.databases("sqlite")
def test_running_tasks_find_stopping_true_and_can_hand_themselves_back(start_worker, probe):
    queues = "default", "threads"
    results = [on(queue, tasks.export_until_stopping).enqueue(probe) for queue in queues]
    worker = start_worker()
    probe.wait_for("start", 2)
    worker.supervisor.terminate()
    assert worker.supervisor.wait(PATIENCE) == 0
    for row in map(stored, results):
        assert (row.status, row.progress) == ("pending", "page 7")
        assert counts(row) == {"attempts": 0, "lost_claims": 0}


@pytest.mark.databases("sqlite")
def test_a_suspect_whose_child_is_still_starting_holds_up_no_other_send(start_worker):
    worker = start_worker()
    assert result_of(actors.one_slot.enqueue()) == worker.process.pid
    with worker.flag("slow-project"):
        with transaction.atomic():
            suspect = actors.one_slot.enqueue()
            rows(suspect).update(lost_claims=2)
        eventually(worker.process.children)
        assert result_of(actors.one_slot.enqueue()) == worker.process.pid
        assert stored(suspect).status == "in_flight"
    assert result_of(suspect) != worker.process.pid


@pytest.mark.databases("sqlite")
def test_an_idle_child_ends(start_worker):
    start_worker(settings={"TEST_CHILD_IDLE_SECONDS": 0.2})
    child = result_of(tasks.process_id.enqueue())
    eventually(lambda: not psutil.pid_exists(child))


@pytest.mark.databases("sqlite")
def test_a_suspect_message_can_use_an_executor_that_was_warmed_at_import(start_worker, probe):
    message = actors.Cashier.ref("c").crash_once.enqueue(probe)
    start_worker(actors={"RETRY_BACKOFF": 0.01})
    outcome = outcome_of(message)
    assert (outcome.status, outcome.result) == ("completed", probe.wait_for("start", 2))


@pytest.mark.databases("postgres")
def test_turns_go_on_while_tasks_hold_all_of_djangos_pool(start_worker, probe):
    pool = {"min_size": 1, "max_size": 4}
    results = [on("threads", tasks.write).enqueue(str(n), probe) for n in range(4)]
    results.append(tasks.write.enqueue("in a child", probe))
    start_worker(database={"OPTIONS": {"pool": pool}})
    probe.wait_for("start", 5)
    assert outcome_of(actors.Cashier.ref("c").ping.enqueue()).status == "completed"
    probe.open_gate()
    assert {ended(each).status for each in results} == {"success"}
    assert Note.objects.count() == 5


class Account:
    """A database user whose connections can be limited, unlike the tests' own."""

    def __init__(self):
        self.name = f"limited_{random.randrange(10**9)}"
        self._is_postgres = connection.vendor == "postgresql"
        self._sql_name = self.name if self._is_postgres else f"{self.name}@'127.0.0.1'"

    def __enter__(self):
        if self._is_postgres:
            self._run(
                "CREATE USER {} PASSWORD 'secret' IN ROLE pg_read_all_data, pg_write_all_data"
            )
        else:
            self._run("CREATE USER {} IDENTIFIED BY 'secret'")
            self._run(f"GRANT ALL ON {connection.settings_dict['NAME']}.* TO {{}}")
        # MariaDB counts only the connections that a user opens while it has a limit.
        self.limit_connections(100)
        return self

    def __exit__(self, *exc_info):
        self._run("DROP USER {}")

    def limit_connections(self, count):
        option = "CONNECTION LIMIT" if self._is_postgres else "MAX_USER_CONNECTIONS"
        self._run(f"ALTER USER {{}} WITH {option} {count}")

    def _run(self, statement):
        with connection.cursor() as cursor:
            cursor.execute(statement.format(self._sql_name))


@pytest.mark.databases("postgres", "mariadb", "mysql")
@pytest.mark.not_on_citus("the user would have to exist on every node")
def test_a_task_spends_no_attempt_on_a_database_at_its_connection_limit(start_worker):
    with Account() as account:
        worker = start_worker(database={"USER": account.name, "PASSWORD": "secret"})
        queues = "one-child", "one-thread"
        # Each task makes its process drop its connection.
        for queue in queues:
            ended(on(queue, tasks.spoil_connection).enqueue("read-only session"))
        process = worker.process
        account.limit_connections(1)
        results = [on(queue, tasks.write).enqueue(queue) for queue in queues]
        for result in results:
            assert stored_once(result, status="pending", claim_count__gt=0).attempts == 0
        account.limit_connections(100)
        assert {(ended(each).status, stored(each).attempts) for each in results} == {("success", 1)}
        assert worker.process == process
        worker.supervisor.kill()


@pytest.mark.databases("sqlite")
def test_two_databases_share_an_event_loop_and_each_task_knows_its_own(
    start_worker,
    add_database,  # noqa: F811
    actors_settings,
):
    databases = {"default": environment.database(), "us": add_database("us")}
    actors_settings(DATABASES=list(databases))
    for alias in databases:
        with on_database(alias):
            actors.asynchronous.enqueue(payload=[])
            on("one-child", tasks.context_values).enqueue()
            on("one-child", tasks.count_pages).enqueue()
    worker = start_worker(
        "--burst", actors={"DATABASES": list(databases)}, settings={"DATABASES": databases}
    )
    assert worker.supervisor.wait(PATIENCE) == 0
    for alias in databases:
        on_loop, values, pages = Delivery.objects.using(alias).order_by("pk")
        assert (on_loop.status, on_loop.attempts) == ("success", 1)
        assert (values.result[2], pages.progress) == (alias, [0, 1, 2])


@pytest.mark.databases("sqlite")
def test_a_childs_span_joins_the_senders_trace_and_is_exported_before_the_child_exits(
    start_worker, actors_settings, tmp_path
):
    actors_settings(TELEMETRY=True)
    sender = trace.SpanContext(1234, 1, is_remote=False, trace_flags=trace.TraceFlags(1))
    with trace.use_span(trace.NonRecordingSpan(sender)):
        result = tasks.process_id.enqueue()
    spans = tmp_path / "spans"
    worker = start_worker(
        "--burst", actors={"TELEMETRY": True}, settings={"TEST_SPANS_FILE": str(spans)}
    )
    assert worker.supervisor.wait(PATIENCE) == 0
    assert f"1234,{result_of(result)},process task:default" in spans.read_text().splitlines()
