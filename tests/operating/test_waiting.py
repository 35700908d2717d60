"""What `actors_status` and the doctor say of waiting deliveries, tasks and schedules."""

import json
from datetime import timedelta

import pytest
from django.utils import timezone

from django_actors import outbox, schedule, testing
from django_actors.db import database
from django_actors.models import Delivery
from django_actors.operating.status import status, task_functions, waiting_reasons
from tests.operating.outbox import NAME, claim, send

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("provider")]


@pytest.fixture
def waiting(command):
    def reasons():
        found = json.loads(command("actors_status", "--json").output)["waiting"]
        return {each["reason"]: each for each in found if each["channel"] == NAME}

    return reasons


def test_limits_that_nothing_has_used_are_no_reason(provider, waiting):
    provider(rate="1/h", rate_per_key="1/h", max_in_flight=1)
    send(), send(), send(run_after=60)
    assert waiting() == {}


def test_a_pause_is_a_reason_once_something_waits(command, waiting):
    command("actors_pause", NAME)
    assert waiting() == {}
    send()
    assert list(waiting()) == ["paused"]


def test_a_cap_is_a_reason_until_a_slot_is_free(provider, waiting, command):
    provider(max_in_flight=2)
    send(), send()
    first, _ = claim()
    assert waiting() == {}
    send()
    assert "provider: The cap is reached: 2 of 2 in flight." in command("actors_status").output
    outbox.ack(first, outbox.Success())
    assert waiting() == {}


def test_a_rate_is_a_reason_only_for_deliveries_that_could_otherwise_go(provider, waiting):
    provider(rate="1/h")
    send(order_key="k"), send(order_key="k"), send(run_after=60)
    assert len(claim()) == 1
    assert list(waiting()) == ["order_key"]
    send()
    assert waiting()["rate"]["limit"] == "1/h"


def test_a_rate_whose_starts_go_unused_is_no_reason(provider, waiting):
    provider(rate="1/h")
    for _ in range(3):
        send()
    Delivery.objects.update(next_attempt_at=timezone.now() - timedelta(days=1))
    assert len(claim(now=timezone.now() - timedelta(hours=2))) == 1
    assert waiting() == {}
    assert len(claim()) == 1
    assert list(waiting()) == ["rate"]


def test_a_rate_for_each_key_names_the_keys_that_wait_for_it(provider, waiting):
    provider(rate_per_key="1/h")
    send(fairness_key="busy"), send(fairness_key="busy"), send(fairness_key="done")
    assert len(claim()) == 2
    send(fairness_key="new")
    found = waiting()["rate_per_key"]
    assert (found["limit"], found["count"], found["fairness_keys"]) == ("1/h", 1, ["busy"])


def test_held_deliveries_are_counted_behind_their_heads(waiting, command):
    short, long = send(order_key="short"), send(order_key="\x1b[2Jlong")
    for key in "short", long.order_key, long.order_key, "alone":
        send(order_key=key)
    claim()
    found = waiting()["order_key"]
    heads = [(head["delivery_id"], head["held"]) for head in found["heads"]]
    assert (found["count"], heads) == (3, [(str(long.delivery_id), 2), (str(short.delivery_id), 1)])
    output = command("actors_status").output
    assert f"'\\x1b[2Jlong': 2 behind {long.delivery_id} (in flight" in output
    [capped] = waiting_reasons(database(), status(database()).channels, cap=2)
    assert str(capped.count) == "2+"


def test_failed_and_snoozed_deliveries_are_counted_with_the_first_time(waiting):
    send(), send(), send(run_after=30)
    failed, snoozed = claim()
    outbox.ack(failed, outbox.Retry("down", after=3600))
    outbox.ack(snoozed, outbox.Snooze(600))
    found, due = waiting()["retry_or_snooze"], Delivery.objects.get(pk=snoozed.id).next_attempt_at
    assert (found["count"], found["first_due_at"]) == (2, due.isoformat())


def test_tasks_are_counted_by_function(tasks, command):
    tasks.add.enqueue(1), tasks.add.enqueue(1, "x"), send(recipient="not.a.task")
    testing.drain()
    tasks.add.enqueue(2), tasks.echo.enqueue(1), tasks.echo.enqueue(2)
    found = json.loads(command("actors_status", "--json").output)["tasks"]
    assert [(t["function"], t["pending"], t["success"], t["dead"]) for t in found] == [
        ("tests.tasks.actors.add", 1, 1, 1),
        ("tests.tasks.actors.echo", 2, 0, 0),
    ]
    assert "tests.tasks.actors.echo (task:default)" in command("actors_status").output
    capped = task_functions(database(), status(database()).channels, cap=2)
    assert [str(each.pending) for each in capped] == ["1+", "2+"]


@pytest.mark.parametrize(
    ("every", "when"),
    [
        ("1d", "every day"),
        ("2d", "every 2 days"),
        ("90m", "every 1 hour 30 minutes"),
        (86_401, "every 1 day 1 second"),
        (1.5, "every 1.5 seconds"),
    ],
)
def test_an_interval_is_given_exactly_and_in_words(tasks, command, every, when):
    schedule(tasks.add, name="sums", every=every)(1)
    [found] = json.loads(command("actors_status", "--json").output)["schedules"]
    assert found["when"] == when


def test_schedules_are_listed_with_their_next_run(tasks, command):
    schedule(tasks.add, name="nightly", cron="0 3 * * *", timezone="UTC")(1)
    [found] = json.loads(command("actors_status", "--json").output)["schedules"]
    assert (found["name"], found["runs"]) == ("nightly", "tests.tasks.actors.add")
    assert found["next_run_at"].endswith("T03:00:00+00:00")
    output = command("actors_status").output
    assert "nightly (no live worker)" in output
    assert "03:00:00 UTC" in output


def test_the_doctor_says_why_a_digest_with_no_function_is_pending(provider, doctor):
    send()
    assert doctor().passed("code")
    send(digest_key="daily")
    [finding] = doctor().found("warning", "code")
    assert "1 delivery(ies) on the channel 'provider' have a digest_key" in finding
    provider().digest(lambda digest: None)
    assert doctor().passed("code")


def test_the_doctor_names_an_order_key_with_no_leader_and_its_fix_works(doctor, waiting):
    head, first = send(order_key="k"), send(order_key="k")
    claim()
    assert doctor().passed("order")
    Delivery.objects.filter(pk=head.pk).delete()
    assert (claim(), waiting()) == ([], {})
    [finding] = doctor().found("error", "order")
    assert "order key 'k'" in finding
    assert str(first.delivery_id) in finding
    send(order_key="k")
    assert doctor().passed("order")
    assert [each.id for each in claim()] == [first.pk]
