"""`--burst` under a supervisor: the command exits 0 once all that is due is done."""

import pytest

from django_actors import outbox
from django_actors.models import Message, Worker
from tests.supervisor import actors
from tests.supervisor.actors import Subject
from tests.supervisor.stored import deliveries

LONG_CLAIMS = {"CLAIM_TTL": 3600}


def test_a_burst_outlives_a_send_and_a_turn_that_crash_its_processes(
    worker, new_gate, database_name
):
    gate = new_gate()
    gate.open()
    actors.wait_in_child.enqueue(gate.path)
    outbox.enqueue("supervised.crash", payload=new_gate().path)
    sent = Subject.ref("a").misbehave.enqueue(new_gate().path, "crash")
    processes = 1 if database_name == "sqlite" else 2
    supervisor = worker("--burst", f"--processes={processes}", actors=LONG_CLAIMS)

    assert supervisor.wait(50) == 0
    assert "was killed by SIGKILL" in supervisor.output
    assert sent.outcome().status == "completed"
    assert [row[:2] for row in deliveries()] == [("success", 1)] * 2
    assert not Worker.objects.exists()


@pytest.mark.databases("sqlite")
def test_a_burst_runs_what_a_replaced_process_enqueues_last(worker, gate):
    outbox.enqueue("supervised.leak", payload=gate.path)
    supervisor = worker("--burst", "--max-memory=180MiB")
    # The replacement finds nothing due, and exits, while the large process is still sending.
    supervisor.wait_for_output(" stopped.")
    gate.open()
    assert supervisor.wait() == 0
    assert Message.objects.get(actor_id="follow-up").status == "completed"
