"""The administration hook, on commands."""

import io

import pytest
from django.contrib.auth.models import AnonymousUser, Permission, User
from django.core.management import CommandError, call_command

from django_actors import SYSTEM, AuthorizationRequest
from django_actors.authorization import shell_or_staff
from django_actors.models import Message
from tests.testapp.actors import Cart

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def cart(settings):
    """It has one finished message and one pending, and no hook is set."""
    settings.DJANGO_ACTORS = {}
    cart = Cart.ref("c", authorization_context=SYSTEM)
    cart.add.using(idempotency_key="k")("tea")
    cart.add.enqueue("tea")
    return cart


@pytest.mark.parametrize(
    "command",
    [
        ["actors_find", "--type=Cart", "--id=c", "--key=k"],
        ["actors_prune", "--older-than=0s"],
        ["actors_worker", "--burst"],
    ],
    ids=lambda command: command[0],
)
def test_a_command_is_allowed_by_default_and_stopped_by_the_hook(cart, settings, command):
    asked, out = [], io.StringIO()
    settings.DJANGO_ACTORS = {"AUTHORIZE_ADMINISTRATION": lambda r: asked.append(r) or "yes"}
    with pytest.raises(CommandError, match="AUTHORIZE_ADMINISTRATION"):
        call_command(*command, stdout=out)
    assert out.getvalue() == ""
    assert sorted(Message.objects.values_list("status", flat=True)) == ["completed", "pending"]
    [request] = asked
    assert request.action not in {"send", "read", "cancel", "retry", "reply_to", "destroy"}
    assert request.context is not SYSTEM

    settings.DJANGO_ACTORS = {}
    call_command(*command, stdout=out)
    assert out.getvalue()


@pytest.mark.django_db
def test_the_default_allows_active_staff_by_their_model_permissions():
    permission = Permission.objects.get(
        content_type__app_label="django_actors", codename="view_message"
    )

    def user(name, *permissions, **flags):
        made = User.objects.create(username=name, **flags)
        made.user_permissions.set(permissions)
        return made

    def allowed(context, action="view_message"):
        return shell_or_staff(AuthorizationRequest(action=action, context=context))

    viewer = user("viewer", permission, is_staff=True)
    assert allowed(viewer) is True
    assert allowed(user("root", is_staff=True, is_superuser=True), "retry_message") is True
    assert not allowed(viewer, "retry_message")
    assert not allowed(user("staff", is_staff=True))
    assert not allowed(user("customer", permission))
    assert not allowed(user("former", permission, is_staff=True, is_active=False))
    assert not allowed(AnonymousUser())
    assert not allowed(None)
