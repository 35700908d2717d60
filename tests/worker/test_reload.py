"""`actors_worker --reload`, as a real process whose code is edited."""

import os
import signal

import psutil
import pytest
from django.core.management import CommandError, call_command

from django_actors import outbox
from django_actors.models import Delivery, Message
from tests.worker.actors import Probe

pytestmark = pytest.mark.databases("sqlite")


@pytest.fixture
def code(tmp_path):
    """The `actors.py` of an app that only the worker has."""
    app = tmp_path / "project" / "edited"
    app.mkdir(parents=True)
    (app / "__init__.py").touch()
    (app / "actors.py").touch()
    return app / "actors.py"


@pytest.fixture
def reloader(spawn, with_probes, code):
    # It runs its own command line again, so it needs a real one.
    spawn.quick = False
    child = spawn(
        "actors_worker",
        "--reload",
        settings={"INSTALLED_APPS": [*with_probes["INSTALLED_APPS"], "edited"]},
        env={"PYTHONPATH": str(code.parent.parent)},
    )
    child.wait_for_output("started")
    return child


@pytest.fixture
def busy(reloader, tmp_path, eventually):
    """A turn that goes on until `released` exists, and the processes that the reloader has."""
    sent = Probe.ref("p").linger.enqueue(str(tmp_path))
    eventually((tmp_path / "entered").exists)
    return sent, psutil.Process(reloader.pid).children(recursive=True)


def have_ended(processes):
    try:
        return all(not each.is_running() or each.status() == "zombie" for each in processes)
    except psutil.NoSuchProcess:
        return False


def test_a_change_lets_work_finish_and_an_error_waits_for_the_next(
    reloader, busy, code, tmp_path, eventually
):
    sent, _ = busy
    new = code.with_name("new.py")
    new.write_text("def broken(:\n")
    code.write_text("from edited import new\n")
    reloader.wait_for_output("changed. Restarting")
    (tmp_path / "released").touch()

    reloader.wait_for_output("It starts again when a file changes")
    assert "SyntaxError" in reloader.output
    assert (sent.outcome().status, sent.outcome().attempts) == ("completed", 1)

    new.write_text("print('the new code runs')\n")
    later = Probe.ref("p").record.enqueue(1)
    eventually(lambda: later.outcome().status == "completed", 30)
    assert "the new code runs" in reloader.output
    assert not Message.objects.filter(crashes__isnull=False).exists()


def test_a_change_leaves_no_claim_to_expire(reloader, code, tmp_path, eventually):
    for _ in range(10):
        outbox.enqueue("worker.held", payload=str(tmp_path))
    eventually((tmp_path / "entered").exists)
    code.write_text("CHANGED = True\n")
    reloader.wait_for_output("changed. Restarting")
    (tmp_path / "released").touch()

    eventually(lambda: reloader.output.count("started") == 2, 30)
    eventually(lambda: Delivery.objects.filter(status="success", attempts=1).count() == 10)
    assert (tmp_path / "entered").read_text() == "x" * 10


@pytest.mark.parametrize(
    ("send", "number", "exit_code"),
    [(os.killpg, signal.SIGINT, 0), (os.kill, signal.SIGTERM, 0), (os.kill, signal.SIGKILL, -9)],
    ids=["ctrl-c", "sigterm", "sigkill"],
)
def test_a_signal_ends_every_process_once_the_turn_has_finished(
    reloader, busy, tmp_path, eventually, send, number, exit_code
):
    sent, processes = busy
    send(reloader.pid, number)
    # The worker has this long to exit early, which it must not.
    with pytest.raises(psutil.TimeoutExpired):
        processes[0].wait(0.8)
    (tmp_path / "released").touch()

    assert reloader.wait() == exit_code
    eventually(lambda: have_ended(processes))
    assert (sent.outcome().status, sent.outcome().attempts) == ("completed", 1)
    assert "Traceback" not in reloader.output


def test_a_second_signal_does_not_wait_for_the_turn(reloader, busy, eventually):
    sent, processes = busy
    reloader.send_signal(signal.SIGINT)
    reloader.terminate()
    assert reloader.wait() > 128
    eventually(lambda: have_ended(processes))
    assert sent.outcome().status == "pending"


@pytest.mark.parametrize(("more", "words"), [(["--burst"], "--burst"), ([], "call_command")])
def test_reload_is_refused_where_it_makes_no_sense(transactional_db, more, words):
    with pytest.raises(CommandError, match=f"--reload .*{words}"):
        call_command("actors_worker", "--reload", *more)
