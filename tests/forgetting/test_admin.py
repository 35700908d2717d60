"""Purging an actor and erasing a recipient from the admin, with the counts that it shows first."""

import re

import pytest
from django.contrib.admin.models import LogEntry

from django_actors import outbox
from django_actors.models import Delivery, Message
from django_actors.testing import drain
from tests.admin.scenes import confirm, links, page_of, url, words
from tests.forgetting.actors import Desk, Person
from tests.forgetting.scenes import DESK, MARK, live_a_life, write
from tests.harness.markers import columns_holding
from tests.lifecycle.actors import turn
from tests.tasks.actors import echo

pytestmark = pytest.mark.django_db

PURGE = url("instance/purge", type=Person.actor_type, id="p")


def test_a_purge_is_confirmed_with_its_counts(admin_client, person):
    live_a_life(person)
    live_a_life(Person.ref("other"), "kept")
    turn(person, lambda self: DESK.file.enqueue("waiting") and None)
    asked = admin_client.get(PURGE)
    assert (
        "Its own messages: 7. Deliveries: 5, of which not yet ended: 1. Finished messages to other "
        "actors: 4." in words(asked)
    )
    assert "which run and are then erased: 1." in words(asked)
    assert "Purged: forgetting.Person('p')" in words(confirm(admin_client, asked))
    assert columns_holding(MARK) == set()


def test_an_actor_that_was_only_destroyed_can_still_be_purged(admin_client, person):
    live_a_life(person)
    person.destroy()
    assert PURGE in links(admin_client.get(url("instance/actor", type=Person.actor_type, id="p")))
    admin_client.post(PURGE)
    assert columns_holding(MARK) == set()


def test_an_erasure_is_confirmed_with_its_counts_once_for_each_recipient(admin_client):
    ticked = [write(), write(), outbox.enqueue("echo")]
    outbox.cancel(outbox.enqueue("echo", recipient=MARK).delivery_id)
    write("kept")
    form = {"action": "erase", "index": 0, "_selected_action": [row.pk for row in ticked]}
    asked = admin_client.post(url("delivery"), form)
    counts = "Deliveries: 3 (echo: 1, forgetting.letters: 2), of which not yet ended: 2."
    assert (words(asked).count(counts), "left as it is" in words(asked)) == (1, True)
    confirm(admin_client, asked)
    assert sorted(Delivery.objects.values_list("recipient", flat=True)) == ["", "kept"]
    assert (LogEntry.objects.count(), columns_holding(MARK)) == (1, set())


def test_an_erasure_needs_the_hooks_leave_for_every_channel(admin_client, actors_settings):
    row, refused = write(), outbox.enqueue("echo", recipient=MARK)
    actors_settings(
        AUTHORIZE_ADMINISTRATION=lambda request: (
            (request.action, request.arguments) != ("erase_delivery", {"channel": "echo"})
        )
    )
    erase = url("delivery/erase", id=row.pk)
    assert erase in links(admin_client.get(page_of(row)))
    assert (admin_client.post(erase).status_code, Delivery.objects.count()) == (403, 2)
    refused.delete()
    assert (admin_client.post(erase).status_code, Delivery.objects.count()) == (302, 0)


def test_erasing_a_task_takes_no_other_task_of_its_function(admin_client):
    for text in MARK, MARK, "kept":
        echo.enqueue(text)
    ticked = list(Delivery.objects.order_by("pk").values_list("pk", flat=True)[:2])
    form = {"action": "erase", "index": 0, "_selected_action": ticked}
    asked = admin_client.post(url("delivery"), form)
    assert words(asked).count("only this task is erased") == 2
    confirm(admin_client, asked)
    assert (Delivery.objects.count(), columns_holding(MARK)) == (1, set())


def test_an_erasure_counts_mail_by_its_address(admin_client):
    payload = {"subject": "Hello", "body": "Hello."}
    row = outbox.enqueue("email", recipient=f"Ada <{MARK}@example.com>", payload=payload)
    outbox.enqueue("email", recipient=f"{MARK}@EXAMPLE.com", payload=payload)
    outbox.enqueue("email", recipient="bob@example.com", payload={**payload, "cc": row.recipient})
    asked = admin_client.get(url("delivery/erase", id=row.pk))
    assert "Deliveries: 2 (email: 2)" in words(asked)
    assert "lose this address as a copy: 1." in words(asked)
    confirm(admin_client, asked)
    assert (Delivery.objects.count(), columns_holding(MARK)) == (1, set())


def test_the_count_of_reports_is_the_number_that_change(admin_client, person):
    def reports():
        rows = Message.objects.filter(origin="report").exclude(actor_type=Person.actor_type)
        return {row["id"]: row for row in rows.values()}

    def counted_and_changed():
        asked, before = admin_client.get(PURGE), reports()
        confirm(admin_client, asked)
        after = reports()
        counted = re.search(r"Reports to empty: (\d+)", words(asked))[1]
        return int(counted), sum(row != after[id_] for id_, row in before.items())

    def ask(self):
        for _ in range(3):
            Desk.ref("other").file.using(reply_to=DESK.answered).enqueue(MARK)

    live_a_life(person)
    turn(person, ask)
    Desk.ref("other").file("It runs the pending messages, whose reports then wait.")
    assert [counted_and_changed(), counted_and_changed()] == [(9, 9), (0, 0)]
    drain()
    assert (counted_and_changed(), columns_holding(MARK)) == ((0, 0), set())


@pytest.mark.parametrize("actor_id", [MARK, MARK * 25], ids=["short", "long"])
@pytest.mark.parametrize("in_the_admin", [False, True])
def test_the_history_loses_the_id_of_a_purged_actor(admin_client, actor_id, in_the_admin):
    for each in actor_id, "kept":
        Person.ref(each).rename.enqueue("Ada")
        admin_client.post(url("message/cancel", id=Message.objects.get(actor_id=each).pk))
        admin_client.post(url("instance/destroy", type=Person.actor_type, id=each))
    assert columns_holding(MARK) == {"django_admin_log.object_repr"}
    if in_the_admin:
        admin_client.post(url("instance/purge", type=Person.actor_type, id=actor_id))
    else:
        Person.ref(actor_id).destroy(purge=True)
    assert columns_holding(MARK) == set()
    assert LogEntry.objects.filter(object_repr__contains="'kept'").count() == 2
    assert LogEntry.objects.filter(object_repr__contains="(purged)").count() == 2 + in_the_admin
