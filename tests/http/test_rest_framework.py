"""The manual's recipe, which `urls.py` runs as it is printed."""

from base64 import b64encode

from django.db import connections

from django_actors import testing
from tests.actors.connections import elsewhere
from tests.http.answers import problem, result
from tests.testapp.actors import Cart

ADD = "/api/carts/c1/add"
TEA = {"sku": "tea"}


def basic(name):
    return {"Authorization": f"Basic {b64encode(f'{name}:secret'.encode()).decode()}"}


def test_the_frameworks_user_reaches_the_hook_and_a_key_replays(new_caller, only_buyer):
    new_caller("buyer"), new_caller("stranger")
    script = new_caller(enforce_csrf_checks=True)
    assert script.post(ADD, TEA).status_code == 401
    problem(script.post(ADD, TEA, **basic("stranger")), 403, "refused")
    assert [result(script.post(ADD, TEA, key="k", **basic("buyer"))) for _ in range(2)] == [1, 1]
    problem(script.post(ADD, "{", **basic("buyer")), 400, "bad_input")


def test_a_202_leads_to_a_lookup_that_takes_the_same_credentials(new_caller, only_buyer):
    new_caller("buyer")
    script = new_caller()
    location = script.post(ADD, TEA, Prefer="respond-async", **basic("buyer"))["Location"]
    testing.drain()
    assert result(script.get(location, headers=basic("buyer"))) == 1


def test_a_session_needs_its_csrf_token_and_keeps_its_body(new_caller):
    caller = new_caller("buyer", enforce_csrf_checks=True)
    caller.client.cookies["csrftoken"] = token = "t" * 32
    assert caller.post(ADD, TEA).status_code == 403
    assert result(caller.post(ADD, TEA, **{"X-CSRFToken": token})) == 1


def test_atomic_requests_does_not_wrap_it(caller, transactional_db, monkeypatch, actors_settings):
    monkeypatch.setitem(connections.settings["default"], "ATOMIC_REQUESTS", True)
    actors_settings(AUTHORIZE_MESSAGE=lambda request: not connections["default"].in_atomic_block)
    assert result(caller.post(ADD, TEA)) == 1
    assert elsewhere(Cart.ref("c1").count) == 1
