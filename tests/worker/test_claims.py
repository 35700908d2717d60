"""How many deliveries a worker claims at a time, and which thread acks them."""

import io
import threading
import time
from collections import Counter

import pytest
from django.core.management import call_command
from django.db import InterfaceError, OperationalError
from django.db.backends.signals import connection_created

from django_actors import outbox
from django_actors.models import Delivery
from django_actors.signals import delivery_finished
from django_actors.worker.in_flight import InFlight

pytestmark = pytest.mark.django_db(transaction=True)


@outbox.channel("claims.narrow", concurrency=1)
def narrow(delivery):
    time.sleep(delivery.payload["seconds"])


@pytest.fixture
def slow_rounds(monkeypatch):
    """Slow each step of the thread that claims, as many channels or a distant database would."""
    extend_claims = InFlight.extend_claims

    def slowly(*arguments, **options):
        time.sleep(0.2)
        extend_claims(*arguments, **options)

    monkeypatch.setattr(InFlight, "extend_claims", slowly)


def sizes_of_claims(count, seconds):
    for _ in range(count):
        outbox.enqueue("claims.narrow", recipient="r", payload={"seconds": seconds})
    call_command("actors_worker", "--burst", "--channel=claims.narrow", stdout=io.StringIO())
    sent = Delivery.objects.filter(status="success")
    sizes = list(Counter(sent.values_list("attempted_at", flat=True)).values())
    assert sum(sizes) == count
    return sizes


def test_claims_of_quick_sends_grow_although_the_worker_is_slow_to_come_back(slow_rounds):
    assert max(sizes_of_claims(21, seconds=0)) > 3


def test_claims_of_slow_sends_stay_small(slow_rounds):
    assert max(sizes_of_claims(7, seconds=0.11)) <= 2


@pytest.fixture
def ackers(monkeypatch):
    """Collects the name of the thread that acks each delivery. Two sends make a large ack."""
    monkeypatch.setattr("django_actors.worker.acks._MIN_SENDS_HANDED_OVER", 2)
    names = []

    def note_thread(**arguments):
        names.append(threading.current_thread().name)

    delivery_finished.connect(note_thread)
    yield names
    delivery_finished.disconnect(note_thread)


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_a_backlog_is_acked_beside_the_claims_and_a_lone_send_is_not(ackers):
    sizes_of_claims(1, seconds=0)
    assert ackers == ["actors-deliveries"]
    Delivery.objects.all().delete()
    sizes_of_claims(60, seconds=0)
    assert len(ackers) == 61
    assert "actors-acks-1" in ackers


@pytest.mark.databases("postgres", "mariadb", "mysql")
@pytest.mark.parametrize(
    "error",
    [InterfaceError("Too many connections."), OperationalError(1226, "max_user_connections")],
    ids=["the server's limit", "the user's limit"],
)
def test_a_backlog_is_acked_although_the_second_thread_gets_no_connection(ackers, error):
    def refuse(connection, **arguments):
        if threading.current_thread().name == "actors-acks-1":
            refusals.append(connection.close())
            raise error

    refusals = []
    connection_created.connect(refuse)
    try:
        sizes_of_claims(20, seconds=0)
    finally:
        connection_created.disconnect(refuse)
    assert refusals
    assert ackers == ["actors-deliveries"] * 20
