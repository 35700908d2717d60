"""Schedules in worker processes, which keep the database's time."""

import signal
from datetime import timedelta

import pytest
from django.db import transaction
from django.utils import timezone

from django_actors.models import Delivery, Message, Schedule
from tests.tasks.actors import Clerk, Narrow

WORKER = """
    import os, signal, sys
    from django.core.management import call_command
    from django_actors import schedule
    from tests.tasks.actors import Clerk, Narrow, echo
    from tests.tasks.framework import signals
    {}
    call_command("actors_worker", *sys.argv[1:])
"""
HOURLY = "schedule(echo, name='hourly', every='1h')(1)"


@pytest.fixture
def worker(spawn, child_settings):
    def start(declarations, *arguments):
        return spawn.python(WORKER.format(declarations), *arguments, settings=child_settings)

    return start


def make_due():
    Schedule.objects.update(next_run_at=timezone.now() - timedelta(minutes=1))


def test_old_and_new_workers_enqueue_each_occurrence_once(worker, eventually):
    def start(text):
        return worker(f"schedule(Clerk.ref(1).note, name='tick', every=0.2)({text!r})")

    def runs_of(text):
        return Message.objects.filter(arguments__text=text).count()

    old = [start("old"), start("old")]
    eventually(lambda: runs_of("old") >= 3, 30)
    new = [start("new"), start("new")]
    for leaving, coming in zip(old, new, strict=True):
        coming.wait_for_output("started")
        leaving.kill()
    so_far = runs_of("new")
    eventually(lambda: runs_of("new") >= so_far + 4, 30)
    for child in new:
        child.terminate()
        assert child.wait() == 0
    row = Schedule.objects.get()
    assert Message.objects.count() <= (row.last_run_at - row.created_at) // timedelta(seconds=0.2)


def test_a_worker_that_dies_while_it_enqueues_leaves_the_occurrence_to_a_burst(worker):
    assert worker(HOURLY, "--burst").wait() == 0
    make_due()
    die = "signals.task_enqueued.connect(lambda **_: os.kill(os.getpid(), 9), weak=False)"
    assert worker(f"{HOURLY}; {die}").wait() == -signal.SIGKILL
    assert not Delivery.objects.exists()
    assert [child.wait() for child in [worker(HOURLY, "--burst") for _ in range(2)]] == [0, 0]
    assert Delivery.objects.get().status == "success"


@pytest.mark.parametrize("was_removed", [True, False], ids=["removed", "no worker"])
def test_a_projects_only_schedule_is_owed_a_run_unless_it_was_removed(worker, was_removed):
    assert worker(HOURLY, "--burst").wait() == 0
    if was_removed:
        assert worker("", "--burst").wait() == 0
    times = "created_at", "declared_at", "removed_at", "next_run_at"
    row, absence = Schedule.objects.values(*times).get(), timedelta(days=13, minutes=30)
    Schedule.objects.update(**{name: time and time - absence for name, time in row.items()})
    assert worker(HOURLY, "--burst").wait() == 0
    assert Delivery.objects.count() == (0 if was_removed else 1)
    assert Schedule.objects.get().next_run_at > timezone.now()


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_a_row_that_is_locked_holds_up_no_other(worker, eventually):
    both = f"{HOURLY}; schedule(Clerk.ref(1).note, name='other', every='1h')()"
    assert worker(both, "--burst").wait() == 0
    make_due()
    locked = Schedule.objects.filter(pk=Schedule.objects.get(name="hourly").pk)
    with transaction.atomic():
        locked.select_for_update().get()
        burst = worker(both, "--burst")
        eventually(Message.objects.exists, 30)
        assert not Delivery.objects.exists()
    assert (burst.wait(), Delivery.objects.count()) == (0, 1)


def test_a_full_mailbox_holds_up_no_other_schedule_and_is_tried_again(worker, eventually):
    blocker = Narrow.ref(1).tick.enqueue()
    full = "schedule(Narrow.ref(1).tick, name='a', every=0.1)()"
    other = "schedule(Clerk.ref(1).note, name='b', every=0.1)()"
    child = worker(f"{full}; {other}", "--type", "tasks.Clerk")
    child.wait_for_output("The schedule 'a' could not be enqueued")
    eventually(lambda: len(Clerk.ref(1).snapshot().notes) >= 2, 30)
    assert blocker.cancel()
    eventually(Message.objects.filter(operation="tick", status="pending").exists, 30)
    child.terminate()
    assert child.wait() == 0
    assert worker(f"{full}; {other}", "--burst", "--type", "tasks.Clerk").wait() == 0
