"""Contention, and wear that shows only over many messages."""

import os
import sqlite3
import uuid
from contextlib import closing

import pytest
from django.core.management import call_command
from django.db import connection, transaction

from django_actors import outbox
from django_actors.db import database
from django_actors.mailbox.store import polls
from django_actors.models import Delivery, Message
from django_actors.testing import drain
from tests.faults.actors import BALLAST, Subject
from tests.faults.workers import PATIENCE, endings, finish, with_subjects
from tests.testapp.actors import Cart

FULL_SIZE = bool(os.environ.get("ACTORS_TEST_FULL_SIZE"))

pytestmark = pytest.mark.timeout(3600 if FULL_SIZE else 240)

# A worker that acts as if its maintenance had finished before the lock was taken.
BURST_WITHOUT_MAINTENANCE = """
    from django.core.management import call_command
    from django_actors.worker.maintenance import MaintenanceLoop

    MaintenanceLoop.idle = True
    call_command("actors_worker", "--burst")
"""


def test_workers_that_start_together_on_one_backlog_never_overlap_and_keep_its_order(
    workers, tmp_path
):
    subject, entries = Subject.ref("s"), [str(number) for number in range(150)]
    with transaction.atomic():
        for entry in entries:
            subject.alone.enqueue(entry, str(tmp_path))

    children = [workers.start_unsupervised("--burst") for _ in range(3)]

    assert [child.wait(PATIENCE) for child in children] == [0, 0, 0]
    assert subject.snapshot().entries == entries
    assert endings(Message) == {("completed", 1)}


@pytest.mark.databases("sqlite")
def test_a_burst_that_finds_the_database_locked_does_not_take_it_for_empty(workers):
    subject = Subject.ref("s")
    with transaction.atomic():
        # More than one page of the search for work.
        for number in range(60):
            subject.write.enqueue(str(number))
    with closing(sqlite3.connect(connection.settings_dict["NAME"])) as other:
        other.execute("BEGIN IMMEDIATE")
        child = workers.spawn.python(BURST_WITHOUT_MAINTENANCE, settings=with_subjects())
        child.wait_for_output("started", PATIENCE)
        with pytest.raises(AssertionError, match="No exit"):
            child.wait(1)

    assert child.wait(PATIENCE) == 0
    assert endings(Message) == {("completed", 1)}


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_enqueue_claim_ack_and_prune_at_once_all_finish(race):
    made, acked = [], []
    sending, claiming = [True, True], [True, True]

    def send(index):
        try:
            for number in range(60):
                key = f"{index} {number}"
                made.append(outbox.enqueue("echo", payload=1, idempotency_key=key).delivery_id)
                Cart.ref(number % 3).add.using(idempotency_key=key).enqueue("tea")
        finally:
            sending[index] = False

    def claim(index):
        try:
            while any(sending) or Delivery.objects.filter(status="pending").exists():
                for claimed in Delivery.objects.claim(node_id=str(index), limit=5, ttl=600):
                    outbox.ack(claimed, outbox.Success())
                    acked.append((claimed.delivery_id, claimed.attempts))
                drain(deliveries=False, raise_errors=True)
        finally:
            claiming[index] = False

    def prune():
        while any(claiming):
            call_command("actors_prune", "--older-than=0s", verbosity=0)

    racers = [lambda f=f, i=i: f(i) for f in (send, claim) for i in (0, 1)]
    assert race(*racers, prune, timeout=120) == [None] * 5
    drain(raise_errors=True)
    assert sorted(acked) == sorted((delivery_id, 0) for delivery_id in made)
    assert [Cart.ref(number).count() for number in range(3)] == [40] * 3
    assert Delivery.objects.count() < len(made)


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
def test_a_worker_carries_on_after_another_process_held_the_write_lock(
    workers, gate, eventually, lock
):
    outbox.enqueue("faults.held", payload=gate.path)
    child = workers.start(database={"OPTIONS": {"timeout": 0.2}})
    eventually(lambda: gate.arrivals, PATIENCE)
    Subject.ref("s").write.using(run_after=0.5).enqueue("a")
    with closing(sqlite3.connect(connection.settings_dict["NAME"], timeout=PATIENCE)) as other:
        other.execute(f"BEGIN {lock}")
        gate.open()
        with pytest.raises(AssertionError, match="No exit"):
            child.wait(1.5)
    finish()

    assert (endings(Message), endings(Delivery)) == ({("completed", 1)}, {("success", 1)})
    assert (child.running, gate.arrivals) == (True, child.worker_ids)


@pytest.mark.databases("mariadb", "mysql", *["postgres", "sqlite"] * FULL_SIZE)
def test_memory_and_connections_level_off_with_large_state_and_debug_on(workers):
    process = workers.start(settings={"DEBUG": True}).wait_for_worker_process()

    def work(turns):
        for done in range(0, turns, 1000):
            with transaction.atomic():
                for number in range(min(1000, turns - done)):
                    Subject.ref(number % 50).swell.enqueue()
            finish()
        return process.memory_info().rss

    warm, turns = work(150), 50_000 if FULL_SIZE else 400
    grown = work(turns) - warm

    assert grown < 400 * len(BALLAST) / 4
    # No thread has more than one connection, and threads are not made for each job.
    assert len(process.net_connections()) <= process.num_threads() <= 20
    assert (endings(Message), endings(Delivery)) == ({("completed", 1)}, {("success", 1)})


@pytest.mark.databases("postgres")
def test_a_poll_reads_few_pages_after_many_messages_came_and_went_with_no_vacuum(
    transactional_db,
):
    count, db = 200_000 if FULL_SIZE else 5000, database()

    def pages_for_a_poll():
        read = (
            "SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class "
            "WHERE relname LIKE '%%actors_message%%'"
        )
        with transaction.atomic():
            [(before,)] = db.rows(read)
            assert polls.ready_and_next_due(db) == (False, None)
            return db.rows(read)[0][0] - before

    with closing(connection.copy()) as reader, reader.cursor() as cursor:
        # Vacuum can remove nothing that this snapshot might still see.
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        Cart.ref("c").add.enqueue("tea")
        [first] = Message.objects.values()
        Message.objects.bulk_create(
            Message(**first | {"id": None, "request_id": uuid.uuid4()}) for _ in range(count - 1)
        )
        drain(deliveries=False, max_turns=count)
        assert Cart.ref("c").count() == count
        while_held = pages_for_a_poll()
        cursor.execute("COMMIT")
    # A backend learns that the snapshot has gone only from a commit. Its next poll marks the dead.
    Cart.ref("c").add("tea")
    pages_for_a_poll()
    afterwards = pages_for_a_poll()

    assert 0 < while_held < count / 10
    assert afterwards < count / 100
