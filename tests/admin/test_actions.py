import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.db import connection
from django.test import Client

from django_actors.admin import confirmation
from django_actors.models import Delivery, Instance, Message, PausedChannel
from django_actors.testing import drain
from django_actors.timing import clock
from tests.actors.connections import uncommitted
from tests.admin import scenes
from tests.admin.scenes import VIEWER, Desk, dead, links, page_of, pending, url, words
from tests.harness import environment

pytestmark = pytest.mark.django_db


def everything():
    models = Message, Delivery, Instance, PausedChannel, LogEntry
    return [list(model.objects.order_by("pk").values()) for model in models]


def paused():
    PausedChannel.objects.create(channel="echo", paused_at=clock.now())
    return url("overview/resume", channel="echo")


def status_of(model):
    return lambda: model.objects.get().status


#: For each action: a function that prepares it and returns its URL, what it changes, and to what.
ACTIONS = {
    "retry_message": (lambda: url("message/retry", id=dead().pk), status_of(Message), "pending"),
    "cancel_message": (
        lambda: url("message/cancel", id=pending().pk),
        status_of(Message),
        "cancelled",
    ),
    "retry_delivery": (
        lambda: url("delivery/retry", id=scenes.dead_delivery().pk),
        status_of(Delivery),
        "pending",
    ),
    "cancel_delivery": (
        lambda: url("delivery/cancel", id=scenes.pending_delivery().pk),
        status_of(Delivery),
        "suppressed",
    ),
    "destroy_instance": (
        lambda: url("instance/destroy", type="AdminDesk", id=scenes.ran("note").actor_id),
        lambda: Instance.objects.count() + Message.objects.count(),
        0,
    ),
    "purge_instance": (
        lambda: url("instance/purge", type="AdminDesk", id=scenes.ran("note").actor_id),
        lambda: Instance.objects.count() + Message.objects.count(),
        0,
    ),
    "erase_delivery": (
        lambda: url("delivery/erase", id=scenes.pending_delivery(recipient="to").pk),
        Delivery.objects.count,
        0,
    ),
    "pause_channel": (
        lambda: url("overview/pause", channel="echo"),
        lambda: PausedChannel.objects.get().channel,
        "echo",
    ),
    "resume_channel": (paused, PausedChannel.objects.count, 0),
}


@pytest.mark.parametrize("name", ACTIONS)
class TestEachAction:
    def test_it_is_confirmed_then_done_and_logged_once(self, staff, name):
        prepare, observe, expected = ACTIONS[name]
        client, address = staff(*VIEWER, name), prepare()
        before = everything()
        assert "Yes, I’m sure" in words(client.get(address))
        assert everything() == before

        first = client.post(address, follow=True)
        assert observe() == expected
        assert [message.level_tag for message in first.context["messages"]] == ["success"]
        assert LogEntry.objects.get().user.username == "staff0"

        after = everything()
        again = client.post(address, follow=True)
        assert [message.level_tag for message in again.context["messages"]] == ["warning"]
        assert everything() == after

    def test_every_other_permission_together_does_not_allow_it(self, staff, name):
        client, address = staff(*VIEWER, *ACTIONS.keys() - {name}), ACTIONS[name][0]()
        before = everything()
        assert (client.get(address).status_code, client.post(address).status_code) == (403, 403)
        assert everything() == before

    def test_it_needs_a_csrf_token(self, admin_user, name):
        client = Client(enforce_csrf_checks=True)
        client.force_login(admin_user)
        assert client.post(ACTIONS[name][0]()).status_code == 403
        assert not LogEntry.objects.exists()


def test_a_viewer_is_offered_nothing_and_changes_nothing_from_a_list(staff):
    client, row = staff(*VIEWER), dead()
    before = everything()
    for page in page_of(row), scenes.actor_page(), url("overview"):
        offered = " ".join(links(client.get(page)))
        assert not [
            verb for verb in ("/retry/", "/destroy/", "/purge/", "/pause/") if verb in offered
        ]
    for action in "retry", "delete_selected":
        form = {"action": action, "_selected_action": row.pk, "post": "yes"}
        assert client.post(url("message"), form).status_code == 200
    assert everything() == before


def test_not_even_a_superuser_can_add_edit_or_delete(admin_client):
    rows = dead(), scenes.pending_delivery(), Instance.objects.get()
    before = everything()
    for row in rows:
        model = row._meta.model_name
        for path in "add", f"{row.pk}/change", f"{row.pk}/delete":
            assert admin_client.post(url(f"{model}/{path}"), {"post": "yes"}).status_code == 403
    assert everything() == before


def test_a_list_offers_none_of_the_sites_own_actions(admin_client, monkeypatch):
    monkeypatch.setitem(admin.site._actions, "touch", lambda *args: None)
    dead()
    choices = admin_client.get(url("message")).context["action_form"].fields["action"].choices
    assert [name for name, _ in choices] == ["", "retry", "cancel"]


def test_a_selection_retries_its_dead_rows_in_order_and_goes_back_to_the_list(admin_client):
    rows = [dead(text="first"), dead(text="second"), scenes.ran("note")]
    unticked = dead("d2")
    form = {"action": "retry", "index": 0, "select_across": 1}
    form["_selected_action"] = [row.pk for row in reversed(rows)]
    before = everything()
    asked = admin_client.post(url("message", actor_type="AdminDesk"), form)
    assert "It will be left as it is" in words(asked)
    assert everything() == before
    done = scenes.confirm(admin_client, asked)

    assert done.redirect_chain == [(url("message", actor_type="AdminDesk"), 302)]
    assert "Not dead, so not retried: AdminDesk('d1').note" in words(done)
    assert list(Message.objects.filter(status="pending").order_by("position")) == rows[:2]
    assert Message.objects.get(status="dead") == unticked
    assert LogEntry.objects.count() == 2


def test_ticked_actors_are_destroyed_only_with_the_permission_and_a_confirmation(staff):
    for actor_id in "a", "b", "kept":
        scenes.ran("note", actor_id)
    ticked = [row.pk for row in Instance.objects.exclude(actor_id="kept")]
    form, before = {"action": "destroy", "_selected_action": ticked}, everything()
    staff(*VIEWER, "retry_message").post(url("instance"), {**form, "post": "yes"})
    client = staff(*VIEWER, "destroy_instance")
    client.get(url("instance", **form, post="yes"))
    asked = client.post(url("instance"), {**form, "index": 0})
    assert everything() == before
    scenes.confirm(client, asked)
    assert [row.actor_id for row in (*Instance.objects.all(), *Message.objects.all())] == [
        "kept"
    ] * 2
    assert LogEntry.objects.count() == 2


def test_a_channel_that_one_may_not_view_cannot_be_paused(staff, admin_client, actors_settings):
    address = url("overview/pause", channel="echo")
    assert staff("view_message", "pause_channel").post(address).status_code == 403
    hidden = ("view_delivery", {"channel": "echo"})
    actors_settings(AUTHORIZE_ADMINISTRATION=lambda r: (r.action, r.arguments) != hidden)
    assert admin_client.post(address).status_code == 403
    admin_client.post(url("overview/pause", channel="email"))
    assert PausedChannel.objects.get().channel == "email"


@pytest.mark.django_db(transaction=True)
def test_a_list_commits_each_row_by_itself_under_atomic_requests(admin_client, monkeypatch):
    def no_second_log(execute, sql, *args):
        if sql.startswith("INSERT") and "django_admin_log" in sql and LogEntry.objects.exists():
            raise RuntimeError("the log is full")
        return execute(sql, *args)

    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    form = {"action": "retry", "_selected_action": [dead("a").pk, dead("b").pk], "post": "yes"}
    with connection.execute_wrapper(no_second_log), pytest.raises(RuntimeError, match="is full"):
        admin_client.post(url("message"), form)
    assert [row.status for row in Message.objects.order_by("pk")] == ["pending", "dead"]


@pytest.mark.parametrize("others", [range(10**6, 10**6 + 100), ["x"], ["9" * 30], ["٣"]])
def test_a_selection_that_is_too_large_or_malformed_changes_nothing(admin_client, others):
    ids = [dead().pk, *others]
    for response in (
        admin_client.post(url("message/retry", id=ids), follow=True),
        admin_client.post(
            url("message"), {"action": "retry", "_selected_action": ids}, follow=True
        ),
    ):
        assert "Select from 1 to 100 rows" in words(response)
    assert Message.objects.get().status == "dead"


def test_the_hook_is_asked_about_each_row(admin_client, admin_user, actors_settings):
    asked = []

    def hook(request):
        asked.append((request.action, request.actor_type, request.actor_id, request.operation))
        return request.context == admin_user and asked[-1][::2] != ("retry_message", "theirs")

    actors_settings(AUTHORIZE_ADMINISTRATION=hook)
    ours, theirs = dead("ours"), dead("theirs")
    assert admin_client.post(url("message/retry", id=[ours.pk, theirs.pk])).status_code == 403
    assert not Message.objects.filter(status="pending").exists()
    admin_client.post(url("message/retry", id=ours.pk))
    assert Message.objects.get(status="pending") == ours
    assert ("retry_message", "AdminDesk", "ours", "file") in asked


def test_a_paused_channel_loses_nothing(admin_client):
    scenes.pending_delivery()
    admin_client.post(url("overview/pause", channel="echo"))
    drain()
    assert "Its channel is paused" in words(admin_client.get(page_of(Delivery.objects.get())))
    admin_client.post(url("overview/resume", channel="echo"))
    drain()
    assert Delivery.objects.get().status == "success"


@pytest.mark.parametrize("name", ["ecko", "", "\0", "x" * 5000])
def test_an_unknown_channel_is_not_paused(admin_client, name):
    response = admin_client.post(url("overview/pause", channel=name), follow=True)
    assert "There is no channel" in words(response)
    assert not PausedChannel.objects.exists()


def test_a_change_that_cannot_be_logged_is_undone(admin_client):
    def no_log(execute, sql, *args):
        if sql.startswith("INSERT") and "django_admin_log" in sql:
            raise RuntimeError("the log is full")
        return execute(sql, *args)

    row = dead()
    with connection.execute_wrapper(no_log), pytest.raises(RuntimeError, match="log is full"):
        admin_client.post(url("message/retry", id=row.pk))
    assert Message.objects.get().status == "dead"


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("atomic_requests", [False, True])
def test_a_busy_actor_is_reported_and_can_be_tried_again(
    admin_client, actors_settings, monkeypatch, atomic_requests
):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", atomic_requests)
    actors_settings(CALL_TIMEOUT=0.2)
    address = url("message/retry", id=dead().pk)
    with uncommitted(lambda: Desk.ref("d1").note("holding"), commit=False):
        assert "Busy, so not changed" in words(admin_client.post(address, follow=True))
    assert (Message.objects.get().status, LogEntry.objects.count()) == ("dead", 0)
    admin_client.post(address)
    assert (Message.objects.get().status, LogEntry.objects.count()) == ("pending", 1)


def test_what_a_selection_has_no_time_for_is_left_and_reported(admin_client, monkeypatch):
    monkeypatch.setattr(confirmation, "MAX_SECONDS", 0)
    response = admin_client.post(url("message/retry", id=dead().pk), follow=True)
    assert "not changed (try again)" in words(response)
    assert Message.objects.get().status == "dead"


def test_the_admin_log_may_be_on_another_database(spawn):
    code = f"""
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client, override_settings

class Router:
    def db_for_write(self, model, **hints):
        return "actors" if model._meta.app_label == "django_actors" else None

override_settings(DATABASE_ROUTERS=[Router()]).enable()
call_command("migrate", "admin", verbosity=0)
call_command("migrate", "auth", verbosity=0)
call_command("migrate", "sessions", verbosity=0)
client = Client()
client.force_login(User.objects.create_superuser("root"))
response = client.post("{url("message/retry", id=dead().pk)}", follow=True)
print(response.status_code, LogEntry.objects.get().change_message)
"""
    both = {
        "default": environment.database(environment.MEMORY_URL),
        "actors": environment.database(),
    }
    both = {alias: {**entry, "ATOMIC_REQUESTS": True} for alias, entry in both.items()}
    child = spawn.python(code, settings={"DATABASES": both})
    assert child.wait() == 0
    assert "200 Retried" in child.output
    assert Message.objects.get().status == "pending"
