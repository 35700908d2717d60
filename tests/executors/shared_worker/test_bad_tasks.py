"""A task that crashes, leaks or will not stop fails alone.

The fixture `worker` checks after each test that the worker process is still the same.
"""

from contextlib import contextmanager

import pytest
from django.db import transaction

from django_actors import outbox
from tests.executors import actors, tasks
from tests.executors.probes import PATIENCE
from tests.executors.workers import counts, ended, on, result_of, rows, stored, stored_once
from tests.harness.concurrency import eventually
from tests.harness.janitor import is_gone


def take_a_turn():
    message = actors.Cashier.ref("c").ping.enqueue()
    eventually(lambda: message.outcome().status == "completed", PATIENCE)


@pytest.fixture
def beside_innocent_work(probes):
    """In the block, a task of this queue and a send on a thread are running. Each runs once."""

    @contextmanager
    def beside(queue):
        of_task, of_send = probes("innocent task"), probes("innocent send")
        sent = on(queue, tasks.block).enqueue(of_task), actors.crashing.enqueue(payload=of_send)
        of_task.wait_for("start"), of_send.wait_for("start")
        yield
        take_a_turn()
        for probe, each in zip((of_task, of_send), sent, strict=True):
            probe.open_gate()
            row = ended(each)
            assert (row.status, row.attempts, row.failures) == ("success", 1, None)
            assert probe.events == ["start", "end"]

    return beside


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("segfault", "was killed by SIGSEGV"),
        pytest.param("exit", "exited with status 3", marks=pytest.mark.databases("sqlite")),
        pytest.param("kill", "was killed by SIGKILL", marks=pytest.mark.databases("sqlite")),
        ("leak", "over its max_memory of 256 MiB"),
        pytest.param("leak in a subprocess", "max_memory", marks=pytest.mark.databases("sqlite")),
    ],
)
def test_a_task_whose_process_dies_fails_alone_and_the_error_names_the_cause(
    worker, beside_innocent_work, probe, how, cause
):
    with beside_innocent_work("small"):
        result = on("small", tasks.die).enqueue(probe, how)
        row = ended(result)
    assert (row.status, counts(row)) == ("dead", {"attempts": 1, "lost_claims": 0})
    assert cause in row.error
    assert probe.events == ["start", "sleeper"]
    eventually(lambda: all(is_gone(entry.pid) for entry in probe.entries))
    result.refresh()
    assert result.status == "FAILED"
    assert result.errors[0].exception_class.__name__ == "ProcessDied"
    worker.wait_for_log(f"{result.id} on channel task:small (task 'tests.executors.tasks.die')")


@pytest.mark.slow
def test_a_task_that_will_not_stop_is_killed_with_all_that_it_started(beside_innocent_work, probes):
    holding, ignoring, cancelled = probes("holding"), probes("ignoring"), probes("cancelled")
    with beside_innocent_work("default"):
        timed_out = [
            tasks.hold_interpreter_lock.enqueue(holding),
            tasks.ignore_time_limit.enqueue(ignoring),
        ]
        to_cancel = tasks.block.enqueue(cancelled)
        cancelled.wait_for("start")
        assert outbox.cancel(to_cancel.id, interrupt=True)
        holding.wait_for("start")
        take_a_turn()
        for row in map(ended, timed_out):
            assert (row.status, counts(row)) == ("dead", {"attempts": 1, "lost_claims": 0})
            assert row.error.startswith("TimeLimitExceeded: The send did not end within 0.5 s.")
            assert "still running 5 s later, so its process was killed" in row.error
        assert "cancelled. It was still running 5 s later" in ended(to_cancel).error
    assert ignoring.events == ["sleeper", "sleeper", "start", "TimeLimitExceeded"]
    assert holding.events == cancelled.events == ["start"]
    entries = holding.entries + ignoring.entries + cancelled.entries
    eventually(lambda: all(is_gone(entry.pid) for entry in entries))


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("queue", ["one-child", "one-thread"])
def test_a_task_that_calls_sys_exit_has_only_failed(queue):
    assert ended(on(queue, tasks.call_sys_exit).enqueue()).error == "SystemExit: 3"
    assert result_of(on(queue, tasks.process_id).enqueue())


def test_a_tasks_own_attempts_and_backoff_hold_when_its_process_dies():
    result = tasks.die_with_own_options.enqueue()
    row = stored_once(result, attempts=1)
    assert row.status == "pending"
    assert round((row.next_attempt_at - row.created_at).total_seconds() / 3600) == 7
    rows(result).update(next_attempt_at=row.created_at)
    assert (ended(result).status, stored(result).attempts) == ("dead", 2)


def test_a_child_whose_claim_another_worker_has_taken_is_killed(probe):
    result = tasks.block.enqueue(probe)
    child = probe.wait_for("start")
    rows(result).update(claimed_by="another worker", claim_count=99)
    eventually(lambda: is_gone(child), PATIENCE)
    row = stored(result)
    assert (row.status, row.claimed_by, row.attempts) == ("in_flight", "another worker", 0)
    rows(result).delete()


@pytest.mark.parametrize("queue", ["default", "threads"])
def test_a_task_whose_delivery_is_gone_may_finish_but_cannot_save_progress(probe, queue):
    result = on(queue, tasks.save_progress_after_gate).enqueue(probe)
    probe.wait_for("start")
    rows(result).delete()
    probe.open_gate()
    probe.wait_for("AckError")


def test_a_suspect_send_reruns_in_a_child_and_is_charged_for_each_death_there():
    with transaction.atomic():
        sent = actors.crashing.enqueue(payload="always")
        rows(sent).update(lost_claims=8)
    row = ended(sent)
    assert (row.status, len(row.failures)) == ("dead", 2)
    assert "was killed by SIGKILL" in row.error


def test_a_suspect_send_that_was_innocent_succeeds_in_a_child(worker, probe):
    probe.open_gate()
    with transaction.atomic():
        sent = actors.crashing.enqueue(payload=probe), actors.asynchronous.enqueue(payload=[])
        rows(sent[0]).update(lost_claims=1)
        rows(sent[1]).update(lost_claims=2)
    assert worker.process.pid not in map(result_of, sent)
