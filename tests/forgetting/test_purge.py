"""`destroy(purge=True)` also removes what the actor's turns sent."""

from functools import partial

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from django_actors import outbox
from django_actors.exceptions import (
    AckError,
    ActorBusy,
    CallInsideTurn,
    IdempotencyConflict,
    InvalidArguments,
    MessagePruned,
    Rejected,
    Unauthorized,
)
from django_actors.models import Delivery, Instance, Message
from django_actors.signals import message_finished
from django_actors.testing import drain
from tests.forgetting.actors import Desk, Person, heard
from tests.forgetting.scenes import DESK, MARK, live_a_life, write
from tests.harness.markers import columns_holding
from tests.lifecycle.actors import scripts, turn
from tests.lifecycle.gates import ROW_WAIT, Gate, forced
from tests.lifecycle.rows import finished_messages

pytestmark = pytest.mark.django_db


def test_a_purge_leaves_nothing_where_a_destroy_leaves_much(person):
    live_a_life(person)
    person.destroy()
    assert columns_holding(MARK) >= {
        *("delivery.recipient", "delivery.payload", "delivery.result", "delivery.error"),
        *("message.arguments", "message.result", "instance.remembered_keys"),
    }
    assert [person.destroy(purge=True), person.destroy(purge=True)] == [True, False]
    assert columns_holding(MARK) == set()
    assert not Instance.objects.filter(actor_type=Person.actor_type).exists()


@pytest.mark.parametrize("pruned", ["MESSAGE_RETENTION", "DELIVERY_RETENTION"])
def test_it_reaches_what_outlived_the_rows_that_led_to_it(
    person, clock, command, actors_settings, pruned
):
    live_a_life(person)
    actors_settings(**{pruned: "1d"})
    clock.shift(2 * 86400)
    command("actors_prune")
    assert "instance.remembered_keys" in columns_holding(MARK)
    assert async_to_sync(person.adestroy)(purge=True) is True
    assert columns_holding(MARK) == set()


def test_a_long_history_goes_whole(person):
    live_a_life(person)
    finished_messages(250, days_ago=0)
    Message.objects.filter(operation="ring").update(actor_type=Person.actor_type, actor_id="p")
    turn(person, lambda self: [write() and None for _ in range(201)])
    person.destroy(purge=True)
    assert (columns_holding(MARK), Message.objects.filter(actor_id="p").count()) == (set(), 0)


def test_it_takes_nothing_of_another_actor(person):
    live_a_life(Person.ref("P"), "kept")
    write("kept")
    drain()
    before = [list(m.objects.order_by("pk").values()) for m in (Message, Delivery)]
    live_a_life(person)
    person.destroy(purge=True)
    assert list(Delivery.objects.order_by("pk").values()) == before[1]
    assert list(Message.objects.order_by("pk").values())[: len(before[0])] == before[0]
    with pytest.raises(IdempotencyConflict):
        DESK.file.using(idempotency_key="from P")("changed")


def test_a_key_that_it_sent_still_runs_only_once(person):
    live_a_life(person)
    filed = DESK.snapshot().filed
    person.destroy(purge=True)
    with pytest.raises(MessagePruned):
        DESK.file.using(idempotency_key="from p")(MARK)
    assert DESK.snapshot().filed == filed


def test_pruned_key_rows_last_no_longer_than_the_remembered_keys(person, command, actors_settings):
    actors_settings(RETAINED_IDEMPOTENCY_KEYS=1)
    for key in "first-key", "second-key":
        turn(
            person, lambda self, key=key: DESK.file.using(idempotency_key=key).enqueue("") and None
        )
        drain()
        command("actors_prune", "--older-than", "0s")
        assert "prunedkey.idempotency_key" in columns_holding(key)
    assert columns_holding("first-key") == set()
    DESK.destroy()
    assert columns_holding("second-key") == set()


def test_a_report_that_is_waiting_arrives_with_only_the_ending(person):
    person.rename.using(reply_to=DESK.answered)(MARK)
    with pytest.raises(Rejected):
        person.refuse.using(reply_to=DESK.answered)(MARK)
    person.rename.using(reply_to=DESK.answered).enqueue(MARK)
    person.destroy(purge=True)
    drain()
    assert [report.outcome.status for report in heard] == ["completed", "rejected", "cancelled"]
    assert (heard[1].outcome.rejection.code, MARK in repr(heard)) == ("no", False)


def test_what_its_next_life_sends_meanwhile_is_left(transactional_db, person):
    def live_again(**_):
        message_finished.disconnect(live_again)
        turn(person, lambda self: write("next life") and None)

    turn(person, lambda self: write() and None)
    # Its end is signalled between the destruction and the erasure.
    person.rename.enqueue("cancelled")
    message_finished.connect(live_again)
    person.destroy(purge=True)
    assert [row.recipient for row in Delivery.objects.all()] == ["next life"]


def test_the_hook_is_asked_for_a_purge(person, actors_settings):
    live_a_life(person)
    actors_settings(AUTHORIZE_DESTROY=lambda request: request.action == "destroy")
    with pytest.raises(Unauthorized, match="'purge'"):
        person.destroy(purge=True)
    assert person.exists()
    actors_settings(AUTHORIZE_DESTROY=lambda request: request.action == "purge")
    assert person.destroy(purge=True) is True


def test_it_is_refused_inside_a_turn_and_for_anything_but_a_bool(person):
    with pytest.raises(InvalidArguments, match="purge is str"):
        person.destroy(purge="no")

    def purge(self):
        with pytest.raises(CallInsideTurn):
            DESK.destroy(purge=True)

    turn(person, purge)


def test_it_rolls_back_with_the_callers_transaction(person):
    live_a_life(person)
    before = columns_holding(MARK)
    with transaction.atomic():
        person.destroy(purge=True)
        assert columns_holding(MARK) == set()
        transaction.set_rollback(True)
    assert (columns_holding(MARK), person.snapshot().name) == (before, MARK)


def test_it_takes_what_a_turn_that_it_waited_for_sent(race, person):
    def send(self):
        self.name = MARK
        write(reply_to=DESK.posted)

    answers = forced(
        race,
        lambda: turn(person, send),
        lambda: person.destroy(purge=True),
        blocks_at=r"SELECT (GET_LOCK|pg_advisory_xact_lock)",
    )
    assert (answers, columns_holding(MARK)) == ([None, True], set())


def claimed_letter(person):
    turn(person, lambda self: write(reply_to=DESK.posted) and None)
    [claimed] = Delivery.objects.claim(node_id="node")
    return claimed


def test_it_empties_the_report_of_an_ack_that_came_just_before(race, person):
    claimed = claimed_letter(person)
    answers = forced(
        race,
        lambda: outbox.ack(claimed, outbox.Success(claimed.payload)),
        lambda: person.destroy(purge=True),
        blocks_at=ROW_WAIT,
    )
    assert (answers, columns_holding(MARK)) == ([None, True], set())
    drain()
    assert [(report.status, report.payload, report.result) for report in heard] == [
        ("success", None, None)
    ]


def test_an_ack_that_comes_just_after_is_refused(race, person):
    claimed = claimed_letter(person)
    purged, acked = forced(
        race,
        lambda: person.destroy(purge=True),
        lambda: outbox.ack(claimed, outbox.Success(claimed.payload)),
        blocks_at=ROW_WAIT,
    )
    assert (purged, type(acked), columns_holding(MARK)) == (True, AckError, set())
    drain()
    assert [(report.status, report.payload) for report in heard] == [("dead", None)]


def while_held(race, gate, hold, act):
    """Run `act` while `hold` waits at the gate, and return both results."""

    def then():
        gate.wait_until_reached()
        try:
            return act()
        finally:
            gate.opened.set()

    return race(hold, then)


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_it_empties_a_report_that_is_being_run_and_does_not_wait_for_it(race, person):
    claimed, gate = claimed_letter(person), Gate()
    outbox.ack(claimed, outbox.Success(claimed.payload))
    scripts["hearing"] = lambda report: gate.hold()
    assert while_held(race, gate, drain, lambda: person.destroy(purge=True)) == [1, True]
    assert columns_holding(MARK) == set()


@pytest.mark.databases("postgres", "mariadb", "mysql")
@pytest.mark.parametrize(("busy", "said"), [("p", "Nothing was stored"), ("d", "Purge again")])
def test_a_purge_that_meets_a_busy_actor_says_so_and_the_next_finishes(
    race, person, actors_settings, busy, said
):
    live_a_life(person)
    actors_settings(CALL_TIMEOUT=0.1)
    gate, actor = Gate(), person if busy == "p" else DESK
    hold = partial(turn, actor, lambda self: gate.hold())
    _, error = while_held(race, gate, hold, lambda: person.destroy(purge=True))
    assert (type(error), said in str(error), person.exists()) == (ActorBusy, True, busy == "p")
    assert person.destroy(purge=True) is True
    assert columns_holding(MARK) == set()


def test_a_report_that_had_yet_to_run_loses_its_bound_arguments_when_it_has(person, desk):
    def send(self):
        listener = partial(Desk.ref("listener").answered, about=MARK)
        desk.file.using(reply_to=listener).enqueue("text")

    turn(person, send)
    desk.file("it runs the pending messages")
    person.destroy(purge=True)
    assert columns_holding(MARK) == {"message.arguments"}
    drain()
    assert (len(heard), columns_holding(MARK)) == (1, set())
