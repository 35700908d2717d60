"""Worker processes that keep running: side by side, idle, and told to stop."""

import signal
import time

import pytest
from django.db import connection, transaction

from django_actors import outbox
from django_actors.models import Delivery, Message
from tests.testapp.actors import Journal
from tests.worker.actors import Probe

COUNTING_WORKER = """
    import sys, time
    from django.core.management import call_command
    from django.db.backends.signals import connection_created

    def note(execute, sql, *arguments):
        sys.stdout.write(f"statement {time.monotonic()}\\n")
        return execute(sql, *arguments)

    def watch(connection, **details):
        if note not in connection.execute_wrappers:
            connection.execute_wrappers.insert(0, note)

    connection_created.connect(watch)
    call_command("actors_worker")
"""


def all_finished():
    return not Message.objects.filter(status="pending").exists()


def test_three_workers_keep_each_mailboxs_order(worker, eventually):
    supervisors = [worker(), worker(), worker()]
    workers = {child.wait_for_worker_process().pid: child for child in supervisors}
    probes = [Probe.ref(number) for number in range(5)]

    def send(numbers):
        return [probe.record.enqueue(number) for number in numbers for probe in probes]

    with transaction.atomic():
        first = send(range(30))[0]
    send(range(30, 45))
    # Stopping a worker that has had the first mailbox forces another to take it over.
    leaver = workers[eventually(lambda: first.outcome().result)]
    leaver.terminate()
    send(range(45, 55))
    assert leaver.wait() == 0
    send(range(55, 60))
    eventually(all_finished, 30)

    assert [probe.snapshot().numbers for probe in probes] == [list(range(60))] * 5
    assert set(Message.objects.values_list("status", "attempts")) == {("completed", 1)}
    assert sum(child.running for child in supervisors) == 2
    assert [child.worker_failures for child in supervisors] == [[]] * 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_lets_the_current_turn_finish(worker, eventually, tmp_path, number):
    sent = Probe.ref("p").linger.enqueue(str(tmp_path))
    child = worker()
    eventually((tmp_path / "entered").exists)
    child.send_signal(number)
    # The worker has this long to exit early, which it must not.
    with pytest.raises(AssertionError, match="No exit"):
        child.wait(0.4)
    (tmp_path / "released").touch()

    assert child.wait() == 0
    assert (sent.outcome().status, sent.outcome().attempts) == ("completed", 1)
    assert (tmp_path / "entered").read_text() == "x"
    assert "Traceback" not in child.output
    assert Probe.ref("p").record(1)
    assert Probe.ref("p").snapshot().numbers == [0, 1]


def test_sigterm_acks_the_current_sends_and_leaves_the_rest_pending(worker, eventually, tmp_path):
    for _ in range(10):
        outbox.enqueue("worker.held", payload=str(tmp_path))
    child = worker()
    eventually((tmp_path / "entered").exists)
    child.terminate()
    with pytest.raises(AssertionError, match="No exit"):
        child.wait(0.4)
    (tmp_path / "released").touch()

    assert child.wait() == 0
    begun = len((tmp_path / "entered").read_text())
    rows = sorted(Delivery.objects.values_list("status", "attempts"))
    assert rows == [("pending", 0)] * (10 - begun) + [("success", 1)] * begun


@pytest.mark.parametrize(
    "foreign_messages", [False, True], ids=["alone", "beside-foreign-messages"]
)
def test_an_idle_worker_makes_few_queries_and_still_wakes(spawn, eventually, foreign_messages):
    if foreign_messages:
        # This child does not know the actor type.
        Probe.ref("p").record.enqueue(1)
    settling, window = 1.5, 5
    most_a_second = 25 if connection.vendor == "mysql" else 5
    child = spawn.python(COUNTING_WORKER)
    child.wait_for_output("started")
    Journal.ref("j").post.enqueue("a")
    eventually(lambda: Journal.ref("j").snapshot().entries)
    start = time.monotonic() + settling

    def moments():
        lines = child.output.split("\n")[:-1]
        return [float(line.split()[1]) for line in lines if line.startswith("statement ")]

    eventually(lambda: max(moments()) > start + window, 30, interval=0.2)
    assert (
        0 < sum(start <= moment < start + window for moment in moments()) <= most_a_second * window
    )

    sent = Journal.ref("j").write.enqueue("b")
    eventually(lambda: sent.outcome().status == "completed")
    child.terminate()
    assert child.wait() == 0
