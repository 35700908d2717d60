"""Work that kills, or tries to end, the process that runs it."""

import signal

import pytest
from django.core.management import call_command

from django_actors import outbox
from django_actors.exceptions import CallTimeout
from django_actors.models import Delivery, Instance, Message
from tests.faults.actors import Gate, Subject
from tests.faults.workers import (
    PATIENCE,
    ending,
    endings,
    finish,
    notes,
    with_subjects,
)
from tests.harness.janitor import is_alive

pytestmark = pytest.mark.timeout(240)

# Django logs a receiver's exception itself, and by default only to the site's administrators.
DISPATCH_LOG = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler"}},
    "loggers": {"django.dispatch": {"handlers": ["stderr"]}},
}
CALLER = """
    import sys
    from django_actors.exceptions import CallTimeout
    from tests.faults.actors import Subject

    try:
        Subject.ref("s").write.using(timeout=0.3)(sys.argv[1])
    except CallTimeout:
        print("timed out")
"""


def test_a_message_that_kills_its_worker_alone_ends_dead(workers, gate):
    subject, others = Subject.ref("s"), [Subject.ref(name) for name in "abxyz"]
    subject.write.enqueue("before")
    killer = subject.kill.enqueue(gate.path)
    subject.write.enqueue("after")
    for other in others:
        other.take.enqueue(0.05)
        other.write.enqueue("once")
        outbox.enqueue("faults.slow", payload=None)

    [supervisor] = workers.finish_all()

    assert killer.outcome().status == "dead"
    assert killer.outcome().error.name.endswith("WorkerCrashed")
    # Once in company, which proves nothing, and three times in a process of its own.
    assert len(set(gate.arrivals)) == len(gate.arrivals) == 4
    [failure] = supervisor.worker_failures
    assert "killed by SIGKILL" in failure
    neighbours = Message.objects.exclude(request_id=killer.request_id)
    assert set(neighbours.values_list("status", "attempts")) == {("completed", 1)}
    assert endings(Delivery) == {("success", 1)}
    assert subject.snapshot().entries == ["before", "after"]
    assert notes() == sorted(["s before", "s after", *(f"{name} once" for name in "abxyz")])


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_after_a_kill_only_what_was_running_is_suspected(workers, gate, eventually):
    subject = Subject.ref("s")
    for _ in range(3):
        subject.take.enqueue(0.06)
    running = subject.hold.enqueue(gate.path)
    for number in range(20):
        subject.write.enqueue(str(number))
    first = workers.start()
    eventually(lambda: gate.arrivals, PATIENCE)
    first.kill()
    workers.start()
    eventually(lambda: len(gate.arrivals) == 2, PATIENCE)

    suspects = Message.objects.exclude(crashes=None)
    assert [row.request_id for row in suspects] == [running.request_id]
    gate.open()
    finish()
    assert endings(Message) == {("completed", 1)}


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_other_work_goes_on_beside_a_suspect_and_outlives_it(workers, tmp_path, eventually):
    gate, bystanders = Gate(tmp_path / "suspect"), Gate(tmp_path / "bystanders")
    killer = Subject.ref("s").hold_and_kill.enqueue(gate.path)
    Message.objects.update(crashes=0)
    child = workers.start("--threads=1")
    eventually(lambda: gate.arrivals, PATIENCE)
    bystander = Subject.ref("other").hold.enqueue(bystanders.path)
    outbox.enqueue("faults.held", payload=bystanders.path)
    eventually(lambda: len(bystanders.arrivals) == 2, PATIENCE)
    gate.open()
    eventually(lambda: killer.outcome().status == "dead", PATIENCE)
    bystanders.open()
    finish()

    assert (len(gate.arrivals), bystanders.arrivals) == (3, child.worker_ids * 2)
    assert (ending(bystander), endings(Delivery)) == (("completed", 1), {("success", 1)})
    child.terminate()
    assert child.wait(PATIENCE) == 0


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_a_suspect_does_not_end_dead_because_other_work_keeps_killing_its_worker(
    workers, tmp_path, eventually
):
    gate, killers = Gate(tmp_path / "suspect"), Gate(tmp_path / "killers")
    innocent = Subject.ref("s").hold.enqueue(gate.path)
    supervisor = workers.start()
    for count in range(1, 6):
        eventually(lambda count=count: len(gate.arrivals) == count, PATIENCE)
        Subject.ref(count).kill.enqueue(killers.path)
        eventually(lambda count=count: len(supervisor.worker_failures) == count, PATIENCE)
    gate.open()
    finish()

    assert ending(innocent) == ("completed", 1)


@pytest.mark.parametrize("operation", ["write", "from_another_release"])
def test_a_suspect_that_takes_its_worker_with_it_ends_dead_in_the_end(transactional_db, operation):
    sent = Subject.ref("s").write.enqueue("a")
    Message.objects.update(crashes=12, operation=operation)
    call_command("actors_worker", "--burst", verbosity=0)

    assert Message.objects.get(request_id=sent.request_id).error["name"].endswith("WorkerCrashed")


@pytest.mark.databases("sqlite")
def test_no_child_outlives_its_worker(workers, gate, eventually):
    Subject.ref("s").hold.enqueue(gate.path)
    Message.objects.update(crashes=0)
    child = workers.start()
    eventually(lambda: gate.arrivals, PATIENCE)
    family = child.descendants()
    assert [process.pid for process in family] == [*child.worker_ids, *gate.arrivals]

    child.send_signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, family)))


@pytest.mark.databases("sqlite")
def test_a_suspect_is_run_by_a_worker_that_has_no_child_processes(transactional_db):
    sent = [Subject.ref("s").write.enqueue(entry) for entry in "ab"]
    Message.objects.update(crashes=0)
    call_command("actors_worker", "--burst", verbosity=0)

    assert list(map(ending, sent)) == [("completed", 1)] * 2


@pytest.mark.databases("sqlite")
def test_a_delivery_that_kills_its_worker_alone_ends_dead(workers):
    killer, *neighbours = (
        outbox.enqueue("faults.slow", payload=payload) for payload in ["kill", 1, 2, 3]
    )
    # As after seven crashes in company, which would take as many processes to bring about.
    Delivery.objects.update(claim_count=7, lost_claims=7)

    [supervisor] = workers.finish_all()

    statuses = dict(Delivery.objects.values_list("pk", "status"))
    assert statuses == {killer.pk: "dead"} | {row.pk: "success" for row in neighbours}
    # Suspects run in child processes, so the last crashes did not reach the worker process.
    assert supervisor.worker_failures == []


def test_a_message_that_has_killed_a_worker_kills_no_caller(workers, spawn, gate):
    def caller(entry):
        return spawn.python(CALLER, entry, settings=with_subjects())

    killer = Subject.ref("s").kill.enqueue(gate.path)
    # Nothing is known against the message yet, so a caller runs it.
    assert caller("lost").wait(PATIENCE) == -signal.SIGKILL
    # The first worker leaves only its mark. A supervisor would go on to rerun the message.
    assert workers.start_unsupervised().wait(PATIENCE) == -signal.SIGKILL
    survivor = caller("marked")
    assert (survivor.wait(PATIENCE), survivor.output) == (0, "timed out\n")
    # As a second worker leaves it.
    Message.objects.filter(request_id=killer.request_id).update(crashes=0)
    Instance.objects.update(started_by=None, started_at=None)
    survivor = caller("suspected")
    assert (survivor.wait(PATIENCE), survivor.output) == (0, "timed out\n")
    assert len(gate.arrivals) == 2

    assert killer.cancel()
    workers.finish_all()
    assert Subject.ref("s").write("free") == 3
    assert Subject.ref("s").snapshot().entries == ["marked", "suspected", "free"]


@pytest.mark.databases("sqlite")
def test_a_message_whose_worker_was_killed_from_outside_loses_no_attempt(workers, gate, eventually):
    sent = Subject.ref("s").hold.enqueue(gate.path)
    for count in 1, 2, 3:
        child = workers.start()
        eventually(lambda count=count: len(gate.arrivals) == count, PATIENCE)
        child.kill()
    gate.open()
    with pytest.raises(CallTimeout):
        Subject.ref("s").write.using(timeout=0.1)("later")

    assert workers.start("--burst").wait(PATIENCE) == 0
    assert ending(sent) == ("completed", 1)
    assert notes() == ["s held", "s later"]


def test_a_suspect_is_not_charged_by_workers_that_could_not_run_it(transactional_db):
    sent = Subject.ref("s").write.enqueue("a")
    Message.objects.update(crashes=2, operation="from_a_later_release")
    for _ in range(2):
        call_command("actors_worker", "--burst", verbosity=0)
    assert Message.objects.get().crashes == 2
    Message.objects.update(operation="write")
    call_command("actors_worker", "--burst", verbosity=0)

    assert ending(sent) == ("completed", 1)


@pytest.mark.databases("sqlite")
def test_a_worker_outlives_an_exit_in_a_turn_and_callbacks_and_receivers_that_raise(workers):
    subject = Subject.ref("s")
    exiting = subject.exit.using(max_attempts=2).enqueue()
    upsetting = [subject.upset.enqueue(f"raise {name}") for name in ("RuntimeError", "SystemExit")]

    [child] = workers.finish_all(settings={"LOGGING": DISPATCH_LOG})
    subject.write.enqueue("later")
    finish()
    child.terminate()

    assert (child.wait(PATIENCE), child.worker_failures) == (0, [])
    assert ending(exiting) == ("dead", 2)
    assert exiting.outcome().error.name.endswith("SystemExit")
    assert [ending(sent) for sent in upsetting] == [("completed", 1)] * 2
    assert endings(Delivery) == {("success", 1)}
    assert notes() == ["s later"]
    for name in "RuntimeError", "SystemExit":
        assert child.output.count(f"\n{name}: raise {name}") == 3
