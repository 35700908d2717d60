import pytest
from django.contrib.admin.models import LogEntry

from django_actors import outbox
from django_actors.models import Delivery
from tests.admin.scenes import confirm, links, page_of, url, words
from tests.forgetting.actors import Person
from tests.forgetting.scenes import DESK, MARK, as_left_by_the_first_release, live_a_life, write
from tests.harness.markers import columns_holding
from tests.lifecycle.actors import turn

pytestmark = pytest.mark.django_db

PURGE = url("instance/purge", type=Person.actor_type, id="p")


@pytest.mark.parametrize("age", [lambda: None, as_left_by_the_first_release])
def test_a_purge_is_confirmed_with_its_counts(admin_client, person, age):
    live_a_life(person)
    live_a_life(Person.ref("other"), "kept")
    turn(person, lambda self: DESK.file.enqueue("waiting") and None)
    age()
    asked = admin_client.get(PURGE)
    assert (
        "Its own messages: 7. Deliveries: 5, of which not yet ended: 1. Finished messages to other "
        "actors: 3." in words(asked)
    )
    assert "which stay: 1." in words(asked)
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
