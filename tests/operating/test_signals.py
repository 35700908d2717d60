import logging

import pytest
from django.db import connection, transaction

from django_actors import outbox, testing
from django_actors.exceptions import MessageFailed, Rejected
from django_actors.models import Delivery, Message
from django_actors.signals import delivery_finished, message_finished
from tests.testapp.actors import Cart, Journal

pytestmark = pytest.mark.django_db(transaction=True)

SECRET = "hunter2"


@pytest.fixture
def connect():
    connected = []

    def add(signal, receiver):
        signal.connect(receiver)
        connected.append((signal, receiver))

    yield add
    for signal, receiver in connected:
        signal.disconnect(receiver)


@pytest.fixture
def heard(connect):
    calls = []
    for signal in message_finished, delivery_finished:
        connect(signal, lambda signal, **named: calls.append(named))
    return calls


def finish_message():
    Cart.ref("c").add("tea")


def finish_delivery():
    outbox.enqueue("echo", recipient="ada", payload={})
    [claimed] = Delivery.objects.claim(node_id="a")
    outbox.ack(claimed, outbox.Success(7))


each_signal = pytest.mark.parametrize("finish", [finish_message, finish_delivery])


def test_message_finished_names_the_message_and_its_outcome(heard):
    finish_message()
    [named] = heard
    assert named.pop("outcome").result == 1
    assert named == {
        "sender": Cart,
        "request_id": Message.objects.get().request_id,
        "actor_type": "Cart",
        "actor_id": "c",
        "operation": "add",
    }


def test_delivery_finished_names_the_delivery_and_its_end(heard):
    finish_delivery()
    assert heard == [
        {
            "sender": Delivery,
            "delivery_id": Delivery.objects.get().delivery_id,
            "channel": "echo",
            "recipient": "ada",
            "status": "success",
            "result": 7,
            "error": None,
        }
    ]


def test_every_way_to_end_is_signalled_and_a_failed_attempt_is_not(heard):
    with pytest.raises(Rejected):
        Cart.ref("c").add("tea", 0)
    with pytest.raises(MessageFailed):
        Journal.ref("j").give_up()
    Cart.ref("c").add.enqueue("tea").cancel()
    outbox.cancel(outbox.enqueue("echo", payload={}).delivery_id)
    Journal.ref("j").fail.enqueue("x")
    outbox.enqueue("echo", payload={})
    with testing.fake_channel("echo", result=outbox.Retry("later")):
        testing.drain()
    statuses = [named.get("status") or named["outcome"].status for named in heard]
    assert statuses == ["rejected", "dead", "cancelled", "suppressed"]


@each_signal
def test_a_signal_waits_for_the_commit(connect, finish):
    in_transaction = []
    for signal in message_finished, delivery_finished:
        connect(signal, lambda **_: in_transaction.append(connection.in_atomic_block))
    with transaction.atomic():
        finish()
        assert in_transaction == []
    assert in_transaction == [False]


@each_signal
def test_what_is_rolled_back_is_never_signalled(heard, finish):
    with transaction.atomic(), transaction.atomic():
        finish()
        transaction.set_rollback(True)
    assert heard == []


def test_a_receiver_that_raises_is_logged_and_changes_nothing(connect, caplog):
    later = []
    for signal in message_finished, delivery_finished:
        connect(signal, lambda **_: 1 / 0)
        connect(signal, lambda sender, **_: later.append(sender))
    assert Cart.ref("c").add("tea") == 1
    finish_delivery()
    assert (Message.objects.get().status, Delivery.objects.get().status) == ("completed", "success")
    assert later == [Cart, Delivery]
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError] * 2


def test_the_doctors_round_trip_sends_no_signal_and_logs_nothing(heard, command, caplog):
    caplog.set_level(logging.DEBUG, "django_actors")
    assert command("actors_doctor").passed("round trip")
    finish_message()
    assert [named["sender"] for named in heard] == [Cart]
    assert [record.actor_type for record in caplog.records] == ["Cart"]


class TestLogRecords:
    @pytest.fixture(autouse=True)
    def _everything(self, caplog):
        caplog.set_level(logging.DEBUG, "django_actors")

    def test_each_attempt_has_request_id_actor_operation_and_attempt(self, caplog):
        sent = Journal.ref("j").fail.using(max_attempts=2).enqueue("x")
        testing.drain()
        Message.objects.update(due_at=Message.objects.get().created_at)
        testing.drain()
        found = [
            (r.levelname, r.request_id, r.actor_type, r.actor_id, r.operation, r.attempt)
            for r in caplog.records
        ]
        about = (str(sent.request_id), "Journal", "j", "fail")
        assert found == [("WARNING", *about, 1), ("ERROR", *about, 2)]
        assert caplog.records[1].exc_info[0] is ValueError

    def test_a_delivery_has_its_id_channel_and_attempt(self, caplog):
        sent = outbox.enqueue("echo", payload={})
        with testing.fake_channel("echo", result=outbox.Dead("no")):
            testing.drain()
        found = [(r.levelname, r.delivery_id, r.channel, r.attempt) for r in caplog.records]
        about = (str(sent.delivery_id), "echo", 1)
        assert found == [("WARNING", *about), ("ERROR", *about)]

    def test_none_holds_arguments_payloads_or_results(self, caplog):
        Journal.ref("j").write(SECRET)
        Journal.ref("j").read()
        Cart.ref("c").add.enqueue(SECRET, 0)
        Cart.ref("c").add.enqueue("tea")
        Message.objects.filter(pk=Message.objects.latest("pk").pk).update(
            arguments={"sku": "tea", "quantity": SECRET}, max_attempts=1
        )
        outbox.enqueue("echo", payload={"password": SECRET})
        testing.drain()
        assert len(caplog.records) == 5
        assert SECRET not in caplog.text
        assert not [record for record in caplog.records if SECRET in repr(vars(record))]

    def test_an_actor_id_cannot_forge_a_line(self, caplog):
        Cart.ref("c\nERROR forged").add("tea")
        [record] = caplog.records
        assert "\n" not in record.getMessage()
