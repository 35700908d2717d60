"""The supervisor as PID 1, which is how a container runs its command."""

import shutil
import subprocess
import sys

import psutil
import pytest

from tests.supervisor import actors
from tests.supervisor.stored import deliveries

pytestmark = [
    pytest.mark.databases("sqlite"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's process namespaces"),
]

UNSHARE = ["unshare", "--pid", "--fork", "--mount-proc"]
#: A subreaper inherits orphans as PID 1 does. 36 is PR_SET_CHILD_SUBREAPER.
AS_SUBREAPER = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1); os.execv(sys.argv[1], sys.argv[1:])"
)


def start_as_init(project, eventually):
    """Return the started command, and the supervisor: PID 1 if permitted, or else a subreaper."""
    command = [sys.executable, "manage.py", "actors_worker"]
    if shutil.which("unshare") and not subprocess.call([*UNSHARE, "true"]):
        started = project.run(*UNSHARE, *command)
        return started, eventually(psutil.Process(started.pid).children)[0]
    started = project.run(sys.executable, "-c", AS_SUBREAPER, *command)
    return started, psutil.Process(started.pid)


def test_an_init_collects_orphans_and_exits_at_sigterm_though_an_async_task_has_overrun(
    project, new_gate, eventually
):
    orphans, cancelled = new_gate(), new_gate()
    actors.leave_orphans.enqueue(orphans.path)
    started, supervisor = start_as_init(project, eventually)
    eventually(lambda: deliveries() == [("success", 1, 0)], 30)
    assert len(supervisor.children()) == 4
    orphans.open()
    # A zombie would still be listed.
    eventually(lambda: len(supervisor.children()) == 1)

    actors.ignore_cancellation.enqueue(cancelled.path)
    cancelled.wait_for_arrivals()
    supervisor.terminate()
    assert started.wait() == 0
    assert deliveries()[1][:2] == ("dead", 1)
