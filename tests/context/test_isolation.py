"""Carriers that isolate, and the clean start of every turn and send."""

from io import StringIO

import pytest
from django.core.cache import caches
from django.core.management import call_command
from django.db import transaction

from django_actors import outbox
from django_actors.exceptions import ActorBusy, CallTimeout, IdempotencyConflict
from django_actors.models import Delivery, Message
from django_actors.signals import delivery_finished, message_finished
from django_actors.testing import drain, fake_channel
from tests.context.actors import CARRY, Recorder, carried_values, found
from tests.context.conftest import NOTHING, sender
from tests.faults.workers import finish

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("carrying")]


def test_with_no_carriers_nothing_is_inherited_or_left_behind(actors_settings):
    actors_settings(CARRY=[])
    with sender("acme") as ours:
        Recorder.ref("w").litter.enqueue()
        after = Recorder.ref("w").look.enqueue()
        outbox.enqueue("context.look")
        outbox.enqueue("context.look")
        drain()
        assert carried_values() == ours
    assert [after.outcome().result, *found] == [NOTHING] * 3


@pytest.mark.parametrize("other", ["bolt", "Acme", "acme ", None, ["acme"]])
def test_a_key_that_is_resent_for_another_tenant_conflicts(other):
    look = Recorder.ref("w").look.using(idempotency_key="k")
    sends = [look.enqueue, look, lambda: outbox.enqueue("context.look", idempotency_key="k")]
    for send in sends:
        with sender("acme"):
            send()
        with sender(other), pytest.raises(IdempotencyConflict, match="carrier 'tenant'"):
            send()
    assert (Message.objects.count(), Delivery.objects.count()) == (1, 1)


def test_digests_split_by_tenant_and_get_the_values_that_their_rows_share():
    rows = [("acme", "de"), ("ACME", "de"), (None, "de"), ("acme", "fr"), ("ACME", "de")]
    for n, (name, language) in enumerate(rows):
        with sender(name, "same", language):
            outbox.enqueue("context.look", payload={"n": n}, digest_key="d")
    drain()

    assert sorted(found, key=lambda seen: seen[-1]) == [
        ["acme", "same", "en-us", "Europe/Berlin", "[0, 3]"],
        ["ACME", "same", "de", "Europe/Berlin", "[1, 4]"],
        [None, "same", "de", "Europe/Berlin", "[2]"],
    ]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("carry", [[], CARRY[1:]], ids=["no carriers", "other carriers"])
def test_a_process_that_lacks_the_carrier_leaves_that_work_alone(actors_settings, carry):
    with sender("acme") as expected:
        left = Recorder.ref("w").look.enqueue()
        outbox.enqueue("context.look")
        outbox.enqueue("context.look", payload={}, digest_key="d")
    free = outbox.enqueue("echo", payload="free")
    actors_settings(CARRY=carry)

    assert Delivery.objects.claim_digest(node_id="n") == []
    assert drain() == 1
    assert Delivery.objects.claim(node_id="n") == []
    with pytest.raises(ActorBusy, match="carrier 'tenant'"), transaction.atomic():
        Recorder.ref("w").look.using(timeout=0.05)()
    with pytest.raises(CallTimeout, match="carrier 'tenant'"):
        Recorder.ref("w").look.using(timeout=0.05)()
    call_command("actors_doctor", stdout=(report := StringIO()))
    assert report.getvalue().count("lacks the isolating carrier 'tenant'") == 2
    assert list(Delivery.objects.exclude(claim_count=0)) == [free]

    actors_settings(CARRY=CARRY)
    drain()
    assert (left.outcome().result, left.outcome().attempts) == (expected, 1)
    assert [seen[:4] for seen in found] == [expected] * 2


@pytest.mark.django_db(transaction=True)
def test_a_burst_worker_that_lacks_the_carrier_ends_and_charges_nothing(worker):
    with sender("acme"):
        Recorder.ref("w").look.enqueue()
        outbox.enqueue("context.look")
    child = worker("--burst")

    assert child.wait() == 0
    assert "lacks the isolating carrier 'tenant'" in child.output
    assert list(Message.objects.values_list("status", "attempts")) == [("pending", 0)]
    assert list(Delivery.objects.values_list("status", "claim_count")) == [("pending", 0)]


@pytest.mark.django_db(transaction=True)
def test_tenants_work_never_mixes_on_one_worker(worker):
    expected, names = {}, ["acme", "bolt", None]
    with transaction.atomic():
        for n in range(90):
            name, recorder = names[n % 3], Recorder.ref(n % 2)
            with sender(name, language=["de", "fr", "es"][n % 3]) as seen:
                recorder.litter.enqueue()
                expected[recorder.look.enqueue(failures=n % 20 // 19).request_id] = seen
                payload = {"n": n, "failures": n % 7 // 6}
                key = "d" if n % 2 else None
                sent = outbox.enqueue("context.look", payload=payload, digest_key=key)
                expected[sent.delivery_id] = seen
    worker("--threads=1", CARRY=CARRY)
    finish()

    turns = Message.objects.filter(operation="look").values_list("request_id", "result")
    sends = Delivery.objects.values_list("delivery_id", "result")
    assert {id_: result[:4] for id_, result in [*turns, *sends]} == expected
    assert len({*Delivery.objects.exclude(digest_id=None).values_list("digest_id")}) == 3


@pytest.mark.django_db(transaction=True)
def test_a_receiver_never_has_the_values_of_whoever_ended_the_work():
    def hear(**details):
        found.append(carried_values())

    message, delivery = Recorder.ref("w").look.enqueue(), outbox.enqueue("echo")
    for signal in message_finished, delivery_finished:
        signal.connect(hear)
    with sender("bolt"):
        message.cancel()
        outbox.cancel(delivery.delivery_id)
    assert found == [NOTHING] * 2


def test_a_clean_start_does_not_mean_a_new_connection_to_the_cache(race):
    clients = []

    def work():
        with fake_channel("echo", lambda delivery: clients.append(caches["default"])):
            for _ in range(2):
                outbox.enqueue("echo")
            return drain()

    assert race(work) == [2]
    assert clients[0] is clients[1]
