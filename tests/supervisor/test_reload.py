"""`actors_worker --reload`, as a real process whose code is edited."""

import os
import shutil
import signal
import time

import pytest

from django_actors import outbox
from django_actors.models import Delivery, Message
from tests.harness.janitor import is_alive
from tests.supervisor import actors
from tests.supervisor.actors import Subject
from tests.supervisor.stored import deliveries, result_of, wait_until_all_is_done

pytestmark = pytest.mark.databases("sqlite")


def test_a_change_lets_work_finish_and_an_error_waits_for_the_next(project, gate):
    sent = Subject.ref("a").wait.enqueue(gate.path)
    supervisor = project.worker("--reload")
    gate.wait_for_arrivals()
    project.write("shop/new.py", "def broken(:")
    project.write("shop/actors.py", "from shop import new")
    supervisor.wait_for_output("changed. Restarting")
    supervisor.wait_for_output("is waiting for: A turn")
    assert len(supervisor.worker_processes()) == 1
    gate.open()

    supervisor.wait_for_output("It starts again when a file changes")
    assert "SyntaxError" in supervisor.output
    assert (sent.outcome().status, sent.outcome().attempts) == ("completed", 1)

    project.write("shop/new.py", "print('the new code runs')")
    result_of(Subject.ref("a").record.enqueue(1))
    assert "the new code runs" in supervisor.output
    assert not Message.objects.filter(crashes__isnull=False).exists()

    processes = supervisor.descendants()
    os.killpg(supervisor.pid, signal.SIGINT)
    assert supervisor.wait() == 0
    assert not any(map(is_alive, processes))


def test_a_change_leaves_no_claim_to_expire_and_repeats_no_send(project, gate, eventually):
    actors.wait_in_child.enqueue(gate.path)
    for _ in range(10):
        outbox.enqueue("supervised.wait", payload=gate.path)
    supervisor = project.worker("--reload")
    eventually(lambda: len(set(gate.arrivals)) == 2, 30)
    project.write("shop/actors.py", "CHANGED = True")
    supervisor.wait_for_output("is waiting for")
    gate.open()

    wait_until_all_is_done(timeout=20)
    assert deliveries() == [("success", 1, 0)] * 11
    assert len(gate.arrivals) == 11
    assert Delivery.objects.values("attempted_by").distinct().count() == 2


def test_files_and_folders_may_vanish_as_they_do_when_git_switches_branches(project):
    supervisor = project.worker("--reload")
    supervisor.wait_for_worker_process()
    manage = (project.folder / "manage.py").read_text()
    (project.folder / "manage.py").unlink()
    # Folders come and go during several of the supervisor's looks at the files.
    until = time.monotonic() + 2
    while time.monotonic() < until:
        for number in range(20):
            project.write(f"shop/branch/{number}/deep/module.py", "")
        shutil.rmtree(project.folder / "shop/branch")
    supervisor.wait_for_output("It starts again when a file changes")

    project.write("manage.py", manage)
    result_of(Subject.ref("a").record.enqueue(1))
    assert "Traceback" not in supervisor.output
