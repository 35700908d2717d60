"""Several callers and workers, each a process, on the same few actors."""

from django_actors.models import Delivery, Message
from tests.faults.actors import Subject
from tests.faults.workers import PATIENCE, endings, finish, with_subjects

ROUNDS = 20
CALLER = """
    import sys
    from django_actors import outbox
    from tests.faults.actors import Gate, Subject

    name, rounds, folder, gate = sys.argv[1:]
    Gate(gate).pass_through()
    for number in range(int(rounds)):
        for subject in map(Subject.ref, "xy"):
            alone = subject.alone.using(timeout=60)
            (alone.enqueue if number % 3 else alone)(f"{name} {number}", folder)
        outbox.enqueue("echo", payload=number)
"""


def prove_order_in_a_crowd(workers, gate, folder, eventually, database):
    running = [workers.start(database=database) for _ in range(2)]
    callers = [
        workers.spawn.python(
            CALLER, name, ROUNDS, folder, gate.path, database=database, settings=with_subjects()
        )
        for name in "ab"
    ]
    for child in running:
        child.wait_for_output("started", PATIENCE)
    eventually(lambda: len(gate.arrivals) == 2, PATIENCE)
    gate.open()
    assert [child.wait(PATIENCE) for child in callers] == [0, 0]
    finish()

    for subject in map(Subject.ref, "xy"):
        entries = subject.snapshot().entries
        for name in "ab":
            mine = [entry for entry in entries if entry.startswith(name)]
            assert mine == [f"{name} {number}" for number in range(ROUNDS)]
    assert (endings(Message), endings(Delivery)) == ({("completed", 1)}, {("success", 1)})
    assert Delivery.objects.count() == 2 * ROUNDS
    assert all(child.running and "Traceback" not in child.output for child in running)
    assert [child.worker_failures for child in running] == [[], []]
