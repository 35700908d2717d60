"""`outbox.erase` deletes a recipient's deliveries, and empties the reports on them."""

from contextvars import copy_context
from functools import partial

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from django_actors import outbox
from django_actors.exceptions import (
    AckError,
    DeliveryGone,
    InvalidArguments,
    InvalidPayload,
    Rejected,
)
from django_actors.models import Delivery
from django_actors.signals import delivery_finished
from django_actors.testing import drain, fake_channel
from tests.context.actors import tenant
from tests.forgetting.actors import Letter, heard, letters
from tests.harness.markers import columns_holding
from tests.lifecycle.actors import scripts, turn

pytestmark = pytest.mark.django_db

MARK = "zq-marker@example.com"


def write(to=MARK, text=MARK, **options):
    return letters.enqueue(recipient=to, payload=Letter(text=text), **options)


def recipients():
    return sorted(Delivery.objects.values_list("recipient", flat=True))


def test_it_deletes_exactly_that_recipients_deliveries_and_gives_their_number(desk):
    write(reply_to=partial(desk.posted, about=MARK))
    write(text=f"bounce {MARK}", reply_to=desk.posted)
    drain()
    waiting = write(run_after="1h")
    outbox.enqueue("echo", recipient=MARK, digest_key="daily")
    others = [MARK.upper(), MARK.replace("@", " @"), ""]
    for other in others:
        write(other, "kept")
    assert [outbox.erase(MARK), outbox.erase(MARK)] == [4, 0]
    assert (recipients(), columns_holding(MARK)) == (sorted(others), set())
    with pytest.raises(DeliveryGone):
        outbox.wait(waiting.delivery_id)


def test_a_tenant_erases_nothing_of_another_tenant(actors_settings):
    def as_tenant(name, act):
        context = copy_context()
        context.run(tenant.set, name)
        return context.run(act)

    actors_settings(CARRY=["tests.context.actors.tenant_carrier"])
    for name in "acme", "globex", "initech":
        as_tenant(name, write)
    write()
    assert as_tenant("acme", partial(outbox.erase, MARK)) == 2
    assert sorted(row.carried["tenant"] for row in Delivery.objects.all()) == ["globex", "initech"]
    assert outbox.erase(MARK) == 2


def test_a_channel_narrows_it_and_a_number_is_its_text():
    write(7)
    outbox.enqueue("echo", recipient="7")
    assert async_to_sync(outbox.aerase)(7, channel="echo") == 1
    assert [outbox.erase("7", "retired"), outbox.erase("7", letters.name)] == [0, 1]


@pytest.mark.parametrize(
    ("given", "error"),
    [([""], InvalidPayload), ([None], InvalidArguments), (["a", ""], InvalidArguments)],
)
def test_what_names_no_recipient_or_channel_is_refused(given, error):
    write("")
    write("a")
    with pytest.raises(error, match="channel" if given[1:] else "recipient"):
        outbox.erase(*given)
    assert recipients() == ["", "a"]


def test_a_report_that_is_owed_arrives_as_for_a_cancel(desk, django_capture_on_commit_callbacks):
    ended = []

    def receive(status, **_):
        ended.append(status)

    write(reply_to=desk.posted)
    [claimed] = Delivery.objects.claim(node_id="node")
    write(reply_to=desk.posted)
    delivery_finished.connect(receive)
    with django_capture_on_commit_callbacks(execute=True):
        assert outbox.erase(MARK) == 2
    delivery_finished.disconnect(receive)
    assert ended == ["dead", "suppressed"]
    with pytest.raises(AckError):
        outbox.ack(claimed, outbox.Success(claimed.payload))
    drain()
    assert [(r.status, r.payload, r.result) for r in heard] == [
        ("dead", None, None),
        ("suppressed", None, None),
    ]
    assert columns_holding(MARK) == set()


def test_a_report_that_failed_loses_its_error_too(desk):
    def choke(report):
        raise ValueError(report.payload.text)

    scripts["hearing"] = choke
    write(reply_to=desk.posted)
    drain()
    assert "message.error" in columns_holding(MARK)
    outbox.erase(MARK)
    assert columns_holding(MARK) == set()


@pytest.mark.parametrize("sorted_first", [False, True])
@pytest.mark.parametrize("erased", [{0}, {1}, {0, 1}, {0, 2}])
def test_the_rest_of_an_order_key_goes_on_in_order(erased, sorted_first):
    for number in range(4):
        to = MARK if number in erased else "other"
        outbox.enqueue("echo", recipient=to, payload=number, order_key="k")
    if sorted_first:
        [claimed] = Delivery.objects.claim(node_id="node")
        outbox.ack(claimed, outbox.Snooze(0))
    outbox.erase(MARK)
    with fake_channel("echo") as sent:
        drain()
    assert [delivery.payload for delivery in sent] == sorted({0, 1, 2, 3} - erased)


def test_in_a_turn_it_commits_with_the_turn(person):
    def regret(self):
        outbox.erase(MARK)
        raise Rejected("no", "No.")

    write()
    with pytest.raises(Rejected):
        turn(person, regret)
    assert turn(person, lambda self: outbox.erase(MARK)) == 1


def test_a_worker_never_starts_one_that_it_had_claimed_ahead(worker, eventually, tmp_path):
    def enqueue(to, **more):
        payload = {"folder": str(tmp_path), **more}
        return outbox.enqueue("forgetting.gated", recipient=to, payload=payload)

    def started(to):
        return len(list(tmp_path.glob(f"start.{to}.*")))

    with transaction.atomic():
        for _ in range(30):
            enqueue("quick")
        enqueue("slow", gate="gate")
        for _ in range(5):
            enqueue("erased")
    worker()
    eventually(lambda: started("slow"), 30)
    assert outbox.erase("erased") == 5
    (tmp_path / "gate").touch()
    last = enqueue("last")
    assert (outbox.wait(last.delivery_id, 20).status, started("erased")) == ("success", 0)
