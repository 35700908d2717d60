from datetime import datetime, timedelta

import pytest

from django_actors.exceptions import CallTimeout, InvalidPayload
from django_actors.testing import drain
from tests.lifecycle.actors import dead_message, faults
from tests.lifecycle.conftest import START

pytestmark = pytest.mark.django_db

HOUR = timedelta(hours=1)


def labels(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


@pytest.mark.parametrize(
    ("given", "hours"),
    [
        *((HOUR, 1), (START + HOUR, 1), (3600, 1)),
        *(("7d", 168), ("7 days", 168), ("36H", 36), ("1h30m", 1.5)),
    ],
)
def test_a_message_is_scheduled_until_its_time(clock, alarm, given, hours):
    message = alarm.ring.using(run_after=given).enqueue()
    clock.shift(hours * HOUR - timedelta(milliseconds=1))
    drain()
    assert message.outcome().status == "scheduled"
    clock.shift(timedelta(milliseconds=1))
    drain()
    assert message.outcome().status == "completed"


@pytest.mark.parametrize(
    ("given", "cause"), [("7", "ms, s, m, h, d or w"), (datetime(2031, 2, 1), "naive")]
)
def test_an_unclear_time_is_refused(alarm, given, cause):
    with pytest.raises(InvalidPayload, match=f"run_after.*{cause}"):
        alarm.ring.using(run_after=given).enqueue()


def test_a_scheduled_message_blocks_nothing(clock, alarm):
    alarm.ring.using(run_after=HOUR).enqueue("later")
    alarm.ring.enqueue("enqueued")
    alarm.ring("called")
    assert alarm.snapshot().rung == ["enqueued", "called"]


def test_scheduled_messages_join_by_due_time_and_then_as_sent(clock, alarm):
    alarm.ring.using(run_after=2 * HOUR).enqueue("last")
    for label in labels("tie", 260):
        alarm.ring.using(run_after=HOUR).enqueue(label)
    alarm.ring.using(run_after=HOUR / 2).enqueue("first")
    clock.shift(3 * HOUR)
    drain()
    assert alarm.snapshot().rung == ["first", *labels("tie", 260), "last"]


@pytest.mark.parametrize("length", [1, 247, 260])
@pytest.mark.parametrize("runner", ["worker", "caller"])
def test_due_and_retried_messages_join_the_end_of_the_mailbox(clock, alarm, length, runner):
    dead = dead_message(alarm, "retried")
    alarm.ring.using(run_after=0.001).enqueue("due")
    faults["head"] = ValueError()
    alarm.ring.enqueue("head")
    for label in labels("before", length):
        alarm.ring.enqueue(label)
    clock.shift(0.002)
    drain()
    alarm.ring.enqueue("between")
    dead.retry()
    for label in labels("after", length):
        alarm.ring.enqueue(label)
    faults.clear()
    clock.shift(HOUR)
    if runner == "worker":
        alarm.ring.enqueue("end")
        drain()
    else:
        alarm.ring.using(timeout=30)("end")
    assert alarm.snapshot().rung == [
        *("head", *labels("before", length), "due", "between"),
        *("retried", *labels("after", length), "end"),
    ]


def test_a_message_that_joined_late_holds_back_later_ones_while_it_fails(clock, alarm):
    faults["due"] = ValueError()
    alarm.ring.using(run_after=HOUR).enqueue("due")
    clock.shift(HOUR)
    drain()
    alarm.ring.enqueue("later")
    assert drain() == 0
    faults.clear()
    clock.shift(HOUR)
    drain()
    assert alarm.snapshot().rung == ["due", "later"]


def test_a_waiter_runs_a_scheduled_message_once_it_is_due(clock, transactional_db, alarm):
    message = alarm.ring.using(run_after=HOUR).enqueue("due")
    with pytest.raises(CallTimeout):
        message.wait(timeout=0)
    alarm.ring.enqueue("earlier")
    clock.shift(HOUR)
    message.wait()
    assert alarm.snapshot().rung == ["earlier", "due"]


def test_a_waiter_runs_its_message_behind_many_that_came_due_first(clock, transactional_db, alarm):
    for label in labels("due", 210):
        last = alarm.ring.using(run_after=HOUR).enqueue(label)
    clock.shift(HOUR)
    last.wait(timeout=30)
    assert alarm.snapshot().rung == labels("due", 210)
