import pytest
import time_machine
from django.utils import timezone

from django_actors import SYSTEM, find_by
from django_actors.exceptions import NonRetryableError, Rejected
from django_actors.models import Message
from django_actors.testing import drain
from tests.lifecycle.actors import Alarm, faults, script, turn
from tests.lifecycle.conftest import IN_CHILD, START
from tests.lifecycle.reminding import DAY, HOUR, MINUTE, remind, rung_after
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db


def test_a_series_keeps_its_rhythm_when_a_run_is_late(clock, alarm):
    remind(alarm, every=HOUR)
    for wait in (80, 39, 1):
        rung_after(clock, alarm, wait * MINUTE)
    assert alarm.snapshot().times == [START + 80 * MINUTE, START + 2 * HOUR]


@pytest.mark.parametrize("start", [{"after": MINUTE}, {"at": START + MINUTE}])
def test_a_series_may_start_at_another_time(clock, alarm, start):
    remind(alarm, every=HOUR, **start)
    assert [len(rung_after(clock, alarm, n * MINUTE)) for n in (1, 59, 1)] == [1, 1, 2]


@pytest.mark.parametrize("series", [{"every": DAY}, {"cron": "0 12 * * *"}])
def test_nine_days_of_downtime_give_one_run(clock, alarm, series):
    remind(alarm, **series)
    assert [len(rung_after(clock, alarm, n * HOUR)) for n in (9 * 24 + 1, 22, 1)] == [1, 1, 2]


@pytest.mark.parametrize(
    ("error", "status"),
    [(ValueError(), "dead"), (NonRetryableError(), "dead"), (Rejected("no", "No."), "rejected")],
)
def test_a_failed_occurrence_does_not_end_the_series(clock, alarm, error, status):
    remind(alarm, every=HOUR)
    faults["ring"] = error
    rung_after(clock, alarm, HOUR)
    rung_after(clock, alarm, MINUTE)
    assert Message.objects.filter(operation="ring", status=status).count() == 1
    faults.clear()
    assert [len(rung_after(clock, alarm, HOUR)) for _ in range(2)] == [1, 2]


def test_an_occurrence_that_cancels_itself_and_dies_leaves_the_series(clock, alarm):
    runs = []

    def cancel_and_die(self):
        runs.append(self.cancel_reminder("run"))
        raise NonRetryableError

    turn(alarm, lambda self: self.remind(self.run, every=HOUR)(script(cancel_and_die)))
    for _ in range(2):
        rung_after(clock, alarm, HOUR)
    assert runs == [True, True]


def test_retrying_a_dead_occurrence_starts_no_second_series(clock, alarm, command):
    remind(alarm, every=HOUR)
    faults["ring"] = NonRetryableError()
    rung_after(clock, alarm, HOUR)
    faults.clear()
    command("actors_retry", "--all")
    assert [len(rung_after(clock, alarm, wait)) for wait in (0, HOUR, HOUR)] == [1, 2, 3]


def test_cancelling_the_next_occurrence_ends_the_series(clock, alarm):
    remind(alarm, every=HOUR)
    request_id = Message.objects.get(status="scheduled").request_id
    assert find_by(request_id=request_id, authorization_context=SYSTEM).cancel() is True
    assert rung_after(clock, alarm, DAY) == []


def test_racing_threads_run_each_occurrence_once(clock, race):
    alarms = [Alarm.ref(number) for number in range(5)]
    for alarm in alarms:
        turn(alarm, lambda self: self.remind(self.note, every=HOUR)())
    for hours in range(1, 4):
        clock.shift(HOUR)
        assert sum(race(drain, drain, drain)) == len(alarms)
        assert Note.objects.count() == hours * len(alarms)
    assert Message.objects.filter(status="scheduled").count() == len(alarms)


def test_several_workers_run_each_occurrence_once(spawn):
    with time_machine.travel(timezone.now() - 9 * DAY - HOUR):
        for number in range(30):
            turn(Alarm.ref(number), lambda self: self.remind(self.note, every=DAY)())
    workers = [spawn.unsupervised_worker("--burst", settings=IN_CHILD) for _ in range(3)]
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    assert sorted(Note.objects.values_list("text", flat=True)) == sorted(
        f"{number} 0" for number in range(30)
    )
    notes = Message.objects.filter(operation="note").values_list("status", "attempts")
    assert sorted(notes) == [("completed", 1)] * 30 + [("scheduled", 0)] * 30
