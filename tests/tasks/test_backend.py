"""What Django promises of a task backend."""

import signal
import sys
import uuid
from datetime import datetime, timedelta
from functools import partial

import django
import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone, translation
from django.utils.safestring import mark_safe

from django_actors import bulk, outbox, testing
from django_actors.exceptions import NonRetryableError, QueryMutatedState, Rejected
from django_actors.models import Delivery
from tests.tasks import actors
from tests.tasks.actors import Clerk, add, echo, fail, ran, succeed_on
from tests.tasks.framework import (
    InvalidTask,
    default_task_backend,
    exceptions,
    ours,
    signals,
    task,
)

pytestmark = pytest.mark.django_db


def finished(result):
    testing.drain()
    result.refresh()
    return result


@pytest.fixture
def heard():
    events = []

    def note(name, sender, task_result, **details):
        events.append((name, task_result.status, sys.exc_info()[0]))

    receivers = {name: partial(note, name) for name in ("enqueued", "started", "finished")}
    for name, receiver in receivers.items():
        getattr(signals, f"task_{name}").connect(receiver)
    yield events
    for name, receiver in receivers.items():
        getattr(signals, f"task_{name}").disconnect(receiver)


def test_a_task_is_ready_until_it_runs_and_then_has_its_value():
    result = add.enqueue(40, b=2)
    assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
    assert (result.args, result.kwargs, result.backend) == ([40], {"b": 2}, "default")
    with pytest.raises(ValueError, match="not finished"):
        _ = result.return_value

    assert finished(result).return_value == 42
    assert (result.errors, result.worker_ids) == ([], ["drain"])
    assert None not in (result.enqueued_at, result.started_at, result.finished_at)
    assert result.last_attempted_at == result.started_at
    assert add.get_result(result.id) == default_task_backend.get_result(result.id) == result
    row = Delivery.objects.get(delivery_id=result.id)
    assert (row.channel, row.recipient, row.result) == ("task:default", add.module_path, 42)


def test_the_backend_supports_all_that_django_asks_about():
    features = "defer", "async_task", "get_result", "priority"
    assert all(getattr(default_task_backend, f"supports_{name}") for name in features)


def test_a_claimed_task_is_running():
    result = add.enqueue(1)
    [claimed] = Delivery.objects.claim(node_id="here", channels=["task:default"])
    result.refresh()
    assert (result.status, result.worker_ids) == ("RUNNING", ["here"])
    assert result.started_at == claimed.claimed_at


def test_an_async_task_runs_and_the_async_twins_work():
    result = async_to_sync(actors.halve.aenqueue)(5)
    testing.drain()
    async_to_sync(result.arefresh)()
    assert result.return_value == 2.5
    assert async_to_sync(actors.halve.aget_result)(result.id) == result


def test_a_task_that_raises_gets_one_attempt_and_keeps_its_error():
    result = finished(fail.enqueue())
    [error] = result.errors
    assert (result.status, result.attempts, error.exception_class) == ("FAILED", 1, LookupError)
    assert "in fail" in error.traceback
    assert "LookupError: not yet" in error.traceback
    assert None not in (result.started_at, result.finished_at)


def test_a_queue_may_give_more_attempts_and_the_context_counts_them(settings):
    settings.TASKS = {"default": ours(reports={"max_attempts": 20, "backoff": 0})}
    result = finished(succeed_on.using(queue_name="reports", priority=7).enqueue(13))
    assert result.return_value == [13, result.id, "RUNNING", 7, "reports"]
    assert (result.attempts, len(result.errors)) == (13, 10)
    assert result.started_at <= result.last_attempted_at


def test_a_cancelled_task_has_failed_and_says_why():
    result = echo.enqueue(1)
    assert outbox.cancel(result.id)
    assert (finished(result).status, result.attempts, ran) == ("FAILED", 0, [])
    assert "cancelled" in result.errors[0].traceback
    assert issubclass(result.errors[0].exception_class, Exception)


def test_a_higher_priority_goes_first():
    for priority in 0, -100, 100, 5.0:
        echo.using(priority=priority).enqueue(priority)
    testing.drain()
    assert ran == [100, 5, 0, -100]


def test_a_deferred_task_waits_for_its_time(clock):
    later = echo.using(run_after=timezone.now() + timedelta(hours=1), priority=3)
    result = later.enqueue(1)
    clock.shift(3599)
    assert finished(result).status == "READY"
    clock.shift(1)
    assert finished(result).status == "SUCCESSFUL"
    assert echo.get_result(result.id).task == later


def test_values_make_a_round_trip_through_json():
    result = finished(echo.enqueue({1: (b"a", mark_safe("b")), "n": None}))
    assert ran == [result.return_value] == [{"1": ["a", "b"], "n": None}]


@pytest.mark.parametrize(
    ("value", "error"), [(datetime(2030, 1, 1), TypeError), (float("nan"), ValueError)]
)
def test_an_argument_that_is_not_json_is_refused(value, error):
    with pytest.raises(error):
        echo.enqueue(value)
    assert not Delivery.objects.exists()


def test_a_value_that_is_not_json_fails_the_task_with_no_further_attempt(settings, heard):
    settings.TASKS = {"default": ours(default={"max_attempts": 3, "backoff": 0})}
    result = finished(actors.give_a_set.enqueue())
    assert (result.status, result.attempts) == ("FAILED", 1)
    assert [error.exception_class for error in result.errors] == [TypeError]
    assert heard[-1] == ("finished", "FAILED", TypeError)


def test_only_a_tasks_id_has_a_result():
    mail = outbox.enqueue("email", recipient="a@example.com", payload={"subject": "", "body": "b"})
    for unknown in str(uuid.uuid4()), "nonsense", 7, str(mail.delivery_id):
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            default_task_backend.get_result(unknown)
    with pytest.raises(exceptions.TaskResultMismatch):
        add.get_result(echo.enqueue(1).id)


def test_the_three_signals_follow_a_task(heard):
    finished(add.enqueue(1))
    statuses = [event[:2] for event in heard]
    assert statuses == [("enqueued", "READY"), ("started", "RUNNING"), ("finished", "SUCCESSFUL")]


@pytest.mark.parametrize(
    ("for_good", "starts", "error"), [(False, 2, LookupError), (True, 1, NonRetryableError)]
)
def test_only_the_last_failure_finishes_a_task(settings, heard, for_good, starts, error):
    settings.TASKS = {"default": ours(default={"max_attempts": 2, "backoff": 0})}
    finished(fail.enqueue(for_good))
    assert heard[1:] == [("started", "RUNNING", None)] * starts + [("finished", "FAILED", error)]


def test_a_receiver_that_raises_does_not_fail_the_task():
    def broken(**details):
        raise RuntimeError

    signals.task_finished.connect(broken)
    try:
        assert finished(add.enqueue(1)).return_value == 1
    finally:
        signals.task_finished.disconnect(broken)


def test_a_task_commits_with_its_transaction_or_turn():
    with transaction.atomic():
        echo.enqueue("rolled back")
        transaction.set_rollback(True)
    with pytest.raises(Rejected):
        Clerk.ref(1).delegate("regretted", regret=True)
    with pytest.raises(QueryMutatedState):
        Clerk.ref(1).sneak()
    Clerk.ref(1).delegate("kept")
    testing.drain()
    assert ran == ["kept"]


def test_tasks_can_be_enqueued_in_bulk():
    with bulk():
        results = [add.enqueue(number, 1) for number in range(3)]
    assert [finished(result).return_value for result in results] == [1, 2, 3]


def test_a_task_has_what_its_sender_carried(actors_settings):
    actors_settings(CARRY=["django_actors.carriers.language"])
    with translation.override("de"):
        result = actors.language.enqueue()
    assert finished(result).return_value == "de"


def test_a_task_costs_no_more_statements_than_another_delivery():
    def statements(enqueue):
        with CaptureQueriesContext(connection) as captured:
            enqueue()
            testing.drain()
        return len(captured)

    mail = {"recipient": "a@example.com", "payload": {"subject": "s", "body": "b"}}
    assert statements(lambda: add.enqueue(1)) <= statements(lambda: outbox.enqueue("email", **mail))


@pytest.mark.parametrize("path", ["tests.tasks.actors.not_a_task", "gone.task"])
def test_a_stored_name_that_is_no_task_here_runs_nothing_and_waits_for_another_worker(path):
    result = add.enqueue(1)
    Delivery.objects.update(recipient=path)
    assert (finished(result).status, ran) == ("READY", [])
    delivery = Delivery.objects.get()
    assert (delivery.status, delivery.attempts) == ("pending", 0)
    assert f"{path} could not be loaded" in delivery.error


@pytest.mark.parametrize("path", ["this.s", "pip.__main__.x", "x", "os.getpid"])
def test_a_stored_name_that_can_be_no_task_runs_nothing_and_fails(path):
    result = add.enqueue(1)
    Delivery.objects.update(recipient=path)
    assert (finished(result).status, ran) == ("FAILED", [])
    assert not {"this", "pip.__main__"} & sys.modules.keys()


def test_a_task_that_no_worker_could_find_is_refused():
    with pytest.raises(InvalidTask, match="not_a_task is not a Task"):
        task(actors.not_a_task).enqueue()
    assert not Delivery.objects.exists()


def test_the_outbox_refuses_a_queues_channel():
    with pytest.raises(ValueError, match="task queue"):
        outbox.enqueue("task:default", recipient=add.module_path)


@pytest.mark.django_db(transaction=True)
def test_a_killed_workers_task_runs_again(spawn, child_settings, tmp_path):
    result = actors.crash_once.enqueue(str(tmp_path / "crashed"))
    options = {"settings": child_settings}
    # In a child process, the task would kill only that child.
    assert spawn.unsupervised_worker(**options).wait() == -signal.SIGKILL
    Delivery.objects.update(claim_expires_at=timezone.now() - timedelta(minutes=1))
    Delivery.objects.update(next_attempt_at=timezone.now() - timedelta(minutes=1))
    assert spawn("actors_worker", "--burst", **options).wait() == 0
    result.refresh()
    assert (result.return_value, len(set(result.worker_ids))) == (2, 2)


@pytest.mark.skipif(django.VERSION < (6, 0), reason="Before Django 6 every test uses the package.")
@pytest.mark.django_db(transaction=True)
def test_on_django_6_the_package_still_works(spawn, child_settings):
    child_settings["INSTALLED_APPS"].append("django_tasks")
    code = """
        import sys
        from django_tasks import TaskResultStatus, exceptions, signals, task
        from django_actors import testing

        @task
        def seven():
            return 7

        vars(sys.modules["__main__"])["seven"] = seven
        signals.task_finished.connect(lambda **details: print("finished"), weak=False)
        result = seven.enqueue()
        testing.drain()
        result.refresh()
        print(result.return_value, result.status == TaskResultStatus.SUCCESSFUL)
        try:
            seven.get_result("unknown")
        except exceptions.TaskResultDoesNotExist:
            print("unknown")
    """
    child = spawn.python(code, settings=child_settings)
    assert (child.wait(), child.output.split()) == (0, ["finished", "7", "True", "unknown"])
