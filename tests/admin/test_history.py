"""What the admin says that a change will do, and has done, and who made it."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import time_machine
from django.apps import apps
from django.contrib.admin.models import DELETION, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from django_actors import Actor, on_database, operation, outbox
from django_actors.exceptions import NonRetryableError
from django_actors.models import Delivery, Instance, Message, PausedChannel
from django_actors.testing import drain
from django_actors.timing import clock
from tests.admin import scenes
from tests.admin.scenes import VIEWER, actor_page, dead, page_of, ran, row_of, url, words
from tests.operating.outbox import NAME, claim, send

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("provider")]


class Alarm(Actor):
    actor_type = "AdminAlarm"

    @operation
    def set(self, repeats: bool) -> None:
        self.remind(self.ring, **({"every": 3600} if repeats else {"after": 3600}))()

    @operation
    def ring(self) -> None:
        raise NonRetryableError("broken")

    @operation
    def call_out(self) -> None:
        raise ConnectionError("no route")


@pytest.mark.parametrize("ticked", [1, 2, 4])
def test_each_resent_row_of_a_digest_is_counted_and_has_history(admin_client, ticked):
    digest = [send(recipient="ada@example.com", digest_key="daily") for _ in range(4)]
    claimed = Delivery.objects.claim_digest(node_id="n")
    outbox.ack_many([(each, outbox.Dead("mailbox full")) for each in claimed])
    single, waiting = scenes.dead_delivery(), send(run_after=60)
    ids = [row.pk for row in (*digest[:ticked], single, waiting)]
    form = {"action": "retry", "_selected_action": ids, "post": "yes"}
    response = admin_client.post(url("delivery"), form, follow=True)
    said = [str(message) for message in response.context["messages"]]
    assert said == ["Retried: 5 deliveries.", f"Not dead, so not retried: {waiting}."]
    for row in *digest, single:
        history = words(admin_client.get(url(f"delivery/{row.delivery_id}/history")))
        assert history.count("adminRetried.") == 1
    log = str(list(LogEntry.objects.values()))
    assert (LogEntry.objects.count(), "ada@" in log, "full" in log) == (5, False, False)


@pytest.mark.parametrize(
    ("repeats", "status", "ends"),
    [(True, "pending", False), (True, "scheduled", True), (False, "pending", True)],
)
def test_a_cancel_says_whether_it_ends_a_reminder(admin_client, repeats, status, ends):
    Alarm.ref("a").set(repeats)
    with time_machine.travel(clock.now().timestamp() + 3601):
        drain()
    admin_client.post(url("message/retry", id=Message.objects.get(status="dead").pk))
    asked = admin_client.get(url("message/cancel", id=Message.objects.get(status=status).pk))
    assert ("This also ends its reminder" in words(asked)) is ends
    assert ("does not end its reminder" in words(asked)) is not ends
    scenes.confirm(admin_client, asked)
    assert Message.objects.filter(status="scheduled").exists() is not ends


def test_cancelled_work_keeps_its_last_error(admin_client):
    reference = Alarm.ref("a").call_out.enqueue()
    with time_machine.travel(clock.now(), tick=False):
        drain()
    delivery = send()
    outbox.ack(*claim(), outbox.Retry("no route", after=60))
    for row in row_of(reference), delivery:
        address = url(f"{row._meta.model_name}/cancel", id=row.pk)
        page = words(admin_client.post(address, follow=True))
        assert "Cancelled:" in page
        assert "no route" in page
    outcome = reference.outcome()
    assert (outcome.status, outcome.error.message) == ("cancelled", "no route")


def test_history_opens_by_either_id(admin_client):
    row, other = dead(), dead()
    admin_client.post(url("message/retry", id=row.pk))
    for id_ in row.pk, row.request_id, row.request_id.hex.upper():
        assert "adminRetried" in words(admin_client.get(url(f"message/{id_}/history")))
    assert "Nobody has" in words(admin_client.get(url(f"message/{other.request_id}/history")))
    assert "no such message" in words(admin_client.get(url("message/x/history"), follow=True))


@pytest.mark.parametrize("start", ["", "x" * 250])
def test_a_destroyed_actor_says_who_destroyed_it_and_when(staff, start):
    client, (one, other) = staff(*VIEWER, "destroy_instance"), (f"{start}a", f"{start}A")
    ran("note", one)
    client.post(url("instance/destroy", type="AdminDesk", id=one))
    when = f"{LogEntry.objects.get().action_time:%Y-%m-%d %H:%M:%S}"
    assert f"Destroyed. By staff0, at {when}" in words(client.get(actor_page(one)))
    assert "destroyed from outside the admin" in words(client.get(actor_page(other)))

    ran("note", one)
    for address in actor_page(one), url(f"instance/{Instance.objects.get().pk}/history"):
        assert "staff0Destroyed." in words(client.get(address))
    assert "None is stored" not in words(client.get(actor_page(one)))


def log_as_release_0_1(user, row, object_id, text):
    return LogEntry.objects.create(
        user=user,
        content_type=ContentType.objects.get_for_model(row),
        object_id=object_id,
        object_repr=str(row),
        action_flag=DELETION,
        change_message=text,
    )


def migrate_the_log():
    migration = import_module("django_actors.migrations.0007_admin_log").Migration
    [rewrite] = migration.operations
    state = MigrationLoader(None).project_state()
    rewrite.database_forwards("django_actors", SimpleNamespace(connection=connection), state, state)


def test_entries_of_release_0_1_are_shown_once_migrated(admin_client, admin_user, monkeypatch):
    monkeypatch.setattr("django_actors.migrations.0007_admin_log._ENTRIES_IN_A_BATCH", 1)
    call_command("actors_pause", NAME)
    log_as_release_0_1(admin_user, PausedChannel(channel=NAME), None, "Paused.")
    log_as_release_0_1(
        admin_user, Instance(actor_type="AdminDesk", actor_id="d1"), "7", "Destroyed."
    )
    migrate_the_log()
    assert "Destroyed. By admin" in words(admin_client.get(actor_page("d1")))
    assert "By admin" not in words(admin_client.get(actor_page("D1")))
    assert "By admin" in words(admin_client.get(url("overview")))


def test_migrating_the_log_changes_no_other_entry(admin_client, admin_user):
    row = dead()
    log_as_release_0_1(admin_user, row, row.pk, "Retried.")
    log_as_release_0_1(admin_user, admin_user, admin_user.pk, "Deleted.")
    admin_client.post(url("overview/pause", channel=NAME))
    before = list(LogEntry.objects.order_by("pk").values())
    migrate_the_log()
    assert list(LogEntry.objects.order_by("pk").values()) == before


@pytest.mark.parametrize("absent", ["app", "table"])
def test_migrating_the_log_does_nothing_without_a_log(admin_user, monkeypatch, absent):
    entry = log_as_release_0_1(admin_user, PausedChannel(channel=NAME), "7", "Paused.")
    with monkeypatch.context() as patch:
        if absent == "app":
            patch.setattr(apps, "is_installed", lambda name: name != "django.contrib.admin")
        else:
            patch.setattr(connection.introspection, "table_names", list)
        migrate_the_log()
    entry.refresh_from_db()
    assert entry.object_id == "7"


def test_a_tenant_is_not_shown_an_entry_that_records_no_database(admin_client, admin_user):
    """Release 0.2 wrote such entries for whichever database a router chose."""
    row = dead()
    admin_client.post(url("message/retry", id=row.pk))
    ran("note", "d2")
    admin_client.post(url("instance/destroy", type="AdminDesk", id="d2"), follow=True)
    # A display text that looks as if it named the tenant's database must not be believed.
    LogEntry.objects.update(object_repr="Secret · Destroy · default")
    pages = {
        "/admin/": "Secret",
        actor_page("d2"): "By admin",
        url(f"message/{row.pk}/history"): "Retried",
    }

    def shown():
        return {text in words(admin_client.get(page)) for page, text in pages.items()}

    assert shown() == {True}
    with on_database("default"):
        assert shown() == {False}
        admin_client.post(url("instance/destroy", type="AdminDesk", id="d1"), follow=True)
        assert "Destroyed. By admin" in words(admin_client.get(actor_page("d1")))
        assert "AdminDesk('d1') · Destroy · default" in words(admin_client.get("/admin/"))


def test_recent_actions_tell_the_changes_to_one_row_apart(admin_client):
    row = dead()
    for page in "pause", "resume":
        admin_client.post(url(f"overview/{page}", channel=NAME))
    for page in "retry", "cancel":
        admin_client.post(url(f"message/{page}", id=row.pk))
    recent = words(admin_client.get("/admin/")).partition("Recent actions")[2]
    for entry in f"{NAME} · Pause", f"{NAME} · Resume", f"{row} · Retry", f"{row} · Cancel":
        assert recent.count(entry) == 1


def test_a_paused_channel_says_who_paused_it_this_time(staff):
    client, pages = staff(*VIEWER, "pause_channel"), (url("overview"), page_of(send()))
    client.post(url("overview/pause", channel=NAME))
    for page in pages:
        assert "By staff0, at 20" in words(client.get(page))
    call_command("actors_resume", NAME), call_command("actors_pause", NAME)
    for page in pages:
        assert "From outside the admin, at 20" in words(client.get(page))
