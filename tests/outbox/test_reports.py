"""`reply_to`: one report for each ending, of a delivery or a message."""

from decimal import Decimal
from io import StringIO

import pytest
import time_machine
from django.core.management import call_command
from django.db import transaction
from django.utils import timezone

from django_actors import MessageReport, outbox, testing
from django_actors.exceptions import (
    MailboxFull,
    MessageFailed,
    Rejected,
    Unauthorized,
)
from django_actors.models import Delivery, Message
from tests.outbox.actors import Clerk, Listener, heard
from tests.outbox.queues import DAY, HOUR, TTL, stored

pytestmark = pytest.mark.django_db

listener, clerk = Listener.ref("l"), Clerk.ref("c")


def reports():
    """Those that have arrived since the last time of asking."""
    heard.clear()
    testing.drain(deliveries=False)
    return list(heard)


@pytest.mark.parametrize(
    ("verdict", "fields"),
    [
        (outbox.Success({"id": 1.0}), ("success", {"id": 1.0}, None)),
        (outbox.Dead("gone"), ("dead", None, "gone")),
        (outbox.Suppressed("opted out"), ("suppressed", None, "opted out")),
    ],
)
def test_the_ack_that_ends_a_delivery_reports_once(queue, t0, verdict, fields):
    delivery = queue.enqueue(payload={"n": 1}, reply_to=listener.delivered)
    [lost] = queue.claim(t0)
    outbox.ack(queue.claim(t0 + HOUR)[0], outbox.Retry("busy"), now=t0 + HOUR)
    [claimed] = queue.claim(t0 + DAY)
    assert not Message.objects.exists()
    assert outbox.ack_many([(lost, verdict), (claimed, verdict)], now=t0 + DAY) == [lost]
    assert outbox.ack_many([(claimed, verdict)], now=t0 + DAY) == [claimed]
    assert reports() == [outbox.DeliveryReport(delivery.delivery_id, *fields, {"n": 1})]
    assert listener.snapshot().reports == 1


def cancel(queue, t0, delivery):
    outbox.cancel(delivery.delivery_id)


def cancel_after_a_retry(queue, t0, delivery):
    outbox.ack(queue.claim(t0)[0], outbox.Retry("busy"), now=t0)
    outbox.cancel(delivery.delivery_id)


def expire(queue, t0, delivery):
    queue.claim(t0 + 2 * DAY)


def expire_in_flight(queue, t0, delivery):
    queue.claim(t0)
    queue.claim(t0 + 2 * DAY)


def lose_ten_claims(queue, t0, delivery):
    for n in range(11):
        queue.claim(t0 + 2 * n * TTL)


def use_up_attempts(queue, t0, delivery):
    for _ in range(3):
        outbox.ack(queue.claim(t0)[0], outbox.Retry("busy", after=0), now=t0)


def return_nonsense(queue, t0, delivery):
    outbox.ack(queue.claim(t0)[0], outbox.Success(object()), now=t0)


@pytest.mark.parametrize(
    ("end", "status"),
    [
        (cancel, "suppressed"),
        (cancel_after_a_retry, "dead"),
        (expire, "suppressed"),
        (expire_in_flight, "dead"),
        (lose_ten_claims, "dead"),
        (use_up_attempts, "dead"),
        (return_nonsense, "dead"),
    ],
)
def test_every_other_ending_of_a_delivery_reports_once(queue, t0, end, status):
    delivery = queue.enqueue("outbox.thrice", expires_at=t0 + DAY, reply_to=listener.delivered)
    end(queue, t0, delivery)
    assert (outbox.cancel(delivery.delivery_id), queue.claim(t0 + 3 * DAY)) == (False, [])
    [report] = reports()
    assert (report.delivery_id, report.status) == (delivery.delivery_id, status)
    assert report.error
    assert report.error == stored(delivery).error


def test_a_dead_delivery_that_is_retried_reports_again_and_refuses_its_old_record(queue, t0):
    delivery = queue.enqueue(reply_to=listener.delivered)
    [old] = queue.claim(t0)
    outbox.ack(old, outbox.Dead("gone"), now=t0)
    call_command("actors_retry", str(delivery.delivery_id), stdout=StringIO())
    [new] = queue.claim(t0)
    assert outbox.ack_many([(old, outbox.Dead("late")), (new, outbox.Success())], now=t0) == [old]
    assert [report.status for report in reports()] == ["dead", "success"]


def test_a_report_rolls_back_with_its_ack(queue, t0):
    queue.enqueue(reply_to=listener.delivered)
    [claimed] = queue.claim(t0)
    with transaction.atomic():
        outbox.ack(claimed, outbox.Success(), now=t0)
        assert Message.objects.count() == 1
        transaction.set_rollback(True)
    assert reports() == []


def test_each_row_of_a_digest_reports_to_its_own_actor():
    for name in "ab":
        outbox.enqueue("echo", digest_key="d", reply_to=Listener.ref(name).delivered)
    testing.drain()
    assert [Listener.ref(name).snapshot().reports for name in "ab"] == [1, 1]


def test_a_turn_hears_of_its_own_delivery_and_message():
    heard.clear()
    listener.send()
    listener.ask()
    testing.drain()
    by_type = {type(report): report for report in heard}
    assert by_type[outbox.DeliveryReport].result == {"from": "l"}
    assert by_type[MessageReport].outcome.result == {1: Decimal("9.90")}
    assert listener.snapshot().reports == 2


def test_no_size_or_depth_limit_stops_a_report(actors_settings):
    actors_settings(MAX_PAYLOAD_BYTES=1000)
    deep = "x" * 780
    for _ in range(99):
        deep = [deep]
    outbox.enqueue("echo", payload=deep, reply_to=listener.delivered)
    clerk.text.using(reply_to=listener.answered).enqueue(995)
    assert [report.outcome.result for report in reports()] == ["x" * 995]
    testing.drain(raise_errors=True)
    assert heard[-1].result == heard[-1].payload == deep


def test_no_mailbox_limit_stops_a_report():
    listener.idle.enqueue()
    listener.idle.enqueue()
    with pytest.raises(MailboxFull):
        listener.idle.enqueue()
    outbox.cancel(outbox.enqueue("echo", reply_to=listener.delivered).delivery_id)
    clerk.price.using(reply_to=listener.answered)()
    assert len(reports()) == 2


def test_a_destroyed_actor_is_owed_nothing_though_its_delivery_is_sent():
    listener.send()
    message = clerk.price.using(reply_to=listener.answered).enqueue()
    listener.destroy()
    listener.idle()
    testing.drain()
    assert (Delivery.objects.get().status, message.outcome().status) == ("success", "completed")
    assert listener.snapshot().reports == 0


def test_reply_to_must_take_that_kind_of_report():
    for wrong in listener.answered, listener.idle, print, "delivered":
        with pytest.raises(TypeError, match="reply_to"):
            outbox.enqueue("echo", reply_to=wrong)
    with pytest.raises(TypeError, match="Which actor"):
        outbox.enqueue("echo", reply_to=Listener.delivered)
    with pytest.raises(TypeError, match="reply_to"):
        clerk.price.using(reply_to=listener.delivered).enqueue()
    assert (Delivery.objects.count(), Message.objects.count()) == (0, 0)


def test_reply_to_outside_a_turn_asks_the_hook_and_the_report_does_not(actors_settings):
    asked = []

    def hook(request):
        asked.append((request.action, request.operation, request.arguments))
        return request.context == "owner"

    actors_settings(AUTHORIZE_MESSAGE=hook)
    with pytest.raises(Unauthorized):
        outbox.enqueue("echo", reply_to=listener.delivered)
    outbox.enqueue("echo", reply_to=Listener.ref("l", authorization_context="owner").delivered)
    testing.drain()
    assert asked == [("reply_to", "delivered", {})] * 2
    assert (Delivery.objects.count(), listener.snapshot().reports) == (1, 1)


@pytest.mark.parametrize(
    ("name", "arguments", "status"),
    [
        ("price", (), "completed"),
        ("refuse", (), "rejected"),
        ("give_up", (), "dead"),
        ("fail", (), "dead"),
        ("text", (2**20,), "dead"),
    ],
)
@pytest.mark.parametrize("called", [True, False], ids=["called", "enqueued"])
def test_a_message_reports_its_outcome_once(name, arguments, status, called):
    options = {"reply_to": listener.answered, "max_attempts": 1, "idempotency_key": "k"}
    send = getattr(clerk, name).using(**options)
    if not called:
        send.enqueue(*arguments)
    elif status == "completed":
        send(*arguments)
    else:
        with pytest.raises((Rejected, MessageFailed)):
            send(*arguments)
    [report] = reports()
    message = send.enqueue(*arguments)
    assert report == MessageReport(message.request_id, message.outcome())
    assert report.outcome.status == status
    assert reports() == []


def test_a_message_reports_only_after_its_last_attempt_and_again_when_retried():
    message = clerk.fail.using(reply_to=listener.answered, max_attempts=2).enqueue()
    for days in 1, 2:
        assert reports() == []
        with time_machine.travel(timezone.now() + days * DAY):
            [report] = reports()
        assert (report.outcome.attempts, report.outcome.error.name) == (2, "ValueError")
        assert message.retry()


@pytest.mark.parametrize("run_after", [None, HOUR], ids=["pending", "scheduled"])
@pytest.mark.parametrize("destroyed", [True, False], ids=["destroyed", "cancelled"])
def test_a_message_that_never_runs_reports_cancelled(run_after, destroyed):
    message = clerk.price.using(reply_to=listener.answered, run_after=run_after).enqueue()
    if not destroyed:
        assert (message.cancel(), message.cancel()) == (True, False)
        assert Message.objects.count() == 2
    clerk.destroy()
    assert [(r.request_id, r.outcome.status) for r in reports()] == [
        (message.request_id, "cancelled")
    ]
