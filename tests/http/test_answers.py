"""Each status that an `OperationView` returns."""

from io import StringIO

import pytest
from django.core.management import call_command
from django.db import connections

from django_actors import SYSTEM, testing
from django_actors.db import Retrier
from django_actors.models import Message
from tests.actors.connections import elsewhere, uncommitted
from tests.http.answers import everything, problem, result
from tests.testapp.actors import Cart, Journal

ADD = "/carts/c1/add"
TEA = {"sku": "tea"}


def test_a_post_runs_the_operation_and_names_its_message(caller):
    response = caller.post(ADD, {"sku": "tea", "quantity": 2})
    request_id = str(Message.objects.get().request_id)
    assert response.json() == {"request_id": request_id, "status": "completed", "result": 2}
    assert result(caller.post("/carts/c1/count")) == 2


def test_the_same_key_gets_the_first_answer_and_runs_nothing(caller):
    first = caller.post(ADD, TEA, key="k")
    again = caller.post(ADD, {"quantity": 1, "sku": "tea"}, key="k")
    assert everything(again) == everything(first)
    assert result(caller.post(ADD, TEA, key="other")) == 2


def test_racing_requests_with_one_key_run_once(new_caller, race):
    callers = [new_caller("buyer"), new_caller(), new_caller()]
    for each in callers[1:]:
        each.client.force_login(callers[0].user)
    answers = race(*(lambda each=each: each.post(ADD, TEA, key="k") for each in callers))
    assert [result(answer) for answer in answers] == [1, 1, 1]
    assert Cart.ref("c1").count() == 1


def test_a_key_reused_for_another_request_gets_422_and_shows_nothing_stored(caller):
    request_id = caller.post(ADD, {"sku": "hunter2"}, key="k").json()["request_id"]
    text = str(problem(caller.post(ADD, TEA, key="k"), 422, "key_reused"))
    assert "hunter2" not in text
    assert request_id not in text


def test_a_rejection_gets_409_with_its_code_each_time(caller):
    first, again = (caller.post(ADD, {"sku": "tea", "quantity": 0}, key="k") for _ in range(2))
    assert problem(first, 409, "rejected") == {
        "title": "Conflict",
        "status": 409,
        "reason": "rejected",
        "detail": "Quantity must be positive.",
        "code": "bad_quantity",
        "details": {"got": 0},
        "request_id": str(Message.objects.get().request_id),
    }
    assert everything(again) == everything(first)


def test_a_dead_message_gets_500_and_no_answer_shows_its_exception(caller, settings):
    settings.DEBUG = True
    first, again = (caller.post("/journals/j/fail", {"entry": "x"}, key="k") for _ in range(2))
    lookup = caller.get(f"/actors/messages/{problem(first, 500, 'dead')['request_id']}/")
    assert everything(again) == everything(first)
    assert lookup.json()["status"] == "dead"
    assert Message.objects.get().outcome().error.message == "cannot write x"
    for response in first, lookup:
        assert b"cannot write" not in response.content
        assert b"ValueError" not in response.content


def test_a_hook_that_raises_is_reported_as_django_would_and_gets_a_plain_500(
    new_caller, actors_settings, caplog
):
    actors_settings(AUTHORIZE_MESSAGE=lambda request: {}["hunter2"])
    response = new_caller("buyer", raise_request_exception=False).post(ADD, TEA)
    assert "hunter2" not in str(problem(response, 500, "error"))
    assert response.exc_info[0] is KeyError
    [record] = caplog.records
    assert (record.name, record.exc_info[0]) == ("django.request", KeyError)


@pytest.mark.parametrize(
    "prefer",
    ["respond-async", "return=minimal, Respond-Async;x=1", 'a="b,c" ,respond-async,wait=9'],
)
def test_respond_async_gets_202_and_a_location_that_follows_the_message(caller, prefer):
    response = caller.post(ADD, TEA, Prefer=prefer)
    assert (response.status_code, response.json()["status"]) == (202, "pending")
    assert response["Preference-Applied"] == "respond-async"
    assert caller.get(response["Location"]).json()["status"] == "pending"
    testing.drain()
    assert result(caller.get(response["Location"])) == 1


@pytest.mark.parametrize("prefer", ["no-respond-async", 'a="b,respond-async,c"', "a=respond-async"])
def test_other_preferences_change_nothing(caller, prefer):
    assert result(caller.post(ADD, TEA, Prefer=prefer)) == 1


def test_a_resent_async_request_tells_how_far_its_message_has_got(caller):
    first = caller.post(ADD, TEA, key="k").json()
    again = caller.post(ADD, TEA, key="k", Prefer="respond-async")
    assert again.json() == {"request_id": first["request_id"], "status": "completed"}


def test_without_the_lookup_routes_a_202_has_no_location_and_the_log_says_why(caller, caplog):
    response = caller.post("/carts/c1/unlinked", TEA, Prefer="respond-async")
    assert response.status_code == 202
    assert "Location" not in response
    assert 'include("django_actors.urls")' in caplog.text


@pytest.fixture
def blocked(transactional_db, actors_settings):
    """A message that failed, and holds back the mailbox of journal j for minutes."""
    actors_settings(RETRY_BACKOFF=300)
    message = Journal.ref("j").fail.enqueue("first")
    testing.drain()
    return message


def test_a_time_out_gets_202_even_under_atomic_requests_and_the_key_then_gets_the_result(
    caller, blocked, monkeypatch
):
    monkeypatch.setitem(connections.settings["default"], "ATOMIC_REQUESTS", True)
    response = caller.post("/journals/j/write", {"entry": "second"}, key="k")
    assert response.status_code == 202
    assert elsewhere(Message.objects.filter(idempotency_key="k").exists)
    blocked.cancel()
    assert result(caller.post("/journals/j/patient", {"entry": "second"}, key="k")) == 1
    assert result(caller.get(response["Location"])) == 1


def destroyed_while_it_waits(caller, monkeypatch):
    def destroy_instead(tries, seconds):
        monkeypatch.delattr(Retrier, "pause")
        assert elsewhere(Journal.ref("j", authorization_context=SYSTEM).destroy)
        return True

    monkeypatch.setattr(Retrier, "pause", destroy_instead)
    return caller.post("/journals/j/patient", {"entry": "second"}, key="k")


def test_a_new_call_that_waits_while_its_actor_is_destroyed_runs_afresh(
    caller, blocked, monkeypatch
):
    assert result(destroyed_while_it_waits(caller, monkeypatch)) == 1


def test_a_request_that_waits_for_a_stored_message_that_is_destroyed_gets_410(
    caller, blocked, monkeypatch
):
    assert caller.post("/journals/j/write", {"entry": "second"}, key="k").status_code == 202
    response = destroyed_while_it_waits(caller, monkeypatch)
    problem(response, 410, "gone")
    assert result(caller.post("/journals/j/patient", {"entry": "second"}, key="k")) == 1


def test_the_key_of_a_cancelled_message_gets_409(caller):
    Cart.ref("c1").add.using(idempotency_key="k").enqueue("tea").cancel()
    assert problem(caller.post(ADD, TEA, key="k"), 409, "cancelled")["code"] == "cancelled"
    assert Cart.ref("c1").count() == 0


def test_a_pruned_key_gets_410_from_a_resend_and_from_a_lookup(caller):
    caller.post(ADD, TEA, key="k")
    call_command("actors_prune", "--older-than", "0s", stdout=StringIO())
    problem(caller.post(ADD, TEA, key="k"), 410, "pruned")
    problem(caller.get("/actors/messages/", type="Cart", id="c1", key="k"), 410, "pruned")
    assert Cart.ref("c1").count() == 1


def test_a_full_mailbox_gets_503_with_retry_after(caller):
    *room, full = (caller.post("/tills/t/echo", Prefer="respond-async") for _ in range(3))
    assert [response.status_code for response in room] == [202, 202]
    problem(full, 503, "full")
    assert full["Retry-After"] == "1"


@pytest.mark.databases("sqlite")
def test_a_locked_database_gets_503_and_stores_nothing(caller, transactional_db):
    with uncommitted(lambda: Cart.ref("c1").add("tea"), commit=False):
        response = caller.post("/journals/j/write", {"entry": "x"})
    problem(response, 503, "busy")
    assert response["Retry-After"] == "1"
    assert not Message.objects.exists()


def test_another_method_gets_405(caller):
    for response, allowed in [
        (caller.get(ADD), "POST, OPTIONS"),
        (caller.post("/actors/messages/"), "GET, HEAD, OPTIONS"),
    ]:
        problem(response, 405, "bad_method")
        assert response["Allow"] == allowed
