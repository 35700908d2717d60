"""`bulk()` changes how many statements enqueues take, and nothing else."""

import tracemalloc
from contextlib import nullcontext, suppress

import pytest
from django.db import DatabaseError, IntegrityError, connection, transaction
from django.test.utils import CaptureQueriesContext

from django_actors import Actor, bulk, find_by, operation, outbox, testing
from django_actors.exceptions import MailboxFull, Rejected, Unauthorized
from django_actors.models import Delivery, Message
from tests.outbox.actors import Listener
from tests.testapp.actors import Journal
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db

journal = Journal.ref("j")


class Crier(Actor):
    @operation
    def announce(self, count: int, *, in_bulk: bool = True, fail: bool = False) -> None:
        with bulk() if in_bulk else nullcontext():
            for n in range(count):
                journal.write.enqueue(f"cried {n}")
        if fail:
            raise Rejected("no", "Changed my mind.")


def entries():
    testing.drain()
    return journal.snapshot().entries


def comparable(model):
    own = {"id", "request_id", "delivery_id", "created_at", "queued_at", "next_attempt_at"}
    names = [field.name for field in model._meta.fields if field.name not in own]
    return list(model.objects.order_by("pk").values(*names))


def test_the_rows_are_those_that_single_enqueues_make(t0):
    def enqueue_all():
        text = "'\"\\ %s é😀 \\u0000"
        journal.write.enqueue(text)
        journal.read.using(priority=3, run_after=t0, reply_to=journal.heard).enqueue()
        outbox.enqueue("echo")
        outbox.enqueue("echo", recipient=text, payload={text: 1e100}, digest_key="d", expires_at=t0)
        outbox.enqueue(
            "echo", priority=-3, fairness_key="f", order_key="o", reply_to=journal.posted
        )

    enqueue_all()
    with bulk():
        enqueue_all()
    for model in Message, Delivery:
        rows = comparable(model)
        assert rows[: len(rows) // 2] == rows[len(rows) // 2 :]


def test_thousands_take_a_few_statements_and_keep_their_order():
    with CaptureQueriesContext(connection) as queries, bulk():
        made = [outbox.enqueue("echo", payload=n) for n in range(2500)]
    assert len(queries) < 10
    assert {delivery.pk for delivery in made} == {None}
    stored = Delivery.objects.order_by("pk").values_list("delivery_id", flat=True)
    assert list(stored) == [delivery.delivery_id for delivery in made]


def test_memory_does_not_grow_with_the_count():
    def peak(count):
        tracemalloc.start()
        with bulk():
            for _ in range(count):
                outbox.enqueue("echo", payload="x" * 20_000)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(600) < 1.5 * peak(120)


def test_keys_calls_and_lookups_see_what_is_buffered():
    with bulk():
        first = journal.write.enqueue("buffered")
        assert find_by(request_id=first.request_id) == first
        journal.write.enqueue("buffered again")
        keyed = journal.write.using(idempotency_key="k").enqueue("keyed")
        assert journal.write.using(idempotency_key="k").enqueue("keyed") == keyed
        journal.write.enqueue("before the call")
        assert journal.write("called") == 5
        delivery = outbox.enqueue("echo")
        assert outbox.enqueue("echo", idempotency_key="k").pk == Delivery.objects.last().pk
        assert outbox.cancel(delivery.delivery_id)
    assert entries() == ["buffered", "buffered again", "keyed", "before the call", "called"]


def test_limits_and_hooks_still_hold(actors_settings):
    with bulk():
        for _ in range(2):
            Listener.ref("l").idle.enqueue()
        with pytest.raises(MailboxFull):
            Listener.ref("l").idle.enqueue()
        actors_settings(AUTHORIZE_MESSAGE=None)
        with pytest.raises(Unauthorized):
            journal.write.enqueue("refused")
    assert Message.objects.count() == 2


@pytest.mark.parametrize("inner", [transaction.atomic, bulk])
def test_a_savepoint_that_rolls_back_takes_only_its_own_enqueues(inner):
    with bulk():
        journal.write.enqueue("before")
        with suppress(ValueError), inner():
            journal.write.enqueue("undone")
            with inner():
                journal.write.enqueue("undone too")
            raise ValueError
        with inner():
            journal.write.enqueue("kept")
        journal.write.enqueue("after")
    assert entries() == ["before", "kept", "after"]


@pytest.mark.parametrize("count", [1, 1200])
def test_an_error_or_a_rollback_stores_nothing(count):
    with suppress(ValueError), bulk():
        for _ in range(count):
            journal.write.enqueue("lost")
        raise ValueError
    with bulk():
        journal.write.enqueue("lost")
        transaction.set_rollback(True)
    journal.write.enqueue("kept")
    assert entries() == ["kept"]


def test_after_a_database_error_an_enqueue_is_refused_as_in_any_transaction():
    Note.objects.create(text="same")
    with bulk():
        with pytest.raises(IntegrityError):
            Note.objects.create(text="same")
        with pytest.raises(transaction.TransactionManagementError):
            outbox.enqueue("echo")


def test_a_buffer_that_could_not_be_written_fails_the_transaction():
    def refuse(execute, sql, *rest):
        if sql.startswith("INSERT"):
            raise DatabaseError("disk full")
        return execute(sql, *rest)

    with bulk():
        journal.write.enqueue("written")
        Message.objects.count()
        journal.write.enqueue("not written")
        with connection.execute_wrapper(refuse), pytest.raises(DatabaseError):
            Message.objects.count()
    assert not Message.objects.exists()


@pytest.mark.parametrize("in_bulk", [True, False])
@pytest.mark.parametrize("outside", [bulk, nullcontext])
def test_a_turn_keeps_its_enqueues_only_if_it_succeeds(outside, in_bulk):
    crier = Crier.ref("c")
    with outside():
        journal.write.enqueue("first")
        crier.announce.enqueue(1, in_bulk=in_bulk)
        crier.announce.enqueue(3, in_bulk=in_bulk, fail=True)
        crier.announce(2, in_bulk=in_bulk)
        with pytest.raises(Rejected):
            crier.announce(3, in_bulk=in_bulk, fail=True)
    assert entries() == ["first", "cried 0", "cried 0", "cried 1"]


@pytest.mark.django_db(transaction=True)
def test_callbacks_after_the_commit_find_the_rows():
    found = []
    with bulk():
        transaction.on_commit(lambda: found.append(Delivery.objects.count()))
        outbox.enqueue("echo")
    assert found == [1]
