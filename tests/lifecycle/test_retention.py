import gc
import tracemalloc
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connection

from django_actors import outbox
from django_actors.exceptions import ActorDestroyed, MessageGone, NonRetryableError
from django_actors.models import Delivery, Instance, Message
from django_actors.testing import drain
from tests.lifecycle.actors import Alarm, dead_message, faults, turn
from tests.lifecycle.gates import Gate
from tests.lifecycle.rows import finished_deliveries, finished_messages, old_profiles

pytestmark = pytest.mark.django_db

DAY, SECOND = timedelta(days=1), timedelta(seconds=1)


def statuses():
    return sorted(row.status for model in (Message, Delivery) for row in model.objects.all())


def one_of_each(days_ago):
    for status in "completed", "rejected", "cancelled", "dead":
        finished_messages(1, days_ago, status)
    for status in "success", "suppressed", "dead":
        finished_deliveries(1, days_ago, status)


def test_finished_rows_stay_for_30_days_and_dead_ones_for_180(clock, command):
    one_of_each(days_ago=0)
    left = []
    for wait in 30 * DAY - SECOND, 2 * SECOND, 150 * DAY - 2 * SECOND, 2 * SECOND:
        clock.shift(wait)
        command("actors_prune")
        left.append(statuses())
    assert len(left[0]) == 7
    assert left[1:] == [["dead", "dead"], ["dead", "dead"], []]


@pytest.mark.parametrize(
    ("setting", "value", "gone"),
    [
        ("MESSAGE_RETENTION", "7 days", {"completed", "rejected", "cancelled"}),
        ("DELIVERY_RETENTION", "36H", {"success", "suppressed"}),
        ("DEAD_RETENTION", 7 * DAY, {"dead"}),
    ],
)
def test_each_setting_governs_its_own_rows(command, actors_settings, setting, value, gone):
    one_of_each(days_ago=8)
    before = statuses()
    actors_settings(**{setting: value})
    command("actors_prune")
    assert statuses() == [status for status in before if status not in gone]


@pytest.mark.parametrize("value", [30, "30"])
def test_a_retention_with_no_unit_is_refused(command, actors_settings, value):
    actors_settings(MESSAGE_RETENTION=value)
    with pytest.raises(ImproperlyConfigured, match=r"MESSAGE_RETENTION.*no unit"):
        command("actors_prune")


def test_unfinished_work_and_state_are_never_pruned(clock, alarm, command):
    turn(alarm, lambda self: self.remind(self.ring, every=DAY)("reminder"))
    alarm.ring("state")
    retried = dead_message(alarm, "retried")
    faults["failing"] = ValueError()
    alarm.ring.enqueue("failing")
    drain()
    retried.retry()
    for _ in range(2):
        outbox.enqueue("echo", payload={})
    Delivery.objects.claim(node_id="node", limit=1)
    clock.shift(1000 * DAY)
    command("actors_prune")
    assert statuses() == ["in_flight", "pending", "pending", "pending", "scheduled"]
    assert alarm.snapshot().rung == ["state"]


def test_age_counts_from_the_end_and_a_pruned_reference_says_so(clock, alarm, command):
    message = alarm.ring.using(run_after=40 * DAY).enqueue()
    clock.shift(40 * DAY)
    drain()
    command("actors_prune")
    assert message.outcome().status == "completed"
    clock.shift(31 * DAY)
    command("actors_prune")
    with pytest.raises(MessageGone, match="pruned") as gone:
        message.outcome()
    assert not isinstance(gone.value, ActorDestroyed)


@pytest.mark.parametrize("then", ["pending", "dead"])
def test_a_row_that_is_retried_while_it_is_being_pruned_stays(race, clock, alarm, command, then):
    message, gate = dead_message(alarm), Gate()
    clock.shift(200 * DAY)

    def hold_once_listed(execute, sql, params, *rest):
        if hold_once_listed.armed and not gate.reached.is_set():
            gate.hold()
        hold_once_listed.armed |= "django_actors_message" in sql and "dead" in (params or ())
        return execute(sql, params, *rest)

    def prune():
        hold_once_listed.armed = False
        with connection.execute_wrapper(hold_once_listed):
            command("actors_prune")

    def retry():
        gate.wait_until_reached()
        message.retry()
        if then == "dead":
            faults["ring"] = NonRetryableError()
            drain()
        gate.opened.set()

    assert race(prune, retry) == [None, None]
    assert message.outcome().status == then


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_pruning_waits_for_no_turn(race, command):
    finished_messages(3, days_ago=31)
    gate = Gate()

    def prune():
        gate.wait_until_reached()
        command("actors_prune")
        gate.opened.set()

    assert race(lambda: turn(Alarm.ref(0), lambda self: gate.hold()), prune) == [None, None]
    assert [row.operation for row in Message.objects.all()] == ["run"]


def test_a_burst_worker_prunes_a_backlog_of_several_batches(spawn):
    finished_messages(1100, days_ago=31)
    one_of_each(days_ago=181)
    one_of_each(days_ago=29)
    assert spawn.unsupervised_worker("--burst").wait() == 0
    assert len(statuses()) == 7


def test_a_running_worker_keeps_pruning(spawn, eventually):
    finished_messages(1, days_ago=1)
    worker = spawn.unsupervised_worker(actors={"MESSAGE_RETENTION": "1s"})
    eventually(lambda: not Message.objects.exists())
    finished_messages(1, days_ago=0)
    eventually(lambda: not Message.objects.exists())
    assert worker.running


def cost(command, name):
    """The statements that a command sends, and the most memory that it holds."""
    count = 0

    def counting(execute, *arguments):
        nonlocal count
        count += 1
        return execute(*arguments)

    gc.collect()
    # That emptied Python's caches of small tuples. Their refilling would pass for growth.
    [tuple([None] * size) for size in range(1, 21) for _ in range(2000)]
    tracemalloc.start()
    try:
        with connection.execute_wrapper(counting):
            command(name)
        return count, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_pruning_ten_times_the_rows_takes_ten_times_the_statements_in_the_same_memory(
    command, monkeypatch
):
    monkeypatch.setattr("django_actors.operating.prune.BATCH", 100)
    command("actors_prune")
    costs = []
    for rows in 300, 3000:
        finished_messages(rows, days_ago=31)
        costs.append(cost(command, "actors_prune"))
        assert not Message.objects.exists()
    (few, low), (many, high) = costs
    assert few < many <= 10 * few
    assert high < 2 * low


def test_migrating_ten_times_the_rows_takes_ten_times_the_statements_in_the_same_memory(
    command, monkeypatch
):
    # Small batches, so that a quick test spans many of them.
    monkeypatch.setattr("django_actors.operating.migrate.BATCH", 20)
    costs = []
    for rows in 1, 60, 600:
        # Long ids, so that holding them all would show.
        old_profiles(f"{rows} {number:>240}" for number in range(rows))
        costs.append(cost(command, "actors_migrate"))
        assert not Instance.objects.filter(state_version=1).exists()
    _, (few, low), (many, high) = costs
    assert 5 * few < many <= 10 * few
    assert high < 2 * low
