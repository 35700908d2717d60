"""Scheduled work waits for a host's clock that is slightly behind the database's."""

from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from django_actors import outbox
from django_actors.models import Delivery, Message, Schedule
from tests.clocks.actors import Timer
from tests.clocks.conftest import rings

SECOND = timedelta(seconds=1)
#: How far the host is behind, and whether work that came due just now runs there.
lags = pytest.mark.parametrize(("lag", "runs"), [(0, True), (50, False), (70, True)])


def test_an_operation_finds_that_the_deadline_of_its_reminder_has_passed(host, eventually):
    host.set(-2)
    host.supervised_worker()
    Timer.ref("started").ring.enqueue()
    eventually(lambda: rings("started"))
    deadline = timezone.now()
    Timer.ref("a").start(at=deadline)
    eventually(lambda: rings("a"))
    assert Timer.ref("a").snapshot().rang_at >= deadline


def test_so_does_a_delayed_message_that_its_sender_waits_for(host):
    host.set(-1)
    host.run("""
        from datetime import timedelta
        from django.utils import timezone

        deadline = timezone.now() + timedelta(seconds=2)
        Timer.ref("a").ring.using(run_after=deadline).enqueue().wait(30)
        assert Timer.ref("a").snapshot().rang_at >= deadline
    """)


@lags
def test_work_waits_only_for_a_host_that_is_under_a_minute_behind(host, lag, runs):
    Timer.ref("a").start(at=timezone.now())
    with time_machine.travel(timezone.now() - 600 * SECOND):
        for options in {}, {"fairness_key": "f"}, {"order_key": "o"}:
            outbox.enqueue("clocks.plain", payload="delayed", run_after=600, **options)
        outbox.enqueue("clocks.plain", payload="overdue", run_after=500)
        outbox.enqueue("clocks.plain", payload="expiring", run_after=600, expires_at=645)
    outbox.enqueue("clocks.plain", payload="undelayed")
    host.set(-lag)
    host.burst()
    assert rings("a") == runs
    unsent = Delivery.objects.exclude(status="success").values_list("payload", "status")
    assert list(unsent) == ([] if runs else [("delayed", "pending")] * 3)


def test_a_worker_does_not_poll_faster_while_it_waits_for_its_clock(host):
    Timer.ref("a").start(at=timezone.now())
    outbox.enqueue("clocks.plain", run_after=0.001)
    host.set(-50)
    output = host.run("""
        import os, signal, threading, time
        from django_actors.db.database import Database

        statements, rows = [], Database.rows

        def counted(db, sql, *args, **more):
            # The probe for new rows keeps its own pace, and is no poll.
            if "MAX(id)" not in sql:
                statements.append(1)
            return rows(db, sql, *args, **more)

        Database.rows = counted

        def count():
            while not statements:
                time.sleep(0.1)
            time.sleep(2)
            before = len(statements)
            time.sleep(2)
            print("statements:", len(statements) - before)
            os.kill(os.getpid(), signal.SIGTERM)

        threading.Thread(target=count, daemon=True).start()
        call_command("actors_worker")
    """)
    assert int(output.split("statements:")[1].split()[0]) < 30
    assert (rings("a"), Delivery.objects.get().status) == (0, "pending")


def test_a_series_skips_no_occurrence_that_the_host_has_yet_to_reach(host):
    first = timezone.now() - 55 * SECOND
    Timer.ref("a").start(at=first, every=40)
    host.set(-50)
    host.burst()
    assert Message.objects.get(status="scheduled").due_at == first + 40 * SECOND


def test_a_schedule_waits_for_the_hosts_clock(host, eventually):
    env = {"CLOCKS_SCHEDULE": "1"}
    host.burst(env=env)
    due_at = timezone.now()
    Schedule.objects.update(next_run_at=due_at)
    host.set(-6)
    host.worker(env=env)
    eventually(lambda: rings("scheduled"))
    assert Timer.ref("scheduled").snapshot().rang_at >= due_at
