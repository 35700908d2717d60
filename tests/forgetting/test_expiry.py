"""An actor that has been idle for `actor_expires_after` is destroyed, unless it awaits work."""

from datetime import timedelta
from functools import partial

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_actors import Actor, outbox
from django_actors.exceptions import InvalidPayload
from django_actors.models import Delivery, Instance, Message
from django_actors.registry import actor_types
from django_actors.testing import drain
from tests.forgetting.actors import Desk, Session
from tests.lifecycle.actors import turn
from tests.lifecycle.gates import Gate

pytestmark = pytest.mark.django_db

DAY = timedelta(days=1)
SESSION = Session.ref("s")


def sessions(ids, used=100 * DAY):
    now = timezone.now()
    like = {"actor_type": Session.actor_type, "state": {"uses": 1}, "state_version": 1}
    times = {"created_at": now - 200 * DAY, "updated_at": now - used}
    Instance.objects.bulk_create(Instance(actor_id=str(id_), **like, **times) for id_ in ids)


def test_an_actor_goes_once_it_has_run_no_operation_for_that_long(clock, command, desk):
    desk.file("never expires")
    SESSION.use.using(idempotency_key="k")()
    left = []
    for days, uses in (89, True), (89, False), (2, False):
        clock.shift(days * DAY)
        command("actors_prune")
        left.append(SESSION.exists())
        SESSION.use() if uses else SESSION.count()
    assert left == [True, True, False]
    assert "Destroyed 1 idle actor(s) of the type forgetting.Session." in command.out
    assert (desk.exists(), SESSION.use.using(idempotency_key="k")()) == (True, 1)


def test_a_dry_run_counts(command):
    sessions(["s"])
    assert "Would destroy 1 idle actor(s)" in command("actors_prune", "--dry-run")
    assert SESSION.exists()


def test_a_dry_run_counts_the_actors_whose_last_messages_it_would_delete(clock, command):
    for id_ in "s", "waiting":
        Session.ref(id_).use()
    Session.ref("waiting").use.enqueue()
    clock.shift(100 * DAY)
    assert "Would destroy 1 idle actor(s)" in command("actors_prune", "--dry-run")
    assert "Destroyed 1 idle actor(s)" in command("actors_prune")


def dead_delivery():
    outbox.enqueue("echo", reply_to=SESSION.posted)
    [claimed] = Delivery.objects.claim(node_id="node")
    outbox.ack(claimed, outbox.Dead("no"))
    drain()


REASONS = {
    "pending": SESSION.use.enqueue,
    "scheduled": lambda: SESSION.use.using(run_after="1000d").enqueue(),
    "reminder": lambda: turn(SESSION, lambda self: self.remind(self.use, every="1000d")()),
    "delivery": lambda: outbox.enqueue("echo", reply_to=SESSION.posted),
    "dead delivery": dead_delivery,
    "message": lambda: Desk.ref("d").file.using(reply_to=SESSION.answered).enqueue(""),
}


@pytest.mark.parametrize("reason", REASONS)
def test_it_stays_for_as_long_as_something_is_to_come(clock, command, reason):
    SESSION.use()
    REASONS[reason]()
    clock.shift(100 * DAY)
    command("actors_prune")
    assert SESSION.exists()
    Message.objects.all().delete()
    Delivery.objects.all().delete()
    command("actors_prune")
    assert not SESSION.exists()


def test_it_stays_while_an_outcome_can_be_looked_up(clock, command, actors_settings):
    actors_settings(MESSAGE_RETENTION="100d")
    SESSION.use()
    for days, exists in (99, True), (2, False):
        clock.shift(days * DAY)
        command("actors_prune")
        assert SESSION.exists() is exists


def test_pages_of_actors_that_stay_hide_none_and_active_ones_are_read_once(clock, command):
    sessions(range(250))
    for id_ in range(250):
        Session.ref(id_).use.using(run_after="1000d").enqueue()
    sessions(range(250, 500), used=DAY)
    sessions(range(500, 750))
    assert "Destroyed 250 " in command("actors_prune")
    Message.objects.all().delete()
    assert "Destroyed 250 " in command("actors_prune")
    with CaptureQueriesContext(connection) as statements:
        assert "Destroyed" not in command("actors_prune")
    # Each type that expires costs two statements, and other test modules define such types too.
    expiring = [kind for kind in actor_types.values() if kind.expires_after]
    assert sum("django_actors_instance" in s["sql"] for s in statements) == 2 * len(expiring)
    clock.shift(90 * DAY)
    assert "Destroyed 250 " in command("actors_prune")


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_an_actor_that_is_being_called_is_passed_over(race, command):
    sessions(["s", "idle"])
    gate = Gate()

    def prune():
        gate.wait_until_reached()
        try:
            return command("actors_prune")
        finally:
            gate.opened.set()

    _, said = race(partial(turn, SESSION, lambda self: gate.hold()), prune)
    assert ("Destroyed 1 " in said, SESSION.use()) == (True, 2)


def test_an_actor_that_is_called_just_before_it_is_locked_stays(race, command):
    sessions(["s"])
    gate, seen = Gate(), []

    def pause(execute, sql, *rest):
        if seen and not gate.reached.is_set():
            gate.hold()
        if "EXISTS" in sql:
            seen.append(sql)
        return execute(sql, *rest)

    def prune():
        with connection.execute_wrapper(pause):
            return command("actors_prune")

    def call():
        gate.wait_until_reached()
        with transaction.atomic():
            SESSION.use()
        gate.opened.set()

    said, _ = race(prune, call)
    assert ("Destroyed" not in said, SESSION.count()) == (True, 2)


def test_a_worker_expires_actors(worker):
    sessions(range(300))
    sessions(["s"], used=DAY)
    assert worker("--burst").wait() == 0
    assert [row.actor_id for row in Instance.objects.all()] == ["s"]


@pytest.mark.parametrize(("given", "why"), [(90, "no unit"), ("90", "no unit"), ("0s", "zero")])
def test_an_age_that_would_surprise_is_refused_where_it_is_declared(given, why):
    with pytest.raises(InvalidPayload, match=f"Brief.actor_expires_after.*{why}"):
        type("Brief", (Actor,), {"actor_expires_after": given})
