"""A busy PostgreSQL connection prepares the hot statements. A project must not notice."""

import time
from contextlib import nullcontext

import pytest
from django.db import transaction

from django_actors import outbox
from django_actors.db.postgresql import prepared
from django_actors.models import Delivery, Message
from django_actors.testing import drain
from tests.actors.scripted import Scripted, step
from tests.databases.test_aborts import sql
from tests.harness.redirection import redirected
from tests.testapp.actors import Journal

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.databases("postgres")]

JOURNAL = Journal.ref("j")
SENDS = {
    "call": JOURNAL.write,
    "keyed call": lambda text: JOURNAL.write.using(idempotency_key=text)(text),
    "enqueue": JOURNAL.write.enqueue,
    "keyed enqueue": lambda text: JOURNAL.write.using(idempotency_key=text).enqueue(text),
    "delivery": lambda text: outbox.enqueue("echo", payload=text, idempotency_key=text),
}
each_send = pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
BUSY = [str(number) for number in range(12)]


@pytest.fixture(autouse=True)
def _new_connection(transactional_db):
    with redirected():
        yield


def executions():
    return sql("SELECT COALESCE(SUM(generic_plans + custom_plans), 0) FROM pg_prepared_statements")[
        0
    ][0]


def keep_busy(send):
    for text in BUSY:
        send(text)


def sent():
    drain(deliveries=False)
    payloads = Delivery.objects.order_by("id").values_list("payload", flat=True)
    return [*JOURNAL.snapshot().entries, *payloads]


@each_send
def test_text_stays_text(send):
    odd = ["'); DROP TABLE x; --", "%s %(a)s 100%", "$1 \\ \t", "😀"]
    keep_busy(send)
    before = executions()
    for text in odd:
        send(text)
    assert executions() >= before + len(odd)
    assert sent() == [*BUSY, *odd]


@each_send
def test_a_connection_that_serves_one_request_prepares_nothing(send):
    send("a")
    send("b")
    assert sql("SELECT name FROM pg_prepared_statements") == []


def test_a_project_can_turn_it_off():
    with redirected(OPTIONS={"prepare_threshold": None}):
        keep_busy(JOURNAL.write)
        assert sql("SELECT name FROM pg_prepared_statements") == []


@each_send
@pytest.mark.parametrize("in_transaction", [False, True])
def test_work_goes_on_when_the_project_drops_them(send, in_transaction):
    keep_busy(send)
    sql("DEALLOCATE ALL")
    with transaction.atomic() if in_transaction else nullcontext():
        send("after")
    assert sent() == [*BUSY, "after"]


def test_a_transaction_that_a_callback_begins_uses_none():
    def callback():
        sql("DEALLOCATE ALL")
        with transaction.atomic():
            JOURNAL.write.enqueue("after")

    keep_busy(JOURNAL.write.enqueue)
    Scripted.ref("s").run(step(lambda actor: transaction.on_commit(callback)))
    assert sent() == [*BUSY, "after"]


def test_the_projects_own_are_left_alone_and_old_plans_are_made_anew(monkeypatch):
    monkeypatch.setattr(prepared, "_LIFETIME", 1)
    sql("PREPARE own AS SELECT 7")
    keep_busy(JOURNAL.write)
    [(first,)] = sql("SELECT MAX(prepare_time) FROM pg_prepared_statements")
    time.sleep(1)
    keep_busy(JOURNAL.write)
    times = dict(sql("SELECT name, prepare_time FROM pg_prepared_statements"))
    assert times.pop("own") < first < min(times.values())


def test_a_migration_does_not_break_them():
    keep_busy(JOURNAL.write)
    sql(f"ALTER TABLE {Message._meta.db_table} ADD COLUMN later int")
    try:
        assert JOURNAL.write("after") == len(BUSY) + 1
    finally:
        sql(f"ALTER TABLE {Message._meta.db_table} DROP COLUMN later")
