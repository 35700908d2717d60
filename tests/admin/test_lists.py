import pytest

from django_actors.db import database
from django_actors.models import Delivery
from django_actors.operating import search
from tests.actors.connections import statements
from tests.admin import scenes
from tests.admin.scenes import dead, links, listed, page_of, pending, ran, url, words
from tests.testapp.actors import Cart

pytestmark = pytest.mark.django_db


def test_a_request_id_is_found_in_any_usual_spelling(admin_client):
    row, _ = pending(), pending()
    id_ = row.request_id
    for typed in id_, id_.hex.upper(), id_.urn, f" {id_}\t", f"{{{id_}}}", f'"{id_}"', repr(id_):
        assert listed(admin_client, "message", q=typed) == [row]


@pytest.mark.parametrize("make", [pending, lambda text: pending(key=text)])
def test_ids_and_keys_are_matched_whole_and_exactly(admin_client, make):
    rows = {text: make(text) for text in ["a", "A", "á", "a ", "a b", "b", '"a"', "%", " ", "🛒"]}
    for text in rows.keys() - {"a "}:
        assert listed(admin_client, "message", q=text) == [rows[text]]
    assert listed(admin_client, "message", q="a ") == [rows["a "], rows["a"]]
    assert listed(admin_client, "message", q=" a b ") == [rows["a b"]]


def test_filters_and_search_combine(admin_client):
    failed, done, other = dead(), ran("note"), dead("d2")
    waiting, cart = pending(), scenes.row_of(Cart.ref("d1").add.enqueue("tea"))
    for query, expected in (
        ({}, [cart, waiting, other, done, failed]),
        ({"status": "dead"}, [other, failed]),
        ({"status__exact": "dead", "actor_type__exact": "AdminDesk"}, [other, failed]),
        ({"status": "pending", "actor_type": "Cart"}, [cart]),
        ({"status": "dead", "actor_type": "Cart"}, []),
        ({"q": "d1", "status": "dead"}, [failed]),
        ({"q": "d1", "actor_type": "AdminDesk"}, [waiting, done, failed]),
    ):
        assert listed(admin_client, "message", **query) == expected


def test_a_delivery_is_found_by_each_of_its_names(admin_client):
    sender = ran("forward", text="ada@example.com")
    sent = Delivery.objects.get()
    keyed = scenes.pending_delivery(idempotency_key="k", digest_key="daily")
    for query, expected in (
        ({"q": sent.delivery_id}, [sent]),
        ({"q": sender.request_id}, [sent]),
        ({"q": "ada@example.com "}, [sent]),
        ({"q": "k"}, [keyed]),
        ({"q": "daily"}, [keyed]),
        ({"status": "success"}, [sent]),
        ({"status": "pending", "channel": "echo"}, [keyed]),
        ({"channel": "email"}, []),
    ):
        assert listed(admin_client, "delivery", **query) == expected


def test_a_delivery_id_typed_into_the_message_search_leads_to_the_delivery(staff):
    row = scenes.pending_delivery()
    address = url("message", q=row.delivery_id)
    assert page_of(row) in links(staff("view_message", "view_delivery").get(address))
    assert "No message matches" in words(staff("view_message").get(address))


def test_a_long_list_is_paged_and_says_where_it_stops(admin_client, monkeypatch):
    rows = [pending() for _ in range(60)][::-1]
    assert listed(admin_client, "message") + listed(admin_client, "message", p=2) == rows
    assert "More may match" not in words(admin_client.get(url("message")))
    monkeypatch.setattr(search, "MAX_LISTED", 55)
    assert listed(admin_client, "message", p=2) == rows[50:55]
    assert "More may match" in words(admin_client.get(url("message")))


@pytest.mark.parametrize("model", ["message", "delivery"])
def test_a_list_by_status_reads_no_more_than_it_can_show(admin_client, model):
    with statements() as seen:
        listed(admin_client, model, status="dead")
    assert database().limit_clause(search.MAX_LISTED + 1) in " ".join(seen)
    assert database().limit_clause(search.MAX_EXAMINED + 1) not in " ".join(seen)


def test_a_quiet_actor_type_is_found_under_a_busy_one(admin_client, monkeypatch):
    monkeypatch.setattr(search, "MAX_EXAMINED", 3)
    old = scenes.row_of(Cart.ref("c").add.enqueue("tea"))
    for _ in range(5):
        pending()
    assert listed(admin_client, "message", actor_type="Cart") == [old]
    assert "More may match" not in words(admin_client.get(url("message", actor_type="Cart")))


@pytest.mark.parametrize("model", ["message", "delivery", "instance"])
def test_a_list_reads_no_large_column_and_counts_nothing(admin_client, model):
    ran("forward", text="d1")
    with statements() as seen:
        assert listed(admin_client, model)
        assert listed(admin_client, model, q="d1", o="1", _facets="1")
    sql = " ".join(seen).replace("`", '"')
    assert f"django_actors_{model}" in sql
    for column in (
        "arguments",
        "result",
        "error",
        "rejection",
        "payload",
        "state",
        "remembered_keys",
    ):
        assert f'"{column}"' not in sql
    assert "COUNT(" not in sql
    assert "DISTINCT" not in sql


@pytest.mark.parametrize("model", ["message", "delivery", "instance"])
def test_a_bad_query_string_gives_a_page(admin_client, model):
    ran("forward")
    for query in (
        *("q=%00", "q=%ED%A0%80", f"q={'x' * 5000}", "p=0", "p=x", f"p={'9' * 30}", "o=9.x.-1"),
        *("status=nope", "status=", "status=%00", "actor_type=%00", "channel=%00", "all=&e=1"),
        *("finished=x", "finished=0001-01-01T00:00%2B09/2020-01-01", "finished=", "actor_id=%00"),
        *("status=held", "status=done&q=d1", "recipient=", "status=backlog&order_key=%25s"),
        *("arguments__contains=a", "id__in=x", "x__y__z=1", "_popup=1", "status=dead&status=x"),
    ):
        assert admin_client.get(f"{url(model)}?{query}", follow=True).status_code == 200, query
    assert listed(admin_client, model, q="\0") == []
