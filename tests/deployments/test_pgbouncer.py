"""PgBouncer in transaction mode, with two server connections for everyone."""

import os
import signal
from contextlib import ExitStack, closing

import pytest
from django.db import connection
from django.utils import timezone

from django_actors.models import Instance, Message
from tests.deployments.crowd import prove_order_in_a_crowd
from tests.faults.actors import Subject
from tests.faults.workers import PATIENCE, finish, notes, with_subjects
from tests.harness.matrix import REQUIRE_ALL
from tests.harness.pgbouncer import PgBouncer
from tests.harness.redirection import redirected
from tests.harness.server import HOST, Unavailable

pytestmark = [pytest.mark.databases("postgres"), pytest.mark.timeout(240)]

SHORT_WAIT_FOR_THE_DATABASE = """
    from django_actors.worker import thread_group

    thread_group.DATABASE_WAIT_MARGIN = 2
"""
# PgBouncer itself sets the excepted names for each client.
LEFTOVERS = """
    SELECT 'setting ' || name FROM pg_settings WHERE source = 'session'
        AND name NOT IN ('TimeZone', 'client_encoding', 'application_name')
        AND name NOT LIKE 'transaction_%'
    UNION ALL SELECT 'lock ' || objid FROM pg_locks
        WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    UNION ALL SELECT 'listen ' || channel FROM pg_listening_channels() channel
    UNION ALL SELECT 'prepared ' || name FROM pg_prepared_statements
    UNION ALL SELECT 'cursor ' || name FROM pg_cursors
"""


@pytest.fixture
def pooled(transactional_db):
    """Overrides for DATABASES that lead through the pooler."""
    try:
        bouncer = PgBouncer(connection.settings_dict, server_connections=2)
    except Unavailable as reason:
        (pytest.fail if os.environ.get(REQUIRE_ALL) else pytest.skip)(str(reason))
    with bouncer:
        yield {"HOST": HOST, "PORT": bouncer.port}


def on_both_server_connections(pooled, sql):
    """Two open transactions cannot share a server connection."""
    with ExitStack() as stack:
        rows = []
        for _ in range(2):
            client = stack.enter_context(closing(connection.copy()))
            client.settings_dict.update(pooled)
            cursor = stack.enter_context(client.cursor())
            cursor.execute("BEGIN")
            stack.callback(cursor.execute, "COMMIT")
            cursor.execute(sql)
            rows += [row[0] for row in cursor.fetchall()] if cursor.description else []
        return rows


def test_the_search_for_leftovers_finds_each_kind(pooled):
    on_both_server_connections(
        pooled,
        "SET statement_timeout = 99999; LISTEN x; PREPARE y AS SELECT 1; "
        "SELECT pg_advisory_lock_shared(7)",
    )
    assert sorted(on_both_server_connections(pooled, LEFTOVERS)) == sorted(
        ["setting statement_timeout", "listen x", "prepared y", "lock 7"] * 2
    )


@pytest.mark.parametrize("binding", [False, True], ids=["client-side", "server-side"])
def test_the_scenario_leaves_nothing_behind(pooled, play, binding):
    play("messages", "asgi", database=pooled | {"OPTIONS": {"server_side_binding": binding}})
    assert on_both_server_connections(pooled, LEFTOVERS) == []


def test_a_busy_caller_prepares_nothing(pooled):
    with redirected(**pooled):
        for number in range(30):
            Subject.ref("s").write.using(idempotency_key=number)(str(number))
    assert on_both_server_connections(pooled, LEFTOVERS) == []


def test_order_holds_and_running_workers_leave_nothing_behind(
    pooled, workers, gate, tmp_path, eventually
):
    prove_order_in_a_crowd(workers, gate, tmp_path, eventually, pooled)
    assert on_both_server_connections(pooled, LEFTOVERS) == []


def test_a_frozen_worker_loses_its_actor_after_turn_timeout(pooled, workers, gate, eventually):
    sent = Subject.ref("s").hold.enqueue(gate.path)
    frozen = workers.start_unsupervised(database=pooled, TURN_TIMEOUT=2)
    eventually(lambda: gate.arrivals, PATIENCE)
    frozen.send_signal(signal.SIGSTOP)
    gate.open()
    successor = workers.start(database=pooled)
    finish()
    frozen.send_signal(signal.SIGCONT)

    assert frozen.wait(PATIENCE) != 0
    assert (gate.arrivals[0], len(gate.arrivals), successor.running) == (frozen.pid, 2, True)
    assert (sent.outcome().result, notes()) == (gate.arrivals[1], ["s held"])
    assert on_both_server_connections(pooled, LEFTOVERS) == []


def test_sigterm_finishes_the_turns_whose_connections_another_waits_for(
    pooled, workers, gate, eventually
):
    for number in range(3):
        Subject.ref(number).hold.enqueue(gate.path)
    child = workers.spawn.worker_with_set_up(
        SHORT_WAIT_FOR_THE_DATABASE, database=pooled, settings=with_subjects()
    )
    eventually(lambda: len(gate.arrivals) == 2, PATIENCE)
    child.terminate()
    with pytest.raises(AssertionError, match="No exit"):
        child.wait(3)
    gate.open()

    assert (child.wait(PATIENCE), child.worker_failures) == (0, [])
    assert Message.objects.filter(status="completed").count() == len(gate.arrivals)


def test_callers_of_a_dead_workers_actor_leave_the_pool_to_those_who_can_free_it(
    pooled, workers, spawn
):
    Subject.ref("s").write("first")
    Subject.ref("s").write.enqueue("mail")
    Instance.objects.update(started_by="dead", started_at=timezone.now(), started_turns=250)
    program = """
        import sys
        from tests.faults.actors import Subject

        print("calling", flush=True)
        Subject.ref("s").write.using(timeout=50)(sys.argv[1])
    """
    callers = [spawn.python(program, n, database=pooled, settings=with_subjects()) for n in "abc"]
    for caller in callers:
        caller.wait_for_output("calling", PATIENCE)
    workers.start(database=pooled)

    assert [caller.wait(PATIENCE) for caller in callers] == [0] * 3
    entries = Subject.ref("s").snapshot().entries
    assert (entries[:2], sorted(entries[2:])) == (["first", "mail"], list("abc"))
