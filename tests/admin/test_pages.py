import re
from contextvars import ContextVar
from datetime import UTC, datetime

import pytest
import time_machine
from django.contrib import admin
from django.core.management import call_command
from django.urls import path
from django.utils.translation import trans_real

from django_actors import carriers, outbox
from django_actors.admin import overview, register
from django_actors.models import Delivery, Instance, Message, Worker
from django_actors.timing import clock
from tests.actors.connections import statements
from tests.admin import scenes
from tests.admin.scenes import Desk, actor_page, dead, links, page_of, pending, ran, url, words

pytestmark = pytest.mark.django_db

MARKUP = "\"'><blink x=1>{{7}}</blink>"

custom_site = admin.AdminSite(name="ops")
register(custom_site)
urlpatterns = [path("admin/", admin.site.urls), path("ops/", custom_site.urls)]


def busy_day(text="hello"):
    """Store a row of every kind, and return the URL of every page."""
    for name in "note", "file", "refuse", "forward", "plan":
        ran(name, text, text, key=f"{name}{text}")
    delivery = scenes.dead_delivery(text, recipient=text, idempotency_key=text, payload=[text])
    waiting = pending(text, text)
    now = clock.now()
    Worker.objects.create(name=text, actor_types=[text], started_at=now, heartbeat_at=now)
    rows = [row for model in (Message, Delivery, Instance) for row in model.objects.all()]
    return [
        *map(url, ["overview", "message", "delivery", "instance"]),
        *map(page_of, rows),
        url("message", q=text),
        url("message", q=f"note{text}", actor_id=text, operation=text),
        url(f"message/{waiting.pk}/history"),
        url("message/cancel", id=waiting.pk),
        url("delivery/retry", id=delivery.pk),
        url("instance/destroy", type="AdminDesk", id=text),
    ]


def test_a_message_shows_its_outcome_before_its_arguments(admin_client):
    for name, outcome in (
        ("note", 'Completed Its turn committed. Result "tea"'),
        ("refuse", 'rolled back. tea tea Details { "tea": "tea" }'),
        ("file", "NonRetryableError cannot file tea Traceback"),
    ):
        page = words(admin_client.get(page_of(ran(name, text="tea"))))
        squeezed = page.replace(" ", "")
        assert squeezed.index(outcome.replace(" ", "")) < squeezed.index('Arguments{"text":"tea"}')


def test_a_page_opens_by_its_public_id(admin_client):
    row = dead()
    assert "cannot file" in words(admin_client.get(url(f"message/{row.request_id}/change")))


@pytest.mark.parametrize("object_id", ["404404", "9" * 40, "x", "%00", "0" * 32])
def test_a_row_that_is_gone_says_so(admin_client, object_id):
    response = admin_client.get(url(f"message/{object_id}/change"), follow=True)
    assert "There is no such message" in words(response)


def test_pages_link_along_what_sent_what(admin_client):
    sender = ran("forward")
    sent, delivery = Message.objects.get(actor_id="next"), Delivery.objects.get()
    report = Message.objects.get(origin="report")
    for one, other in (sender, sent), (sender, delivery), (delivery, report):
        assert page_of(other) in links(admin_client.get(page_of(one)))
        assert page_of(one) in links(admin_client.get(page_of(other)))
    Message.objects.filter(pk=sender.pk).delete()
    assert f"{sender.request_id} no longer stored" in words(admin_client.get(page_of(delivery)))


def test_each_awkward_id_links_to_exactly_its_actor(admin_client):
    ids = ["a", "A", "a ", " a", "á", "a/b?c#d%2F&id=a", "..", "_5F", "🛒", "a\nb", "a+b"]
    rows = [ran("note", actor_id, f"note {n}.") for n, actor_id in enumerate(ids)]
    for n, row in enumerate(rows):
        [link] = [to for to in links(admin_client.get(page_of(row))) if "/actor/" in to]
        assert re.findall(r"note \d+\.", words(admin_client.get(link))) == [f"note {n}."]


def test_an_actor_shows_its_state_mailbox_live_reminders_and_keys(admin_client):
    ran("note", text="tea", key="key-1"), ran("plan", text="morning")
    ran("plan_to_fail", text="doomed")
    retried = Desk.ref("d1").file.enqueue("again")
    scenes.drain()
    first = pending()
    retried.retry()
    last = pending()
    page = words(admin_client.get(actor_page()))
    mailbox = page[page.index("Mailbox") : page.index("Reminders")]
    order = [str(each.request_id) for each in (first, retried, last)]
    assert re.findall(r"[0-9a-f]{8}-[0-9a-f-]{27}", mailbox) == order
    assert '"notes": [ "tea" ]' in page
    assert "0 6 * * * (Europe/Berlin)" in page
    assert "key-1" in page
    assert Message.objects.get(reminder="doomed").status == "dead"
    assert "doomed" not in page


def test_an_actor_with_only_a_mailbox_has_a_page_and_can_be_destroyed(admin_client):
    row = pending()
    assert page_of(row) in links(admin_client.get(actor_page()))
    admin_client.post(url("instance/destroy", type="AdminDesk", id="d1"))
    assert not Message.objects.exists()
    assert "AdminDesk('d1')" in words(admin_client.get("/admin/"))


def test_related_rows_are_shown_only_to_those_who_may_view_them(staff):
    sender = ran("forward", text="ada@example.com", key="key-1")
    delivery, now = Delivery.objects.get(), clock.now()
    serves = {"actor_types": ["AdminDesk"], "channels": ["webhook"]}
    Worker.objects.create(name="w", started_at=now, heartbeat_at=now, **serves)
    for own, address, other, secret in (
        ("view_message", page_of(sender), "view_delivery", str(delivery.delivery_id)),
        ("view_instance", actor_page(), "view_message", str(sender.request_id)),
        ("view_instance", actor_page(), "view_message", "ada@example.com"),
        ("view_delivery", page_of(delivery), "view_message", "AdminDesk('d1').forward"),
        ("view_delivery", url("overview"), "view_message", "AdminDesk"),
        ("view_message", url("overview"), "view_delivery", "webhook"),
    ):
        assert secret not in words(staff(own).get(address))
        assert secret in words(staff(own, other).get(address))


def test_staff_without_permissions_see_nothing(staff):
    client = staff()
    assert {client.get(address).status_code for address in busy_day()} == {403}
    assert "django_actors" not in client.get("/admin/").text


def test_the_hook_can_hide_one_actor(admin_client, actors_settings):
    actors_settings(AUTHORIZE_ADMINISTRATION=lambda request: request.actor_id != "secret")
    hidden, shown = dead("secret"), dead("open")
    assert scenes.listed(admin_client, "message") == [shown]
    for address in page_of(hidden), actor_page("secret"), url(f"message/{hidden.pk}/history"):
        assert admin_client.get(address).status_code == 403
    assert admin_client.get(page_of(shown)).status_code == 200


def test_markup_stays_text_and_no_page_has_inline_or_foreign_code(admin_client):
    addresses = busy_day(MARKUP)
    responses = [admin_client.get(address) for address in addresses]
    responses.append(admin_client.post(addresses[-1], follow=True))
    for response in responses:
        assert "blink" in words(response)
        for tag, attributes in scenes.elements(response):
            assert tag != "blink"
            assert not [name for name in attributes if name.startswith("on") or name == "style"]
            if tag in ("script", "link"):
                assert attributes.get("src", attributes.get("href", "")).startswith(("/s", "/a"))


def test_pages_open_and_work_can_be_found_when_its_code_is_gone(admin_client):
    addresses = busy_day()
    Message.objects.update(actor_type="Gone"), Instance.objects.update(actor_type="Gone")
    Delivery.objects.update(channel="gone")
    assert {admin_client.get(address).status_code for address in addresses} == {200}
    assert "no code for that" in words(admin_client.get(page_of(Message.objects.first())))
    assert "No code here can run Gone.note" in words(admin_client.get(url("overview")))
    assert scenes.listed(admin_client, "message", q="next") == [
        Message.objects.get(actor_id="next")
    ]
    assert len(scenes.listed(admin_client, "instance", q="next")) == 1


def test_a_huge_value_is_cut_short(admin_client):
    row = ran("note", text="x" * 500_000)
    for address in page_of(row), actor_page():
        response = admin_client.get(address)
        assert "Only the first 20,000 characters" in response.text
        assert len(response.content) < 70_000


def test_no_page_makes_more_queries_as_rows_are_added(admin_client):
    def count(address):
        with statements() as seen:
            assert admin_client.get(address).status_code == 200
        return len(seen)

    addresses = busy_day()
    admin_client.get(addresses[0])
    before = list(map(count, addresses))
    for n in range(25):
        Desk.ref("hello").forward.enqueue(str(n)), Desk.ref(n).plan.enqueue("daily")
        Desk.ref("hello").plan.using(idempotency_key=n).enqueue(str(n))
    scenes.drain()
    for _ in range(25):
        pending("hello")
    assert list(map(count, addresses)) == before
    assert max(before) <= 25


@pytest.mark.parametrize("use_tz", [True, False])
def test_times_are_shown_in_the_projects_zone(settings, request, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Tokyo"
    client = request.getfixturevalue("admin_client")
    with time_machine.travel(datetime(2020, 1, 2, 3, 4, 5, tzinfo=UTC).timestamp(), tick=False):
        row = dead()
    for address in page_of(row), url("message"), actor_page():
        assert "2020-01-02 12:04:05" in words(client.get(address))
    assert {client.get(address).status_code for address in busy_day()} == {200}


def test_the_overview_shows_backlog_dead_work_throughput_and_workers(admin_client):
    assert "No worker is running" in words(admin_client.get(url("overview")))
    ran("note"), dead(), dead(), scenes.dead_delivery()
    now = clock.now()
    Worker.objects.create(name="host:7", started_at=now, heartbeat_at=now)
    with time_machine.travel(now.timestamp() - 2 * 3600 - 1):
        pending(), pending(), pending()
    response = admin_client.get(url("overview"))
    page = words(response)
    for expected in "AdminDesk 3 2h 0 0 2", "Dead deliveries: 1", "that died 2 since", "host:7":
        assert expected in page
    assert "No worker is running" not in page
    assert url("message", actor_type="AdminDesk", status="dead") in links(response)


def test_every_count_of_the_overview_stops_at_its_cap(admin_client, monkeypatch):
    monkeypatch.setattr(overview, "MAX_COUNTED", 2)
    for _ in range(3):
        ran("note"), dead()
    pending(), pending(), pending()
    with statements() as seen:
        response = admin_client.get(url("overview"))
    assert "AdminDesk 2+" in words(response)
    assert "Dead messages: 2+" in words(response)
    assert "LIMIT 10000" not in " ".join(seen)
    # Each type has a cap of its own, so a type with no dead work has nothing to link to.
    assert url("message", actor_type="Cart", status="dead") not in links(response)


def test_durations_and_reasons_are_translated_on_pages_but_not_in_the_shell(
    admin_client, settings, monkeypatch, capsys
):
    settings.LANGUAGE_CODE = "de"
    catalog = trans_real.translation("de")._catalog._catalogs[0]
    monkeypatch.setitem(catalog, "%(number)sd", "%(number)s Tg.")
    monkeypatch.setitem(catalog, "no such operation", "unbekannte Operation")
    with time_machine.travel(clock.now().timestamp() - 2 * 86400 - 1):
        pending()
    Message.objects.update(operation="gone")
    page = words(admin_client.get(url("overview")))
    assert "2 Tg." in page
    assert "(unbekannte Operation)" in page
    call_command("actors_status")
    output = capsys.readouterr().out
    assert " 2d " in output
    assert "no such operation" in output


@pytest.mark.urls(__name__)
def test_a_custom_site_links_only_to_itself(admin_client):
    register(custom_site)
    for address in busy_day():
        found = links(admin_client.get(address.replace("/admin/", "/ops/")))
        assert "/ops/django_actors/overview/" in found
        assert not [link for link in found if link.startswith("/admin/")]


def test_the_app_works_without_the_admin(spawn):
    code = """
import sys
from django.core.management import call_command
from tests.testapp.actors import Cart
call_command("check")
print(Cart.ref("c").add("tea"), "django_actors.admin" in sys.modules)
"""
    settings = {"INSTALLED_APPS": ["django_actors", "tests.testapp"], "ROOT_URLCONF": None}
    child = spawn.python(code, settings={**settings, "MIDDLEWARE": []})
    assert child.wait() == 0
    assert "1 False" in child.output


def test_a_page_shows_what_its_work_carries_as_text(admin_client, actors_settings):
    actors_settings(CARRY=[carriers.variable(tenant := ContextVar("tenant"))])
    tenant.set(MARKUP)
    for row in pending(), outbox.enqueue("echo"):
        response = admin_client.get(page_of(row))
        assert "Carried" in words(response)
        assert "&lt;blink x=1&gt;" in response.text
        assert "<blink" not in response.text
