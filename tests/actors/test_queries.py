import contextlib

import pytest
from django.db import connection, transaction

from django_actors import outbox
from django_actors.exceptions import QueryMutatedState, Rejected
from django_actors.models import Delivery, Instance, Message
from tests.actors.connections import statements
from tests.actors.scripted import Scripted, raising, step
from tests.testapp.actors import Cart
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db(transaction=True)
both_ways = pytest.mark.parametrize("key", [None, "k"], ids=["unstored", "stored"])


def raw(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


def swallow_the_refusal(self):
    with contextlib.suppress(Exception):
        Note.objects.create(text="new")


WRITES = {
    "mutate": lambda self: self.entries.append("x"),
    "assign": lambda self: setattr(self, "entries", []),
    "insert": lambda self: Note.objects.create(text="new").pk,
    "update": lambda self: Note.objects.update(text="new"),
    "delete": lambda self: Note.objects.all().delete()[0],
    "raw": lambda self: raw("/* why */ update testapp_note set text = 'new'"),
    "enqueue": lambda self: Cart.ref("c").add.enqueue("tea") and None,
    "delivery": lambda self: outbox.enqueue("echo", payload={}) and None,
    "swallowed": swallow_the_refusal,
}


@both_ways
@pytest.mark.parametrize("name", WRITES)
def test_a_query_that_changes_state_or_writes_is_refused(name, key):
    actor = Scripted.ref("s")
    actor.write("kept")
    Note.objects.create(text="kept")
    with pytest.raises(QueryMutatedState):
        actor.look.using(idempotency_key=key)(step(WRITES[name]))
    assert actor.snapshot().entries == [note.text for note in Note.objects.all()] == ["kept"]
    assert not Delivery.objects.exists()
    assert not Message.objects.filter(actor_type="Cart").exists()


@both_ways
@pytest.mark.databases("postgres")
def test_a_query_that_writes_by_copy_is_refused(key):
    def load(self):
        with connection.cursor() as cursor, cursor.copy("COPY testapp_note (text) FROM STDIN") as c:
            c.write_row(["copied"])

    with pytest.raises(QueryMutatedState):
        Scripted.ref("s").look.using(idempotency_key=key)(step(load))
    assert not Note.objects.exists()


@both_ways
def test_a_query_may_read_the_database(key):
    def read(self):
        raw("SELECT REPLACE(text, 'a', '; DELETE ') FROM testapp_note")
        with transaction.atomic():
            return Note.objects.select_for_update().get_or_create(text="(UPDATE x")[0].text

    Note.objects.create(text="(UPDATE x")
    assert Scripted.ref("s").look.using(idempotency_key=key)(step(read)) == "(UPDATE x"


@both_ways
def test_a_query_may_reject(key):
    with pytest.raises(Rejected, match="secret"):
        Scripted.ref("s").look.using(idempotency_key=key)(raising(Rejected("secret", "No.")))


def test_a_keyless_query_on_an_empty_mailbox_is_one_read_and_stores_nothing():
    Cart.ref("old").add("tea")
    with statements() as seen:
        assert (Cart.ref("old").count(), Cart.ref("new").count()) == (1, 0)
    assert [sql.split()[0] for sql in seen] == ["SELECT", "SELECT"]
    assert Message.objects.count() == Instance.objects.count() == 1


def test_a_query_is_ordered_among_messages():
    cart = Cart.ref("c")
    cart.add.enqueue("tea")
    between = cart.count.enqueue()
    cart.add.enqueue("tea")
    assert (cart.count(), between.outcome().result) == (2, 1)


def test_a_query_with_a_key_is_replayed_like_any_message():
    cart = Cart.ref("c")
    count = cart.count.using(idempotency_key="k")
    assert count() == 0
    cart.add("tea")
    assert (count(), cart.count()) == (0, 1)
