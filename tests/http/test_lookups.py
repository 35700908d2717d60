from io import StringIO
from urllib.parse import quote
from uuid import uuid4

from django.core.management import call_command

from django_actors import SYSTEM
from tests.http.actors import Till
from tests.http.answers import everything, problem, result
from tests.testapp.actors import Cart

BY_KEY = "/actors/messages/"


def test_a_request_id_in_any_spelling_or_a_key_gives_the_outcome_as_stored(caller):
    request_id = caller.post("/carts/c/charge", '{"price": 9.90}', key="k").json()["request_id"]
    for response in (
        caller.get(f"{BY_KEY}{request_id}/"),
        caller.get(f"{BY_KEY}{request_id.upper().replace('-', '')}/"),
        caller.get(BY_KEY, type="Cart", id="c", key="k"),
    ):
        assert response.json() == {
            "request_id": request_id,
            "status": "completed",
            "result": "9.90",
            "rejection": None,
            "attempts": 1,
        }


def test_a_lookup_shows_a_rejection(caller):
    caller.post("/carts/c/add", {"sku": "tea", "quantity": 0}, key="k")
    assert caller.get(BY_KEY, type="Cart", id="c", key="k").json()["rejection"] == {
        "code": "bad_quantity",
        "message": "Quantity must be positive.",
        "details": {"got": 0},
    }


def test_odd_ids_and_keys_reach_exactly_their_message(caller):
    names = ["a/b", "a?b#c", "100%", "%41", "A", "a b", "a+b", "a ", "a&key=b", "🎟"]
    for number, name in enumerate(names, 1):
        Cart.ref(name).add.using(idempotency_key=name)("tea", number)
    for number, name in enumerate(names, 1):
        assert result(caller.get(BY_KEY, type="Cart", id=name, key=name)) == number


def test_an_odd_id_in_a_route_reaches_exactly_its_actor(caller):
    name = "a/b?c#d %41"
    caller.post(f"/carts/{quote(name, safe='')}/add", {"sku": "tea"})
    assert Cart.ref(name).snapshot().items == {"tea": 1}


def test_whatever_is_absent_or_refused_gets_one_404(caller, new_caller, only_buyer):
    caller.post("/carts/c/add", {"sku": "tea"}, key="pruned")
    call_command("actors_prune", "--older-than", "0s", stdout=StringIO())
    request_id = caller.post("/carts/c/add", {"sku": "tea"}, key="k").json()["request_id"]
    internal = Till.ref("t", authorization_context=SYSTEM).empty.enqueue()
    stranger, anonymous = new_caller("stranger"), new_caller()

    absent = caller.get(f"{BY_KEY}{uuid4()}/")
    problem(absent, 404, "not_found")
    for response in (
        caller.get(f"{BY_KEY}no-uuid/"),
        caller.get(f"{BY_KEY}{internal.request_id}/"),
        caller.get(BY_KEY, type="Unknown", id="c", key="k"),
        caller.get(BY_KEY, type="Cart", id="c" * 256, key="k"),
        caller.get(BY_KEY, type="Cart", id="c", key="\0"),
        stranger.get(f"{BY_KEY}{request_id}/"),
        stranger.get(BY_KEY, type="Cart", id="c", key="k"),
        stranger.get(BY_KEY, type="Cart", id="c", key="pruned"),
        anonymous.get(f"{BY_KEY}{request_id}/"),
        anonymous.get(BY_KEY),
    ):
        assert everything(response) == everything(absent)
    assert result(caller.get(f"{BY_KEY}{request_id}/")) == 2


def test_an_anonymous_caller_finds_a_message_only_where_that_is_allowed(new_caller):
    request_id = Cart.ref("c").add.enqueue("tea").request_id
    problem(new_caller().get(f"{BY_KEY}{request_id}/"), 404, "not_found")
    assert new_caller().get(f"/open/{request_id}/").json()["status"] == "pending"


def test_a_missing_or_repeated_parameter_gets_400(caller):
    for keys in [], ["a", "b"]:
        response = caller.get(BY_KEY, type="Cart", id="c", key=keys)
        assert f"key came {len(keys)} times" in problem(response, 400, "bad_input")["detail"]


def test_a_query_with_too_many_fields_gets_400_and_is_no_server_error(caller, settings):
    caller.post("/carts/c/add", {"sku": "tea"}, key="k")
    settings.DATA_UPLOAD_MAX_NUMBER_FIELDS = 3
    query = {"type": "Cart", "id": "c", "key": "k"}
    assert result(caller.get(BY_KEY, **query)) == 1
    assert "too many" in problem(caller.get(BY_KEY, **query, x="1"), 400, "bad_input")["detail"]
