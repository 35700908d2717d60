from datetime import timedelta
from uuid import uuid4

import pytest
from asgiref.sync import async_to_sync
from django.core.management import CommandError

import django_actors
from django_actors import outbox
from django_actors.exceptions import MessageFailed
from django_actors.models import Delivery, Message
from django_actors.testing import drain, fake_channel
from tests.lifecycle.actors import Alarm, NarrowAlarm, dead_message, faults
from tests.lifecycle.gates import Gate

pytestmark = pytest.mark.django_db

HOUR = timedelta(hours=1)


def dead_delivery(**options):
    delivery = outbox.enqueue("echo", payload={}, **options)
    with fake_channel("echo", outbox.Dead("no")):
        drain()
    return delivery


def failed_call(alarm):
    faults["call"] = ValueError()
    with pytest.raises(MessageFailed) as failure:
        alarm.ring("call")
    faults.clear()
    return failure.value.reference


def test_a_retry_puts_the_same_row_back_with_its_id_and_key(alarm):
    message = dead_message(alarm, idempotency_key="k")
    assert [async_to_sync(message.aretry)(), message.retry()] == [True, False]
    assert (message.outcome().status, message.outcome().error) == ("pending", None)
    alarm.ring.using(idempotency_key="k")()
    assert alarm.find_by(idempotency_key="k").request_id == message.request_id
    assert (message.outcome().status, Message.objects.count()) == ("completed", 1)
    assert alarm.snapshot().rung == ["ring"]


def test_only_a_dead_message_is_retried(alarm):
    completed = alarm.ring.enqueue()
    drain()
    scheduled, cancelled = (alarm.ring.using(run_after=HOUR).enqueue() for _ in range(2))
    cancelled.cancel()
    assert [message.retry() for message in (completed, scheduled, cancelled)] == [False] * 3
    assert drain() == 0


def test_a_retried_message_has_all_its_attempts_again(clock, alarm):
    message = dead_message(alarm)
    faults["ring"] = ValueError()
    message.retry()
    drain()
    assert (message.outcome().status, message.outcome().attempts) == ("pending", 1)
    clock.shift(HOUR)
    drain()
    assert (message.outcome().status, message.outcome().attempts) == ("dead", 2)


def test_each_ending_is_reported(alarm):
    listener = Alarm.ref("listener")
    dead_message(alarm, reply_to=listener.heard).retry()
    drain()
    assert listener.snapshot().rung == ["message dead", "message completed"]


def test_of_racing_retries_one_wins(race, alarm):
    message = dead_message(alarm)
    assert sorted(race(*[message.retry] * 3)) == [False, False, True]
    assert drain() == 1


@pytest.mark.parametrize("arguments", [[], ["--dry-run"], [uuid4(), "--all"]])
def test_the_command_needs_either_ids_or_filters(alarm, command, arguments):
    message = dead_message(alarm)
    with pytest.raises(CommandError, match="either ids or filters"):
        command("actors_retry", *arguments)
    assert message.outcome().status == "dead"


def test_ids_of_both_kinds_are_taken_in_any_usual_spelling(alarm, command):
    message, delivery = dead_message(alarm), dead_delivery(idempotency_key="k")
    dead_message(alarm, "not named")
    ids = message.request_id.hex.upper(), f" {message.request_id} ", delivery.delivery_id
    assert command("actors_retry", *ids) == "Retried 2.\n"
    assert drain() == 2
    again = outbox.enqueue("echo", payload={}, idempotency_key="k")
    assert (again.delivery_id, again.status, again.error) == (delivery.delivery_id, "success", None)


def test_one_wrong_id_retries_nothing(alarm, command):
    done, dead = alarm.ring.enqueue("done"), dead_message(alarm)
    for wrong, cause in (uuid4(), "No message"), ("7", "'7'"), (done.request_id, "completed"):
        with pytest.raises(CommandError, match=cause):
            command("actors_retry", dead.request_id, wrong)
    assert dead.outcome().status == "dead"


def test_filters_skip_a_failed_call_and_its_id_does_not(alarm, command):
    call = failed_call(alarm)
    assert command("actors_retry", "--all") == "Retried 0.\n"
    command("actors_retry", call.request_id)
    drain()
    assert alarm.snapshot().rung == ["call"]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (["--all"], "a A narrow ada bob"),
        (["--type", "LifecycleAlarm"], "a A"),
        (["--type", "lifecyclealarm "], "a A"),
        (["--type", "LifecycleAlarm", "--id", "A"], "A"),
        (["--operation", "ring"], "a A narrow"),
        (["--operation", "pay"], ""),
        (["--channel", "echo"], "ada bob"),
        (["--recipient", "ada"], "ada"),
        (["--since", "1h30m"], "narrow bob"),
    ],
)
def test_filters_choose_what_is_retried(clock, command, filters, expected):
    dead_message(Alarm.ref("a"))
    dead_message(Alarm.ref("A"))
    dead_delivery(recipient="ada")
    clock.shift(2 * HOUR)
    dead_message(NarrowAlarm.ref("narrow"))
    dead_delivery(recipient="bob")
    command("actors_retry", *filters)
    assert [
        *Message.objects.filter(status="pending").order_by("pk").values_list("actor_id", flat=True),
        *(row.recipient for row in Delivery.objects.filter(status="pending").order_by("pk")),
    ] == expected.split()


@pytest.mark.parametrize(
    ("filters", "cause"),
    [
        (["--type", "LifecycleAlarm", "--channel", "echo"], "not both"),
        (["--type", "LifecycleAlram"], "Did you mean LifecycleAlarm"),
        (["--channel", "ecko"], "Did you mean 'echo'"),
        (["--since", "7"], "ms, s, m, h, d or w"),
    ],
)
def test_a_bad_filter_is_refused_by_name(command, filters, cause):
    with pytest.raises(CommandError, match=cause):
        command("actors_retry", *filters)


def test_filters_reach_stored_work_whose_code_is_elsewhere(alarm, command):
    dead_message(alarm)
    dead_delivery()
    Message.objects.update(actor_type="Elsewhere")
    Delivery.objects.update(channel="elsewhere")
    assert command("actors_retry", "--type", "Elsewhere") == "Retried 1.\n"
    assert command("actors_retry", "--channel", "elsewhere") == "Retried 1.\n"


def test_a_dry_run_lists_the_work_and_changes_nothing(command):
    message, delivery = dead_message(Alarm.ref("\x1b[2J")), dead_delivery()
    out = command("actors_retry", "--all", "--dry-run")
    assert all(str(part) in out for part in (message.request_id, delivery.delivery_id, "retry 2."))
    assert "\x1b" not in out
    assert drain() == 0


def test_many_messages_come_back_in_the_order_they_were_sent(alarm, command):
    labels = [str(number) for number in range(210)]
    for label in labels:
        faults[label] = ValueError()
        alarm.ring.using(max_attempts=1).enqueue(label)
    drain()
    faults.clear()
    assert command("actors_retry", "--all") == "Retried 210.\n"
    drain()
    assert alarm.snapshot().rung == labels


def test_a_retry_overrides_an_expiry_that_has_passed(clock, command):
    delivery = dead_delivery(expires_at=HOUR)
    clock.shift(2 * HOUR)
    command("actors_retry", delivery.delivery_id)
    drain()
    assert Delivery.objects.get().status == "success"


@pytest.mark.parametrize("by", ["id", "filter"])
def test_a_digest_comes_back_whole_under_its_own_id(command, by):
    rows = [outbox.enqueue("echo", payload=n, digest_key="daily") for n in range(3)]
    with fake_channel("echo", outbox.Dead("no")) as first:
        drain()
    selector = rows[1].delivery_id if by == "id" else "--all"
    assert command("actors_retry", selector, "--dry-run").endswith("Would retry 3.\n")
    assert command("actors_retry", selector) == "Retried 3.\n"
    with fake_channel("echo") as second:
        assert drain() == 1
    assert [(r.digest_id, r.payload) for r in second] == [(r.digest_id, r.payload) for r in first]


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_a_locked_actor_is_named_and_the_rest_go_on(race, alarm, command, actors_settings):
    held, free = dead_message(alarm), dead_message(Alarm.ref("free"))
    actors_settings(CALL_TIMEOUT=0.05)
    gate = Gate()

    def hold():
        with django_actors.atomic(alarm, timeout=10):
            gate.hold()

    def retry():
        gate.wait_until_reached()
        try:
            command("actors_retry", "--all")
        finally:
            gate.opened.set()

    assert isinstance(race(hold, retry)[1], CommandError)
    assert (held.outcome().status, free.outcome().status) == ("dead", "pending")
    assert command.out == "Retried 1.\n"
    assert str(held.request_id) in command.err


def test_the_administration_hook_guards_the_command(alarm, command, actors_settings):
    message = dead_message(alarm)
    actors_settings(AUTHORIZE_ADMINISTRATION=lambda request: False)
    for selector in "--all", message.request_id:
        with pytest.raises(CommandError, match="AUTHORIZE_ADMINISTRATION"):
            command("actors_retry", selector)
    assert message.outcome().status == "dead"
