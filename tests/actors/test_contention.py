"""Time-outs, races, deadlocks and lost connections."""

import threading
import time
from datetime import timedelta

import pytest
import time_machine
from django.db import OperationalError, connection, transaction
from django.utils import timezone

from django_actors.exceptions import ActorBusy, CallTimeout
from django_actors.models import Instance, Message
from django_actors.testing import drain
from tests.actors.connections import PATIENCE, elsewhere, in_background, uncommitted
from tests.actors.scripted import Scripted, step
from tests.testapp.actors import Cart, Journal
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db(transaction=True)
on_servers = pytest.mark.databases("postgres", "mariadb", "mysql")
new_or_existing = pytest.mark.parametrize("exists", [False, True], ids=["new", "existing"])


def journal(exists):
    actor = Journal.ref("j")
    if exists:
        actor.write("first")
    return actor


def test_a_call_behind_a_failing_message_times_out_and_still_runs(actors_settings):
    actors_settings(RETRY_BACKOFF=60, CALL_TIMEOUT=0.05)
    actor = Journal.ref("j")
    actor.fail.enqueue("a", times=1)
    with pytest.raises(CallTimeout) as timeout:
        actor.write("b")
    reference = timeout.value.reference
    assert elsewhere(reference.outcome).status == "pending"
    with pytest.raises(CallTimeout):
        reference.wait(timeout=0)
    with time_machine.travel(timezone.now() + timedelta(hours=1)):
        assert reference.wait(timeout=5) == 2


@on_servers
@new_or_existing
@pytest.mark.parametrize("commit", [True, False], ids=["commit", "rollback"])
def test_a_call_does_not_wait_past_its_time_out_for_an_uncommitted_call(exists, commit):
    actor = journal(exists)
    with uncommitted(lambda: actor.write("held"), commit=commit):
        with pytest.raises(CallTimeout) as timeout:
            actor.write.using(timeout=0.05)("late")
        assert elsewhere(timeout.value.reference.outcome).status == "pending"
    drain()
    assert actor.snapshot().entries == ["first"] * exists + ["held"] * commit + ["late"]


@pytest.mark.databases("sqlite")
def test_a_send_raises_actor_busy_and_stores_nothing_while_sqlite_stays_locked():
    write = Journal.ref("j").write.using(timeout=0.05)
    with uncommitted(lambda: Note.objects.create(text="held")):
        for send in write, write.enqueue:
            with pytest.raises(ActorBusy):
                send("late")
    assert not Message.objects.exists()
    assert write("now") == 1


@new_or_existing
def test_a_snapshot_gives_committed_state_without_waiting(exists):
    actor = journal(exists)
    with uncommitted(lambda: actor.write("held")):
        assert (actor.exists(), actor.snapshot().entries) == (exists, ["first"] * exists)


def test_a_turn_that_has_started_in_the_caller_runs_past_the_time_out():
    overrun = step(lambda self: time.sleep(0.1) or "done")
    assert Scripted.ref("s").run.using(timeout=0.02)(overrun) == "done"


@new_or_existing
def test_racing_calls_lose_no_update(race, exists):
    actor = journal(exists)
    results = race(*[lambda: actor.write.using(timeout=PATIENCE)("x")] * 6)
    assert set(results) == set(range(1 + exists, 7 + exists))
    assert Instance.objects.count() == 1


def test_racing_calls_and_enqueues_of_one_key_commit_it_once(race):
    add = Cart.ref("c").add.using(idempotency_key="k", timeout=PATIENCE)
    assert race(*[lambda: add("tea"), lambda: add.enqueue("tea").wait(PATIENCE)] * 3) == [1] * 6
    assert (Message.objects.count(), Cart.ref("c").count()) == (1, 1)


def test_each_senders_call_runs_after_its_own_enqueue_whoever_else_sends(race):
    actor = Journal.ref("j")

    def sender(name):
        def send():
            for number in range(0, 10, 2):
                actor.write.using(timeout=PATIENCE).enqueue(f"{name}{number}")
                actor.write.using(timeout=PATIENCE)(f"{name}{number + 1}")

        return send

    assert race(*map(sender, "abc")) == [None] * 3
    for name in "abc":
        assert "".join(entry[1] for entry in actor.read() if entry[0] == name) == "0123456789"


@pytest.mark.parametrize("commit", [True, False], ids=["commit", "rollback"])
@pytest.mark.parametrize("first", ["call", "enqueue"])
@pytest.mark.parametrize("second", ["call", "enqueue"])
def test_a_send_waits_for_an_uncommitted_send_of_its_key(first, second, commit):
    add = Cart.ref("c").add.using(idempotency_key="k", timeout=PATIENCE)
    go = threading.Event()

    def resend():
        go.wait(PATIENCE)
        return add("tea") if second == "call" else add.enqueue("tea").wait(PATIENCE)

    send = add if first == "call" else add.enqueue
    with in_background(resend) as resent, uncommitted(lambda: send("tea"), commit=commit):
        go.set()
        with pytest.raises(TimeoutError):
            resent.result(0.1)
    assert resent.result() == Message.objects.count() == Cart.ref("c").count() == 1


def opposite_lockers():
    """Two steps that deadlock on their first run, and the list of their starts."""
    ids = [Note.objects.create(text=text).pk for text in "ab"]
    barrier, starts = threading.Barrier(2), []

    def locker(first, second):
        def turn(self):
            starts.append(first)
            self.entries.append("locked")
            Note.objects.select_for_update().get(pk=first)
            if starts.count(first) == 1:
                barrier.wait(PATIENCE)
            Note.objects.select_for_update().get(pk=second)
            return self.current_message.attempt

        return step(turn)

    return locker(*ids), locker(*ids[::-1]), starts


@on_servers
def test_a_deadlock_in_a_turn_is_retried_and_costs_no_attempt(race):
    left, right, starts = opposite_lockers()
    a, b = Scripted.ref("a"), Scripted.ref("b")
    sent = b.run.using(max_attempts=1).enqueue(right)
    assert race(lambda: a.run.using(timeout=PATIENCE)(left), lambda: sent.wait(PATIENCE)) == [1, 1]
    assert len(starts) == 3
    assert list(Message.objects.values_list("status", "attempts")) == [("completed", 1)] * 2
    assert a.snapshot().entries == b.snapshot().entries == ["locked"]


@on_servers
def test_a_deadlock_in_the_callers_transaction_reaches_the_caller(race):
    left, right, _ = opposite_lockers()
    call = transaction.atomic(lambda actor_id, name: Scripted.ref(actor_id).run(name))
    results = race(lambda: call("a", left), lambda: call("b", right))
    assert {type(result) for result in results} == {int, OperationalError}
    assert Message.objects.count() == 1


@on_servers
def test_lock_failures_that_a_turn_keeps_causing_are_free_only_up_to_a_cap():
    note = Note.objects.create(text="held")
    lock = step(lambda self: Note.objects.select_for_update(nowait=True).get(pk=note.pk).pk)
    sent = Scripted.ref("s").run.using(max_attempts=1).enqueue(lock)
    with (
        uncommitted(lambda: Note.objects.select_for_update().get(pk=note.pk)),
        time_machine.travel(timezone.now(), tick=False) as clock,
    ):
        drain()
        assert (sent.outcome().status, sent.outcome().attempts) == ("pending", 0)
        for _ in range(30):
            clock.shift(timedelta(hours=1))
            drain()
    assert (sent.outcome().status, sent.outcome().attempts) == ("dead", 1)


def losing_its_connection_once():
    starts = []

    def turn(self):
        starts.append(Note.objects.create(text="once"))
        if len(starts) == 1:
            with connection.cursor() as cursor:
                cursor.execute(
                    "SELECT pg_terminate_backend(pg_backend_pid())"
                    if connection.vendor == "postgresql"
                    else "KILL CONNECTION_ID()"
                )
        return [len(starts), self.current_message.attempt]

    return step(turn)


@pytest.mark.databases("postgres", "mariadb")
def test_a_connection_lost_in_a_turn_is_retried_and_costs_no_attempt():
    assert Scripted.ref("s").run(losing_its_connection_once()) == [2, 1]
    assert Note.objects.count() == Message.objects.get().attempts == 1


@pytest.mark.databases("postgres", "mariadb")
def test_a_connection_lost_in_the_callers_transaction_reaches_the_caller():
    with pytest.raises(OperationalError), transaction.atomic():
        Scripted.ref("s").run(losing_its_connection_once())
    assert Note.objects.count() == Message.objects.count() == 0
