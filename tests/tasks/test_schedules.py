"""Declaring schedules, and what `drain()` makes of them."""

import importlib
import sys
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from django.core import checks
from django.db import connection
from django.db.models.signals import post_delete, post_save
from django.test.utils import CaptureQueriesContext
from django.utils import translation

from django_actors import SYSTEM, schedule, testing
from django_actors.db import database
from django_actors.exceptions import InvalidPayload, MailboxFull
from django_actors.models import Delivery, Message, Schedule
from django_actors.operating.schedules import schedules
from django_actors.registry import actor_types
from django_actors.registry.schedules import declarations
from django_actors.tasks import using
from tests.tasks.actors import Clerk, Narrow, add, echo, language, ran
from tests.tasks.framework import IMMEDIATE, InvalidTask

pytestmark = pytest.mark.django_db

clerk = Clerk.ref("all")
deploy = declarations.clear


@pytest.fixture
def wait(clock):
    def move(**duration):
        clock.shift(timedelta(**duration))
        testing.drain(raise_errors=True)
        return len(ran)

    return move


def complaints():
    ids = "django_actors.E008", "django_actors.E009"
    return [problem.msg for problem in checks.run_checks() if problem.id in ids]


def test_a_cron_schedule_runs_at_its_times_in_its_zone(wait):
    schedule(echo, name="nightly", cron="0 3 * * *", timezone="Europe/Berlin")(value="eu")
    assert [wait(), wait(hours=13, minutes=59), wait(minutes=1), wait(hours=23)] == [0, 0, 1, 1]
    assert (wait(hours=1), ran) == (2, ["eu", "eu"])


def test_missed_occurrences_collapse_into_one_and_an_interval_does_not_drift(wait):
    schedule(echo, name="hourly", every="1h")(1)
    assert [wait(), wait(hours=5, minutes=40), wait(minutes=19), wait(minutes=1)] == [0, 1, 1, 2]


def test_a_new_timing_owes_nothing_for_the_past(wait):
    schedule(echo, name="nightly", cron="0 3 * * *")(1)
    assert [wait(), wait(hours=15), wait(hours=9)] == [0, 1, 1]
    deploy()
    schedule(echo, name="nightly", cron="0 4 * * *")(1)
    assert [wait(), wait(), wait(hours=15), wait(hours=1)] == [1, 1, 1, 2]


def test_a_deploy_that_changes_the_timing_drops_no_occurrence(wait):
    schedule(echo, name="nightly", cron="0 3 * * *")("old")
    wait()
    deploy()
    schedule(echo, name="nightly", cron="0 1 * * *")("new")
    assert (wait(hours=15, minutes=1), wait(), ran) == (1, 1, ["new"])


def test_one_that_is_no_longer_declared_stops_and_is_forgotten_after_a_month(wait):
    schedule(echo, name="old", every="1h")(1)
    wait()
    deploy()
    schedule(add, name="new", every="1h")(1)
    assert (wait(days=30), Schedule.objects.count()) == (0, 2)
    wait(seconds=1)
    assert [row.name for row in Schedule.objects.all()] == ["new"]


def test_a_schedules_row_is_written_and_deleted_without_model_signals(wait):
    signalled = []

    def receive(sender, **kwargs):
        signalled.append(sender)

    for signal in post_save, post_delete:
        signal.connect(receive, sender=Schedule)
    try:
        schedule(echo, name="old", every="1h")(1)
        assert (wait(), wait(hours=1)) == (0, 1)
        deploy()
        schedule(add, name="new", every="1h")(1)
        wait(days=31)
    finally:
        for signal in post_save, post_delete:
            signal.disconnect(receive, sender=Schedule)
    assert ([row.name for row in Schedule.objects.all()], signalled) == (["new"], [])


def test_no_hook_is_asked_and_the_options_hold(wait, actors_settings):
    actors_settings(AUTHORIZE_MESSAGE=None)
    note = clerk.note.using(priority=9, max_attempts=2, reply_to=clerk.message_ended)
    schedule(note, name="note", every="1h")("hello")
    task = using(
        add.using(priority=3, queue_name="reports"), reply_to=partial(clerk.order_ended, order=7)
    )
    schedule(task, name="add", every="1h")(1, 2)
    wait()
    wait(hours=1)
    assert sorted(clerk.snapshot().notes) == ["heard hello", "hello", "order 7: 3"]
    assert Message.objects.filter(operation="note", priority=9, max_attempts=2).exists()
    assert Delivery.objects.filter(channel="task:reports", priority=3).exists()


def test_an_occurrence_carries_nothing_of_whoever_enqueues_it(wait, actors_settings):
    actors_settings(CARRY=["django_actors.carriers.language"])
    with translation.override("de"):
        schedule(language, name="language", every="1h")()
        wait()
        wait(hours=1)
    assert Delivery.objects.get().result == "en-us"


def test_one_that_fails_stays_due_and_holds_up_no_other(clock, caplog):
    narrow = Narrow.ref(1)
    schedule(narrow.tick, name="a", every="1h")()
    schedule(echo, name="b", every="1h")(1)
    testing.drain()
    narrow.tick.enqueue()
    clock.shift(3600)
    with pytest.raises(MailboxFull):
        testing.drain(raise_errors=True)
    testing.drain()
    assert (ran, narrow.snapshot().count) == ([1], 1)
    assert "The schedule 'a' could not be enqueued" in caplog.text
    testing.drain()
    assert (ran, narrow.snapshot().count) == ([1], 2)


def test_a_project_with_no_schedules_pays_no_statement():
    with CaptureQueriesContext(connection) as captured:
        testing.drain()
    assert not [query for query in captured if Schedule._meta.db_table in query["sql"]]


def test_it_works_with_naive_times(settings, wait):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    schedule(echo, name="hourly", every="1h")(1)
    assert [wait(), wait(minutes=59), wait(minutes=1), wait(minutes=59)] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("declare", "named"),
    [
        (lambda: schedule(echo, name="s"), "one of cron and every"),
        (lambda: schedule(echo, name="s", every=1, cron="@daily"), "one of cron and every"),
        (lambda: schedule(echo, name="s", every=1, timezone="UTC"), "timezone"),
        (lambda: schedule(echo, name="s", every=0), "every"),
        (lambda: schedule(echo, name="s", cron="61 * * * *"), "cron"),
        (lambda: schedule(echo, name="", every=1), "name"),
        (lambda: schedule(print, name="s", every=1), "runs a task"),
        (lambda: schedule(clerk.sneak, name="s", every=1), "query"),
        (lambda: schedule(clerk.note.using(idempotency_key=1), name="s", every=1), "idempotency"),
        (lambda: schedule(clerk.note.using(run_after=1), name="s", every=1), "run_after"),
        (lambda: schedule(clerk.note.using(timeout=1), name="s", every=1), "timeout"),
        (
            lambda: schedule(clerk.note.using(reply_to=clerk.note), name="s", every=1)(""),
            "reply_to",
        ),
        (lambda: schedule(using(echo, idempotency_key=1), name="s", every=1), "idempotency"),
        (lambda: schedule(echo.using(run_after=datetime.now(UTC)), name="s", every=1), "run_after"),
        (lambda: schedule(clerk.note, name="s", every=1)(7), "text"),
        (lambda: schedule(echo, name="s", every=1)(valeu=1), "value"),
        (lambda: schedule(echo, name="s", every=1)({1}), "set"),
    ],
)
def test_a_bad_declaration_is_refused_where_it_stands(declare, named):
    with pytest.raises(InvalidPayload, match=named):
        declare()
    schedule(echo, name="s", every=1)(1)
    assert complaints() == []


def test_a_schedule_needs_an_actor_or_our_backend(settings):
    with pytest.raises(TypeError, match="Which actor"):
        schedule(Clerk.note, name="s", every=1)
    settings.TASKS = {"default": IMMEDIATE}
    with pytest.raises(InvalidTask, match="ImmediateBackend"):
        schedule(echo, name="s", every=1)


def test_a_name_is_declared_once():
    give_arguments = schedule(echo, name="s", every=1)
    assert "'s' in tests.tasks.test_schedules will never run" in complaints()[0]
    give_arguments(1)
    assert complaints() == []
    with pytest.raises(TypeError, match="has its arguments"):
        give_arguments(2)
    with pytest.raises(TypeError, match="already declared"):
        schedule(add, name="s", every=1)


MODULE = """
from django_actors import Actor, operation, schedule

class Early(Actor):
    actor_type = "tasks.Early"

    @operation
    def take(self, amount: "Late") -> None: ...

schedule(Early.ref(1).take, name="early", every=1)({!r})
Late = int
"""


@pytest.mark.parametrize(("amount", "problems"), [(1, 0), ("one", 1)])
def test_a_hint_may_be_defined_later(tmp_path, monkeypatch, amount, problems):
    (tmp_path / "scheduling_early.py").write_text(MODULE.format(amount))
    monkeypatch.syspath_prepend(tmp_path)
    try:
        module = importlib.import_module("scheduling_early")
        assert len(complaints()) == problems
        del module.Late
        importlib.reload(module)
        assert len(complaints()) == problems
    finally:
        del sys.modules["scheduling_early"], actor_types["tasks.Early"]


def test_operators_see_what_is_declared_here_and_by_live_workers():
    schedule(Clerk.ref("all", authorization_context=SYSTEM).note, name="theirs", every="1h")()
    testing.drain()
    deploy()
    schedule(echo, name="mine", cron="0 3 * * *", timezone="UTC")(1)
    mine, theirs = schedules(database())
    assert (mine.runs, mine.when, mine.live) == (echo.module_path, "0 3 * * * (UTC)", False)
    assert (mine.next_run_at.hour, mine.last_run_at) == (3, None)
    assert (theirs.runs, theirs.live) == ("tasks.Clerk('all').note", True)
    assert theirs.next_run_at == Schedule.objects.get().created_at + timedelta(hours=1)
    Schedule.objects.update(declared_at=datetime.now(UTC) - timedelta(minutes=1))
    assert [each.name for each in schedules(database())] == ["mine"]


def test_all_rows_are_renewed_by_one_statement(wait):
    for hour in range(5):
        schedule(echo, name=f"at {hour}", cron=f"0 {hour} * * *")(value=hour)
    wait()
    before = Schedule.objects.latest("declared_at").declared_at
    with CaptureQueriesContext(connection) as queries:
        assert wait(minutes=1) == 0
    writes = [each["sql"] for each in queries if each["sql"].startswith("UPDATE")]
    assert sum("declared_at" in sql for sql in writes) == 1
    assert Schedule.objects.filter(declared_at__gt=before).count() == 5
