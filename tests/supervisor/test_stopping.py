"""SIGTERM and SIGINT: a worker finishes its work, and a deploy that kills it is no crash."""

import io
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
from django.core.management import call_command
from django.db import connection
from django.utils import timezone

from django_actors import outbox
from django_actors.models import Delivery, Message, Worker
from tests.harness.concurrency import eventually
from tests.harness.janitor import is_alive
from tests.supervisor import actors
from tests.supervisor.actors import Subject
from tests.supervisor.stored import deliveries, result_of, wait_until_all_is_done

on_one_database = pytest.mark.databases("sqlite")
#: No claim expires during a test, unless a stopping worker has shortened it.
LONG_CLAIMS = {"CLAIM_TTL": 3600}


def start_sends(gate):
    """Enqueue a task, which runs in a child process, and a send that runs on a thread."""
    actors.wait_in_child.enqueue(gate.path)
    outbox.enqueue("supervised.wait", payload=gate.path)


def wait_until_ready_to_be_killed(supervisor):
    """Wait until the worker shows as stopping, and all its claims expire within 5 s."""
    process = supervisor.wait_for_worker_process()
    row = Worker.objects.filter(name__contains=f":{process.pid}:")
    eventually(row.filter(stopping_at__isnull=False).exists)
    claims = Delivery.objects.filter(claimed_by=row.get().name)
    eventually(
        lambda: not claims.filter(claim_expires_at__gt=timezone.now() + timedelta(seconds=4))
    )


def test_a_stopping_worker_says_so_takes_nothing_new_and_waits_for_its_sends(worker, gate):
    start_sends(gate)
    supervisor = worker()
    gate.wait_for_arrivals(2)
    supervisor.terminate()

    supervisor.wait_for_output("is stopping, and is waiting for")
    [line] = [line for line in supervisor.output.splitlines() if "is waiting for" in line]
    assert "tests.supervisor.actors.wait_in_child" in line
    assert all(str(row.delivery_id) in line for row in Delivery.objects.all())
    wait_until_ready_to_be_killed(supervisor)
    call_command("actors_status", stdout=(status := io.StringIO()))
    assert "(stopping)" in status.getvalue()

    late = Subject.ref("a").record.enqueue(1)
    outbox.enqueue("supervised.ordered")
    # The worker has this long to take the new work, or to exit, and must do neither.
    with pytest.raises(AssertionError, match="No exit"):
        supervisor.wait(0.7)
    gate.open()
    assert supervisor.wait() == 0
    assert deliveries() == [("success", 1, 0), ("success", 1, 0), ("pending", 0, 0)]
    assert [row.result["stopping"] for row in Delivery.objects.filter(status="success")] == [
        True
    ] * 2
    assert late.outcome().status == "pending"
    assert not Worker.objects.exists()


def twice(supervisor):
    supervisor.terminate()
    time.sleep(0.05)
    supervisor.terminate()


def ctrl_c(supervisor):
    os.killpg(supervisor.pid, signal.SIGINT)


def to_every_process(supervisor):
    """As systemd does by default."""
    descendants = [each for each in supervisor.descendants() if each.name() != "sleep"]
    supervisor.terminate()
    for process in descendants:
        process.terminate()


@on_one_database
@pytest.mark.parametrize(("send", "runs"), [(twice, 1), (ctrl_c, 1), (to_every_process, 2)])
def test_a_turn_and_a_task_with_a_subprocess_finish_however_the_signal_comes(
    worker, new_gate, send, runs
):
    task_gate, turn_gate = new_gate(), new_gate()
    actors.run_program.enqueue(task_gate.path)
    supervisor = worker()
    eventually(Path(f"{task_gate.path}.program").exists, 30)
    sent = Subject.ref("a").wait.enqueue(turn_gate.path)
    turn_gate.wait_for_arrivals()
    descendants = supervisor.descendants()

    send(supervisor)
    supervisor.wait_for_output("A turn of supervised.Subject")
    turn_gate.open()
    # A task whose subprocess was ended by the signal runs once more, and spends no attempt.
    task_gate.wait_for_arrivals(runs)
    task_gate.open()
    assert supervisor.wait() == 0
    assert deliveries() == [("success", 1, 0)]
    assert (sent.outcome().status, sent.outcome().attempts) == ("completed", 1)
    assert (len(task_gate.arrivals), len(turn_gate.arrivals)) == (runs, 1)
    assert not any(map(is_alive, descendants))


@on_one_database
def test_a_signal_to_the_children_alone_stops_nothing(worker, gate):
    start_sends(gate)
    supervisor = worker()
    gate.wait_for_arrivals(2)
    descendants = supervisor.descendants()
    for process in descendants:
        process.terminate()
        process.send_signal(signal.SIGINT)

    assert result_of(Subject.ref("a").record.enqueue(1)) == descendants[0].pid
    gate.open()
    wait_until_all_is_done()
    assert [row.result["stopping"] for row in Delivery.objects.all()] == [False, False]
    assert supervisor.descendants() == descendants


@on_one_database
def test_a_later_second_signal_hands_the_work_back_without_waiting(worker, gate):
    start_sends(gate)
    supervisor = worker(actors=LONG_CLAIMS)
    gate.wait_for_arrivals(2)
    descendants = supervisor.descendants()
    supervisor.terminate()
    supervisor.wait_for_output("is stopping")
    time.sleep(1.1)
    supervisor.send_signal(signal.SIGINT)

    assert supervisor.wait() == 128 + signal.SIGINT
    assert deliveries() == [("pending", 0, 0)] * 2
    eventually(lambda: not any(map(is_alive, descendants)))


@on_one_database
def test_a_signal_does_not_wait_for_a_process_that_is_still_loading(project, gate):
    project.write(
        "shop/actors.py",
        f"""
        from tests.supervisor.gate import Gate
        if Gate({gate.path!r}).arrive() > 1:
            Gate({gate.path!r}).pass_through()
        """,
    )
    supervisor = project.worker()
    gate.wait_for_arrivals(3)
    supervisor.terminate()
    assert supervisor.wait() == 0
    assert "could not start" not in supervisor.output


def test_a_slow_signal_receiver_costs_a_stopping_worker_no_claim(worker, new_gate):
    send_gate, receiver_gate = new_gate(), new_gate()
    start_sends(send_gate)
    supervisor = worker(actors=LONG_CLAIMS)
    send_gate.wait_for_arrivals(2)
    outbox.enqueue("supervised.slow-receiver", payload=receiver_gate.path)
    receiver_gate.wait_for_arrivals()
    supervisor.terminate()

    wait_until_ready_to_be_killed(supervisor)
    claims = Delivery.objects.filter(status="in_flight")
    latest = max(claims.values_list("claim_expires_at", flat=True))
    eventually(lambda: claims.filter(claim_expires_at__gt=latest).count() == 2)
    receiver_gate.open()
    send_gate.open()
    assert supervisor.wait() == 0
    assert deliveries() == [("success", 1, 0)] * 3


def test_grace_hands_back_what_still_runs_and_counts_nothing_against_it(worker, new_gate):
    send_gate, turn_gate = new_gate(), new_gate()
    start_sends(send_gate)
    supervisor = worker("--grace=1s", actors=LONG_CLAIMS)
    send_gate.wait_for_arrivals(2)
    sent = Subject.ref("a").wait.enqueue(turn_gate.path)
    turn_gate.wait_for_arrivals()

    stopped_at = time.monotonic()
    supervisor.terminate()
    assert supervisor.wait() == 0
    assert time.monotonic() - stopped_at >= 1
    assert deliveries() == [("pending", 0, 0)] * 2

    turn_gate.open()
    successor = worker("--only=messages").wait_for_worker_process()
    # A suspect would run in a child of the worker process.
    assert result_of(sent) == successor.pid
    assert sent.outcome().attempts == 1


@on_one_database
def test_an_idle_worker_with_no_grace_at_all_is_not_left_showing_as_live(worker):
    supervisor = worker("--grace=0s")
    eventually(Worker.objects.exists, 30)
    supervisor.terminate()
    assert supervisor.wait() == 0
    assert not Worker.objects.filter(stopping_at=None).exists()


def test_work_that_is_killed_after_sigterm_starts_elsewhere_and_counts_no_crash(worker, new_gate):
    send_gate, turn_gate = new_gate(), new_gate()
    start_sends(send_gate)
    old = worker(actors=LONG_CLAIMS)
    send_gate.wait_for_arrivals(2)
    # On SQLite, a running turn keeps the worker from writing that it is stopping.
    has_turn = connection.vendor != "sqlite"
    if has_turn:
        sent = Subject.ref("a").wait.enqueue(turn_gate.path)
        turn_gate.wait_for_arrivals()
    old.terminate()
    new = worker()
    wait_until_ready_to_be_killed(old)
    successor = new.wait_for_worker_process()
    assert len(send_gate.arrivals) == 2
    old.send_signal(signal.SIGKILL)

    send_gate.wait_for_arrivals(4)
    assert list(Delivery.objects.values_list("lost_claims", flat=True)) == [0, 0]
    # A suspect, whether a send or a message, would run in a child of the worker process.
    assert successor.pid in send_gate.arrivals
    if has_turn:
        assert turn_gate.wait_for_arrivals(2) == successor.pid
        assert Message.objects.get().crashes is None
        turn_gate.open()
        assert result_of(sent) == successor.pid
    send_gate.open()
    wait_until_all_is_done()
    assert deliveries() == [("success", 1, 0)] * 2


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_three_deploys_only_delay_long_tasks_that_save_their_progress(worker, new_gate):
    killed, snoozing = new_gate(), new_gate()
    actors.export.enqueue(killed.path, snoozes=False)
    actors.export.enqueue(snoozing.path, snoozes=True)
    old = worker(actors=LONG_CLAIMS)
    for run in 1, 2, 3:
        killed.wait_for_arrivals(run)
        snoozing.wait_for_arrivals(run)
        old.terminate()
        wait_until_ready_to_be_killed(old)
        new = worker(actors=LONG_CLAIMS)
        snoozing.wait_for_arrivals(run + 1)
        old.send_signal(signal.SIGKILL)
        old = new

    killed.wait_for_arrivals(4)
    killed.open()
    snoozing.open()
    wait_until_all_is_done()
    assert deliveries() == [("success", 1, 0)] * 2
    # A kill may fall between a page and its progress, and that one page is then written again.
    for gate, most_repeats in (killed, 3), (snoozing, 0):
        pages = list(map(int, Path(f"{gate.path}.pages").read_text().split()))
        assert pages == sorted(pages)
        assert set(pages) == set(range(1, pages[-1] + 1))
        assert len(pages) - pages[-1] <= most_repeats
