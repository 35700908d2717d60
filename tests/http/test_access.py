"""Who is refused, and how the views are set up."""

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from django_actors.http import LookupView, OperationView
from django_actors.models import Message
from tests.http.actors import Till
from tests.http.answers import everything, problem, result
from tests.testapp.actors import Cart, Journal

ADD = "/carts/c1/add"
TEA = {"sku": "tea"}


def test_an_anonymous_caller_is_refused_unread_unless_allowed(new_caller):
    anonymous = new_caller()
    for body in TEA, "not JSON":
        problem(anonymous.post(ADD, body), 403, "refused")
    assert not Message.objects.exists()
    assert result(anonymous.post("/carts/c1/open", TEA)) == 1


def test_a_refusal_is_the_same_whatever_is_stored_and_only_the_log_names_the_hook(
    caller, new_caller, only_buyer, caplog
):
    assert result(caller.post(ADD, TEA, key="k")) == 1
    stranger, anonymous = new_caller("stranger"), new_caller().post(ADD, TEA)
    for body, key in (TEA, "k"), ({"sku": "other"}, "k"), (TEA, "unused"):
        assert everything(stranger.post(ADD, body, key=key)) == everything(anonymous)
    assert "AUTHORIZE" not in str(problem(anonymous, 403, "refused"))
    assert "AUTHORIZE_MESSAGE" in caplog.text


def test_csrf_applies(new_caller):
    caller = new_caller("buyer", enforce_csrf_checks=True)
    caller.client.cookies["csrftoken"] = token = "t" * 32
    assert caller.post(ADD, TEA).status_code == 403
    assert result(caller.post(ADD, TEA, **{"X-CSRFToken": token})) == 1


def test_login_required_middleware_does_not_redirect_a_script(new_caller, settings):
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
    ]
    problem(new_caller().post(ADD, TEA), 403, "refused")


def test_without_auth_the_error_names_the_fix_and_the_fix_works(new_caller, settings, only_buyer):
    settings.MIDDLEWARE = []
    caller = new_caller()
    with pytest.raises(ImproperlyConfigured, match=r"django\.contrib\.auth"):
        caller.post(ADD, TEA)
    problem(caller.post("/carts/c1/token", TEA, **{"X-Token": "wrong"}), 403, "refused")
    assert result(caller.post("/carts/c1/token", TEA, **{"X-Token": "buyer"})) == 1


def test_the_routes_load_in_a_project_without_auth(spawn):
    child = spawn.python(
        "import django_actors.urls", settings={"INSTALLED_APPS": ["django_actors"]}
    )
    assert child.wait() == 0


def test_a_route_without_an_actor_id_says_so(caller):
    with pytest.raises(ImproperlyConfigured, match="<actor_id>"):
        caller.post("/carts/idless", TEA)


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (Till.empty, "internal"),
        (Journal.posted, "internal"),
        (None, "such as Cart.add"),
        ("add", "such as Cart.add"),
        (Cart.ref("c1").add, "such as Cart.add"),
        (Cart.add.using(idempotency_key="k"), "idempotency_key"),
        (Cart.add.using(run_after=1), "run_after"),
    ],
)
def test_as_view_refuses_what_no_request_should_send(operation, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        OperationView.as_view(operation=operation)


def test_the_views_opt_out_of_atomic_requests_on_every_alias(client, monkeypatch):
    def views():
        return OperationView.as_view(operation=Cart.add), LookupView.as_view()

    made_before = views()
    other = {**connections.settings["default"], "ATOMIC_REQUESTS": True}
    monkeypatch.setitem(connections.settings, "other", other)
    for unaware, view in zip(made_before, views(), strict=True):
        assert client.handler.make_view_atomic(unaware) is not unaware
        assert client.handler.make_view_atomic(view) is view
