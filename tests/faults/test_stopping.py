"""A worker ends when it is told to, and when it can no longer do its whole job."""

import signal
import threading
import time
from unittest import mock

import pytest
from django.core.management import CommandError, call_command

from django_actors import outbox
from django_actors.models import Delivery
from tests.faults.actors import Gate, Subject
from tests.faults.workers import PATIENCE, ending, endings, notes

pytestmark = pytest.mark.timeout(240)


@pytest.mark.databases("sqlite")
def test_a_second_sigterm_stops_a_worker_at_once(workers, gate, eventually):
    sent = Subject.ref("s").hold.enqueue(gate.path)
    child = workers.start(TURN_TIMEOUT=3600)
    eventually(lambda: gate.arrivals, PATIENCE)

    child.terminate()
    child.wait_for_output("is stopping")
    # Signals within a second of the first count as that one.
    time.sleep(1.1)
    child.terminate()

    assert child.wait() == 128 + signal.SIGTERM
    assert (ending(sent), notes()) == (("pending", 0), [])


@pytest.mark.databases("sqlite")
def test_a_stopping_worker_keeps_an_ack_until_its_own_turn_frees_the_database(
    workers, gate, tmp_path, eventually
):
    send = Gate(tmp_path / "send")
    outbox.enqueue("faults.held", payload=send.path)
    child = workers.start()
    eventually(lambda: send.arrivals, PATIENCE)
    sent = Subject.ref("s").hold.enqueue(gate.path)
    eventually(lambda: gate.arrivals, PATIENCE)
    child.terminate()
    send.open()
    # Longer than a stopping worker tries a database that somebody else has locked.
    with pytest.raises(AssertionError, match="No exit"):
        child.wait(3)
    gate.open()

    assert child.wait(PATIENCE) == 0
    assert (ending(sent), endings(Delivery)) == (("completed", 1), {("success", 1)})


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize(
    ("thread", "target"),
    [
        ("messages", "django_actors.worker.turns.wake_due"),
        ("turns-1", "django_actors.mailbox.store.messages.MessageStore.outcome_statements"),
        ("maintenance", "django_actors.operating.prune.ExpiredRows.delete_batch"),
        ("deliveries", "django_actors.deliveries.ack.ack_many"),
        ("channel-echo-1", "django_actors.deliveries.send.Send.run"),
    ],
)
def test_a_worker_fails_as_a_whole_when_a_thread_that_works_raises(
    transactional_db, eventually, thread, target
):
    before = set(threading.enumerate())
    Subject.ref("now").write.enqueue("a")
    Subject.ref("soon").write.using(run_after=0.05).enqueue("a")
    outbox.enqueue("echo", payload=None)

    with (
        mock.patch(target, side_effect=ZeroDivisionError),
        pytest.raises(CommandError, match=f"Its {thread} thread raised ZeroDivisionError"),
    ):
        call_command("actors_worker", verbosity=0)

    eventually(lambda: set(threading.enumerate()) <= before)
