"""One real worker for many databases."""

import pytest
from django.conf import settings
from django.db import connection, connections

from django_actors import on_database, outbox
from django_actors.models import Delivery, Message, Worker
from tests.faults.workers import PATIENCE
from tests.harness import environment
from tests.harness.proxy import Proxy
from tests.several.actors import Tenant, all_that_start_leads_to

SHORT_TIMEOUTS = """
    from django_actors.worker import process, thread_group

    thread_group.DATABASE_WAIT_MARGIN = process.GRACE = 1
"""

servers = pytest.mark.databases("postgres", "mariadb", "mysql")


@pytest.fixture
def start(spawn):
    def start(others, *arguments, default=None, **actors):
        entries = {"default": environment.database() | (default or {}), **others}
        return spawn.worker_with_set_up(
            SHORT_TIMEOUTS,
            *arguments,
            actors={"POLL_INTERVAL": 0.05, "DATABASES": list(entries), **actors},
            settings={
                "DATABASES": entries,
                "DATABASE_ROUTERS": ["tests.several.routers.Fickle"],
                "INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.several"],
            },
        )

    return start


@pytest.fixture
def us(add_database):
    return {"us": add_database("us")}


@pytest.fixture
def proxy():
    with Proxy(connection.settings_dict["HOST"], connection.settings_dict["PORT"]) as proxy:
        yield proxy


def on(alias, actor_id="t"):
    with on_database(alias):
        return Tenant.ref(actor_id)


def has_run(message):
    return message.outcome().status == "completed"


@pytest.mark.databases("sqlite")
def test_it_serves_sixteen_and_nothing_crosses(add_database, start):
    others = {alias: add_database(alias) for alias in ["us", *(f"db{n}" for n in range(14))]}
    for alias in "default", *others:
        on(alias).start.enqueue()
    assert start(others, "--burst").wait(PATIENCE) == 0
    for alias in "default", *others:
        assert set(on(alias).snapshot().seen) == all_that_start_leads_to(alias)


@pytest.mark.databases("sqlite")
def test_it_serves_only_those_that_it_is_told(us, start):
    sent = [on(alias).note.enqueue() for alias in ("default", "us")]
    assert start(us, "--burst", "--database=us").wait(PATIENCE) == 0
    assert [*map(has_run, sent)] == [False, True]


def test_a_burst_also_runs_what_a_channel_sends_across(us, start):
    with on_database("us"):
        outbox.enqueue("several.relay", recipient="default")
    assert start(us, "--burst").wait(PATIENCE) == 0
    assert on("default").snapshot().seen == ["relayed on default"]


def test_a_suspect_is_tried_on_its_own_database(us, start, tmp_path):
    message = on("us").crash_once.enqueue(str(tmp_path / "crashed"))
    worker = start(us, "--burst")
    assert (worker.wait(PATIENCE), len(worker.worker_failures)) == (0, 1)
    assert message.outcome().result == "us"


@pytest.mark.databases("sqlite")
def test_sends_that_crashed_together_on_two_databases_each_run_in_a_child_process(us, start):
    for alias in "default", "us":
        with on_database(alias):
            outbox.enqueue("several.located")
            Delivery.objects.update(claim_count=7, lost_claims=7)
    worker = start(us, "--burst")
    assert worker.wait(PATIENCE) == 0
    results = [Delivery.objects.using(alias).get().result for alias in ("default", "us")]
    assert [alias for alias, _ in results] == ["default", "us"]
    assert not {pid for _, pid in results} & {worker.pid, *worker.worker_ids}


@pytest.mark.databases("sqlite")
def test_one_without_its_migrations_is_named_and_served_once_it_has_them(us, start, eventually):
    with connections["us"].cursor() as cursor:
        cursor.execute("UPDATE django_migrations SET app = 'hidden'")
        waiting, other = on("us").note.enqueue(), on("default").note.enqueue()
        burst = start(us, "--burst")
        assert (burst.wait(PATIENCE), has_run(other), has_run(waiting)) == (1, True, False)
        worker = start(us)
        for child in burst, worker:
            child.wait_for_output("migrate --database us")
        cursor.execute("UPDATE django_migrations SET app = 'django_actors'")
    eventually(lambda: has_run(waiting), PATIENCE)
    worker.terminate()
    assert worker.wait(PATIENCE) == 0


@servers
def test_one_that_is_down_from_the_start_holds_up_no_other(us, start, proxy, eventually):
    waiting, other = on("default").note.enqueue(), on("us").note.enqueue()
    with proxy.refusing():
        start(us, default={"PORT": proxy.port})
        eventually(lambda: has_run(other), PATIENCE)
        assert not has_run(waiting)
    eventually(lambda: has_run(waiting), PATIENCE)


@servers
def test_one_that_hangs_in_a_turn_holds_up_no_other_and_resumes(
    us, start, proxy, eventually, tmp_path
):
    gate = tmp_path / "gate"
    worker = start(us, default={"PORT": proxy.port}, TURN_TIMEOUT=1.5)
    caught = on("default").wait_for.enqueue(str(gate))
    eventually(gate.with_suffix(".reached").exists, PATIENCE)
    proxy.freeze()
    gate.touch()
    worker.wait_for_output("Work on the database 'default' has stopped.", PATIENCE)
    other = on("us").note.enqueue()
    eventually(lambda: has_run(other), PATIENCE)
    proxy.thaw()
    eventually(lambda: has_run(caught), PATIENCE)
    assert Message.objects.filter(actor_id="neighbour").count() == 1
    assert (worker.running, "winding down" in worker.output) == (True, False)
    assert Worker.objects.using("us").count() == 1


@pytest.mark.databases("postgres")
def test_a_send_across_to_one_that_hangs_does_not_end_the_worker(us, start, proxy, eventually):
    proxy.freeze()
    with on_database("us"):
        outbox.enqueue("several.relay", recipient="default")
    worker = start(us, default={"PORT": proxy.port}, TURN_TIMEOUT=1.5)
    assert "is stuck in a send" in worker.wait_for_replacement(PATIENCE)
    other = on("us").note.enqueue()
    eventually(lambda: has_run(other), PATIENCE)
    proxy.thaw()
    eventually(lambda: on("default").snapshot().seen == ["relayed on default"], PATIENCE)
    assert worker.running


def test_a_turn_that_is_stuck_by_itself_still_ends_the_worker_process(us, start, tmp_path):
    on("default").wait_for.enqueue(str(tmp_path / "never"))
    worker = start(us, TURN_TIMEOUT=2)
    failure = worker.wait_for_replacement(PATIENCE)
    assert failure.startswith("On 'default':")
    assert "outlasted TURN_TIMEOUT" in failure
