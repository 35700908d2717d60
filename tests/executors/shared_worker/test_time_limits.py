"""What a `timeout` and `cancel(interrupt=True)` do to running code, on each executor."""

import io
import json

import psutil
import pytest
from django.core.management import call_command

from django_actors import outbox
from django_actors.tasks import using
from tests.executors import actors, tasks
from tests.executors.workers import ended, on, result_of, stored, stored_once
from tests.harness.concurrency import eventually
from tests.harness.janitor import is_gone

TIMED_OUT = "TimeLimitExceeded: The send did not end within 0.5 s."
on_one_database = pytest.mark.databases("sqlite")
on_both_executors = pytest.mark.parametrize("queue", ["default", "threads"])


def status_of(channel):
    output = io.StringIO()
    call_command("actors_status", "--json", stdout=output)
    [found] = [row for row in json.loads(output.getvalue())["channels"] if row["name"] == channel]
    return {"in_flight": found["in_flight"], "overrunning": found["overrunning"]}


def overrunning(sent):
    return stored_once(sent, timed_out_at__isnull=False)


@on_one_database
def test_in_a_child_the_time_limit_is_raised_in_the_tasks_own_code():
    row = ended(tasks.sleep_past_time_limit.enqueue())
    assert (row.status, row.error) == ("dead", TIMED_OUT)
    assert "time.sleep(600)" in row.failures[0]["traceback"]


@on_one_database
def test_a_task_that_answers_after_its_time_limit_succeeds_and_its_child_is_not_reused():
    answer = result_of(tasks.sleep_past_time_limit.enqueue(answers=True))
    assert answer["interrupted"] is True
    assert not psutil.pid_exists(answer["pid"])


@on_one_database
def test_a_timed_out_task_takes_with_it_a_program_that_has_left_its_process_group(probe):
    assert ended(tasks.outlast_limit_with_a_detached_program.enqueue(probe)).error == TIMED_OUT
    eventually(lambda: is_gone(probe.wait_for("sleeper")))


@on_one_database
def test_a_stop_signal_from_a_tasks_own_program_excuses_no_failure(probe):
    row = ended(tasks.signal_own_process_group.enqueue(probe))
    assert (row.status, row.attempts, probe.events) == ("dead", 1, ["start"])


@on_one_database
def test_on_a_thread_the_time_limit_only_makes_interrupted_true(probe):
    assert result_of(on("threads", tasks.wait_until_time_limit).enqueue(probe)) == "stopped early"


@on_one_database
@on_both_executors
def test_an_async_task_is_cancelled_at_its_time_limit_which_is_no_interrupt(queue):
    assert ended(on(queue, tasks.await_past_time_limit).enqueue()).error == TIMED_OUT


@on_one_database
def test_an_async_task_has_not_ended_while_a_thread_still_runs_its_code(probe):
    result = on("threads", tasks.leave_thread_running).enqueue(probe)
    overrunning(result)
    probe.open_gate()
    assert ended(result).error == TIMED_OUT


@on_both_executors
def test_a_cancelled_task_finds_interrupted_true_and_its_answer_counts(probe, queue):
    result = on(queue, tasks.wait_until_interrupted).enqueue(probe)
    probe.wait_for("start")
    assert outbox.cancel(result.id, interrupt=True)
    assert result_of(result) == "stopped early"


@on_one_database
@on_both_executors
@pytest.mark.parametrize(("answers", "status"), [(False, "dead"), (True, "suppressed")])
def test_a_cancelled_async_task_is_cancelled_and_may_still_answer(probe, queue, answers, status):
    result = on(queue, tasks.await_cancel).enqueue(probe, answers)
    probe.wait_for("start")
    assert outbox.cancel(result.id, interrupt=True)
    row = ended(result)
    assert row.status == status
    assert row.error.startswith("Stopped." if answers else "CancelledError")


def test_a_hung_delivery_costs_one_slot_and_shows_as_overrunning(probe):
    hung = actors.plain.enqueue(payload=probe)
    overrunning(hung)
    for other in [actors.plain.enqueue() for _ in range(5)]:
        assert result_of(other)
    assert status_of("executors.plain") == {"in_flight": 1, "overrunning": 1}
    probe.open_gate()
    assert (ended(hung).status, stored(hung).attempts) == ("success", 1)
    assert probe.events == ["start", "end"]


@pytest.mark.parametrize("queue", ["ordered-children", "ordered-threads"])
def test_an_overrunning_task_keeps_its_order_key_and_its_slot(probes, queue):
    slow, quick = probes("slow"), probes("quick")
    quick.open_gate()
    task = on(queue, tasks.block)
    first = using(task, order_key="k").enqueue(slow)
    others = using(task, order_key="k").enqueue(quick), task.enqueue(quick)
    overrunning(first)
    assert status_of(f"task:{queue}") == {"in_flight": 1, "overrunning": 1}
    assert (slow.events.count("start"), quick.events) == (1, [])
    slow.open_gate()
    assert all(map(result_of, (first, *others)))
    assert (slow.events.count("start"), quick.events) == (1, ["start", "end"] * 2)


@pytest.mark.parametrize("how", ["sync_to_async", pytest.param("to_thread", marks=on_one_database)])
def test_an_async_send_keeps_both_while_its_sync_code_outlives_the_cancel(probe, how):
    sent = [actors.ordered_async.enqueue(payload=[probe, how], order_key="k") for _ in range(2)]
    assert overrunning(sent[0]).attempts == 0
    assert status_of("executors.ordered-async") == {"in_flight": 1, "overrunning": 1}
    assert probe.events == ["start"]
    probe.open_gate()
    assert [ended(each).status for each in sent] == ["success", "success"]
    assert stored(sent[0]).failures[0]["error"].startswith("TimeLimitExceeded")
    assert probe.events == ["start", "end"] * 3
