"""Turns that never end, and workers that are frozen in one."""

import signal

import pytest
from django.db import transaction

from django_actors import outbox
from django_actors.models import Delivery, Message
from tests.faults.actors import Gate, Subject
from tests.faults.workers import PATIENCE, ending, endings, finish, notes
from tests.harness.concurrency import eventually
from tests.harness.janitor import is_alive

pytestmark = pytest.mark.timeout(240)

WAYS = ["sleeping", "spinning", "in one statement"]


def test_a_turn_that_hangs_ends_dead_and_blocks_no_worker_for_good(
    workers, tmp_path, database_name
):
    # With one writer the hangs could only take turns, and nothing there tells them apart.
    ways = WAYS[-1:] if database_name == "sqlite" else WAYS
    gates = {how: Gate(tmp_path / how) for how in ways}
    hung = [Subject.ref(how).hang.enqueue(how, gates[how].path) for how in ways]
    for name in [*ways, "other"]:
        Subject.ref(name).write.enqueue("after")

    supervisors = workers.finish_all(count=len(ways), TURN_TIMEOUT=1)

    for sent in hung:
        assert sent.outcome().status == "dead"
        assert sent.outcome().error.name.endswith("WorkerCrashed")
    # Three times alone, and once before that unless its first worker ended without starting it.
    assert {len(gate.arrivals) for gate in gates.values()} <= {3, 4}
    failures = [failure for each in supervisors for failure in each.worker_failures]
    assert {"TURN_TIMEOUT" in failure for failure in failures} == {True}
    assert notes() == sorted(f"{name} after" for name in [*ways, "other"])


@pytest.mark.databases("sqlite")
def test_a_turn_that_stops_every_other_thread_still_ends_its_worker_process(workers, gate):
    Subject.ref("s").hang.enqueue("in a regular expression", gate.path)
    child = workers.start(TURN_TIMEOUT=1)

    assert child.wait_for_replacement(PATIENCE) == "The process exited with status 1."
    assert gate.arrivals[0] == child.worker_ids[0]
    assert "in hang" in child.output


@pytest.mark.databases("sqlite")
def test_a_thread_that_a_hung_turn_started_does_not_keep_its_worker_process_alive(workers, gate):
    Subject.ref("s").hang.enqueue("on another thread", gate.path)
    child = workers.start(TURN_TIMEOUT=1)
    hung = child.wait_for_worker_process()

    assert "outlasted TURN_TIMEOUT" in child.wait_for_replacement(PATIENCE)
    assert (gate.arrivals[0], is_alive(hung)) == (hung.pid, False)


@pytest.mark.databases("postgres")
def test_a_suspect_does_not_wait_for_a_slow_send(workers, gate):
    outbox.enqueue("faults.held", payload=gate.path)
    workers.start()
    eventually(lambda: gate.arrivals, PATIENCE)
    with transaction.atomic():
        suspect = Subject.ref("s").write.enqueue("suspect")
        Message.objects.update(crashes=0)
    eventually(lambda: suspect.outcome().status == "completed", PATIENCE)
    assert Delivery.objects.get().status == "in_flight"

    gate.open()
    finish()
    assert ending(suspect) == ("completed", 1)


@pytest.mark.databases("postgres")
def test_a_turn_that_ends_late_does_not_commit(workers):
    prompt, late = Subject.ref("a").take.enqueue(0.1), Subject.ref("b").take.enqueue(2.2)
    child = workers.start(TURN_TIMEOUT=2)

    assert "TURN_TIMEOUT" in child.wait_for_replacement(PATIENCE)
    assert [ending(prompt), ending(late)] == [("completed", 1), ("pending", 0)]


def test_an_operation_may_take_longer_than_the_usual_time_out(workers):
    subject = Subject.ref("s")
    sent = [subject.take.enqueue(0), subject.take_long.enqueue(2.5), subject.take.enqueue(0)]

    assert workers.start("--burst", TURN_TIMEOUT=1).wait(PATIENCE) == 0
    assert list(map(ending, sent)) == [("completed", 1)] * 3
    assert set(Message.objects.values_list("conflicts", flat=True)) == {0}


@pytest.mark.databases("postgres")
def test_an_operation_may_be_given_less_time(workers):
    late = Subject.ref("s").take_short.enqueue(0.5)

    [child] = workers.finish_all()

    assert "overran its turn_timeout" in child.worker_failures[0]
    assert late.outcome().status == "dead"
    assert late.outcome().error.name.endswith("WorkerCrashed")


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_a_call_on_a_workers_actor_may_outlast_the_time_out(workers):
    subject = Subject.ref("s")
    for _ in range(5):
        subject.take.enqueue(0.1)
    child = workers.start(TURN_TIMEOUT=1)
    eventually(Message.objects.filter(status="completed").exists, PATIENCE)
    subject.take.using(timeout=PATIENCE)(1.5)

    assert endings(Message) == {("completed", 1)}
    assert (child.running, "winding down" in child.output) == (True, False)


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_a_frozen_worker_loses_its_actor_and_cannot_commit_afterwards(workers, gate, eventually):
    subject = Subject.ref("s")
    sent = subject.hold.enqueue(gate.path)
    frozen = workers.start(TURN_TIMEOUT=2)
    eventually(lambda: gate.arrivals, PATIENCE)
    # The supervisor is frozen too, as on a suspended machine. It would otherwise kill the process.
    frozen_process = frozen.wait_for_worker_process()
    frozen.send_signal(signal.SIGSTOP)
    frozen_process.suspend()
    eventually(lambda: frozen_process.status() == "stopped")
    gate.open()
    subject.write.enqueue("after")
    successor = workers.start()
    finish()

    frozen_process.resume()
    frozen.send_signal(signal.SIGCONT)
    frozen.wait_for_replacement(PATIENCE)
    assert gate.arrivals == [frozen_process.pid, sent.outcome().result]
    assert frozen_process.pid != sent.outcome().result
    assert (successor.running, successor.worker_failures) == (True, [])
    assert list(Message.objects.values_list("attempts", flat=True)) == [1, 1]
    assert subject.snapshot().entries == ["held", "after"]
    assert notes() == ["s after", "s held"]
