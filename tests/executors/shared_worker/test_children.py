"""Where a task or a send runs, and how child processes start, are reused and are replaced."""

from collections import Counter

import psutil
import pytest

from django_actors import bulk
from tests.executors import actors, new_release, reexporting, tasks
from tests.executors.workers import counts, on, result_of, stored, stored_once
from tests.harness.concurrency import eventually
from tests.harness.janitor import is_alive

on_one_database = pytest.mark.databases("sqlite")


def process_of(queue):
    return result_of(on(queue, tasks.process_id).enqueue())


@on_one_database
def test_by_default_a_task_runs_in_a_child_and_a_send_in_the_worker_process(worker):
    assert psutil.Process(process_of("default")).parent() == worker.process
    assert result_of(actors.plain.enqueue()) == worker.process.pid


@on_one_database
def test_a_queue_may_have_the_thread_executor(worker):
    assert process_of("threads") == worker.process.pid


@on_one_database
def test_a_queue_has_up_to_concurrency_children_and_reuses_them(probe):
    results = [on("two-children", tasks.block).enqueue(probe) for _ in range(6)]
    children = {probe.wait_for("start"), probe.wait_for("start", 2)}
    assert len(children) == 2
    assert probe.events == ["start", "start"]
    probe.open_gate()
    assert set(map(result_of, results)) == children


@on_one_database
def test_a_child_is_replaced_after_max_runs_per_process():
    children = [process_of("two-runs") for _ in range(3)]
    assert sorted(Counter(children).values()) == [1, 2]
    assert not psutil.pid_exists(children[0])


@on_one_database
def test_a_child_that_is_near_max_memory_is_replaced_before_a_later_task_is_blamed():
    grown = result_of(on("small", tasks.grow_to).enqueue(220))
    assert process_of("small") != grown
    eventually(lambda: not psutil.pid_exists(grown))


@on_one_database
def test_a_child_that_is_killed_while_idle_fails_no_task():
    child = psutil.Process(process_of("one-child"))
    child.kill()
    eventually(lambda: not is_alive(child))
    result = on("one-child", tasks.process_id).enqueue()
    assert result_of(result) != child.pid
    assert (stored(result).attempts, stored(result).failures) == (1, None)


def test_a_task_whose_child_cannot_start_waits_and_spends_no_attempt(worker):
    with worker.flag("broken-project"):
        result = on("unused", tasks.process_id).enqueue()
        row = stored_once(result, error__contains="exited with status 1 while it loaded")
        assert counts(row) == {"attempts": 0, "lost_claims": 0}
        worker.wait_for_log("The project is half deployed.")
    assert result_of(result)
    assert (stored(result).attempts, stored(result).error) == (1, None)


@on_one_database
def test_a_task_whose_import_kills_its_child_waits_and_spends_no_attempt(worker):
    with worker.flag("import-crashes"):
        result = on("two-runs", new_release.new_task).enqueue()
        row = stored_once(result, error__contains="status 9. The code was still being loaded")
        assert counts(row) == {"attempts": 0, "lost_claims": 0}
    assert result_of(result) == "ran"


@pytest.mark.parametrize("queue", ["one-child", "one-thread"])
def test_tasks_whose_code_is_missing_wait_for_it_and_hold_up_no_other(worker, queue):
    with worker.flag("old-code"):
        with bulk():
            missing = [on(queue, new_release.new_task).enqueue() for _ in range(300)]
        assert process_of(queue)
        row = stored_once(missing[0], error__contains="only_in_the_new_release")
        assert "tests.executors.new_release.new_task could not be loaded" in row.error
        assert counts(row) == {"attempts": 0, "lost_claims": 0}
    assert result_of(missing[0]) == result_of(missing[-1]) == "ran"
    assert (stored(missing[0]).attempts, stored(missing[0]).error) == (1, None)


@on_one_database
def test_the_first_two_tasks_may_come_from_a_package_that_re_exports_them():
    with bulk():
        results = [on("threads", task).enqueue() for task in (reexporting.one, reexporting.two)]
    assert [result_of(each) for each in results] == [1, 2]
    assert [stored(each).claim_count for each in results] == [1, 1]


@on_one_database
def test_async_tasks_and_channels_share_their_processs_event_loop(worker):
    in_child = [result_of(on("one-child", tasks.use_client).enqueue()) for _ in range(2)]
    assert in_child[0] == in_child[1] != worker.process.pid
    sent = [on(queue, tasks.use_client).enqueue() for queue in ("threads", "one-thread")]
    sent.append(actors.asynchronous.enqueue(payload=[]))
    assert set(map(result_of, sent)) == {worker.process.pid}
