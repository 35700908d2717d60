"""Whatever a send does to a connection, the next send on its thread starts with a sound one."""

import sqlite3
from contextlib import ExitStack, closing, suppress

import pytest
from django.contrib.auth.models import Group
from django.db import Error, connection, connections, transaction
from django.db.backends.signals import connection_created
from django.test.utils import CaptureQueriesContext

import django_actors
from django_actors import outbox
from django_actors.db import database
from django_actors.db.connection_state import reset_connections
from django_actors.models import Delivery
from tests.outbox import actors  # noqa: F401

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("observer")]
on_servers = pytest.mark.databases("postgres", "mariadb", "mysql")
on_postgres = pytest.mark.databases("postgres")
on_mysql = pytest.mark.databases("mariadb", "mysql")
on_sqlite = pytest.mark.databases("sqlite")
on_files_and_servers = pytest.mark.databases("sqlite", "postgres", "mariadb", "mysql")


@pytest.fixture
def observer(transactional_db):
    """Give the test a new connection, as a worker's thread has, and return the usual one."""
    usual = connections["default"]
    usual.ensure_connection()
    connections["default"] = own = usual.copy()
    reset_connections()
    yield usual
    connections["default"] = usual
    own.close()


@pytest.fixture
def pool(observer):
    connection.settings_dict["OPTIONS"]["pool"] = {"min_size": 1, "max_size": 1, "timeout": 10}
    yield connection.pool
    connection.close()
    connection.close_pool()


def run(sql, on=connection):
    with on.cursor() as cursor:
        cursor.execute(sql)
        return [row[0] for row in cursor.fetchall()] if cursor.description else None


def write(name):
    Group.objects.create(name=name)


def committed(observer):
    return run("SELECT name FROM auth_group ORDER BY name", observer)


def next_send_writes():
    with transaction.atomic():
        write("next, atomic")
    write("next, plain")
    return ["next, atomic", "next, plain"]


def end_session(observer):
    """Have the server end the test's own connection."""
    if connection.vendor == "postgresql":
        pid = connection.connection.info.backend_pid
        return lambda: run(f"SELECT pg_terminate_backend({pid}, 5000)", observer)
    thread_id = connection.connection.thread_id()
    return lambda: run(f"KILL {thread_id}", observer)


def turn_autocommit_off():
    transaction.set_autocommit(False)


def enter_two_atomic_blocks():
    transaction.atomic().__enter__()
    transaction.atomic().__enter__()


def begin_with_sql():
    run("BEGIN")


def turn_the_drivers_autocommit_off():
    connection.ensure_connection()
    connections["default"]._set_autocommit(False)


OPENINGS = [
    turn_autocommit_off,
    enter_two_atomic_blocks,
    begin_with_sql,
    turn_the_drivers_autocommit_off,
]


@pytest.mark.parametrize("begin", OPENINGS)
def test_a_transaction_that_is_left_open_is_rolled_back_and_reported(observer, begin):
    begin()
    write("lost")
    assert reset_connections() is True
    assert next_send_writes() == committed(observer)
    assert reset_connections() is False


@on_files_and_servers
@pytest.mark.parametrize("mishap", ["error", "close"])
def test_an_atomic_block_that_is_broken_and_never_left_does_no_lasting_harm(observer, mishap):
    called = []
    enter_two_atomic_blocks()
    write("lost")
    transaction.on_commit(lambda: called.append(True))
    with suppress(Error):
        write("lost") if mishap == "error" else connection.close()
    assert reset_connections() is True
    assert (next_send_writes(), called) == (committed(observer), [])


def test_a_send_that_commits_by_hand_has_lost_nothing_though_autocommit_stays_off(observer):
    transaction.set_autocommit(False)
    write("kept")
    transaction.commit()
    assert reset_connections() is False
    assert ["kept", *next_send_writes()] == committed(observer)


def test_a_bulk_block_that_is_never_left_does_not_swallow_later_deliveries():
    block = django_actors.bulk()
    block.__enter__()
    outbox.enqueue("echo", payload="lost")
    assert reset_connections() is True
    outbox.enqueue("echo", payload="next")
    assert [each.payload for each in Delivery.objects.all()] == ["next"]
    with suppress(Exception):
        block.__exit__(None, None, None)


def test_every_alias_is_reset(observer, tmp_path, monkeypatch):
    file = tmp_path / "other.sqlite3"
    entry = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": file}}
    monkeypatch.setitem(
        connections.settings, "other", connections.configure_settings(entry)["default"]
    )
    other = connections["other"]
    try:
        other.connect()
        other.connection.executescript("CREATE TABLE t (n); BEGIN; INSERT INTO t VALUES (1)")
        turn_autocommit_off()
        write("lost")
        assert reset_connections() is True
    finally:
        del connections["other"]
    with closing(sqlite3.connect(file, timeout=0)) as reader:
        assert reader.execute("DELETE FROM t").rowcount == 0
    assert next_send_writes() == committed(observer)


def test_a_send_that_uses_the_orm_and_the_library_keeps_its_connection():
    database().idle_timeout = 30
    connection.ensure_connection()
    driver = connection.connection
    with transaction.atomic(), transaction.atomic():
        write("a; SET x")
        Group.objects.select_for_update().get().delete()
    Group.objects.bulk_create([Group(name="b")])
    list(Group.objects.union(Group.objects.all()).iterator())
    outbox.enqueue("echo", idempotency_key="k", order_key="o")
    Delivery.objects.claim(node_id="a")
    assert reset_connections() is False
    Group.objects.count()
    assert connection.connection is driver
    assert connection.execute_wrappers == []


def test_after_a_send_that_used_no_connection_none_is_opened_and_no_statement_is_sent():
    assert (reset_connections(), connection.connection) == (False, None)
    with CaptureQueriesContext(connections["default"]) as statements:
        reset_connections()
    assert len(statements) == 0


def case(marker, change, check):
    return pytest.param(change, check, marks=marker, id=change)


_ADVISORY_LOCKS = "SELECT count(*) FROM pg_locks WHERE objid = 7 AND pid = pg_backend_pid()"


@pytest.mark.parametrize(
    ("change", "check"),
    [
        case(on_postgres, "SET search_path = pg_catalog", "SHOW search_path"),
        case(on_postgres, "SET ROLE pg_monitor", "SELECT current_user"),
        case(on_postgres, "/* a */ set default_transaction_read_only = on", "SELECT 1"),
        case(on_postgres, "SELECT 1; SET TIME ZONE 'Asia/Tokyo'", "SHOW timezone"),
        case(on_postgres, "SELECT set_config('work_mem', '77MB', false)", "SHOW work_mem"),
        case(on_postgres, "SELECT pg_try_advisory_lock(7)", _ADVISORY_LOCKS),
        case(on_postgres, "SELECT 1 AS n INTO TEMP auth_group", "SELECT 1"),
        case(on_mysql, "SET sql_mode = ''", "SELECT @@sql_mode"),
        case(on_mysql, "/*!40014 SET foreign_key_checks = 0 */", "SELECT @@foreign_key_checks"),
        case(on_mysql, "SET autocommit = 0", "SELECT @@autocommit"),
        case(on_mysql, "LOCK TABLES auth_user READ", "SELECT 1"),
        case(on_mysql, "SELECT GET_LOCK('a', 0)", "SELECT RELEASE_LOCK('a') <=> 1"),
        case(on_mysql, "SELECT @n := 1", "SELECT @n"),
        case(on_files_and_servers, "CREATE TEMPORARY TABLE auth_group (n int)", "SELECT 1"),
        case(on_sqlite, "PRAGMA busy_timeout = 1", "PRAGMA busy_timeout"),
        case(pytest.mark.databases("sqlite", "sqlite-memory"), "PRAGMA query_only = 1", "SELECT 1"),
    ],
)
def test_a_change_to_the_session_does_not_reach_the_next_send(observer, change, check):
    before = run(check)
    run(change)
    assert reset_connections() is False
    assert run(check) == before
    assert next_send_writes() == committed(observer)


def test_a_sends_execute_wrapper_is_removed_and_the_projects_stays():
    def projects(execute, *statement):
        return execute(*statement)

    def install(connection, **_):
        connection.execute_wrappers.append(projects)

    connection.execute_wrappers.append(lambda execute, *statement: execute(*statement))
    with ExitStack() as stack:
        connection_created.connect(install)
        stack.callback(connection_created.disconnect, install)
        connection.ensure_connection()
    reset_connections()
    assert connection.execute_wrappers == [projects]


def half_read_iterator():
    Group.objects.bulk_create(Group(name=name) for name in "abcd")
    rows = Group.objects.order_by("name").values_list("name", flat=True).iterator(chunk_size=1)
    assert next(rows) == "a"
    return rows


@pytest.mark.databases("sqlite", "postgres")
def test_an_iterator_that_is_left_half_read_holds_nothing_on_the_database(observer):
    with closing(half_read_iterator()):
        reset_connections()
        run("DELETE FROM auth_group", observer)
        assert Group.objects.count() == 0
        if connection.vendor == "postgresql":
            assert run("SELECT name FROM pg_cursors WHERE is_holdable") == []


@on_files_and_servers
def test_the_iterator_of_a_send_that_shares_the_thread_puts_off_the_reconnection():
    rows = half_read_iterator()
    run("CREATE TEMPORARY TABLE scratch (n int)")
    reset_connections(keep_iterators=True)
    assert list(rows) == ["b", "c", "d"]
    reset_connections(keep_iterators=True)
    assert connection.connection is None


@on_files_and_servers
def test_a_driver_connection_that_the_send_closed_is_replaced(observer):
    connection.ensure_connection()
    connection.connection.close()
    assert reset_connections() is False
    assert next_send_writes() == committed(observer)


@on_servers
@pytest.mark.parametrize("first_use", [Group.objects.count, lambda: database().now(), list])
def test_a_connection_that_the_server_ends_between_sends_is_replaced(observer, first_use):
    database().now()
    end = end_session(observer)
    reset_connections()
    end()
    first_use()
    assert next_send_writes() == committed(observer)


@on_postgres
def test_a_pooled_connection_goes_back_to_its_pool(pool):
    pid = run("SELECT pg_backend_pid()")
    reset_connections()
    with pool.connection() as lent:
        assert [lent.info.backend_pid] == pid


@on_postgres
@pytest.mark.parametrize("is_closed_by_send", [False, True])
def test_a_changed_session_does_not_go_back_to_the_pool(pool, observer, is_closed_by_send):
    run("SET default_transaction_read_only = on")
    if is_closed_by_send:
        connection.close()
    reset_connections()
    assert next_send_writes() == committed(observer)


@on_postgres
@pytest.mark.parametrize("begin", OPENINGS)
def test_a_pooled_connections_open_transaction_is_rolled_back(pool, observer, begin):
    begin()
    write("lost")
    assert reset_connections() is True
    assert next_send_writes() == committed(observer)


@on_postgres
def test_a_connection_that_the_server_ends_in_the_pool_is_replaced(pool, observer):
    connection.ensure_connection()
    end = end_session(observer)
    reset_connections()
    end()
    assert next_send_writes() == committed(observer)
