"""Column types and clocks on which the databases differ."""

from datetime import timedelta
from uuid import uuid4

import pytest
from django.apps import apps
from django.core import checks
from django.db import IntegrityError, connection, models, transaction
from django.utils import timezone

from django_actors import outbox
from django_actors.exceptions import AckError
from django_actors.models import Delivery, Instance, Message
from django_actors.testing import drain
from tests.actors.connections import uncommitted
from tests.actors.scripted import Scripted, step
from tests.testapp.actors import Cart

pytestmark = pytest.mark.django_db(transaction=True)

MODELS = list(apps.get_app_config("django_actors").get_models())
MINUTE = timedelta(minutes=1)
FRAGILE = {"zz": 10**30 + 1, "b": 1e22, "a": [1.0, -0.0, 0.1 + 0.2]}


def test_json_keeps_its_key_order_and_numbers():
    result = Scripted.ref("s").run.enqueue(step(lambda self: FRAGILE))
    outbox.enqueue("echo", payload=FRAGILE)
    drain()
    delivery = Delivery.objects.get()
    for stored in result.outcome().result, delivery.payload, delivery.result:
        assert repr(stored) == repr(FRAGILE)


@pytest.mark.parametrize("model", [Instance, Message, Delivery])
def test_every_json_column_is_text(model):
    fields = {field.column for field in model._meta.fields if isinstance(field, models.JSONField)}
    with connection.cursor() as cursor:
        columns = connection.introspection.get_table_description(cursor, model._meta.db_table)
    kind = connection.introspection.get_field_type
    assert {kind(c.type_code, c) for c in columns if c.name in fields} == {"TextField"}


def test_names_fold_neither_case_accents_nor_trailing_spaces():
    names = ["a", "A", "á", "a "]
    for name in names:
        Cart.ref(name).add.using(idempotency_key=name)("tea")
        outbox.enqueue("echo", payload={}, recipient=name, idempotency_key="k")
        outbox.enqueue("echo", payload={}, recipient="r", idempotency_key=name)
    for name in names:
        assert Instance.objects.get(actor_id=name).actor_id == name
        assert Message.objects.get(idempotency_key=name).actor_id == name
        assert Delivery.objects.get(recipient=name).recipient == name
        assert Delivery.objects.get(idempotency_key=name).idempotency_key == name
    assert not Instance.objects.filter(actor_type="cart").exists()


def test_the_database_itself_keeps_keys_unique_and_lets_keyless_messages_repeat():
    def duplicate(sent):
        row = Message.objects.get(request_id=sent.request_id)
        row.pk, row.request_id = None, uuid4()
        with transaction.atomic():
            row.save()

    duplicate(Cart.ref("c").add.enqueue("tea"))
    with pytest.raises(IntegrityError):
        duplicate(Cart.ref("c").add.using(idempotency_key="k").enqueue("tea"))
    assert Message.objects.count() == 3


def test_django_skips_no_index_or_constraint():
    app = apps.get_app_config("django_actors")
    assert checks.run_checks([app], tags=["models"], databases=["default"]) == []
    for model in MODELS:
        with connection.cursor() as cursor:
            present = connection.introspection.get_constraints(cursor, model._meta.db_table)
        declared = {item.name for item in (*model._meta.indexes, *model._meta.constraints)}
        assert declared <= set(present)


@pytest.mark.databases("postgres", "mariadb", "mysql")
@pytest.mark.parametrize("exists", [False, True], ids=["new", "existing"])
@pytest.mark.parametrize("key", [None, "k"])
def test_an_enqueue_does_not_wait_for_a_running_turn(key, exists):
    cart = Cart.ref("c")
    if exists:
        cart.add.enqueue("jam").wait()
    cart.add.enqueue("jam")
    with uncommitted(lambda: cart.add("tea")):
        sent = cart.add.using(idempotency_key=key).enqueue("tea")
    assert sent.wait() == 2


def test_ids_have_64_bits_whatever_the_projects_default(settings):
    assert settings.DEFAULT_AUTO_FIELD == "django.db.models.AutoField"
    cart = Cart.ref("c")
    cart.add("tea")
    cart.add.enqueue("tea")
    outbox.enqueue("echo", payload={})
    Instance.objects.update(id=2**33)
    Message.objects.filter(status="pending").update(id=2**33)
    Delivery.objects.update(id=2**33)
    assert drain() == 2
    assert cart.count() == 2


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_claims_ignore_the_connections_time_zone(database_name):
    def claim_in(offset):
        with connection.cursor() as cursor:
            postgres = database_name == "postgres"
            cursor.execute(
                f"SET TIME ZONE {offset}" if postgres else f"SET time_zone='{offset}:00'"
            )
        return Delivery.objects.claim(node_id="a", limit=1, ttl=10 * MINUTE)

    outbox.enqueue("echo", payload={})
    try:
        assert (len(claim_in("-9")), len(claim_in("+9"))) == (1, 0)
    finally:
        connection.close()
    assert 5 * MINUTE < Delivery.objects.get().claim_expires_at - timezone.now() < 15 * MINUTE


def test_two_claims_of_one_node_at_one_instant_are_told_apart():
    outbox.enqueue("echo", payload={})
    instant = timezone.now() + 60 * MINUTE
    [first] = Delivery.objects.claim(node_id="a", limit=1, ttl=MINUTE, now=instant)
    outbox.ack(first, outbox.Retry("again", after=MINUTE))
    [second] = Delivery.objects.claim(node_id="a", limit=1, ttl=MINUTE, now=instant)
    assert (first.claimed_by, first.claimed_at) == (second.claimed_by, second.claimed_at)
    with pytest.raises(AckError):
        outbox.ack(first, outbox.Success())
    outbox.ack(second, outbox.Success())
    assert Delivery.objects.get().status == "success"
