"""A child is handed several quick tasks at once. That must never show in what becomes of them."""

from collections import Counter

import pytest

from django_actors import bulk
from django_actors.models import Delivery
from tests.executors import tasks
from tests.executors.probes import Probe
from tests.executors.workers import ended, on, result_of

pytestmark = pytest.mark.databases("sqlite")

#: Enough for the worker to have found the tasks quick, well before the middle.
COUNT = 400


def enqueue_around(queue, quick_log, task, *arguments):
    """Enqueue the task in the middle of many quick ones. Return its result, and theirs."""
    with bulk():
        quick = [on(queue, tasks.note_start).enqueue(quick_log) for _ in range(COUNT)]
        middle = on(queue, task).enqueue(*arguments)
        quick += [on(queue, tasks.note_start).enqueue(quick_log) for _ in range(COUNT)]
    return middle, quick


def endings(results):
    rows = Delivery.objects.filter(delivery_id__in=[result.id for result in results])
    return set(rows.values_list("status", "attempts", "lost_claims"))


def test_a_slow_task_holds_up_none_of_the_quick_ones_behind_it(probe, tmp_path, eventually):
    quick_log = Probe(tmp_path / "quick")
    slow, quick = enqueue_around("two-children", quick_log, tasks.block, probe)
    quick_log.wait_for("quick", 2 * COUNT)
    eventually(lambda: endings(quick) == {("success", 1, 0)})
    assert probe.events == ["start"]

    probe.open_gate()
    assert ended(slow).status == "success"
    assert len(quick_log.events) == 2 * COUNT


def test_a_crash_costs_the_quick_tasks_around_it_no_attempt_and_no_second_run(
    probe, tmp_path, eventually
):
    quick_log = Probe(tmp_path / "quick")
    crashing, quick = enqueue_around("one-child", quick_log, tasks.die, probe, "exit")
    assert "exited with status 3" in ended(crashing).error
    quick_log.wait_for("quick", 2 * COUNT)
    eventually(lambda: endings(quick) == {("success", 1, 0)})
    assert len(quick_log.events) == 2 * COUNT


def test_a_child_runs_no_more_quick_tasks_than_its_limit():
    with bulk():
        results = [on("many-runs", tasks.process_id).enqueue() for _ in range(250)]
    assert sorted(Counter(map(result_of, results)).values()) == [50, 100, 100]
