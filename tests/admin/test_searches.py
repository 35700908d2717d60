"""What a search says when its rows are not the whole answer."""

import pytest

from django_actors.models import Message
from django_actors.operating import pruned
from tests.admin import scenes
from tests.admin.scenes import Desk, actor_page, dead, links, listed, pending, ran, url, words
from tests.lookup.till import prune

pytestmark = pytest.mark.django_db

PRUNED = "ran and was pruned: AdminDesk"
UNUSED = "no actor remembers such a key"
SHORT = "give the actor’s id"
HIDDEN = "hidden by the filter"


@pytest.fixture
def said(admin_client):
    return lambda model="message", **query: words(admin_client.get(url(model, **query)))


@pytest.mark.parametrize("key", ["k-1", 'a"b\\%_', "🛒 é", "0" * 32])
@pytest.mark.parametrize("size", [1, 20_000], ids=["with arguments", "without"])
def test_a_pruned_key_is_told_from_an_unused_one(admin_client, said, key, size):
    ran("note", text="x" * size, key=key)
    assert PRUNED not in said(q=key)
    prune()
    for typed in key, f" {key} ":
        assert f"{PRUNED} d1 · note" in said(q=typed)
    assert actor_page() in links(admin_client.get(url("message", q=key)))
    for other in key[:-1], f"{key}0", "K-1", "note":
        assert UNUSED in said(q=other)


def test_a_key_is_stored_for_one_actor_and_pruned_for_another(admin_client, said):
    ran("note", "old", key="k"), prune()
    stored = ran("note", "new", key="k")
    assert listed(admin_client, "message", q="k") == [stored]
    assert f"{PRUNED} old" in said(q="k")
    assert f"{PRUNED} new" not in said(q="k")


def test_a_search_that_stops_short_says_so_and_asks_for_the_actor(admin_client, said, monkeypatch):
    ran("note", "old", key="k"), ran("note", "new"), prune()
    assert SHORT not in said(q="k")
    monkeypatch.setattr(pruned, "MAX_ACTORS", 1)
    assert SHORT in said(q="k")
    assert UNUSED not in said(q="k")
    fields = scenes.elements(admin_client.get(url("message", q="k")))
    assert "actor_id" in [each.get("name") for _, each in fields]
    assert f"{PRUNED} old" in said(q="k", actor_id="old")
    assert "no actor with that id remembers" in said(q="k", actor_id="new")


def test_no_filter_hides_a_pruned_key(said):
    ran("note", key="k"), prune()
    for query in {"status": "dead"}, {"actor_type": "Cart"}, {"actor_id": "d2"}:
        assert PRUNED in said(q="k", **query)


def test_a_search_tells_nothing_of_what_the_hook_hides(said, actors_settings):
    ran("note", "secret", key="pruned"), prune(), ran("note", "secret", key="stored")
    assert PRUNED in said(q="pruned")
    assert HIDDEN in said(q="stored", status="dead")
    actors_settings(AUTHORIZE_ADMINISTRATION=lambda request: request.actor_id != "secret")
    assert said(q="pruned") == said(q="unused")
    assert said(q="stored", status="dead") == said(q="unused", status="dead")


def test_what_a_filter_hides_is_not_said_to_be_gone(admin_client, said):
    message, delivery = dead(key="k"), scenes.pending_delivery(recipient="ada")
    for model, text, query in (
        ("message", message.request_id, {"status": "pending"}),
        ("message", "k", {"actor_type": "Cart"}),
        ("message", "d1", {"status": "backlog"}),
        ("message", "d1", {"finished": "2020-01-01T00:00Z/2020-01-02T00:00Z"}),
        ("message", "k", {"operation": "note"}),
        ("delivery", delivery.delivery_id, {"channel": "email"}),
        ("delivery", "ada", {"status": "not_due"}),
        ("instance", "d1", {"actor_type": "Cart"}),
    ):
        response = admin_client.get(url(model, q=text, **query))
        assert HIDDEN in words(response)
        assert "pruned" not in words(response)
        assert f"?q={text}" in links(response)
        assert HIDDEN not in said(model, q="unused", **query)


def test_a_search_says_when_the_filter_hides_only_some(admin_client, said):
    waiting = pending()
    assert HIDDEN not in said(q="d1", status="backlog")
    Desk.ref("d1").note.using(run_after=60).enqueue("later")
    assert listed(admin_client, "message", q="d1", status="backlog") == [waiting]
    assert f"More matches are {HIDDEN}" in said(q="d1", status="backlog")


def test_a_request_id_is_found_with_spaces_inside(admin_client):
    id_ = str(pending().request_id)
    for gap in " ", "\r\n  ", "\xa0", "\u200b", "\u2011":
        for typed in id_.replace("-", gap), f"{id_[:11]}{gap}{id_[11:]}":
            assert listed(admin_client, "message", q=typed) == [Message.objects.get()]
    assert listed(admin_client, "message", q=f"{id_[:11]} {id_[12:]}") == []
