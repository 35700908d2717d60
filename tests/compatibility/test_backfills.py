"""The migrations fill in what earlier releases left out, so that no other code need know."""

import sqlite3
from contextlib import ExitStack, closing

import pytest
from django.core.management import call_command
from django.db import connection

from django_actors import outbox
from django_actors.db import migrating
from django_actors.identifiers import Address
from django_actors.models import Delivery, Instance, Message
from django_actors.testing import drain
from tests.actors.connections import PATIENCE, in_background, uncommitted
from tests.compatibility import expected, releases
from tests.compatibility.actors import Logbook
from tests.databases.test_aborts import sql
from tests.harness.concurrency import eventually

pytestmark = pytest.mark.databases(*releases.DATABASES)

first_release = pytest.mark.parametrize("recording", ["0.1"], indirect=True)


def migrate(*target, **options):
    call_command("migrate", "django_actors", *target, verbosity=0, skip_checks=True, **options)


@pytest.fixture
def unmigrated(recording, clock, monkeypatch):
    """The release's database. Batches are tiny, so that its few rows take several of them."""
    monkeypatch.setattr(migrating, "_ROWS_PER_BATCH", 2)
    monkeypatch.setattr(migrating, "_ROWS_PER_SEARCH", 5)
    with recording.as_left():
        yield


def senders():
    """Return the receiver and the sender of each message and delivery that has a sender."""
    names = {Address("Logbook", name).digest: name for name in ("owed", "posting", "reporting")}
    messages = Message.objects.exclude(sender=None).values_list("actor_id", "sender")
    deliveries = Delivery.objects.exclude(sender=None).values_list("recipient", "sender")
    return sorted((receiver, names[sender]) for receiver, sender in [*messages, *deliveries])


def purge(actor_id):
    """Purge an actor whose own messages have been pruned, so that `sent_by` leads nowhere."""
    Message.objects.filter(actor_id=actor_id).delete()
    Logbook.ref(actor_id).destroy(purge=True)


def test_every_release_ends_with_the_same_senders(unmigrated):
    migrate()
    assert senders() == [
        ("owing", "owed"),
        ("posted", "posting"),
        ("told", "reporting"),
        ("told", "reporting"),
    ]


def test_a_purge_finds_deliveries_messages_and_reports_by_their_sender_alone(unmigrated):
    migrate()
    for actor_id in "posting", "owed", "reporting":
        purge(actor_id)
    assert not Delivery.objects.filter(recipient="posted").exists()
    drain()
    assert not Message.objects.filter(actor_id="owing").exists()
    assert expected.lines()["told"] == ["completed: None", *expected.LINES["told"][1:]]


@first_release
def test_the_report_on_a_delivery_gets_the_sender_of_that_delivery(unmigrated):
    [(turn,)] = sql("SELECT sent_by FROM django_actors_delivery WHERE recipient = 'posted'")
    sql(f"UPDATE django_actors_delivery SET sent_by = '{turn}' WHERE idempotency_key = 'reported'")
    migrate()
    Delivery.objects.filter(idempotency_key="reported").delete()
    purge("posting")
    drain()
    assert expected.lines()["told"][2:] == ["None success: None", "dead dead: refused"]


@first_release
def test_a_row_whose_sending_message_is_gone_gets_no_sender(unmigrated):
    sql("DELETE FROM django_actors_message WHERE actor_id IN ('posting', 'owed')")
    migrate()
    assert senders() == [("told", "reporting")] * 2


def test_no_count_or_time_that_is_still_read_is_null(unmigrated):
    migrate()
    assert set(Instance.objects.values_list("revision", flat=True)) == {0}
    claimable = Delivery.objects.filter(status__in=["pending", "in_flight", "dead"])
    assert set(claimable.values_list("unsent_claims", flat=True)) == {0}
    for column in "priority", "fairness_key", "track":
        assert not Delivery.objects.filter(**{column: None}).exists()
    assert not Message.objects.filter(finished_at=None, queued_at=None).exists()


def test_a_cancel_still_knows_whether_a_delivery_may_have_been_sent(unmigrated, held):
    migrate()
    for key, status in ("waiting", "suppressed"), ("retrying", "dead"):
        outbox.cancel(held[f"delivery {key}"])
        assert expected.deliveries()[key][0] == status


@pytest.mark.parametrize(("recording", "turns"), [("0.1", 250), ("0.2", 1)], indirect=["recording"])
def test_a_start_marker_says_how_many_messages_it_covers(unmigrated, turns):
    migrate()
    assert Instance.objects.get(actor_id="suspected").started_turns == turns
    assert not Instance.objects.filter(started_by=None).exclude(started_turns=None).exists()


@first_release
def test_an_interrupted_backfill_is_finished_by_the_next_run(unmigrated):
    def fail_after_the_deliveries(execute, statement, *rest):
        if statement.startswith("UPDATE") and "django_actors_message" in statement:
            raise KeyboardInterrupt
        return execute(statement, *rest)

    migrate("0005")
    with connection.execute_wrapper(fail_after_the_deliveries), pytest.raises(KeyboardInterrupt):
        migrate()
    assert senders() == [("posted", "posting")]
    migrate()
    assert len(senders()) == 4


@pytest.mark.databases("postgres", "mariadb")
@pytest.mark.parametrize("recording", [releases.latest()], indirect=True)
def test_while_a_backfill_waits_for_one_actor_it_keeps_no_other_locked(unmigrated):
    migrate("0005")
    first, second = Instance.objects.order_by("pk")[:2]
    locking = Instance.objects.select_for_update
    with ExitStack() as stack:
        with uncommitted(lambda: locking().get(pk=second.pk)):
            migration = stack.enter_context(in_background(migrate))
            # The two are in one batch, and the first is committed while the second is awaited.
            eventually(Instance.objects.filter(pk=first.pk, revision=0).exists, PATIENCE)
            assert not migration.done()
        migration.result(PATIENCE)
    assert not Instance.objects.filter(revision=None).exists()


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("can_edit_in_place", [True, False])
def test_an_open_sqlite_connection_uses_the_new_default(unmigrated, monkeypatch, can_edit_in_place):
    if not can_edit_in_place:
        monkeypatch.setattr(migrating, "_edit_sqlite_table", lambda *args: False)
    insert = (
        "INSERT INTO django_actors_instance (actor_type, actor_id, remembered_keys, created_at, "
        "updated_at) VALUES ('Logbook', ?, '[]', '2025-01-06 12:00:00', '2025-01-06 12:00:00')"
    )
    migrate("0004")
    with closing(sqlite3.connect(connection.settings_dict["NAME"], isolation_level=None)) as other:
        other.execute(insert, ["before"])
        migrate()
        other.execute(insert, ["after"])
        assert other.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    new = Instance.objects.filter(actor_id__in=["before", "after"])
    assert [row.revision for row in new] == [0, 0]
