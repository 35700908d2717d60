"""Why a delivery waits, what has happened to it, and tasks and schedules."""

from functools import partial

import pytest
from django.contrib.admin.models import LogEntry

from django_actors import Actor, MessageReport, operation, outbox, schedule
from django_actors.models import Delivery
from django_actors.operating import search
from django_actors.testing import drain, fake_channel
from tests.admin.scenes import VIEWER, Desk, confirm, elements, links, page_of, row_of, url, words
from tests.operating.outbox import NAME, claim, send

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("provider")]

MARKUP = "<marquee>x</marquee>"


class Listener(Actor):
    actor_type = "AdminListener"

    @operation
    def sent(self, report: outbox.DeliveryReport, order: int) -> None:
        pass

    @operation
    def ran(self, report: MessageReport, order: int) -> None:
        pass


@pytest.fixture
def read(admin_client):
    return lambda row: words(admin_client.get(page_of(row)))


def test_a_delivery_links_to_the_head_of_its_order_key(admin_client, read):
    head, _, last = (send(order_key="k") for _ in range(3))
    for _ in "before a claim has sorted them", "and after":
        assert page_of(head) in links(admin_client.get(page_of(last)))
        assert "It waits for" not in read(head)
        claim()
    [link] = [link for link in links(admin_client.get(url("overview"))) if "/change/" in link]
    assert admin_client.get(link).context["row"] == head


def test_a_retried_delivery_is_not_said_to_wait_for_one_that_it_will_pass(admin_client, read):
    first, second = send(order_key="k"), send(order_key="k", run_after=60)
    outbox.ack(*claim(), outbox.Dead("no"))
    admin_client.post(url("delivery/retry", id=first.pk))
    assert "It waits for" not in read(first)
    assert f"its order key: {first.delivery_id}" in read(second)


def test_a_delivery_is_told_only_of_the_limits_that_hold_it(provider, read):
    provider(rate_per_key="1/h", max_in_flight=1)
    send(fairness_key="a")
    [running] = claim()
    same, other = send(fairness_key="a"), send(fairness_key="b")
    later = send(fairness_key="a", run_after=60)
    assert "1/h for each fairness key is used up by 'a'" in read(same)
    assert "1 of 1 in flight" in read(other)
    assert "used up" not in read(other) + read(later)
    assert "It is due at" in read(later)
    outbox.ack(running, outbox.Success())
    assert "The cap" not in read(other)


def test_a_snooze_is_told_from_a_retry_whichever_came_last(read):
    row = send()
    for verdict, said, unsaid in (
        (outbox.Retry("down", after=60), "last attempt failed", "snoozed"),
        (outbox.Snooze(600), "snoozed it until", "last attempt failed"),
        (outbox.Retry("down", after=6000), "last attempt failed", "snoozed"),
    ):
        outbox.ack(*claim(now=Delivery.objects.get().next_attempt_at), verdict)
        assert said in read(row)
        assert unsaid not in read(row)


def test_a_digest_says_when_its_channel_has_no_function_for_it(provider, read):
    row = send(digest_key="daily")
    assert "no digest function" in read(row)
    provider().digest(lambda digest: None)
    assert "no digest function" not in read(row)


def test_a_delivery_shows_its_keys_and_its_last_ten_failures_as_text(provider, admin_client):
    provider(max_attempts=12, backoff=0)
    row = send(priority=7, order_key=f"o{MARKUP}", fairness_key=f"f{MARKUP}")
    send(order_key=row.order_key, run_after=60)

    def fail(delivery):
        raise ConnectionError(f"{MARKUP} #{delivery.attempts + 1}.")

    claim(0)
    overview = admin_client.get(url("overview"))
    with fake_channel(NAME, result=fail):
        drain()
    page = admin_client.get(page_of(row))
    text = words(page)
    assert all(part in text for part in ("Priority7", f"key{row.order_key}", f"keyf{MARKUP}"))
    assert "Last attempted by" in text
    assert text.count("Traceback (most recent call last)") == 10
    assert [n for n in range(1, 13) if f"#{n}." in text] == list(range(3, 13))
    assert row.order_key in words(overview)
    assert "marquee" not in dict(elements(page) + elements(overview))


def test_bound_arguments_are_shown_for_deliveries_and_messages(read):
    listener = Listener.ref("l")
    delivery = send(reply_to=partial(listener.sent, order=7))
    message = Desk.ref("d").note.using(reply_to=partial(listener.ran, order=7)).enqueue("x")
    for row in delivery, row_of(message):
        assert 'Bound arguments{ "order": 7 }' in read(row)
    assert "Bound arguments" not in read(send())


def test_a_running_send_is_interrupted_by_someone_who_may_cancel(staff, read):
    row = send()
    address = url("delivery/interrupt", id=row.pk)
    viewer, canceller = staff(*VIEWER), staff(*VIEWER, "cancel_delivery")
    assert "Not in flight" in words(canceller.post(address, follow=True))
    [running] = claim()
    assert address not in links(viewer.get(page_of(row)))
    assert viewer.post(address).status_code == 403
    assert not running.interrupted()
    assert address in links(canceller.get(page_of(row)))
    confirm(canceller, canceller.get(address))
    assert running.interrupted()
    assert "has been asked to stop" in read(row)
    assert LogEntry.objects.get().change_message == "Asked to stop."


def test_a_tasks_figure_opens_its_rows_even_under_many_later_ones(tasks, admin_client, monkeypatch):
    monkeypatch.setattr(search, "MAX_EXAMINED", 3)
    dead = tasks.add.enqueue(1, "x")
    tasks.halve.enqueue("x")
    for number in range(4):
        tasks.add.enqueue(number)
    drain()
    found = links(admin_client.get(url("overview")))
    [link] = [link for link in found if link.endswith("actors.add&status=dead")]
    [row] = admin_client.get(link).context["cl"].result_list
    assert str(row.delivery_id) == dead.id


@pytest.mark.parametrize(
    ("refused", "hidden"),
    [
        (lambda request: False, set()),
        (lambda request: request.arguments.get("channel") == NAME, {"secret-key"}),
        (lambda request: request.arguments.get("channel") == "task:default", {".add", "sums"}),
        (lambda request: request.actor_id == "it's (x).y", {"notes"}),
    ],
)
def test_the_hook_decides_which_reasons_tasks_and_schedules_are_shown(
    tasks, admin_client, actors_settings, refused, hidden
):
    send(order_key="secret-key"), send(order_key="secret-key"), claim(), tasks.add.enqueue(1)
    schedule(tasks.echo, name="sums", every="1h")(1)
    schedule(Desk.ref("it's (x).y").note, name="notes", cron="0 3 * * *", timezone="UTC")("x")
    actors_settings(AUTHORIZE_ADMINISTRATION=lambda request: not refused(request))
    text = words(admin_client.get(url("overview")))
    assert {part for part in ("secret-key", ".add", "sums", "notes") if part not in text} == hidden
