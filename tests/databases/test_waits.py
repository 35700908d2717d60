"""Work on some rows neither waits for other rows nor uses up the server's locks."""

import pytest
from django.core.management import call_command
from django.db import connection, transaction

from django_actors import outbox
from django_actors.exceptions import ActorBusy
from django_actors.models import Delivery, Instance, Message
from django_actors.testing import drain
from tests.actors.connections import uncommitted
from tests.testapp.actors import Journal

pytestmark = pytest.mark.django_db(transaction=True)
on_servers = pytest.mark.databases("postgres", "mariadb", "mysql")

#: Nearly all of a small table, which makes a scan look cheaper than the primary key.
ROWS = 60


def unrelated_work():
    """Stays uncommitted during the block, and fails the test if the block waits for it."""
    verb = "ANALYZE TABLE" if connection.vendor == "mysql" else "ANALYZE"
    with connection.cursor() as cursor:
        for model in Message, Delivery:
            cursor.execute(f"{verb} {model._meta.db_table}")
    return uncommitted(lambda: (Journal.ref("other").write.enqueue("x"), outbox.enqueue("echo")))


def fill(journal):
    with transaction.atomic():
        for _ in range(ROWS):
            journal.write.enqueue("x")
            outbox.enqueue("echo", digest_key="all", reply_to=journal.posted)


@on_servers
def test_prune_does_not_wait_for_an_unrelated_enqueue():
    fill(Journal.ref("j"))
    drain()
    with unrelated_work():
        call_command("actors_prune", "--older-than", "0s")
        assert (Message.objects.count(), Delivery.objects.count()) == (0, 0)


@on_servers
def test_destroy_does_not_wait_for_an_unrelated_enqueue():
    fill(Journal.ref("j"))
    with unrelated_work():
        Journal.ref("j").destroy()
        assert not Message.objects.exists()


@on_servers
@pytest.mark.parametrize("digest_key", [None, "all"], ids=["claim", "claim_digest"])
def test_claim_extend_and_ack_do_not_wait_for_an_unrelated_enqueue(digest_key):
    with transaction.atomic():
        for _ in range(ROWS):
            outbox.enqueue("echo", digest_key=digest_key, reply_to=Journal.ref("j").posted)
    claim = Delivery.objects.claim_digest if digest_key else Delivery.objects.claim
    with unrelated_work():
        claimed = claim(node_id="a", limit=ROWS + 1)
        outbox.extend(claimed[0], 60)
        assert outbox.ack_many([(record, outbox.Success()) for record in claimed]) == []
        assert Delivery.objects.filter(status="success").count() == ROWS


@pytest.mark.databases("postgres")
@pytest.mark.not_on_citus(reason="the locks belong to a session on the data node")
def test_an_import_of_many_new_actors_holds_a_bounded_number_of_locks(monkeypatch):
    monkeypatch.setattr(
        "django_actors.mailbox.store.dialects.PostgreSQLDialect.MAX_CREATION_LOCKS", 5
    )
    held = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
    for batch in "ab":
        with transaction.atomic(), connection.cursor() as cursor:
            for number in range(20):
                Journal.ref(f"{batch}{number}").write("x")
            cursor.execute(held)
            assert cursor.fetchone() == (5,)
    assert Instance.objects.count() == 40


@on_servers
def test_destroy_waits_for_a_locked_delivery_only_as_long_as_a_call_would(actors_settings):
    actors_settings(CALL_TIMEOUT=0.1)
    journal = Journal.ref("j")
    journal.post("a")
    with uncommitted(lambda: Delivery.objects.select_for_update().get()):
        with pytest.raises(ActorBusy, match="delivery"):
            journal.destroy()
        assert journal.exists()
    assert journal.destroy()
