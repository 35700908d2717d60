"""On PostgreSQL a key costs no round trip and no scan, and still cannot be sent twice."""

import pytest
from django.db import transaction

from django_actors import outbox
from django_actors.exceptions import MessagePruned
from django_actors.models import Delivery, Instance, Message
from django_actors.testing import drain
from tests.actors.connections import PATIENCE, in_background, uncommitted
from tests.databases.reading import copy_row, rows_read
from tests.databases.test_aborts import sql
from tests.harness.concurrency import eventually
from tests.lookup.till import Till, finish, prune

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.databases("postgres")]

MESSAGE = Message._meta.db_table
TILL = Till.ref("t")
PAY = TILL.pay.using(idempotency_key="k")


@pytest.fixture
def inserts_wait():
    """Pause an enqueue in the middle of its INSERT, until the yielded function is called."""
    sql(
        "CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END'; "
        f"CREATE TRIGGER wait BEFORE INSERT ON {MESSAGE} FOR EACH ROW "
        "WHEN (NEW.status = 'pending') EXECUTE FUNCTION wait(); SELECT pg_advisory_lock(1)"
    )
    yield lambda: sql("SELECT pg_advisory_unlock_all()")
    sql("SELECT pg_advisory_unlock_all(); DROP FUNCTION wait CASCADE")


@pytest.mark.not_on_citus(reason="a distributed table has no triggers")
@pytest.mark.parametrize("pruned", [False, True])
def test_an_enqueue_that_is_overtaken_in_its_insert_adds_nothing(inserts_wait, pruned):
    with in_background(PAY.enqueue) as enqueue:
        try:
            eventually(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            finish(TILL, "k")
            if pruned:
                prune()
        finally:
            inserts_wait()
    if pruned:
        assert isinstance(enqueue.exception(PATIENCE), MessagePruned)
    else:
        assert enqueue.result(PATIENCE).outcome().result == 1
    drain()
    assert TILL.snapshot().payments == 1


def test_a_resent_key_does_not_wait_for_the_transaction_that_is_running_it():
    first = PAY.enqueue()
    with uncommitted(TILL.pay):
        assert PAY.enqueue().request_id == first.request_id


@pytest.mark.parametrize(
    "work",
    [
        PAY,
        PAY.enqueue,
        lambda: TILL.find_by(idempotency_key="k"),
        lambda: outbox.enqueue("echo", idempotency_key="k"),
    ],
    ids=["call", "enqueue", "lookup", "delivery"],
)
def test_a_key_is_found_without_reading_its_neighbours_whatever_the_statistics(work):
    with transaction.atomic():
        finish(TILL, "first")
        outbox.enqueue("echo", idempotency_key="first")
        copy_row(Message, request_id="gen_random_uuid()", idempotency_key="n")
        copy_row(Delivery, delivery_id="gen_random_uuid()", idempotency_key="n")
        copy_row(Instance, actor_id="n")
        assert rows_read(work) < 20
