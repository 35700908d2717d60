"""Locks and settings that must not be taken, kept or waited for."""

import threading
from contextlib import closing

import pytest
from django.db import IntegrityError, connection, transaction

import django_actors
from django_actors.exceptions import ActorBusy, CallTimeout
from django_actors.models import Message
from django_actors.testing import drain
from tests.actors.connections import PATIENCE, elsewhere, in_background, uncommitted
from tests.testapp.actors import Cart, Journal
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db(transaction=True)
on_servers = pytest.mark.databases("postgres", "mariadb", "mysql")

LOCK_WAIT = {
    "postgresql": "SHOW lock_timeout",
    "mysql": "SELECT @@innodb_lock_wait_timeout",
    "sqlite": "PRAGMA busy_timeout",
}


def execute(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone() if cursor.description else None


def test_a_calls_time_out_does_not_outlive_it_in_the_callers_transaction():
    usual = execute(LOCK_WAIT[connection.vendor])
    add = Cart.ref("c").add.using(timeout=0.05)
    with uncommitted(lambda: Cart.ref("c").add("tea")), transaction.atomic():
        with pytest.raises(ActorBusy):
            add("tea")
        assert execute(LOCK_WAIT[connection.vendor]) == usual
    with transaction.atomic():
        add("tea")
        assert execute(LOCK_WAIT[connection.vendor]) == usual


@on_servers
@pytest.mark.parametrize("exists", [False, True], ids=["new", "existing"])
def test_callers_that_want_each_others_actor_are_busy_and_keep_their_work(race, exists):
    a, b = Cart.ref("a"), Cart.ref("b")
    for cart in [a, b] * exists:
        cart.add("jam")
    barrier = threading.Barrier(2)

    @transaction.atomic
    def cross(mine, theirs):
        mine.add("tea")
        barrier.wait(PATIENCE)
        with pytest.raises(ActorBusy):
            theirs.add.using(timeout=0.1)("tea")
        barrier.wait(PATIENCE)

    assert race(lambda: cross(a, b), lambda: cross(b, a)) == [None, None]
    assert a.snapshot().items["tea"] == b.snapshot().items["tea"] == 1


@on_servers
def test_an_uncommitted_first_call_holds_up_no_neighbouring_actor():
    with uncommitted(lambda: Cart.ref("b").add("tea")):
        assert [Cart.ref(name).add("tea") for name in ("a", "b ", "B", "c")] == [1] * 4


@pytest.mark.databases("mariadb", "mysql")
def test_a_first_call_beside_a_reborn_actor_waits_no_longer_than_its_time_out():
    usual = execute(LOCK_WAIT["mysql"])
    Cart.ref("b").add("tea")
    with closing(connection.copy()) as reader, reader.cursor() as cursor:
        # Nothing that this snapshot can see is purged.
        cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        cursor.execute("START TRANSACTION WITH CONSISTENT SNAPSHOT")
        Cart.ref("b").destroy()
        with uncommitted(lambda: Cart.ref("b").add("tea")), pytest.raises(CallTimeout) as late:
            Cart.ref("a").add.using(timeout=0.1)("tea")
    assert late.value.reference.wait() == 1
    assert execute(LOCK_WAIT["mysql"]) == usual


@on_servers
def test_a_first_call_that_rolls_back_leaves_no_lock_on_its_connection():
    with transaction.atomic():
        Cart.ref("c").add("tea")
        transaction.set_rollback(True)
    assert elsewhere(lambda: Cart.ref("c").add("tea")) == 1


@on_servers
def test_an_uncommitted_resend_does_not_lock_the_original_message():
    add = Cart.ref("c").add.using(idempotency_key="k")
    original = add.enqueue("tea")
    with uncommitted(lambda: add.enqueue("tea")) as resent:
        assert resent == original
        assert drain() == 1


@on_servers
def test_an_uncommitted_enqueue_holds_up_neither_a_call_nor_committed_messages():
    cart = Cart.ref("c")
    cart.add.enqueue("tea")
    with uncommitted(lambda: cart.add.enqueue("tea")) as held:
        cart.add.enqueue("tea")
        assert cart.add("tea") == 3
    assert drain() == 1
    assert held.outcome().result == 4


@pytest.fixture
def one_message_an_operation():
    table = Message._meta.db_table
    execute(f"CREATE UNIQUE INDEX unexpected ON {table} (operation)")
    yield
    execute("DROP INDEX unexpected" + f" ON {table}" * (connection.vendor == "mysql"))


@pytest.mark.usefixtures("one_message_an_operation")
def test_an_integrity_error_that_is_not_the_keys_duplicate_is_raised():
    add = Cart.ref("c").add.using(timeout=0.2)
    first = add.using(idempotency_key="k1").enqueue("tea")
    assert add.using(idempotency_key="k1").enqueue("tea") == first
    with pytest.raises(IntegrityError):
        add.using(idempotency_key="k2").enqueue("tea")


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("inside", [False, True], ids=["alone", "in-atomic"])
def test_a_call_waits_for_sqlites_writer_under_djangos_default_settings(inside):
    go = threading.Event()
    add = Cart.ref("c").add.using(timeout=PATIENCE)

    def call():
        connection.ensure_connection()
        connection.transaction_mode = None
        go.wait(PATIENCE)
        return transaction.atomic()(lambda: add("tea"))() if inside else add("tea")

    with in_background(call) as called, uncommitted(lambda: Note.objects.create(text="held")):
        go.set()
        with pytest.raises(TimeoutError):
            called.result(0.1)
    assert called.result() == 1


@pytest.mark.databases("mariadb", "mysql")
def test_whoever_locks_an_actor_that_was_just_created_lets_go_before_taking_the_wait_lock(race):
    """Else the wait lock's holder and the row's holder would each wait for the other."""
    created, asking, committed = (threading.Event() for _ in range(3))
    message, statements = Journal.ref("j").write.enqueue("a"), []

    def create():
        with django_actors.atomic(Journal.ref("j")):
            created.set()
            assert asking.wait(15)
        committed.set()

    def note(execute, sql, *arguments):
        statements.append(sql)
        if "NOWAIT" in sql:
            asking.set()
            assert committed.wait(15)
        return execute(sql, *arguments)

    def cancel():
        assert created.wait(15)
        with connection.execute_wrapper(note):
            return message.cancel()

    assert race(create, cancel) == [None, True]
    assert not [sql for sql in statements if "GET_LOCK(SHA2" in sql]
