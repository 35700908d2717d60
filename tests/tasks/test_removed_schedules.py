"""A schedule that was removed and is back owes no run. One that had no worker still does.

The clock starts at noon. `drain()` stands for a worker that declares the schedule, and a
`RemovalMarker` for a worker that lacks it.
"""

from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_actors import schedule, testing
from django_actors.db import database
from django_actors.models import Schedule
from django_actors.operating.schedules import schedules
from django_actors.registry.schedules import declarations
from django_actors.schedules.removal import RemovalMarker
from tests.tasks.actors import echo, ran

pytestmark = pytest.mark.django_db


def declare(cron="0 3 * * *"):
    declarations.clear()
    schedule(echo, name="nightly", cron=cron, timezone="UTC")(1)


@pytest.fixture
def run_with_it(clock):
    """Move the clock, run a worker that has the schedule, and return the number of runs so far."""

    def run(cron="0 3 * * *", **duration):
        clock.shift(timedelta(**duration))
        declare(cron)
        testing.drain(raise_errors=True)
        return len(ran)

    run()
    return run


@pytest.fixture
def run_without_it(clock):
    """Move the clock, and run one and the same worker, which lacks the schedule."""
    marker = RemovalMarker()

    def run(**duration):
        clock.shift(timedelta(**duration))
        declarations.clear()
        marker.check(database())

    return run


@pytest.mark.parametrize("cron", ["0 3 * * *", "0 3 * * 0-6"], ids=["same", "new timing"])
def test_one_that_is_back_after_13_days_waits_for_its_time(run_with_it, run_without_it, cron):
    run_without_it()
    assert run_with_it(cron, days=13, hours=2) == 0
    assert [run_with_it(cron, hours=12, minutes=59), run_with_it(cron, minutes=1)] == [0, 1]
    assert run_with_it(cron, days=3, hours=5) == 2


@pytest.mark.usefixtures("run_with_it")
def test_operators_do_not_see_one_that_is_back_as_overdue():
    # The status goes by the database's clock, which a test cannot move.
    now = database().now()
    then = now - timedelta(days=13)
    Schedule.objects.update(created_at=then, declared_at=then, next_run_at=then)
    assert schedules(database())[0].next_run_at == then
    Schedule.objects.update(removed_at=then)
    assert schedules(database())[0].next_run_at > now


def test_a_rolling_deploy_removes_it_once_the_old_workers_have_stopped(run_with_it, run_without_it):
    run_without_it()
    run_with_it(seconds=10)
    run_without_it(minutes=1)
    assert run_with_it(days=13) == 0


def test_an_outage_in_the_middle_of_a_rolling_deploy_drops_no_run(run_with_it, run_without_it):
    run_without_it()
    run_with_it(seconds=10)
    run_without_it(seconds=5)
    assert run_with_it(days=13) == 1


def test_no_run_is_dropped_if_an_old_worker_is_first_after_an_outage(run_with_it, run_without_it):
    run_without_it(days=13)
    assert run_with_it(minutes=2) == 1


def test_a_worker_that_has_seen_it_come_back_does_not_remove_it_again(run_with_it, run_without_it):
    run_without_it(minutes=1)
    assert run_with_it(days=1) == 0
    run_without_it(minutes=1)
    assert run_with_it(days=1) == 1


def test_another_projects_worker_removes_nothing(run_with_it, run_without_it, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DJANGO_SETTINGS_MODULE", "other.settings")
        run_without_it(minutes=1)
    assert run_with_it(days=13) == 1


def test_one_that_a_worker_of_release_0_2_has_declared_since_is_owed_its_run(
    run_with_it, run_without_it
):
    run_without_it()
    Schedule.objects.update(declared_at=timezone.now() + timedelta(hours=1))
    assert run_with_it(days=13) == 1


@pytest.mark.parametrize(("alias", "runs"), [("default", 1), ("elsewhere", 0)])
def test_one_that_is_tied_to_another_database_is_removed_from_this_one(run_with_it, alias, runs):
    declarations["nightly"].database = alias
    RemovalMarker().check(database())
    assert run_with_it(days=13) == runs


def test_a_project_without_schedules_pays_one_statement_for_many_steps():
    marker = RemovalMarker()
    with CaptureQueriesContext(connection) as statements:
        for _ in range(3):
            marker.check_if_due(database())
    assert len(statements) == 1
