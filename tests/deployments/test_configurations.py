"""One scenario, under the settings that projects really have."""

import pytest
from django.db import connection

from django_actors import outbox
from django_actors.models import Delivery, Message, Worker
from tests.faults.actors import Subject
from tests.faults.workers import PATIENCE, endings, finish, with_subjects
from tests.harness import environment

pytestmark = pytest.mark.timeout(240)

WORKER_WITH_SHORT_TIMEOUTS = """
    from django.core.management import call_command
    from django_actors.worker import thread_group

    thread_group.DATABASE_WAIT_MARGIN = 2
    call_command("actors_worker")
"""

postgres = pytest.mark.databases("postgres")


def options(**added):
    return {"OPTIONS": connection.settings_dict["OPTIONS"] | added}


def test_atomic_requests_and_lasting_connections(play):
    play("requests", database={"ATOMIC_REQUESTS": True, "CONN_MAX_AGE": 600})


def test_asgi_and_wsgi_with_default_settings(play):
    play("asgi", "requests")


@pytest.mark.databases("mariadb", "mysql")
def test_lasting_connections_with_health_checks(play):
    play("messages", "requests", database={"CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True})


@postgres
def test_server_side_binding(play):
    play("messages", "clock_changes", database=options(server_side_binding=True))


@postgres
def test_djangos_pool_at_its_default_size(play):
    play("messages", "requests", "asgi", database=options(pool=True))


@postgres
def test_a_worker_keeps_its_claims_and_heartbeat_while_its_jobs_fill_djangos_pool(
    workers, gate, eventually
):
    outbox.enqueue("faults.held", payload=gate.path)
    for number in range(5):
        Subject.ref(number).hold.enqueue(gate.path)
    child = workers.start(database=options(pool=True), CLAIM_TTL=1.5, TURN_TIMEOUT=3600)
    eventually(lambda: len(gate.arrivals) == 4, PATIENCE)

    for _ in range(2):
        expiry = Delivery.objects.get().claim_expires_at
        eventually(lambda expiry=expiry: Delivery.objects.get().claim_expires_at != expiry, 20)
    assert Worker.objects.exists()
    gate.open()
    finish()

    assert gate.arrivals == [child.pid] * 6
    assert (endings(Message), endings(Delivery)) == ({("completed", 1)}, {("success", 1)})


@postgres
def test_waiting_for_a_pooled_connection_is_no_part_of_a_turns_time(workers):
    for number in range(4):
        Subject.ref(number).take.enqueue(1.5)

    child = workers.start(
        "--burst", database=options(pool={"min_size": 1, "max_size": 1}), TURN_TIMEOUT=3
    )

    assert child.wait(PATIENCE) == 0
    assert endings(Message) == {("completed", 1)}


@postgres
def test_sigterm_finishes_a_turn_whose_connection_another_waits_for(workers, gate, eventually):
    for number in range(2):
        Subject.ref(number).hold.enqueue(gate.path)
    child = workers.spawn.python(
        WORKER_WITH_SHORT_TIMEOUTS,
        database=options(pool={"min_size": 1, "max_size": 1}),
        settings=with_subjects(),
    )
    eventually(lambda: gate.arrivals, PATIENCE)
    child.terminate()
    with pytest.raises(AssertionError, match="No exit"):
        child.wait(3)
    gate.open()

    assert child.wait(PATIENCE) == 0
    assert Message.objects.filter(status="completed").count() == len(gate.arrivals)


@pytest.mark.parametrize(
    ("router", "alias"),
    [pytest.param("ReadsFromReplica", "default", marks=postgres), ("SecondDatabase", "second")],
)
def test_a_router_keeps_everything_on_the_write_alias(play, router, alias):
    play(
        "messages",
        "clock_changes",
        settings={
            "DATABASES": {"default": {}, "replica": {}, alias: environment.database()},
            "DATABASE_ROUTERS": [f"tests.deployments.routers.{router}"],
        },
    )


def test_local_time_without_use_tz(play):
    play("messages", "clock_changes", settings={"USE_TZ": False, "TIME_ZONE": "Europe/Berlin"})


def test_a_database_with_a_time_zone_of_its_own(play):
    play(
        "messages",
        "clock_changes",
        database={"TIME_ZONE": "Europe/Berlin"},
        settings={"TIME_ZONE": "America/New_York"},
    )
