"""Child processes that run with `tests.settings`."""

import os
import re
import subprocess
import sys
import textwrap
from contextlib import suppress

import psutil

from tests.harness import environment
from tests.harness.concurrency import eventually
from tests.harness.janitor import is_alive
from tests.harness.workspace import PROJECT_ROOT, Workspace

# Collecting garbage among Django's modules, at the start and the exit, is a third of a short life.
QUICK_SET_UP = "import gc; gc.disable(); import django; django.setup(); gc.freeze(); gc.enable()"
PLAIN_SET_UP = "import django; django.setup()"
MANAGE = "import runpy; runpy.run_module('django', run_name='__main__', alter_sys=True)"
MANAGE_PY = """
import sys
sys.path.insert(0, {root!r})
{set_up}
from django.core.management import execute_from_command_line
execute_from_command_line()
"""
RUN_FILE = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
# Django reports a `CommandError` in this way only for a command line.
UNSUPERVISED_WORKER = """
import sys
from django.core.management import CommandError, call_command
try:
    call_command("actors_worker", *sys.argv[1:])
except CommandError as error:
    sys.exit(f"CommandError: {error}")
"""


class Child:
    def __init__(self, process, log, workspace):
        self.process = process
        self.pid = process.pid
        self.log = log
        self._workspace = workspace

    @property
    def output(self):
        """All that it has written so far, to either stream."""
        return self.log.read_text(errors="replace")

    @property
    def running(self):
        return self.process.poll() is None

    @property
    def worker_ids(self):
        """The process id of each worker process that has started so far, in order."""
        started = re.findall(r"^Worker .*:(\d+):\w+ started\.$", self.output, re.MULTILINE)
        return list(map(int, started))

    @property
    def worker_failures(self):
        """What a supervisor has logged about each worker process that died or failed."""
        return re.findall(r"The worker \S+ has ended\. (.*)\n", self.output)

    def wait_for_replacement(self, timeout=30):
        """Wait until a worker process has failed and another has started. Give the cause."""

        def is_replaced():
            assert self.running, self.report()
            return self.worker_failures and len(self.worker_ids) > 1

        eventually(is_replaced, timeout)
        return self.worker_failures[0]

    def worker_processes(self):
        """A supervisor's live worker processes, as `psutil.Process`, oldest first."""
        return self._live_processes(recursive=False)

    def descendants(self):
        """Every live process below this one, as `psutil.Process`, oldest first."""
        return self._live_processes(recursive=True)

    def wait_for_worker_process(self, other_than=None, timeout=30):
        """The newest worker process whose start the supervisor has announced."""

        def announced():
            assert self.running, self.report()
            found = [each for each in self.worker_processes() if each.pid in self.worker_ids]
            return [each for each in found if each != other_than]

        return eventually(announced, timeout)[-1]

    def _live_processes(self, *, recursive):
        found = []
        with suppress(psutil.NoSuchProcess):
            found = psutil.Process(self.pid).children(recursive) if self.running else []
        return sorted(filter(is_alive, found), key=psutil.Process.create_time)

    def wait(self, timeout=30):
        """Its exit code, which is minus the signal's number if a signal ended it."""
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"No exit within {timeout} s.\n{self.report()}") from None

    def wait_for_output(self, text, timeout=30):
        eventually(lambda: text in self.output or not self.running, timeout)
        if text not in self.output:
            raise AssertionError(f"Exited without writing {text!r}.\n{self.report()}")

    def send_signal(self, number):
        self.process.send_signal(number)

    def terminate(self):
        self.process.terminate()

    def kill(self):
        """SIGKILL it and its descendants, and return once they are gone."""
        self._workspace.kill(self.process)

    def report(self):
        state = "running" if self.running else f"exit {self.process.returncode}"
        return f"--- child {self.pid} ({state}): {self.process.args[1:]}\n{self.output}"


class Spawner:
    """Starts children on the database at `url` (by default this process's), and ends them.

    All ways to start one take `env`, and the overrides of `environment.for_child`. With a
    `forker`, a child is forked unless it needs a new interpreter or is given an `env`.
    """

    def __init__(self, url=None, *, quick=False, forker=None):
        self.quick = quick
        self.url = url or os.environ[environment.DATABASE_URL]
        self.children = []
        self._forker = forker
        self._workspace = Workspace("children", inside=forker and forker.workspace)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __call__(self, *arguments, **options):
        """Start a management command. For `actors_worker`, the child is the supervisor."""
        if self.quick:
            return self.python(MANAGE, *arguments, **options)
        return self._start(["-m", "django", *map(str, arguments)], **options)

    def worker_with_set_up(self, code, *arguments, **options):
        """Start a supervised worker from a manage.py that has each process first run `code`."""
        script = self._workspace.path / f"manage_{os.urandom(8).hex()}.py"
        set_up = f"{QUICK_SET_UP}\n{textwrap.dedent(code)}"
        script.write_text(MANAGE_PY.format(root=str(PROJECT_ROOT), set_up=set_up))
        return self.python(RUN_FILE, script, "actors_worker", *arguments, **options)

    def unsupervised_worker(self, *arguments, **options):
        """Start a worker that is a single process, with thread executors and no system checks.

        It starts about a second sooner than `actors_worker`, so it suits a test whose subject is
        not processes. After a failure, it exits with status 1.
        """
        return self.python(UNSUPERVISED_WORKER, *arguments, **options)

    def python(self, code, *arguments, **options):
        """Start a snippet, with Django set up and `arguments` in `sys.argv[1:]`."""
        source = f"{QUICK_SET_UP if self.quick else PLAIN_SET_UP}\n{textwrap.dedent(code)}"
        return self._start(["-c", source, *map(str, arguments)], **options)

    def close(self):
        self._workspace.close()

    def _start(self, arguments, *, env=None, **overrides):
        variables = {
            **os.environ,
            **environment.for_child(self.url, **overrides),
            "PYTHONUNBUFFERED": "1",
            **(env or {}),
        }
        log = self._workspace.path / f"{os.urandom(8).hex()}.log"
        flag, source, *rest = arguments
        if flag == "-c" and not env and self._forker and self._forker.can_honour(variables):
            process = self._workspace.adopt(self._forker.fork(source, rest, log, variables))
        else:
            process = self._workspace.launch(
                [sys.executable, *arguments], log, env=variables, cwd=PROJECT_ROOT
            )
        child = Child(process, log, self._workspace)
        self.children.append(child)
        return child
