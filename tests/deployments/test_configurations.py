"""One scenario, under the settings that projects really have."""

import pytest
from django.db import connection

from django_actors import outbox
from django_actors.models import Delivery, Message, Worker
from tests.faults.actors import Subject
from tests.faults.workers import PATIENCE, endings, finish
from tests.harness import environment

pytestmark = pytest.mark.timeout(240)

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
def test_claims_the_heartbeat_and_turns_go_on_while_sends_fill_djangos_pool(
    workers, gate, eventually
):
    for _ in range(5):
        outbox.enqueue("faults.held", payload=gate.path)
    child = workers.start(database=options(pool=True), CLAIM_TTL=1.5, TURN_TIMEOUT=3600)
    eventually(lambda: len(gate.arrivals) == 4, PATIENCE)

    def earliest_expiry():
        return min(Delivery.objects.values_list("claim_expires_at", flat=True))

    for _ in range(2):
        expiry = earliest_expiry()
        eventually(lambda expiry=expiry: earliest_expiry() > expiry, 20)
    assert Worker.objects.exists()
    Subject.ref("s").write.enqueue("a")
    eventually(lambda: endings(Message) == {("completed", 1)})
    assert len(gate.arrivals) == 4
    gate.open()
    finish()

    assert gate.arrivals == child.worker_ids * 5
    assert endings(Delivery) == {("success", 1)}


@postgres
def test_turns_do_not_wait_for_djangos_pool(workers, gate, eventually):
    for number in range(4):
        Subject.ref(number).hold.enqueue(gate.path)
    child = workers.start("--burst", database=options(pool={"min_size": 1, "max_size": 1}))
    eventually(lambda: len(gate.arrivals) == 4)
    gate.open()

    assert child.wait(PATIENCE) == 0
    assert endings(Message) == {("completed", 1)}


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
