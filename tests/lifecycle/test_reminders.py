from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
from django.db import transaction

from django_actors.db import database
from django_actors.exceptions import MessageFailed, NonRetryableError, QueryMutatedState, Rejected
from django_actors.mailbox.timers import wake_due
from django_actors.models import Message
from django_actors.testing import drain
from tests.lifecycle.actors import Alarm, NarrowAlarm, faults, script, turn
from tests.lifecycle.conftest import START
from tests.lifecycle.reminding import DAY, HOUR, MINUTE, TICK, cancel, move, remind, rung_after

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize(
    "when",
    [{"after": 90 * MINUTE}, {"after": 5400}, {"after": "1h30m"}, {"at": START + 90 * MINUTE}],
)
def test_a_reminder_runs_once_and_not_before_its_time(clock, alarm, when):
    remind(alarm, **when)
    assert rung_after(clock, alarm, 90 * MINUTE - timedelta(milliseconds=1)) == []
    assert rung_after(clock, alarm, timedelta(milliseconds=1)) == ["ring"]
    assert rung_after(clock, alarm, 400 * DAY) == ["ring"]


@pytest.mark.parametrize("when", [{"every": DAY}, {"cron": "@daily"}])
def test_a_host_whose_clock_is_behind_does_not_run_an_occurrence_twice(clock, alarm, when):
    remind(alarm, **when)
    due_at = Message.objects.get(status="scheduled").due_at
    clock.move_to(due_at)
    assert wake_due(database()) == 1
    assert rung_after(clock, alarm, -20_000 * TICK) == ["ring"]
    assert rung_after(clock, alarm, HOUR) == ["ring"]
    assert rung_after(clock, alarm, DAY) == ["ring", "ring"]


def test_a_time_that_has_passed_is_due_at_once(clock, alarm):
    remind(alarm, "at", name="at", at=START - DAY)
    remind(alarm, "after", name="after", after=-HOUR)
    drain()
    assert alarm.snapshot().rung == ["at", "after"]


def test_arguments_are_typed_like_those_of_a_call(clock, alarm):
    with pytest.raises(MessageFailed, match="amount"):
        turn(alarm, lambda self: self.remind(self.pay, after=1)(9.99))
    turn(alarm, lambda self: self.remind(self.pay, after=1)(amount=Decimal("9.99")))
    rung_after(clock, alarm, MINUTE)
    assert alarm.snapshot().paid == Decimal("9.99")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "got none"),
        ({"after": 1, "at": START}, "after and at"),
        ({"every": 60, "cron": "@daily"}, "every and cron"),
        ({"after": 1, "timezone": "UTC"}, "timezone only with cron"),
        ({"after": "600"}, "no unit; add one of ms, s, m, h, d or w"),
        ({"after": True}, "after is bool"),
        ({"after": float("nan")}, "after must be"),
        ({"at": datetime(2031, 2, 1)}, "naive"),
        ({"at": date(2031, 2, 1)}, "at is date"),
        ({"at": datetime.max.replace(tzinfo=UTC)}, "years"),
        ({"every": 0}, "every must be at least"),
        ({"every": -HOUR}, "every must be"),
        ({"after": 1, "name": ""}, "name"),
        ({"after": 1, "name": "n" * 256}, "name"),
    ],
)
def test_bad_options_are_refused_by_name_when_the_reminder_is_set(alarm, options, cause):
    with pytest.raises(MessageFailed, match=cause):
        remind(alarm, **options)
    assert not Message.objects.filter(operation="ring").exists()


def test_a_reminder_that_was_never_given_its_arguments_fails_the_turn(alarm):
    with pytest.raises(MessageFailed, match="never set the reminder 'ring'"):
        turn(alarm, lambda self: self.remind(self.ring, after=1) and None)


def test_a_reminder_is_for_an_operation_of_the_actor_that_sets_it(alarm):
    for target in (lambda self: Alarm.ref("other").ring), (lambda self: self.peek):
        with pytest.raises(MessageFailed, match="@operation of the actor that sets it"):
            turn(alarm, lambda self: self.remind(target(self), after=1)("x"))  # noqa: B023


def test_a_query_and_a_snapshot_cannot_change_reminders(clock, alarm):
    remind(alarm, after=MINUTE)
    for change in cancel, move:
        with pytest.raises(QueryMutatedState):
            alarm.peek(script(change))
    with pytest.raises(TypeError, match="inside an @operation"):
        cancel(alarm.snapshot())
    assert rung_after(clock, alarm, DAY) == ["ring"]


def test_a_reminder_passes_hooks_and_mailbox_limits(clock, actors_settings):
    narrow = NarrowAlarm.ref("n")
    turn(narrow, lambda self: self.remind(self.secret, after=MINUTE)())
    narrow.ring.enqueue("fills the mailbox")
    actors_settings(AUTHORIZE_MESSAGE=lambda request: False)
    assert rung_after(clock, narrow, MINUTE) == ["fills the mailbox", "secret"]


def test_names_are_exact_and_belong_to_one_actor(clock, alarm):
    names, other = ["a", "A", "á", "a "], Alarm.ref("A")
    remind(other, name="a", after=MINUTE)
    for name in names:
        remind(alarm, name, name=name, after=MINUTE)
    assert turn(alarm, lambda self: [self.cancel_reminder("a") for _ in "12"]) == [True, False]
    assert rung_after(clock, alarm, MINUTE) == names[1:]
    assert other.snapshot().rung == ["ring"]


def test_cancelling_a_reminder_that_has_run_gives_false(clock, alarm):
    remind(alarm, after=MINUTE)
    rung_after(clock, alarm, MINUTE)
    assert turn(alarm, cancel) is False


def test_only_the_last_setting_in_one_turn_counts(clock, alarm):
    def dither(self):
        self.remind(self.ring, after=MINUTE)("first")
        cancel(self)
        self.remind(self.ring, every=MINUTE)("second")
        move(self)

    turn(alarm, dither)
    assert rung_after(clock, alarm, DAY) == ["moved"]
    assert rung_after(clock, alarm, DAY) == ["moved"]


@pytest.mark.parametrize("first", [{"after": MINUTE}, {"every": MINUTE}], ids=["once", "series"])
@pytest.mark.parametrize(("change", "later"), [(cancel, []), (move, ["moved"])])
class TestACancelledOrMovedReminderNeverRunsAsItWas:
    def test_before_it_is_due(self, clock, alarm, first, change, later):
        remind(alarm, **first)
        turn(alarm, change)
        assert rung_after(clock, alarm, MINUTE) == []
        assert rung_after(clock, alarm, HOUR) == later

    def test_when_it_is_already_due(self, clock, alarm, first, change, later):
        remind(alarm, **first)
        clock.shift(2 * MINUTE)
        turn(alarm, change)
        assert rung_after(clock, alarm, 0) == []
        assert rung_after(clock, alarm, HOUR) == later

    @pytest.mark.parametrize("between", [0, 260], ids=["same batch", "later batch"])
    def test_when_it_is_queued_behind_the_turn(self, clock, alarm, first, change, later, between):
        remind(alarm, **first)
        alarm.run.enqueue(script(change))
        for _ in range(between):
            alarm.pay.enqueue(Decimal(1))
        assert rung_after(clock, alarm, MINUTE) == []
        assert alarm.snapshot().paid == between
        assert rung_after(clock, alarm, HOUR) == later

    def test_when_both_waited_behind_a_failing_message(self, clock, alarm, first, change, later):
        remind(alarm, **first)
        faults["head"] = ValueError()
        alarm.ring.enqueue("head")
        alarm.run.enqueue(script(change))
        assert rung_after(clock, alarm, MINUTE) == []
        alarm.ring.enqueue("tail")
        assert rung_after(clock, alarm, MINUTE) == ["tail"]
        assert rung_after(clock, alarm, HOUR) == ["tail", *later]

    def test_when_another_reminder_due_with_it_does_so(self, clock, alarm, first, change, later):
        turn(alarm, lambda self: self.remind(self.run, after=MINUTE - TICK)(script(change)))
        remind(alarm, **first)
        assert rung_after(clock, alarm, MINUTE) == []
        assert rung_after(clock, alarm, HOUR) == later

    def test_when_its_own_turn_does_so(self, clock, alarm, first, change, later):
        def own_turn(self):
            self.rung.append("own")
            change(self)

        turn(alarm, lambda self: self.remind(self.run, name="ring", **first)(script(own_turn)))
        assert rung_after(clock, alarm, MINUTE) == ["own"]
        assert rung_after(clock, alarm, MINUTE) == ["own"]
        assert rung_after(clock, alarm, HOUR) == ["own", *later]


@pytest.mark.parametrize("change", [cancel, move])
def test_a_retry_cannot_run_a_dead_occurrence_that_was_since_changed(clock, alarm, change, command):
    remind(alarm, after=MINUTE)
    faults["ring"] = NonRetryableError()
    rung_after(clock, alarm, MINUTE)
    faults.clear()
    turn(alarm, change)
    command("actors_retry", "--all")
    assert rung_after(clock, alarm, 0) == []


def test_a_cancel_reaches_a_retried_occurrence_and_the_next_one(clock, alarm, command):
    remind(alarm, every=HOUR)
    faults["ring"] = NonRetryableError()
    rung_after(clock, alarm, HOUR)
    faults.clear()
    alarm.run.enqueue(script(cancel))
    assert command("actors_retry", "--all") == "Retried 1.\n"
    assert rung_after(clock, alarm, DAY) == []


@pytest.mark.parametrize("error", [Rejected("no", "No."), NonRetryableError()], ids=repr)
@pytest.mark.parametrize("change", [cancel, move])
def test_a_turn_that_fails_changes_no_reminder(clock, alarm, change, error):
    def fail(self):
        change(self)
        self.remind(self.ring, name="new", after=0)("new")
        raise error

    remind(alarm, after=MINUTE)
    alarm.run.enqueue(script(fail))
    assert rung_after(clock, alarm, MINUTE) == ["ring"]
    assert rung_after(clock, alarm, DAY) == ["ring"]


def test_a_reminder_rolls_back_with_the_callers_transaction(clock, alarm):
    with transaction.atomic():
        remind(alarm, after=MINUTE)
        transaction.set_rollback(True)
    assert rung_after(clock, alarm, DAY) == []


@pytest.mark.parametrize("when", [{"after": MINUTE}, {"every": DAY, "after": MINUTE}])
def test_an_unnamed_reminder_is_not_replaced_by_one_with_other_arguments(clock, alarm, when):
    remind(alarm, "A1", **when)
    with pytest.raises(MessageFailed, match=r"reminder 'ring', which has other arguments.*name="):
        remind(alarm, "A2", **when)
    remind(alarm, "A2", name="A2", **when)
    assert rung_after(clock, alarm, MINUTE) == ["A1", "A2"]


def test_nor_is_one_for_another_operation_or_one_from_the_same_turn(alarm):
    def twice(self):
        for seat in "A1", "A2":
            self.remind(self.ring, after=MINUTE)(seat)

    def under_its_name(self):
        self.remind(self.note, name="secret", after=MINUTE)()
        self.remind(self.secret, after=MINUTE)()

    for code in twice, under_its_name:
        with pytest.raises(MessageFailed, match="name="):
            turn(alarm, code)


def test_an_unnamed_reminder_with_the_same_arguments_is_moved(clock, alarm):
    turn(alarm, lambda self: self.remind(self.ring, after=MINUTE)())
    turn(alarm, lambda self: self.remind(self.ring, after=HOUR)(label="ring"))
    assert [rung_after(clock, alarm, wait) for wait in (MINUTE, HOUR)] == [[], ["ring"]]


def test_an_unnamed_reminder_may_set_itself_again_with_other_arguments(clock, alarm):
    last = script(lambda self: self.rung.append("last"))
    first = script(lambda self: self.remind(self.run, after=HOUR)(last))
    turn(alarm, lambda self: self.remind(self.run, after=HOUR)(first))
    assert [rung_after(clock, alarm, HOUR) for _ in range(2)] == [[], ["last"]]


@pytest.mark.parametrize(("label", "rung"), [("A1", ["A1"]), ("A2", ["A1", "A2"])])
def test_an_unnamed_reminder_cancels_only_a_dead_one_like_it(clock, alarm, command, label, rung):
    remind(alarm, "A1", after=MINUTE)
    faults["A1"] = NonRetryableError()
    rung_after(clock, alarm, MINUTE)
    faults.clear()
    remind(alarm, label, after=MINUTE)
    command("actors_retry", "--all")
    assert rung_after(clock, alarm, MINUTE) == rung


def test_a_reminder_can_set_itself_again(clock, alarm):
    def again(self):
        self.rung.append("again")
        self.remind(self.run, after=HOUR)(name)

    name = script(again)
    alarm.run(name)
    assert [len(rung_after(clock, alarm, HOUR / 2)) for _ in range(4)] == [1, 2, 2, 3]


def test_without_replace_an_unnamed_reminder_stands_only_for_the_same_arguments(clock, alarm):
    remind(alarm, "A1", after=HOUR, replace=False)
    remind(alarm, "A1", after=MINUTE, replace=False)
    with pytest.raises(MessageFailed, match=r"keep only the reminder 'ring', which has other arg"):
        remind(alarm, "A2", after=MINUTE, replace=False)
    assert rung_after(clock, alarm, MINUTE) == []
    assert rung_after(clock, alarm, HOUR) == ["A1"]


def test_without_replace_the_reminder_that_is_set_stays(clock, alarm):
    remind(alarm, "first", name="r", after=HOUR, replace=False)
    remind(alarm, "second", name="r", after=MINUTE, replace=False)
    assert rung_after(clock, alarm, MINUTE) == []
    assert rung_after(clock, alarm, HOUR) == ["first"]
    remind(alarm, "third", name="r", after=MINUTE, replace=False)
    assert rung_after(clock, alarm, MINUTE) == ["first", "third"]


@pytest.mark.parametrize(("when", "hours"), [({"after": HOUR}, [0, 1]), ({"every": HOUR}, [0, 0])])
def test_a_running_reminder_counts_as_set_only_if_it_repeats(clock, alarm, when, hours):
    again = script(lambda self: self.remind(self.ring, name="r", after=HOUR, replace=False)())
    turn(alarm, lambda self: self.remind(self.run, name="r", **when)(again))
    assert [len(rung_after(clock, alarm, HOUR)) for _ in hours] == hours


def test_reply_to_hears_how_each_occurrence_ends(clock, alarm, monkeypatch):
    turn(alarm, lambda self: self.remind(self.ring, every=HOUR, reply_to=self.heard)())
    assert rung_after(clock, alarm, HOUR) == ["ring", "message completed"]
    monkeypatch.setitem(faults, "ring", NonRetryableError("out of order"))
    assert rung_after(clock, alarm, HOUR)[2:] == ["message dead"]


def test_a_series_owes_nothing_to_a_listener_that_was_destroyed(clock, alarm):
    listener = Alarm.ref("listener")
    turn(alarm, lambda self: self.remind(self.ring, every=HOUR, reply_to=listener.heard)())
    assert rung_after(clock, listener, HOUR) == ["message completed"]
    listener.destroy()
    assert [rung_after(clock, listener, HOUR) for _ in range(2)] == [[], []]
