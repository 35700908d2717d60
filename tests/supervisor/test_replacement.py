"""A worker process that dies, hangs or grows is replaced, unless no other can start."""

import re
import sys
import time

import psutil
import pytest

from django_actors import outbox
from django_actors.models import Delivery, Worker
from tests.harness.janitor import is_alive
from tests.supervisor import actors
from tests.supervisor.actors import Subject
from tests.supervisor.stored import deliveries, result_of, wait_until_all_is_done

on_one_database = pytest.mark.databases("sqlite")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signal on a pipe")
#: No claim expires during a test, so only the supervisor can have freed one.
LONG_CLAIMS = {"CLAIM_TTL": 3600}


def test_a_dead_process_is_replaced_and_only_its_thread_sends_are_suspects(
    worker, new_gate, eventually
):
    in_child, on_thread = new_gate(), new_gate()
    actors.wait_in_child.enqueue(in_child.path)
    outbox.enqueue("supervised.wait", payload=on_thread.path)
    supervisor = worker(actors=LONG_CLAIMS)
    first = supervisor.wait_for_worker_process()
    assert on_thread.wait_for_arrivals() == first.pid
    in_child.wait_for_arrivals()

    first.kill()
    second = supervisor.wait_for_worker_process(other_than=first)
    in_child.wait_for_arrivals(2)
    assert psutil.Process(on_thread.wait_for_arrivals(2)).parent() == second
    assert list(Delivery.objects.order_by("pk").values_list("lost_claims", flat=True)) == [0, 1]
    eventually(
        lambda: [row.name.split(":")[-2] for row in Worker.objects.all()] == [str(second.pid)]
    )
    assert "was killed by SIGKILL" in supervisor.output

    in_child.open()
    on_thread.open()
    wait_until_all_is_done()
    assert deliveries() == [("success", 1, 0), ("success", 1, 1)]
    supervisor.terminate()
    assert supervisor.wait() == 0


@on_one_database
def test_a_frozen_process_is_killed_with_its_task_before_the_task_starts_again(worker, gate):
    actors.wait_in_child.enqueue(gate.path)
    supervisor = worker(actors={"CLAIM_TTL": 4})
    first_run = psutil.Process(gate.wait_for_arrivals())
    frozen = first_run.parent()
    frozen.suspend()

    gate.wait_for_arrivals(2)
    assert not is_alive(frozen)
    assert not is_alive(first_run)
    assert "The process hung for" in supervisor.output
    gate.open()
    wait_until_all_is_done()
    assert deliveries() == [("success", 1, 0)]


@on_one_database
def test_a_process_whose_turn_holds_the_interpreter_lock_is_replaced(worker, gate):
    sent = Subject.ref("a").misbehave.enqueue(gate.path, "hang")
    supervisor = worker(actors={"TURN_TIMEOUT": 1})
    hung = psutil.Process(gate.wait_for_arrivals())

    assert result_of(sent) != hung.pid
    assert not is_alive(hung)
    assert "in hold_interpreter_lock" in supervisor.output
    assert supervisor.running


@on_one_database
def test_a_process_over_max_memory_is_replaced_at_once_and_finishes_its_task(
    worker, new_gate, eventually
):
    task_gate = new_gate()
    actors.wait_in_child.enqueue(task_gate.path)
    # --grace is for a worker that is told to stop, and must not cut this task short.
    supervisor = worker("--max-memory=180MiB", "--grace=0s")
    large = psutil.Process(task_gate.wait_for_arrivals()).parent()
    assert result_of(Subject.ref("a").misbehave.enqueue(new_gate().path, "leak")) == large.pid

    replacement = supervisor.wait_for_worker_process(other_than=large)
    assert result_of(Subject.ref("a").record.enqueue(1)) == replacement.pid
    assert "over --max-memory of 180 MiB" in supervisor.output
    time.sleep(0.6)
    task_gate.open()
    eventually(lambda: not is_alive(large))
    assert deliveries() == [("success", 1, 0)]
    assert len(task_gate.arrivals) == 1
    assert supervisor.worker_processes() == [replacement]


@on_one_database
def test_processes_that_keep_dying_are_replaced_ever_more_slowly(worker, eventually):
    supervisor = worker()
    for _ in range(4):
        supervisor.wait_for_worker_process().kill()
        eventually(lambda: not supervisor.worker_processes(), interval=0.005)
    process = supervisor.wait_for_worker_process()
    killed_at = time.monotonic()
    process.kill()
    eventually(lambda: set(supervisor.worker_processes()) - {process})
    # The fifth wait is 1.6 s, less up to a quarter.
    assert time.monotonic() - killed_at >= 1.2


@on_one_database
@on_linux
@pytest.mark.parametrize("victim", ["supervisor", "worker process"])
def test_sigkill_ends_everything_below_even_a_task_that_holds_the_interpreter_lock(
    worker, gate, eventually, victim
):
    actors.hang_beside_program.enqueue(gate.path)
    supervisor = worker()
    process = psutil.Process(gate.wait_for_arrivals()).parent()
    descendants = supervisor.descendants()
    assert len(descendants) == 3
    if victim == "supervisor":
        process = psutil.Process(supervisor.pid)
    process.kill()
    eventually(lambda: not any(map(is_alive, descendants)))


@on_one_database
def test_the_command_fails_at_once_if_its_first_process_cannot_start(project):
    project.write(
        "shop/actors.py",
        """
        import pathlib
        # Only the first process that loads this, which is the supervisor, succeeds.
        pathlib.Path("taken").touch(exist_ok=False)
        """,
    )
    supervisor = project.worker()
    assert supervisor.wait() == 1
    assert supervisor.output.count("FileExistsError") == 1
    assert "could not start. The process exited with status 1." in supervisor.output


@on_one_database
def test_a_burst_fails_at_once_if_every_database_lacks_its_tables(worker, tmp_path):
    engine = "django.db.backends.sqlite3"
    empty = {name: {"ENGINE": engine, "NAME": str(tmp_path / name)} for name in ("default", "b")}
    supervisor = worker(
        "--burst", "--database=default", "--database=b", settings={"DATABASES": empty}
    )
    assert supervisor.wait() == 1
    assert "migrate" in supervisor.output
    assert supervisor.output.count("could not start") == 1


@on_one_database
def test_a_limit_below_the_size_of_a_new_process_fails_before_any_work(worker):
    sent = Subject.ref("a").record.enqueue(1)
    supervisor = worker("--max-memory=20MiB")
    assert supervisor.wait() == 1
    assert re.search(r"uses \d+ MiB .* --max-memory of 20 MiB is too low", supervisor.output)
    assert sent.outcome().status == "pending"


@on_one_database
def test_broken_code_is_tried_again_and_ends_the_command_after_five_failed_starts(project):
    # This fails before Django is imported, which keeps each failed start cheap.
    broken, sound = "raise SystemExit('half deployed')", (project.folder / "manage.py").read_text()
    supervisor = project.worker()
    first = supervisor.wait_for_worker_process()
    project.write("manage.py", broken)
    first.kill()
    supervisor.wait_for_output("could not start")
    project.write("manage.py", sound)
    second = supervisor.wait_for_worker_process(other_than=first)

    failed_before = supervisor.output.count("half deployed")
    project.write("manage.py", broken)
    second.kill()
    assert supervisor.wait() == 1
    assert supervisor.output.count("half deployed") == failed_before + 5
    assert "CommandError: The worker stopped. A worker process could not start" in supervisor.output
