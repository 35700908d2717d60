"""A message with a higher priority runs sooner."""

import pytest

from django_actors.models import Message
from django_actors.testing import drain
from tests.worker.chores import Chore, burst, hours_later, ran, send

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


either = pytest.mark.parametrize("run", [burst, drain])


@either
def test_a_higher_priority_runs_first(run):
    for actor_id, priority in zip("abcdef", [-100, None, 1, 100, -1, 2], strict=True):
        send(actor_id, priority)
    run()
    assert ran == list("dfcbea")


@either
def test_priority_lifts_the_mail_ahead_and_reorders_no_mailbox(run):
    send("a", 5)
    for label, priority in ("z1", -5), ("z2", 0), ("z3", 9):
        send("z", priority, label=label)
    run()
    assert ran == ["z1", "z2", "z3", "a"]


def test_a_lower_priority_does_not_run_between_the_batches_of_a_higher():
    for number in range(5):
        send(f"a{number}")
        send("z", 1, seconds=0.03)
    burst()
    assert ran[:5] == ["z"] * 5


@either
def test_a_report_has_the_priority_of_its_work(run):
    Chore.ref("y").do.using(priority=3, reply_to=Chore.ref("z").heard).enqueue()
    with pytest.raises(RuntimeError, match="max_turns"):
        drain(max_turns=0)
    send("a", 2)
    run()
    assert ran == ["y", "report", "a"]


def test_so_has_the_report_of_a_cancelled_message():
    Chore.ref("y").do.using(priority=3, reply_to=Chore.ref("z").heard).enqueue().cancel()
    send("a", 2)
    drain()
    assert ran == ["report", "a"]


def test_using_overrides_the_operations_priority():
    Chore.ref("a").urgent.using(priority=0).enqueue()
    send("b", 6)
    Chore.ref("c").urgent.enqueue()
    drain()
    assert ran == list("cba")


def test_what_comes_due_keeps_its_priority():
    Chore.ref("z").plan()
    Chore.ref("y").do.using(priority=6, run_after="1h").enqueue()
    for hours in 1.5, 2.5:
        with hours_later(hours):
            send("a", 5)
            drain()
    assert ran == list("zyaza")


def test_parked_mail_still_lifts_the_failed_message_ahead_of_it(actors_settings):
    actors_settings(RETRY_BACKOFF=60)
    Chore.ref("z").stumble.enqueue()
    send("z", label="z1")
    send("z", 9, label="z2")
    drain()
    drain()
    assert not Message.objects.filter(ready__isnull=False).exists()
    send("a", 5)
    with hours_later(1):
        drain()
    assert ran == ["z1", "z2", "a"]


def test_parked_mail_does_not_wait_for_a_failed_message_that_was_cancelled(actors_settings):
    actors_settings(RETRY_BACKOFF=60)
    head = Chore.ref("z").stumble.enqueue()
    send("z", 9)
    drain()
    drain()
    head.cancel()
    drain()
    assert ran == ["z"]


@pytest.mark.parametrize("head_ends", ["retried", "cancelled"])
def test_parked_mail_keeps_each_of_its_priorities(actors_settings, head_ends):
    actors_settings(RETRY_BACKOFF=60)
    head = Chore.ref("z").stumble.enqueue()
    for priority in 0, 9, 0, 5, 0:
        send("z", priority, label=str(priority), seconds=0.03)
    drain()
    drain()
    send("a", 2)
    if head_ends == "cancelled":
        head.cancel()
    with hours_later(head_ends == "retried"):
        burst()
    assert ran == list("0905a0")
