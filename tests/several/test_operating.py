"""Commands and the admin."""

import json
from hashlib import sha256

import pytest
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.management import CommandError, get_commands, load_command_class
from django.db import connections
from django.db.models.signals import post_save
from django.utils import timezone

from django_actors import current_database, on_database, outbox
from django_actors.models import Delivery, Instance, Message, PausedChannel
from tests.admin.scenes import actor_page, confirm, links, listed, url, words
from tests.several.actors import Tenant

pytestmark = pytest.mark.usefixtures("_two")

BOTH = "default", "us"


def on_each(work):
    found = []
    for alias in BOTH:
        with on_database(alias):
            found.append(work())
    return found


def test_every_command_takes_a_database():
    names = [name for name, app in get_commands().items() if app == "django_actors"]
    parsers = [load_command_class("django_actors", n).create_parser("manage.py", n) for n in names]
    assert ["--database" in parser.format_usage() for parser in parsers] == [True] * 9


def test_a_command_keeps_to_the_database_that_it_is_given(command, fickle):
    _, message = on_each(Tenant.ref("t").note.enqueue)
    assert "pending" in command("actors_find", message.request_id, "--database=us")
    with pytest.raises(CommandError, match="No such message"):
        command("actors_find", message.request_id, "--database=default")
    command("actors_pause", "echo", "--database", " us")
    assert on_each(PausedChannel.objects.count) == [0, 1]
    status = json.loads(command("actors_status", "--json", "--database=us"))
    assert [channel["name"] for channel in status["channels"] if channel["paused_at"]] == ["echo"]
    with pytest.raises(CommandError, match="'spare' is not in"):
        command("actors_status", "--database=spare")


def test_a_chore_visits_all_and_one_that_fails_stops_no_other(command, actors_settings):
    on_each(Tenant.ref("t").note)
    actors_settings(DATABASES=["spare", *BOTH])
    with connections["spare"].cursor() as cursor:
        cursor.execute("DELETE FROM django_migrations")
    with pytest.raises(CommandError, match=r"spare: .*migrate --database spare"):
        command("actors_prune", "--older-than=0s")
    assert (on_each(Message.objects.count), "Database us:" in command.out) == ([0, 0], True)


def test_the_doctor_examines_each(command):
    assert command("actors_doctor").count("round trip") == 2


def test_the_admin_switches_and_its_links_keep_to_the_database(admin_client, fickle):
    ours, theirs = on_each(Tenant.ref("t").note.enqueue)
    page = admin_client.get(url("message", database="us"))
    assert {url("message", database=alias) for alias in BOTH} <= set(links(page))
    assert (str(theirs.request_id) in words(page), str(ours.request_id) in words(page)) == (
        True,
        False,
    )
    # The menu's links name none.
    assert [row.request_id for row in listed(admin_client, "message")] == [theirs.request_id]
    [link] = {link for link in links(page) if link and "/change/" in link}
    admin_client.get(url("overview", database="default"))
    assert str(theirs.request_id) in words(admin_client.get(link))
    assert admin_client.get(url("message", database="spare")).status_code == 404


def test_a_change_is_made_and_logged_where_it_was_asked_for_whatever_another_tab_did(admin_client):
    on_each(Tenant.ref("t").note)
    admin_client.get(url("overview", database="us"))
    asked = admin_client.get(url("instance/destroy", type=Tenant.actor_type, id="t"))
    admin_client.get(url("overview", database="default"))
    confirm(admin_client, asked)
    assert on_each(Instance.objects.count) == [1, 0]
    pages = [f"{actor_page('t', Tenant.actor_type)}&database={alias}" for alias in BOTH]
    assert ["Destroyed." in words(admin_client.get(page)) for page in pages] == [False, True]


def test_the_hook_decides_who_sees_which_database(admin_client, actors_settings):
    actors_settings(AUTHORIZE_ADMINISTRATION=lambda request: request.database == "us")
    page = admin_client.get(url("overview"))
    assert [alias for alias, _ in page.context["databases"]] == ["us"]
    assert admin_client.get(url("overview", database="default")).status_code == 403


def test_an_admin_page_leaves_the_projects_tables_where_a_middleware_put_them(
    admin_client, settings
):
    on_each(Tenant.ref("t").note)
    settings.DATABASE_ROUTERS = ["tests.several.routers.FollowingWithEverything"]
    followed = set()

    def receive(sender, **_):
        followed.add(current_database())

    post_save.connect(receive, LogEntry)
    address = url("instance/destroy", type=Tenant.actor_type, id="t", database="us")
    confirm(admin_client, admin_client.get(address))
    assert (on_each(Instance.objects.count), followed) == ([1, 0], {None})
    with on_database("default"):
        address = url("instance/destroy", type=Tenant.actor_type, id="t")
        confirm(admin_client, admin_client.get(address))
    post_save.disconnect(receive, LogEntry)
    assert (on_each(Instance.objects.count), followed) == ([0, 0], {None, "default"})


def test_the_links_to_dead_work_and_back_to_a_list_name_the_database(admin_client):
    with on_database("us"):
        message = Tenant.ref("t").note.enqueue()
        outbox.enqueue("echo")
        for model in Message, Delivery:
            model.objects.update(status="dead", finished_at=timezone.now())
    overview = admin_client.get(url("overview", database="us"))
    dead = {link for link in links(overview) if link and link.endswith("status=dead")}
    assert dead >= {url(model, database="us", status="dead") for model in ("message", "delivery")}
    assert {admin_client.get(link).status_code for link in dead} == {200}
    page = admin_client.get(url(f"message/{message.request_id}/change", database="us"))
    crumbs = page.text.partition('class="breadcrumbs"')[2].partition('id="main"')[0]
    assert url("message", database="us") in crumbs


def test_a_recent_action_never_opens_another_databases_row(admin_client):
    for alias in BOTH:
        with on_database(alias):
            Tenant.ref("t").note.enqueue()
            Message.objects.update(id=7)
    ours = Message.objects.get()
    confirm(admin_client, admin_client.get(url("message/cancel", id=7, database="default")))
    link = LogEntry.objects.get().get_admin_url()
    assert str(ours.request_id) in words(admin_client.get(link))
    admin_client.get(url("overview", database="us"))
    assert admin_client.get(link).status_code == 302
    history = [admin_client.get(url("message/7/history", database=alias)) for alias in BOTH]
    assert ["Cancelled" in str(page.context["tables"]) for page in history] == [True, False]


def test_history_from_before_there_were_several_stays_with_the_default(admin_client, admin_user):
    on_each(Tenant.ref("t").note)
    actor, message = Instance.objects.get(), Message.objects.get()
    for row, object_id in (actor, sha256(str(actor).encode()).hexdigest()), (message, message.pk):
        LogEntry.objects.create(
            user=admin_user,
            content_type=ContentType.objects.get_for_model(row),
            object_id=object_id,
            object_repr=str(row),
            action_flag=CHANGE,
            change_message="Long ago.",
        )

    def pages():
        return actor_page("t", Tenant.actor_type), url(
            f"message/{Message.objects.get().pk}/history", x=1
        )

    for alias, addresses in zip(BOTH, on_each(pages), strict=True):
        shown = {"Long ago." in words(admin_client.get(f"{a}&database={alias}")) for a in addresses}
        assert shown == {alias == "default"}
