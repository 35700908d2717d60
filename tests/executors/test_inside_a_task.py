"""What a task can ask, save and answer. `drain` runs these tasks in the test's own thread."""

import asyncio
import functools
import os
from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

import django_actors
from django_actors import tasks
from django_actors.exceptions import (
    AckError,
    InvalidArguments,
    InvalidPayload,
    PayloadTooLarge,
)
from django_actors.models import Delivery
from django_actors.registry.schedules import declarations
from django_actors.testing import drain
from tests.executors.tasks import acount_pages, answer, count_pages, process_id
from tests.executors.workers import stored
from tests.tasks.framework import ours, signals, task

pytestmark = pytest.mark.django_db

on_one_database = pytest.mark.databases("sqlite")


def passing_through(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("supplied", *args, **kwargs)

    return wrapper


@task
def fail():
    raise LookupError


@task
@tasks.options(max_attempts=3, backoff="2h")
def fail_with_own_options():
    raise LookupError


@task
@tasks.options(max_attempts=1)
def fail_once():
    raise LookupError


@task
@passing_through
@tasks.options(max_attempts=3)
@tasks.options(backoff=lambda attempts: timedelta(hours=attempts * 10))
def fail_under_a_decorator(supplied):
    raise LookupError(supplied)


@task
@tasks.options(timeout=0.01)
async def impatient():
    await asyncio.sleep(60)


@task
@tasks.options(timeout=None)
async def patient():
    await asyncio.sleep(0.1)


@task
def describe_delivery():
    delivery = tasks.current()
    return [str(delivery.delivery_id), delivery.progress, delivery.stopping()]


@task
def save(value):
    tasks.current().save_progress({"a set"} if value == "a set" else value * 200)


@task
def export(report, *, pages=1):
    return [report, pages]


@task(takes_context=True)
def with_context(context, report):
    return report


@pytest.fixture
def clock():
    with time_machine.travel(timezone.now().replace(microsecond=0), tick=False) as traveller:
        yield traveller


@pytest.fixture
def finished():
    """The status of each result that `task_finished` has announced."""
    statuses = []

    def note(task_result, **details):
        statuses.append(task_result.status)

    signals.task_finished.connect(note)
    yield statuses
    signals.task_finished.disconnect(note)


def drained(result):
    drain()
    return stored(result)


def hours_between_attempts(result, clock):
    """Run the task until it ends, and return the wait before each retry."""
    waits = []
    while (row := drained(result)).status == "pending":
        waits.append((row.next_attempt_at - timezone.now()) / timedelta(hours=1))
        clock.move_to(row.next_attempt_at)
    return waits


@on_one_database
class TestOwnOptions:
    @pytest.fixture(autouse=True)
    def _queue(self, settings):
        options = {"max_attempts": 2, "backoff": lambda attempts: "1h", "timeout": 0.05}
        settings.TASKS = {"default": ours(default=options)}

    def test_a_task_without_any_has_its_queues(self, clock):
        assert hours_between_attempts(fail.enqueue(), clock) == [1]

    def test_more_attempts_and_a_backoff_replace_the_queues(self, clock, finished):
        waits = hours_between_attempts(fail_with_own_options.enqueue(), clock)
        assert waits == pytest.approx([2, 4], rel=0.5)
        assert finished == ["FAILED"]

    def test_fewer_attempts_replace_the_queues(self, clock, finished):
        assert hours_between_attempts(fail_once.enqueue(), clock) == []
        assert finished == ["FAILED"]

    def test_they_add_up_and_hold_under_another_decorator(self, clock):
        assert hours_between_attempts(fail_under_a_decorator.enqueue(), clock) == [10, 20]

    def test_a_time_limit_or_none_replaces_the_queues(self):
        assert "did not end within 0.01 s" in drained(impatient.enqueue()).error
        assert drained(patient.enqueue()).status == "success"


@on_one_database
def test_drain_runs_a_task_of_the_process_executor_inline():
    assert drained(process_id.enqueue()).result == os.getpid()


def test_the_reason_for_a_wait_goes_once_the_task_has_been_loaded(monkeypatch):
    result = answer.enqueue("snooze")
    with monkeypatch.context() as old_code:
        old_code.delattr("tests.executors.tasks.answer")
        assert "has no task 'answer'" in drained(result).error
    row = drained(result)
    assert (row.status, row.claim_count, row.error) == ("pending", 2, None)


@on_one_database
def test_current_gives_the_running_tasks_delivery_and_raises_anywhere_else():
    result = describe_delivery.enqueue()
    assert drained(result).result == [result.id, None, False]
    with pytest.raises(RuntimeError, match="works only inside a task"):
        describe_delivery.call()


class TestProgress:
    def test_each_attempt_finds_what_the_one_before_saved(self):
        row = drained(count_pages.enqueue())
        assert (row.result, row.progress, row.attempts) == ([0, 1, 2], [0, 1, 2], 3)

    def test_an_async_task_saves_it_and_may_ask_whether_to_stop(self):
        row = drained(acount_pages.enqueue())
        assert (row.result, row.progress, row.attempts) == ([False, False], 3, 1)

    @on_one_database
    @pytest.mark.parametrize(
        ("value", "error"), [("a set", InvalidPayload), ("long", PayloadTooLarge)]
    )
    def test_it_must_be_plain_json_within_the_size_limit(self, actors_settings, value, error):
        actors_settings(MAX_PAYLOAD_BYTES=500)
        assert drained(save.enqueue("x")).progress == "x" * 200
        result = save.enqueue(value)
        with pytest.raises(error, match="progress"):
            drain(raise_errors=True)
        assert stored(result).progress is None

    def test_only_the_present_claim_can_save_it(self):
        result = process_id.enqueue()
        [lost] = Delivery.objects.claim(node_id="first", ttl=10)
        lost.save_progress("early")
        [taken] = Delivery.objects.claim(node_id="second", now=timezone.now() + timedelta(hours=1))
        with pytest.raises(AckError):
            lost.save_progress("late")
        assert taken.progress == stored(result).progress == "early"
        # MySQL counts no changed row when the same value is saved again.
        taken.save_progress("early")


@on_one_database
@pytest.mark.parametrize(
    ("verdict", "status", "attempts", "error"),
    [
        ("success", "SUCCESSFUL", 1, None),
        ("retry", "READY", 1, "busy"),
        ("snooze", "READY", 0, None),
        ("dead", "FAILED", 1, "CannotBePickled: locked"),
        ("suppressed", "FAILED", 1, "opted out"),
    ],
)
def test_a_task_may_return_any_verdict(settings, finished, verdict, status, attempts, error):
    settings.TASKS = {"default": ours(default={"max_attempts": 2})}
    result = answer.enqueue(verdict)
    drain()
    result.refresh()
    assert (result.status, result.attempts) == (status, attempts)
    assert [error in each.traceback for each in result.errors] == ([True] if error else [])
    assert finished == ([] if status == "READY" else [status])
    if status == "SUCCESSFUL":
        assert result.return_value == {"pages": 3}


class TestExpiry:
    @pytest.mark.parametrize("as_time", [False, True])
    def test_a_task_runs_until_it_expires_and_not_after(self, clock, as_time):
        expires_at = timezone.now() + timedelta(hours=1) if as_time else "1h"
        expiring = tasks.using(process_id, expires_at=expires_at)
        assert drained(expiring.enqueue()).status == "success"
        late = expiring.enqueue()
        clock.shift(3601)
        assert drained(late).status == "suppressed"
        late.refresh()
        assert (late.status, late.attempts) == ("FAILED", 0)
        assert late.errors[0].traceback == "It expired before it was sent."

    @on_one_database
    def test_a_failure_after_the_expiry_is_announced_as_the_last(self, settings, clock, finished):
        settings.TASKS = {"default": ours(default={"max_attempts": 5})}

        def take_two_hours(**details):
            clock.shift(7200)

        signals.task_started.connect(take_two_hours)
        row = drained(tasks.using(fail, expires_at="1h").enqueue())
        signals.task_started.disconnect(take_two_hours)
        assert (row.status, finished) == ("dead", ["FAILED"])

    def test_a_resent_key_keeps_the_first_expiry(self, clock):
        keyed = tasks.using(process_id, idempotency_key="k", expires_at="1h")
        first, expected = keyed.enqueue(), timezone.now() + timedelta(hours=1)
        clock.shift(600)
        assert keyed.enqueue().id == first.id
        assert stored(first).expires_at == expected

    @on_one_database
    def test_each_occurrence_of_a_schedule_has_its_own(self, clock, request):
        request.addfinalizer(declarations.clear)
        django_actors.schedule(tasks.using(process_id, expires_at="5m"), name="s", every="1h")()
        for _ in range(3):
            drain()
            clock.shift(3600)
        lifetimes = [row.expires_at - row.created_at for row in Delivery.objects.all()]
        assert lifetimes == [timedelta(minutes=5)] * 2

    @on_one_database
    def test_a_schedule_refuses_one_fixed_time_for_all_its_occurrences(self, request):
        request.addfinalizer(declarations.clear)
        expiring = tasks.using(process_id, expires_at=timezone.now() + timedelta(days=1))
        with pytest.raises(InvalidArguments, match="expires_at"):
            django_actors.schedule(expiring, name="s", every="1h")()

    @on_one_database
    def test_what_is_no_time_is_refused_by_name(self):
        with pytest.raises(InvalidPayload, match="expires_at"):
            tasks.using(process_id, expires_at="tomorrow")


@on_one_database
class TestArguments:
    @pytest.mark.parametrize(
        ("args", "kwargs", "complaint"),
        [
            ([], {}, "missing a required argument: 'report'"),
            ([1, 2], {}, "too many positional arguments"),
            ([1], {"page": 2}, "unexpected keyword argument 'page'"),
        ],
    )
    @pytest.mark.parametrize("target", [export, with_context], ids=["plain", "takes_context"])
    def test_those_that_do_not_fit_are_refused_at_enqueue(self, target, args, kwargs, complaint):
        with pytest.raises(InvalidArguments, match=f"{target.name}: .*{complaint}"):
            target.enqueue(*args, **kwargs)
        assert not Delivery.objects.exists()

    def test_those_that_fit_are_passed(self):
        assert drained(export.enqueue(7, pages=2)).result == [7, 2]
        assert drained(with_context.enqueue(report=7)).result == 7

    def test_one_that_a_decorator_supplies_is_not_asked_for(self):
        assert drained(fail_under_a_decorator.enqueue()).error == "LookupError: supplied"
