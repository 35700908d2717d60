"""Servers that restart, and networks that drop or swallow what is sent."""

import time
from contextlib import suppress

import pytest
from django.core.management import call_command
from django.db import OperationalError, connection

from django_actors import outbox
from django_actors.models import Delivery, Instance, Message, Worker
from django_actors.testing import drain
from tests.faults.actors import Subject
from tests.faults.workers import PATIENCE, ending, endings, finish, notes
from tests.harness import databases, environment
from tests.harness.redirection import redirected
from tests.harness.server import HOST, Unavailable
from tests.testapp.actors import Journal
from tests.testapp.models import Note

pytestmark = [pytest.mark.databases("postgres", "mariadb", "mysql"), pytest.mark.timeout(240)]

COMMIT = rb"(?i)(?<!auto)commit(?!ted)"


def through(proxy):
    return {"HOST": HOST, "PORT": proxy.port}


def do_a_bit_of_everything():
    Journal.ref("j").post.enqueue("a")
    finish()


@pytest.fixture
def own_server(transactional_db, database_name):
    try:
        server = databases.SERVERS[database_name]()
    except Unavailable as reason:
        pytest.skip(f"No server can be started here to restart: {reason}")
    with server, redirected(**environment.database(server.url)):
        call_command("migrate", "django_actors", verbosity=0)
        with connection.schema_editor() as editor:
            editor.create_model(Note)
        yield server


def test_a_worker_outlives_a_restart_and_a_crash_of_the_server(
    own_server, workers, gate, eventually
):
    child = workers.start(database=environment.database(own_server.url))
    do_a_bit_of_everything()
    own_server.restart()
    connection.close()
    do_a_bit_of_everything()

    Subject.ref("s").hold.enqueue(gate.path)
    outbox.enqueue("faults.held", payload=gate.path)
    eventually(lambda: len(gate.arrivals) == 2, PATIENCE)
    complaints = child.output.count("cannot reach the database")
    own_server.crash()
    gate.open()
    eventually(lambda: child.output.count("cannot reach the database") > complaints, PATIENCE)
    own_server.start()
    connection.close()
    do_a_bit_of_everything()

    # The turn ran again, and the send did not: its ack waited for the server.
    assert gate.arrivals == child.worker_ids * 3
    assert notes() == ["s held"]
    assert (endings(Message), endings(Delivery)) == ({("completed", 1)}, {("success", 1)})
    assert Journal.ref("j").snapshot().entries == ["delivery success"] * 3
    child.terminate()
    assert child.wait(PATIENCE) == 0


def test_an_outage_makes_no_suspects(workers, proxy, gate, eventually):
    """A suspect would run in a child process."""
    sent = Subject.ref("s").hold.enqueue(gate.path)
    children = [workers.start(database=through(proxy))]
    eventually(lambda: gate.arrivals, PATIENCE)
    children.append(workers.start(database=through(proxy)))
    eventually(lambda: Worker.objects.count() == 2, PATIENCE)
    with proxy.refusing():
        for child in children:
            child.wait_for_output("cannot reach the database", PATIENCE)
        # Long enough for the mark to look like a dead worker's.
        time.sleep(1.2)
    eventually(lambda: len(gate.arrivals) == 2, PATIENCE)
    assert Message.objects.get().crashes is None
    gate.open()
    finish()

    assert gate.arrivals == [pid for child in children for pid in child.worker_ids]
    assert (ending(sent), notes()) == (("completed", 1), ["s held"])


def test_a_retry_that_lands_unheard_says_so(proxy):
    sent = Journal.ref("j").give_up.enqueue()
    drain()
    with redirected(**through(proxy)):
        connection.ensure_connection()
        proxy.cut_reply_to(COMMIT)
        assert sent.retry() is True
        assert sent.retry() is False

    assert (proxy.replies_cut, sent.outcome().status) == (1, "pending")


@pytest.mark.parametrize("has_state", [True, False], ids=["state", "only mail"])
def test_a_destroy_that_lands_unheard_says_so(proxy, has_state):
    journal = Journal.ref("j")
    (journal.write if has_state else journal.write.enqueue)("a")
    with redirected(**through(proxy)):
        connection.ensure_connection()
        proxy.cut_reply_to(COMMIT)
        assert journal.destroy() is True
        assert journal.destroy() is False

    assert (proxy.replies_cut, Message.objects.count(), Instance.objects.count()) == (1, 0, 0)


def test_an_ack_that_lands_unheard_is_not_refused(proxy):
    outbox.enqueue("echo")
    [claimed] = Delivery.objects.claim(node_id="a")
    with redirected(**through(proxy)):
        connection.ensure_connection()
        proxy.cut_reply_to(COMMIT)
        assert outbox.ack_many([(claimed, outbox.Success())]) == []
        assert outbox.ack_many([(claimed, outbox.Success())]) == [claimed]

    assert (proxy.replies_cut, endings(Delivery)) == (1, {("success", 1)})


def test_a_message_after_an_idle_workers_connections_were_dropped_takes_one_attempt(workers, proxy):
    child = workers.start(database=through(proxy))
    for number in range(3):
        Subject.ref("s").write.enqueue(str(number))
        do_a_bit_of_everything()
        proxy.cut()

    assert (endings(Message), endings(Delivery)) == ({("completed", 1)}, {("success", 1)})
    child.terminate()
    assert (child.wait(PATIENCE), child.worker_failures) == (0, [])


def test_a_worker_process_whose_database_falls_silent_ends_and_sooner_after_sigterm(workers, proxy):
    left_alone = workers.start(database=through(proxy), TURN_TIMEOUT=1)
    signalled = workers.start(database=through(proxy), TURN_TIMEOUT=3600)
    for child in left_alone, signalled:
        child.wait_for_output("started", PATIENCE)
    do_a_bit_of_everything()
    proxy.freeze()
    signalled.terminate()

    assert "wait for the database" in left_alone.wait_for_replacement(PATIENCE)
    assert signalled.wait(PATIENCE) == 0
    [failure] = signalled.worker_failures
    assert "wait for the database" in failure


@pytest.mark.parametrize("key", [None, "k"])
def test_a_call_whose_commit_lands_unheard_commits_once_and_gets_its_answer(proxy, key):
    subject = Subject.ref("s")
    with redirected(**through(proxy)):
        subject.write("first")
        proxy.cut_reply_to(COMMIT)
        assert subject.write.using(idempotency_key=key, timeout=PATIENCE)("second") == 2

    assert proxy.replies_cut == 1
    assert subject.snapshot().entries == ["first", "second"]
    assert Message.objects.count() == 2


@pytest.mark.parametrize("key", [None, "k"])
def test_an_enqueue_that_lands_unheard_is_stored_once(proxy, key):
    with redirected(**through(proxy)):
        connection.ensure_connection()
        proxy.cut_reply_to(COMMIT if key and connection.vendor == "mysql" else b"INSERT")
        sent = Subject.ref("s").write.using(idempotency_key=key).enqueue("a")

    assert proxy.replies_cut == 1
    assert [message.request_id for message in Message.objects.all()] == [sent.request_id]


@pytest.mark.parametrize("key", [None, "k"])
def test_a_delivery_that_lands_unheard_is_stored_once(proxy, key):
    with redirected(**through(proxy)):
        connection.ensure_connection()
        proxy.cut_reply_to(b"INSERT")
        delivery = outbox.enqueue("echo", payload=1, idempotency_key=key)

    assert proxy.replies_cut == 1
    assert [row.delivery_id for row in Delivery.objects.all()] == [delivery.delivery_id]


def test_a_workers_turn_whose_commit_lands_unheard_is_not_run_again(
    workers, proxy, gate, eventually
):
    sent = Subject.ref("s").hold.enqueue(gate.path)
    child = workers.start("--threads=1", "--only=messages", database=through(proxy))
    eventually(lambda: gate.arrivals, PATIENCE)
    Subject.ref("s").write.enqueue("after")
    proxy.cut_reply_to(COMMIT)
    gate.open()
    finish()

    assert proxy.replies_cut == 1
    assert (gate.arrivals, ending(sent)) == (child.worker_ids, ("completed", 1))
    assert Subject.ref("s").snapshot().entries == ["held", "after"]


@pytest.mark.databases("mariadb", "mysql")
def test_a_worker_outlives_a_server_that_turns_read_only(own_server, workers, eventually):
    def run(*statements):
        with connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)

    # Unlike root, this user is held to it.
    run(f"CREATE USER app@'{HOST}'", f"GRANT ALL ON actors.* TO app@'{HOST}'")
    child = workers.start(database=environment.database(own_server.url) | {"USER": "app"})
    do_a_bit_of_everything()
    run("SET GLOBAL read_only = ON")
    sent = Journal.ref("j").write.enqueue("a")
    child.wait_for_output("(1290,", PATIENCE)
    run("SET GLOBAL read_only = OFF")

    eventually(lambda: ending(sent) == ("completed", 1), PATIENCE)
    child.terminate()
    assert (child.wait(PATIENCE), child.worker_failures) == (0, [])


@pytest.mark.databases("mariadb", "mysql")
@pytest.mark.parametrize(
    ("code", "text", "passes"),
    [
        (2005, "Unknown server host", True),
        (1047, "WSREP has not yet prepared node for application use", True),
        (1180, "Got error 6 during COMMIT", True),
        (1836, "Running in read-only mode", True),
        (1290, "The server is running with the --super-read-only option", True),
        (1290, "The server is running with the --secure-file-priv option", False),
    ],
)
def test_a_send_is_tried_again_if_the_server_may_be_back(transactional_db, code, text, passes):
    errors = [OperationalError(code, text)]

    def fail_once(execute, *statement):
        if errors:
            raise errors.pop()
        return execute(*statement)

    with connection.execute_wrapper(fail_once), suppress(OperationalError):
        Journal.ref("j").write.enqueue("a")
    assert Message.objects.count() == passes
