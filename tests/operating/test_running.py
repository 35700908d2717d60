"""What `actors_status` and the doctor say of overrunning sends, unrunnable tasks and stopping."""

import json

import pytest

from django_actors import outbox
from django_actors.db import database
from django_actors.models import Delivery
from django_actors.operating.status import status
from django_actors.tasks import using
from tests.operating import rows
from tests.operating.outbox import NAME, claim, send

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("provider")]

ADD, ECHO = "tests.tasks.actors.add", "tests.tasks.actors.echo"


@pytest.fixture
def report(command):
    return lambda: json.loads(command("actors_status", "--json").output)


def channel(report, name=NAME):
    return next(each for each in report()["channels"] if each["name"] == name)


class TestOverrunning:
    def test_only_the_send_that_passed_its_time_out_overruns(self, report):
        late = rows.overrun(send().delivery_id)
        send(), claim()
        assert (channel(report)["in_flight"], channel(report)["overrunning"]) == (2, 1)
        outbox.ack(late, outbox.Retry("late", after=0))
        assert channel(report)["overrunning"] == 0
        claim()
        assert (channel(report)["in_flight"], channel(report)["overrunning"]) == (2, 0)

    def test_a_send_whose_claim_has_expired_is_backlog_instead(self, report):
        rows.overrun(send().delivery_id)
        Delivery.objects.update(claim_expires_at=rows.ago(minutes=1))
        assert (channel(report)["backlog"], channel(report)["overrunning"]) == (1, 0)

    def test_the_count_is_a_lower_bound_only_if_too_many_are_in_flight(self):
        def counted():
            [found] = [each for each in status(database(), 3).channels if each.name == NAME]
            return str(found.overrunning)

        rows.overrun(send().delivery_id)
        send(), send(), send(), send()
        assert counted() == "1"
        claim()
        assert counted() == "1+"

    def test_each_task_function_has_its_own_count(self, tasks, report, command):
        rows.overrun(tasks.add.enqueue(1).id)
        tasks.echo.enqueue(1)
        Delivery.objects.claim(node_id="node")
        assert {t["function"]: t["overrunning"] for t in report()["tasks"]} == {ADD: 1, ECHO: 0}
        lines = [" ".join(line.split()) for line in command("actors_status").output.splitlines()]
        assert "task:default 0 - 0 0 2 1 0" in lines
        assert f"{ADD} (task:default) 0 1 1 0 0" in lines


class TestCannotRun:
    @pytest.mark.parametrize("wait", [60, -1])
    def test_the_reason_names_each_function_and_its_cause(self, tasks, report, command, wait):
        tasks.add.enqueue(0)
        rows.give_back(tasks.add.enqueue(1).id, f"{ADD} could not be loaded.", wait)
        for _ in range(2):
            rows.give_back(tasks.echo.enqueue(1).id, "no \x1b[2J echo", wait)
        [reason] = report()["waiting"]
        assert (reason["reason"], reason["count"]) == ("cannot_run", 3)
        assert [(each["function"], each["count"], each["cause"]) for each in reason["causes"]] == [
            (ECHO, 2, "no \x1b[2J echo"),
            (ADD, 1, "could not be loaded."),
        ]
        output = command("actors_status").output
        assert f"1 of {ADD}: could not be loaded." in output
        assert "\x1b" not in output

    def test_it_replaces_an_earlier_failure_as_the_reason_and_names_no_recipient(self, report):
        row = send(recipient="ada@example.com")
        outbox.ack(*claim(), outbox.Retry("down", after=60))
        assert [each["reason"] for each in report()["waiting"]] == ["retry_or_snooze"]
        rows.give_back(row.delivery_id, "the child process could not start")
        assert [each["reason"] for each in report()["waiting"]] == ["cannot_run"]
        assert "ada@" not in json.dumps(report())

    def test_a_check_fails_while_such_a_task_waits(self, tasks, command):
        task = tasks.add.enqueue(1)
        assert command("actors_status", "--check").code == 0
        rows.give_back(task.id, "No module named 'sums'")
        assert command("actors_status", "--check", "-v0").error.splitlines() == [
            "1 delivery(ies) wait for a worker that can run them, over --max-unrunnable 0.",
            f"Channel task:default: {ADD}: No module named 'sums'",
        ]
        assert command("actors_status", "--max-unrunnable=1").code == 0
        rows.message(operation="gone")
        assert "here and 1 delivery(ies)" in command("actors_status", "--max-unrunnable=1").error
        outbox.cancel(task.id)
        assert command("actors_status", "--max-unrunnable=1").code == 0

    def test_the_doctor_warns_of_it(self, tasks, doctor):
        task = tasks.add.enqueue(1)
        assert doctor().passed("code")
        rows.give_back(task.id, "No module named 'sums'")
        [finding] = doctor().found("warning", "code")
        assert f"{ADD}: No module named 'sums'" in finding


class TestStopping:
    def test_a_stopping_worker_is_shown_and_does_not_count_as_a_worker(self, report, command):
        rows.worker("old", stopping=True)
        run = command("actors_status", "--min-workers=1")
        assert "old (stopping)" in run.output
        assert "Every live worker is stopping" in run.output
        assert run.error == "0 live worker(s) besides 1 stopping, under --min-workers 1."
        rows.worker("new")
        assert command("actors_status", "--min-workers=1").code == 0
        assert {w["name"]: w["stopping"] for w in report()["workers"]} == {
            "new": False,
            "old": True,
        }

    def test_the_doctor_does_not_rely_on_a_stopping_worker(self, doctor):
        rows.message(), rows.delivery()
        serves = {"actor_types": ["Cart"], "channels": ["echo"]}
        rows.worker("old", stopping=True, **serves)
        assert len(doctor().found("warning", "workers")) == 2
        rows.worker("new", **serves)
        assert doctor().passed("workers")


def test_lines_about_a_task_name_its_function(tasks, command):
    for task in tasks.add, tasks.echo:
        using(task, order_key="k").enqueue(1)
    [head] = Delivery.objects.claim(node_id="node")
    assert f"behind {head.delivery_id} ({ADD}, in flight" in command("actors_status").output
    outbox.ack(head, outbox.Dead("no"))
    assert f"task:default {ADD}" in command("actors_retry", "--dry-run", head.delivery_id).output
