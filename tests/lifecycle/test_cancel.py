from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from django_actors.exceptions import MailboxFull, MessageCancelled
from django_actors.models import Instance
from django_actors.testing import drain
from tests.lifecycle.actors import Alarm, NarrowAlarm, dead_message, faults, script
from tests.lifecycle.gates import Gate, opening

pytestmark = pytest.mark.django_db

HOUR = timedelta(hours=1)


@pytest.mark.parametrize("run_after", [None, HOUR])
def test_a_cancelled_message_never_runs(clock, alarm, run_after):
    message = alarm.ring.using(run_after=run_after).enqueue()
    assert [async_to_sync(message.acancel)(), message.cancel()] == [True, False]
    clock.shift(HOUR)
    assert drain() == 0
    assert (message.outcome().status, message.outcome().attempts) == ("cancelled", 0)
    assert not alarm.exists()
    with pytest.raises(MessageCancelled):
        message.wait()


def test_a_finished_message_is_not_cancelled(alarm):
    completed, dead = alarm.ring.enqueue("completed"), dead_message(alarm)
    assert [completed.cancel(), dead.cancel()] == [False, False]
    assert [completed.outcome().status, dead.outcome().status] == ["completed", "dead"]


@pytest.mark.parametrize("cancelled", [[0], [1, 0], [0, 1], [0, 1, 2]])
def test_cancelling_a_blocked_message_frees_those_behind_it(clock, alarm, cancelled):
    faults["0"] = ValueError()
    messages = [alarm.ring.enqueue(str(number)) for number in range(4)]
    assert [drain(), drain()] == [1, 0]
    assert all(messages[number].cancel() for number in cancelled)
    drain()
    assert alarm.snapshot().rung == [str(n) for n in range(4) if n not in cancelled]


def test_cancelling_behind_a_blocked_message_lets_none_overtake_it(clock, alarm):
    faults["0"] = ValueError()
    messages = [alarm.ring.enqueue(str(number)) for number in range(3)]
    drain()
    messages[1].cancel()
    assert drain() == 0
    faults.clear()
    clock.shift(HOUR)
    drain()
    assert alarm.snapshot().rung == ["0", "2"]


def test_a_cancel_makes_room_in_a_full_mailbox():
    narrow = NarrowAlarm.ref("n")
    message = narrow.ring.enqueue()
    with pytest.raises(MailboxFull):
        narrow.ring.enqueue()
    message.cancel()
    assert narrow.ring.enqueue().outcome().status == "pending"


def test_a_cancel_is_replayed_for_its_key_reported_once_and_not_remembered(alarm):
    listener = Alarm.ref("listener")
    keyed = alarm.ring.using(idempotency_key="k", reply_to=listener.heard)
    message = keyed.enqueue()
    message.cancel()
    message.cancel()
    with pytest.raises(MessageCancelled):
        keyed()
    drain()
    assert listener.snapshot().rung == ["message cancelled"]
    assert not any(instance.remembered_keys for instance in Instance.objects.all())


def test_a_cancel_rolls_back_with_the_callers_transaction(alarm):
    message = alarm.ring.enqueue()
    with transaction.atomic():
        message.cancel()
        transaction.set_rollback(True)
    assert drain() == 1


def test_a_message_whose_turn_has_begun_is_not_cancelled(race, alarm):
    gate = Gate()
    message = alarm.run.enqueue(script(lambda self: gate.hold()))

    def cancel():
        gate.wait_until_reached()
        with opening(gate, "SELECT i.id"):
            return message.cancel()

    assert race(drain, cancel) == [1, False]
    assert message.outcome().status == "completed"


def test_of_racing_cancels_one_wins(race, alarm):
    message = alarm.ring.enqueue()
    assert sorted(race(*[message.cancel] * 3)) == [False, False, True]
