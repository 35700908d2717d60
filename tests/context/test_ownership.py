"""An actor belongs to the first tenant that uses it."""

from datetime import UTC, datetime
from functools import partial
from io import StringIO

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import connection

import django_actors
from django_actors import SYSTEM, Actor, MessageReport, carriers, find_by, operation, outbox, query
from django_actors.exceptions import (
    DeliveryGone,
    DeliveryPruned,
    IdempotencyConflict,
    MessagePruned,
    Unauthorized,
)
from django_actors.models import Delivery, Instance, Message
from django_actors.tasks.framework import TaskResultDoesNotExist
from django_actors.testing import drain
from tests.context.actors import CARRY, Recorder, note, tenant
from tests.context.conftest import sender
from tests.lookup.till import prune
from tests.tasks.actors import echo
from tests.tasks.framework import ours

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("carrying")]


class Basket(Actor):
    actor_type = "context.Basket"

    items: list[str] = []

    @operation
    def add(self, item: str) -> list[str]:
        self.items.append(item)
        return self.items

    @operation
    def order(self, key: str) -> None:
        outbox.enqueue("echo", payload=self.items, idempotency_key=key)

    @operation
    def heard(self, report: MessageReport) -> None: ...

    @operation
    def delivered(self, report: outbox.DeliveryReport) -> None: ...

    @operation
    def notify(self, key: str) -> None:
        Recorder.ref("w").look.using(idempotency_key=key).enqueue()

    @query(live=True)
    def contents(self) -> list[str]:
        return self.items


BASKET = Basket.ref(1)
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


def first_result(watch):
    async def read():
        return await anext(watch)

    return async_to_sync(read)()


def hold():
    with django_actors.atomic(BASKET):
        pass


USES = {
    "call": lambda: BASKET.add("nails"),
    "call as SYSTEM": lambda: Basket.ref(1, authorization_context=SYSTEM).add("nails"),
    "resent call": lambda: BASKET.add.using(idempotency_key="k")("tea"),
    "enqueue": lambda: BASKET.add.enqueue("nails"),
    "resent enqueue": lambda: BASKET.add.using(idempotency_key="k").enqueue("tea"),
    "reply_to": lambda: Recorder.ref("w").look.using(reply_to=BASKET.heard).enqueue(),
    "query": BASKET.contents,
    "peek": BASKET.contents.peek,
    "watch": lambda: first_result(BASKET.contents.watch()),
    "snapshot": BASKET.snapshot,
    "exists": BASKET.exists,
    "atomic": hold,
    "destroy": BASKET.destroy,
    "purge": lambda: BASKET.destroy(purge=True),
}


@pytest.mark.parametrize("has_run", [True, False])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_another_tenant_is_refused_and_the_first_is_not(use, has_run):
    with sender("acme"):
        BASKET.add.using(idempotency_key="k").enqueue("tea")
    if has_run:
        drain()
    with sender("bolt"), pytest.raises(Unauthorized, match="Put the tenant in the actor's id"):
        use()
    drain()
    assert (BASKET.snapshot().items, Message.objects.count()) == (["tea"], 1)
    with sender("acme"):
        use()


def test_the_owner_outlasts_its_messages_but_not_a_destroy():
    with sender("acme"):
        BASKET.add("tea")
    prune()
    with sender("bolt"), pytest.raises(Unauthorized):
        BASKET.contents()
    BASKET.destroy()
    with sender("bolt"):
        assert BASKET.add("nails") == ["nails"]


def test_work_with_no_tenant_reaches_any_actor_and_takes_none():
    BASKET.add("gift")
    with sender("acme"):
        BASKET.add("tea")
    assert BASKET.add("card") == ["gift", "tea", "card"]
    with sender("bolt"), pytest.raises(Unauthorized):
        BASKET.contents()


def test_a_message_that_was_not_checked_when_sent_ends_dead_without_running():
    with sender("acme"):
        BASKET.add.enqueue("tea")
    with sender("bolt"), django_actors.bulk():
        intruder = BASKET.add.enqueue("nails")
    with sender("acme"):
        assert BASKET.add("jam") == ["tea", "jam"]
    outcome = intruder.outcome()
    assert (outcome.status, outcome.error.name) == ("dead", "Unauthorized")


@pytest.mark.parametrize("way", ["call", "enqueue"])
def test_of_tenants_that_race_for_a_new_actor_one_gets_it(race, way):
    def add(name):
        with sender(name):
            handle = BASKET.add.using(timeout=20)
            (handle if way == "call" else handle.enqueue)(name)

    names = ["acme", "bolt", "core", "dune"]
    results = race(*[lambda name=name: add(name) for name in names])
    drain()
    assert all(result is None or isinstance(result, Unauthorized) for result in results)
    assert BASKET.snapshot().items == [Instance.objects.get().tenant["tenant"]]


def test_a_class_can_be_shared_later(monkeypatch):
    with sender("acme"):
        BASKET.add("tea")
    monkeypatch.setattr(Basket, "actor_shared", True)
    with sender("bolt"):
        assert BASKET.add("nails") == ["tea", "nails"]


def test_actor_shared_must_be_a_boolean():
    with pytest.raises(TypeError, match="actor_shared is 'no'"):
        type("Vague", (Actor,), {"actor_shared": "no"})


def test_bulk_cannot_fill_another_tenants_bounded_mailbox(monkeypatch):
    monkeypatch.setattr(Basket, "max_mailbox_length", 1)
    with sender("acme"):
        BASKET.add("tea")
    with sender("bolt"), django_actors.bulk(), pytest.raises(Unauthorized):
        BASKET.add.enqueue("nails")
    with sender("acme"), django_actors.bulk():
        BASKET.add.enqueue("jam")


@pytest.mark.databases("postgres")
@pytest.mark.django_db(transaction=True)
def test_an_enqueue_is_checked_also_when_it_has_to_reconnect():
    with sender("acme"):
        BASKET.add("tea")
    connection.connection.close()
    with sender("bolt"), pytest.raises(Unauthorized):
        BASKET.add.enqueue("nails")


def test_a_carrier_that_is_replaced_keeps_each_actor_with_its_tenant(actors_settings):
    with sender("acme"):
        BASKET.add("tea")
    actors_settings(CARRY=[carriers.variable(tenant, isolates=True, name="customer")])
    with sender("bolt"), pytest.raises(Unauthorized):
        BASKET.snapshot()
    with sender("acme"):
        assert BASKET.add("jam") == ["tea", "jam"]


def test_work_that_has_lost_its_values_to_an_erasure_stays_with_its_tenant():
    with sender("acme"):
        outbox.enqueue("echo", recipient="ada", reply_to=BASKET.delivered)
        drain()
        outbox.erase("ada")
    look_up = partial(
        find_by, request_id=Message.objects.get().request_id, authorization_context=SYSTEM
    )
    with sender("bolt"):
        assert look_up() is None
    Instance.objects.update(tenant=None)
    with sender("acme"):
        assert look_up().outcome().status == "completed"
        assert BASKET.add("tea") == ["tea"]


def test_a_cancelled_message_of_a_purged_sender_leaves_a_hash_with_its_tenant():
    recorder = Recorder.ref("w")
    with sender("acme"):
        BASKET.notify("k")
        BASKET.destroy(purge=True)
        assert recorder.find_by(idempotency_key="k", authorization_context=SYSTEM).cancel()
        with pytest.raises(MessagePruned):
            recorder.look.using(idempotency_key="k")()
    with sender("bolt"), pytest.raises(IdempotencyConflict):
        recorder.look.using(idempotency_key="k")()


def test_a_claim_by_hand_is_refused_inside_a_tenant():
    with sender("acme"):
        outbox.enqueue("echo")
    for claim in Delivery.objects.claim, Delivery.objects.claim_digest:
        with sender("bolt"), pytest.raises(Unauthorized, match="outside any tenant"):
            claim(node_id="n")
    assert [each.carried["tenant"] for each in Delivery.objects.claim(node_id="n")] == ["acme"]


def test_a_carrier_that_is_added_later_does_not_lock_the_tenant_out(actors_settings):
    region = carriers.variable(note, isolates=True, name="region")
    with sender("acme"):
        BASKET.add("tea")
    actors_settings(CARRY=[CARRY[0], region])
    with sender("acme", "north"):
        assert BASKET.add("jam") == ["tea", "jam"]
    with sender("acme", "south"), pytest.raises(Unauthorized):
        BASKET.add("nails")


@pytest.mark.parametrize("sent_by", ["acme", None])
def test_another_tenant_cannot_find_or_follow_a_message(sent_by):
    with sender("acme"):
        BASKET.add("tea")
    with sender(sent_by):
        message = BASKET.add.using(idempotency_key="k").enqueue("jam")
    lookups = [
        lambda: BASKET.find_by(idempotency_key="k"),
        lambda: find_by(request_id=message.request_id, authorization_context=SYSTEM),
    ]
    with sender("bolt"):
        assert [lookup() for lookup in lookups] == [None, None]
        for use in message.outcome, message.wait, message.cancel, async_to_sync(message.await_):
            with pytest.raises(Unauthorized, match="another tenant"):
                use()
    with sender("acme"):
        assert [lookup().wait() for lookup in lookups] == [["tea", "jam"]] * 2


def test_on_a_shared_actor_each_tenants_keys_stay_its_own_also_once_pruned():
    recorder = Recorder.ref("w")
    look = recorder.look.using(idempotency_key="k")
    with sender("acme"):
        look()
    for _ in range(2):
        with sender("bolt"):
            assert recorder.find_by(idempotency_key="k") is None
            with pytest.raises(IdempotencyConflict):
                look()
        prune()
    with sender("acme"), pytest.raises(MessagePruned):
        recorder.find_by(idempotency_key="k")


def test_a_pruned_delivery_key_is_a_conflict_for_another_tenant_and_only_its_own_erases_it():
    def send():
        return outbox.enqueue("echo", recipient="ada", idempotency_key="k")

    with sender("acme"):
        send()
    drain()
    prune()
    with sender("bolt"):
        outbox.erase("ada")
        with pytest.raises(IdempotencyConflict, match="carrier 'tenant'"):
            send()
    with sender("acme"):
        with pytest.raises(DeliveryPruned):
            send()
        outbox.erase("ada")
        assert send() == Delivery.objects.get()


def test_another_tenant_cannot_read_or_cancel_a_delivery_or_a_task(settings):
    settings.TASKS = {"default": ours()}
    with sender("acme"):
        delivery_id, task_id = outbox.enqueue("echo").delivery_id, echo.enqueue(1).id
    with sender("bolt"):
        assert outbox.cancel(delivery_id) is False
        with pytest.raises(DeliveryGone):
            outbox.wait(delivery_id)
        with pytest.raises(TaskResultDoesNotExist):
            echo.get_result(task_id)
    with sender("acme"):
        assert outbox.cancel(delivery_id) is True
        assert outbox.wait(delivery_id).status == "suppressed"
        assert echo.get_result(task_id).id == task_id


def test_a_purge_spares_what_the_id_sent_while_it_was_another_tenants():
    for name in "acme", "bolt":
        with sender(name):
            BASKET.order(f"pruned {name}")
            drain()
            Delivery.objects.filter(idempotency_key=f"pruned {name}").update(finished_at=LONG_AGO)
            BASKET.order(f"kept {name}")
            BASKET.destroy()
    call_command("actors_prune", stdout=StringIO())
    with sender("bolt"):
        BASKET.destroy(purge=True)
        assert Delivery.objects.get().idempotency_key == "kept acme"
        outbox.enqueue("echo", idempotency_key="pruned bolt")
    with sender("acme"), pytest.raises(DeliveryPruned):
        outbox.enqueue("echo", idempotency_key="pruned acme")
