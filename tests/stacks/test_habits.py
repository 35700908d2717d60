"""What Django developers do without thinking twice."""

import logging
from datetime import timedelta
from unittest import mock

import pytest
import time_machine
from django.contrib.auth.models import User
from django.core.cache import caches
from django.core.management import call_command
from django.db import connection
from django.template import Context, Template
from django.utils import timezone
from django.utils.functional import SimpleLazyObject
from django.utils.translation import gettext_lazy

from django_actors import Actor, operation, outbox
from django_actors.exceptions import InvalidPayload, MessageFailed, QueryMutatedState
from django_actors.models import Delivery, Message
from django_actors.signals import delivery_finished, message_finished
from django_actors.testing import drain
from tests.actors.scripted import Scripted, step
from tests.testapp.actors import Cart, Journal
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db


class Bell(Actor):
    rung: int = 0

    @operation
    def ring(self, anything=None, text: str = "") -> int:
        self.rung += 1
        outbox.enqueue("echo")
        return self.rung


def render(text, **names):
    return Template(f"{{{{ {text} }}}}").render(Context(names))


def test_a_template_changes_nothing_whatever_it_names():
    bell = Bell.ref("b")
    bell.ring()
    dead = Journal.ref("j").give_up.enqueue()
    drain()
    waiting = bell.ring.enqueue()
    before = list(Message.objects.values()), list(Delivery.objects.values())
    # These only read, but need arguments or an event loop.
    unusable = {"find_by", "afind_by", "asnapshot", "aexists", "aoutcome"}
    held = [bell, bell.ring, bell.snapshot(), dead, waiting]

    for thing in held:
        for name in {*dir(thing), "ring"} - unusable:
            if not name.startswith("_"):
                render(f"thing.{name}", thing=thing)

    assert (list(Message.objects.values()), list(Delivery.objects.values())) == before
    assert render("bell.snapshot.rung", bell=bell) == "1"


def test_a_template_may_read():
    cart = Cart.ref("c")
    sent = cart.add.enqueue("tea", 2)
    assert render("cart.count", cart=cart) == "2"
    assert render("sent.outcome.result", sent=sent) == "2"
    assert render("cart.snapshot.count", cart=cart) == "2"


def test_a_mock_stands_in_for_an_operation():
    cart = Cart.ref("c")
    with mock.patch.object(Cart, "add", return_value=99) as add:
        assert cart.add("tea") == 99
        cart.add.enqueue("milk")
    add.assert_called_once_with("tea")
    add.enqueue.assert_called_once_with("milk")
    assert not Message.objects.exists()
    assert cart.add("tea") == 1


def test_a_patched_function_runs_as_the_turn_and_a_mock_takes_stored_mail():
    cart = Cart.ref("c")
    with mock.patch.object(Cart, "add", lambda self, sku, quantity: len(sku)):
        assert cart.add("tea") == 3
    sent = cart.add.enqueue("tea")
    with mock.patch.object(Cart, "add", return_value=99):
        drain()
    assert (sent.outcome().result, cart.count()) == (99, 0)


@pytest.mark.django_db(transaction=True)
def test_a_query_may_use_the_database_cache_and_write_nothing_else(settings):
    backend = "django.core.cache.backends.db.DatabaseCache"
    settings.CACHES = {"default": {"BACKEND": backend, "LOCATION": "test_cache"}}
    call_command("createcachetable")
    cache, look = caches["default"], Scripted.ref("s").look
    try:
        with time_machine.travel(timezone.now() - timedelta(hours=1)):
            cache.set("old", 1, 60)
        assert look(step(lambda actor: [cache.get("old"), cache.get_or_set("new", 2)])) == [None, 2]
        with pytest.raises(QueryMutatedState):
            look(step(lambda actor: Note.objects.create(text="test_cache").pk))
    finally:
        with connection.cursor() as cursor:
            cursor.execute("DROP TABLE test_cache")


SENDS = {
    "unhinted": lambda value: Bell.ref("b").ring(value),
    "nested": lambda value: Bell.ref("b").ring({"all": [value]}),
    "hinted": lambda value: Bell.ref("b").ring(text=value),
    "payload": lambda value: outbox.enqueue("echo", payload={"subject": value}),
}


@pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
def test_djangos_own_objects_are_refused_with_advice_that_works(send):
    user = User.objects.create(username="ada")
    for value, advice, followed in [
        (gettext_lazy("Yes"), r"is lazy text; give str\(\) of it", str(gettext_lazy("Yes"))),
        (user, "is a User model instance; give its primary key", str(user.pk)),
        (SimpleLazyObject(lambda: user), "is a User model instance", str(user.pk)),
        (User.objects.all(), "is a QuerySet; give a list", "1"),
    ]:
        with pytest.raises(InvalidPayload, match=advice):
            send(value)
        send(followed)


def test_a_type_that_no_hint_could_store_is_not_told_to_name_itself():
    with pytest.raises(InvalidPayload, match="Use plain values"):
        Bell.ref("b").ring(Context())
    with pytest.raises(InvalidPayload, match="name its exact type"):
        Bell.ref("b").ring(timedelta(1))


@pytest.mark.django_db(transaction=True)
def test_a_logging_filter_that_raises_loses_no_answer_and_no_signal(caplog, capsys):
    heard = []

    def hear(signal, **details):
        heard.append(signal)

    def broken(record):
        raise AttributeError("no request here")

    caplog.set_level(logging.DEBUG, "django_actors")
    caplog.handler.addFilter(broken)
    message_finished.connect(hear)
    delivery_finished.connect(hear)
    try:
        assert (Cart.ref("c").add("tea"), Cart.ref("c").count()) == (1, 1)
        with pytest.raises(MessageFailed):
            Journal.ref("j").give_up()
        outbox.enqueue("echo")
        drain()
    finally:
        caplog.handler.removeFilter(broken)

    assert heard == [message_finished, message_finished, delivery_finished]
    assert "no request here" in capsys.readouterr().err


def test_a_record_names_the_line_that_logged_it(caplog):
    with pytest.raises(MessageFailed):
        Scripted.ref("s").look(step(lambda actor: 1 / 0))
    assert [record.module for record in caplog.records] == ["outcomes"]
