"""A busy PostgreSQL connection prepares the hot statements. A project must not notice."""

import time
from contextlib import contextmanager, nullcontext

import pytest
from django.db import connection, transaction

import django_actors
from django_actors import outbox
from django_actors.db.postgresql import prepared
from django_actors.models import Delivery, Instance, Message
from django_actors.testing import drain
from tests.actors.connections import elsewhere
from tests.actors.scripted import Scripted, step
from tests.databases.test_aborts import sql
from tests.databases.test_round_trips import not_with_psycopg2
from tests.harness.redirection import redirected
from tests.testapp.actors import Journal

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.databases("postgres"),
    not_with_psycopg2,
]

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


def test_bulk_uses_none_since_its_block_cannot_be_run_again():
    keep_busy(SENDS["keyed enqueue"])
    sql("DEALLOCATE ALL")
    with django_actors.bulk():
        SENDS["keyed enqueue"]("after")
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


@contextmanager
def columns_widened():
    """Another connection changes the type of columns that the prepared statements return."""
    changes = [
        (Instance, "started_by", "text"),
        (Instance, "state_version", "bigint"),
        (Instance, "remembered_keys", "varchar"),
        (Message, "attempts", "bigint"),
    ]

    def alter(model, name, type_):
        elsewhere(lambda: sql(f"ALTER TABLE {model._meta.db_table} ALTER {name} TYPE {type_}"))

    for model, name, type_ in changes:
        alter(model, name, type_)
    try:
        yield
    finally:
        for model, name, _ in changes:
            column = model._meta.get_field(name).db_parameters(connection)
            collation = f' COLLATE "{column["collation"]}"' if column.get("collation") else ""
            alter(model, name, column["type"] + collation)


def call_behind_earlier_mail(text):
    JOURNAL.write.enqueue(text)
    JOURNAL.read()


def call_in_an_atomic_block(text):
    with django_actors.atomic(JOURNAL):
        call_behind_earlier_mail(text)


def look_up_and_enqueue(text):
    assert JOURNAL.find_by(idempotency_key=text) is None
    JOURNAL.write.enqueue(text)


@pytest.mark.parametrize(
    "send",
    [*SENDS.values(), call_behind_earlier_mail, call_in_an_atomic_block, look_up_and_enqueue],
    ids=[*SENDS, "earlier message", "atomic", "lookup"],
)
def test_no_send_fails_when_a_column_is_widened(send):
    keep_busy(send)
    with columns_widened():
        send("after")
        assert sent() == [*BUSY, "after"]


def test_they_are_prepared_again_after_a_column_is_widened():
    keep_busy(JOURNAL.write)
    with columns_widened():
        keep_busy(JOURNAL.write)
        before = executions()
        JOURNAL.write("after")
        assert executions() > before


def test_a_worker_goes_on_when_a_column_is_widened(spawn, eventually):
    def run_each(entries):
        for entry in entries:
            message = JOURNAL.write.enqueue(entry)
            eventually(lambda message=message: message.outcome().status == "completed")

    worker = spawn.unsupervised_worker("--threads=1", actors={"POLL_INTERVAL": 0.02})
    run_each(BUSY)
    with columns_widened():
        run_each(["after"])
    assert worker.running
    assert set(Message.objects.values_list("attempts", flat=True)) == {1}
    assert "ERROR" not in worker.output
