from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from django_actors import outbox
from django_actors.exceptions import ActorBusy, ActorDestroyed, MessageGone, Rejected
from django_actors.models import Delivery, Instance, Message
from django_actors.testing import drain, fake_channel
from tests.lifecycle.actors import Alarm, dead_message, script, turn
from tests.lifecycle.gates import ROW_WAIT, Gate, forced
from tests.lifecycle.rows import finished_messages

pytestmark = pytest.mark.django_db

HOUR = timedelta(hours=1)


def rows_of(actor_id):
    return [model.objects.filter(actor_id=actor_id).count() for model in (Instance, Message)]


def post(self):
    outbox.enqueue("echo", payload={}, reply_to=self.posted)


def refuse(self):
    raise Rejected("no", "No.")


def test_destroy_deletes_state_messages_reminders_and_keys(clock, alarm):
    alarm.ring.using(idempotency_key="k")("old")
    dead_message(alarm, "dead")
    turn(alarm, lambda self: self.remind(self.ring, every=HOUR)("reminder"))
    alarm.ring.using(run_after=HOUR).enqueue("scheduled")
    alarm.ring.enqueue("pending")
    assert alarm.destroy() is True
    assert (rows_of("a"), alarm.exists(), alarm.snapshot().rung) == ([0, 0], False, [])
    assert alarm.find_by(idempotency_key="k") is None
    alarm.ring.using(idempotency_key="k")("new")
    clock.shift(2 * HOUR)
    drain()
    assert alarm.snapshot().rung == ["new"]


def test_destroy_says_whether_there_was_anything_and_leaves_no_row(alarm):
    assert alarm.destroy() is False
    assert rows_of("a") == [0, 0]
    alarm.ring.enqueue()
    assert [async_to_sync(alarm.adestroy)(), alarm.destroy()] == [True, False]


def test_keys_that_outlived_their_messages_are_something_to_destroy(alarm, command):
    with pytest.raises(Rejected):
        alarm.run.using(idempotency_key="k")(script(refuse))
    command("actors_prune", "--older-than", "0s")
    assert alarm.destroy() is True
    assert alarm.find_by(idempotency_key="k") is None


def test_destroy_takes_a_long_history_and_spares_other_actors():
    finished_messages(2200, days_ago=1)
    Message.objects.exclude(actor_id="0").update(actor_id="a")
    for id_ in "A", "a ", "á":
        Alarm.ref(id_).ring()
    Alarm.ref("a").destroy()
    assert [rows_of(id_) for id_ in ("a", "A", "a ", "á")] == [[0, 0], *[[1, 1]] * 3]
    assert rows_of("0") == [0, 22]


def test_destroy_rolls_back_with_the_callers_transaction(alarm):
    alarm.ring()
    with transaction.atomic():
        alarm.destroy()
        transaction.set_rollback(True)
    assert alarm.snapshot().rung == ["ring"]


@pytest.mark.parametrize("method", ["outcome", "wait", "cancel", "retry"])
def test_a_reference_says_that_its_actor_was_destroyed(alarm, method):
    message = alarm.ring.enqueue()
    alarm.destroy()
    with pytest.raises(ActorDestroyed) as gone:
        getattr(message, method)()
    assert isinstance(gone.value, MessageGone)


@pytest.mark.parametrize("reborn", [False, True])
def test_work_that_it_sent_goes_on_and_reports_to_nobody(alarm, reborn):
    other = Alarm.ref("other")
    turn(alarm, post)
    turn(alarm, lambda self: other.ring.using(reply_to=self.heard).enqueue() and None)
    cancelled = other.ring.using(reply_to=alarm.heard).enqueue("cancelled")
    alarm.ring.using(reply_to=alarm.heard).enqueue("to itself")
    alarm.destroy()
    if reborn:
        alarm.ring("reborn")
    cancelled.cancel()
    with fake_channel("echo") as sent:
        drain()
    assert (len(sent), other.snapshot().rung) == (1, ["ring"])
    assert rows_of("a") == [int(reborn)] * 2


def test_dead_work_that_is_retried_afterwards_reports_to_nobody(alarm, command):
    turn(alarm, post)
    with fake_channel("echo", outbox.Dead("no")):
        dead_message(Alarm.ref("other"), reply_to=alarm.heard)
    assert sorted(alarm.snapshot().rung) == ["delivery dead", "message dead"]
    alarm.destroy()
    command("actors_retry", "--all")
    assert drain() == 2
    assert rows_of("a") == [0, 0]


def test_others_hear_that_their_unfinished_messages_were_cancelled(alarm):
    listener = Alarm.ref("listener")
    alarm.ring.using(reply_to=listener.heard)()
    alarm.ring.using(reply_to=listener.heard).enqueue()
    alarm.destroy()
    drain()
    assert listener.snapshot().rung == ["message completed", "message cancelled"]


def test_destroy_waits_for_a_turn_and_takes_all_that_it_wrote(race, alarm):
    def busy(self):
        self.rung.append("busy")
        self.remind(self.ring, after=0)()
        alarm.ring.enqueue()
        post(self)

    alarm.ring()
    assert forced(race, lambda: turn(alarm, busy), alarm.destroy, blocks_at="") == [None, True]
    assert drain() == 1
    assert rows_of("a") == [0, 0]


def test_destroy_gives_up_on_a_turn_that_outlasts_the_time_out(race, alarm, actors_settings):
    gate = Gate()
    alarm.ring()

    def destroy():
        gate.wait_until_reached()
        actors_settings(CALL_TIMEOUT=0.05)
        try:
            return alarm.destroy()
        finally:
            gate.opened.set()

    turned, destroyed = race(lambda: turn(alarm, lambda self: gate.hold()), destroy)
    assert (turned, type(destroyed)) == (None, ActorBusy)
    assert alarm.snapshot().rung == ["ring"]


def test_a_worker_that_found_mail_before_the_destroy_brings_nothing_back(race, alarm):
    alarm.ring()
    alarm.ring.enqueue()
    alarm.ring.using(run_after=0).enqueue()
    assert forced(race, alarm.destroy, drain, blocks_at="SELECT i.id") == [True, 0]
    assert rows_of("a") == [0, 0]


@pytest.mark.parametrize("first", ["ack", "destroy"])
def test_destroy_racing_an_ack_leaves_no_report(race, alarm, first):
    turn(alarm, post)
    [claimed] = Delivery.objects.claim(node_id="node")

    def ack():
        outbox.ack(claimed, outbox.Success())

    if first == "ack":
        assert forced(race, ack, alarm.destroy, blocks_at=ROW_WAIT) == [None, True]
    else:
        assert forced(race, alarm.destroy, ack, blocks_at=ROW_WAIT) == [True, None]
    assert drain() == 0
    assert (rows_of("a"), Delivery.objects.get().status) == ([0, 0], "success")


@pytest.mark.parametrize("first", ["report", "destroy"])
def test_destroy_racing_the_turn_that_owes_it_a_report_leaves_none(race, alarm, first):
    alarm.ring()
    message = Alarm.ref("other").ring.using(reply_to=alarm.heard).enqueue()
    if first == "report":
        assert forced(race, message.wait, alarm.destroy, blocks_at=ROW_WAIT) == [None, True]
    else:
        assert forced(race, alarm.destroy, message.wait, blocks_at=ROW_WAIT) == [True, None]
    assert drain() == 0
    assert (rows_of("a"), message.outcome().status) == ([0, 0], "completed")


def test_two_actors_that_owe_each_other_reports_are_destroyed_together(race, alarm):
    other = Alarm.ref("other")
    alarm.ring.using(reply_to=other.heard).enqueue()
    other.ring.using(reply_to=alarm.heard).enqueue()
    assert forced(race, alarm.destroy, other.destroy, blocks_at=ROW_WAIT) == [True, True]
    assert rows_of("a") == rows_of("other") == [0, 0]


@pytest.mark.parametrize("method", ["wait", "cancel"])
def test_destroy_racing_a_waiter_or_a_cancel_brings_nothing_back(race, alarm, method):
    alarm.ring()
    message = alarm.ring.enqueue()
    blocks_at = "SELECT i.id"
    destroyed, answer = forced(race, alarm.destroy, getattr(message, method), blocks_at=blocks_at)
    assert destroyed is True
    assert isinstance(answer, ActorDestroyed) if method == "wait" else answer is False
    assert rows_of("a") == [0, 0]
