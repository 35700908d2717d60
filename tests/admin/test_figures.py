"""Each count on the overview, and the rows that it opens."""

import re
from datetime import timedelta
from html import unescape
from urllib.parse import parse_qsl, urlsplit

import pytest
import time_machine
from django.utils.html import strip_tags

from django_actors import Actor, operation, outbox
from django_actors.admin import overview
from django_actors.deliveries.store import positions
from django_actors.models import Delivery, Message
from django_actors.operating import search
from django_actors.testing import drain, fake_channel
from django_actors.timing import clock
from tests.admin import scenes
from tests.admin.scenes import Desk, actor_page, dead, links, listed, pending, ran, url, words
from tests.operating.outbox import NAME, claim, send
from tests.testapp.actors import Cart

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("provider")]

FIGURE = re.compile(r'<a class="actors-figure[^"]*" href="([^"]+)"[^>]*>(.*?)</a>', re.DOTALL)


class Flaky(Actor):
    actor_type = "AdminFlaky"

    @operation
    def call_out(self) -> None:
        raise ConnectionError("no route")


def figures(response):
    """(address, number) of each count."""
    return [
        (unescape(address), int(strip_tags(label).split()[-1].rstrip("+")))
        for address, label in FIGURE.findall(response.text)
    ]


def rows_at(client, address):
    return client.get(address).context["cl"].result_list


def answer(verdict, **options):
    row = send(**options)
    outbox.ack(*claim(), verdict)
    return row


def plant_messages():
    for minutes in 20, 90:
        with time_machine.travel(clock.now() - timedelta(minutes=minutes)):
            ran("note"), dead(), scenes.dead_delivery()
    ran("note"), ran("refuse"), ran("plan"), dead(), Cart.ref("c").add("tea")
    Flaky.ref("f").call_out.enqueue(), drain()


def plant_waiting_messages():
    Flaky.ref("f").call_out.enqueue(), pending(), pending("d2"), Cart.ref("c").add.enqueue("tea")
    Desk.ref("d3").note.using(run_after=3600).enqueue("later")
    Desk.ref("d3").note.enqueue("never").cancel()
    with time_machine.travel(clock.now() - timedelta(minutes=1)):
        Desk.ref("d3").note.using(run_after=1).enqueue("due, but not yet woken")
        lost = Desk.ref("d4").note.using(run_after=3600).enqueue("its code is gone")
    ids = lost.request_id, pending("d4").request_id
    Message.objects.filter(request_id__in=ids).update(operation="gone")


def plant_deliveries():
    for verdict in outbox.Success(), outbox.Suppressed("opted out"), outbox.Dead("no"):
        answer(verdict)
    answer(outbox.Snooze(3600)), answer(outbox.Retry("down", after=3600))
    for key, length in ("a", 3), ("b", 2):
        for _ in range(length):
            send(order_key=key)
    expired, failed = send(), send()
    [running] = [each for each in claim() if each.id == failed.pk]
    outbox.ack(running, outbox.Retry("down", after=0))
    Delivery.objects.filter(pk=expired.pk).update(claim_expires_at=clock.now() - timedelta(hours=1))
    send(), send(run_after=3600), send(digest_key="daily"), send(digest_key="x", run_after=3600)
    scenes.pending_delivery(order_key="a")


def test_every_count_opens_exactly_its_rows(admin_client, tasks):
    tasks.add.enqueue(1), tasks.add.enqueue(1, "x"), tasks.halve.enqueue("x")
    plant_messages(), plant_waiting_messages(), plant_deliveries()
    task = Delivery.objects.get(delivery_id=tasks.add.enqueue(2).id)
    Delivery.objects.claim(node_id="n", channels=[task.channel])
    tasks.add.enqueue(3)
    namesake = Delivery.objects.filter(delivery_id=tasks.halve.enqueue(4).id)
    namesake.update(idempotency_key=task.recipient)

    response = admin_client.get(url("overview"))
    found = figures(response)
    assert [(address, len(rows_at(admin_client, address))) for address, _ in found] == found
    unlinked = re.findall(r'<td class="actors-number">([0-9,+]+)</td>', response.text)
    assert set(unlinked) == {"0"}

    counted = {frozenset(parse_qsl(urlsplit(address).query)): number for address, number in found}
    for where, expected in (
        ({"actor_type": "AdminDesk"}, {"backlog": 4, "not_due": 3, "dead": 3}),
        ({"actor_type": "AdminFlaky"}, {"backlog": 2, "retrying": 1}),
        ({"actor_type": "AdminDesk", "operation": "gone"}, {"unfinished": 2}),
        ({"channel": NAME}, {"backlog": 7, "not_due": 4, "claimed": 2, "retrying": 2}),
        ({"channel": NAME}, {"put_off": 2, "held": 3, "dead": 1}),
        ({"channel": NAME, "order_key": "a"}, {"held": 2}),
        (
            {"channel": task.channel, "recipient": task.recipient},
            {"pending": 1, "in_flight": 1, "success": 1, "dead": 1},
        ),
    ):
        keys = {status: frozenset({**where, "status": status}.items()) for status in expected}
        assert {status: counted[key] for status, key in keys.items()} == expected
    assert len([address for address, _ in found if "finished=" in address]) >= 10


def test_a_count_opens_its_rows_under_any_number_of_others(admin_client, monkeypatch):
    monkeypatch.setattr(search, "MAX_EXAMINED", 3)
    later = send(run_after=60)
    for _ in range(5):
        send()
    assert listed(admin_client, "delivery", channel=NAME, status="not_due") == [later]
    assert listed(admin_client, "delivery", status="not_due") == [later]


def test_a_head_that_is_still_held_is_neither_counted_nor_listed_behind_itself(admin_client):
    _head, behind = send(order_key="k"), send(order_key="k")
    Delivery.objects.update(track=positions.BLOCKED)
    held = [each for each in figures(admin_client.get(url("overview"))) if "=held" in each[0]]
    assert [(rows_at(admin_client, address), n) for address, n in held] == [([behind], 1)] * 2


@pytest.mark.parametrize(
    ("verdict", "is_retrying"),
    [(outbox.Retry("down", after=60), True), (outbox.Snooze(60), False)],
)
def test_a_failing_channel_is_told_from_one_with_planned_sends(admin_client, verdict, is_retrying):
    send(run_after=60)
    row = send()
    with fake_channel(NAME, result=verdict):
        drain()
    assert (f"{NAME} Retrying" in words(admin_client.get(url("overview")))) is is_retrying
    assert listed(admin_client, "delivery", status="retrying") == [row] * is_retrying


def test_a_channel_whose_sends_never_answer_is_retrying(admin_client):
    send(), claim()
    assert f"{NAME} Retrying" not in words(admin_client.get(url("overview")))
    claim(now=clock.now() + timedelta(hours=1))
    assert f"{NAME} Retrying" in words(admin_client.get(url("overview")))


def test_failures_beyond_the_cap_are_not_said_to_be_none(admin_client, monkeypatch):
    monkeypatch.setattr(overview, "MAX_COUNTED", 2)
    send(run_after=60), send(run_after=60), answer(outbox.Retry("down", after=3600))
    assert f"{NAME} 0 - 2+ 0+ 0" in words(admin_client.get(url("overview")))


def test_an_actors_page_leads_to_its_own_messages_only(admin_client):
    own = [pending("a "), ran("note", "a ")]
    pending("a"), pending("b", key="a "), Cart.ref("a ").add.enqueue("tea")
    [link] = [to for to in links(admin_client.get(actor_page("a "))) if "/message/?" in to]
    assert rows_at(admin_client, link) == own[::-1]
