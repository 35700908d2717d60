"""A quicker `python -c`: a fork of a process that has already imported Django."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

from tests.harness import environment
from tests.harness.workspace import PROJECT_ROOT, Workspace

# The code runs at the top level, so that it ends as a program does: by the interpreter's shutdown.
ZYGOTE = "exec(__import__('importlib').import_module('tests.harness.zygote').serve())"
READ_AT_START_UP = ("PYTHON", "LANG", "LC_", "LD_")


class Forker:
    def __init__(self):
        self.workspace = Workspace("forker")
        self._log = self.workspace.path / "zygote.log"
        self._variables = os.environ | {"PYTHONUNBUFFERED": "1"}
        self._variables.pop("DJANGO_SETTINGS_MODULE", None)
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._channel, theirs = socket.socketpair()
        self._answers = self._channel.makefile("rb")
        backend = f"{environment.database()['ENGINE']}.base"
        with theirs:
            self.workspace.launch(
                [sys.executable, "-c", ZYGOTE, str(theirs.fileno()), backend],
                self._log,
                env=self._variables,
                cwd=PROJECT_ROOT,
                pass_fds=[theirs.fileno()],
            )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.workspace.close()
        self._answers.close()
        self._channel.close()

    def can_honour(self, variables):
        """False if only a new interpreter would act on these variables."""
        names = {name for name in variables | self._variables if name.startswith(READ_AT_START_UP)}
        return all(variables.get(name) == self._variables.get(name) for name in names)

    def fork(self, source, arguments, log, variables):
        log.touch()
        job = {"source": source, "arguments": arguments, "log": str(log), "variables": variables}
        return Fork(self, self._ask("fork", job), [sys.executable, "-c", source, *arguments])

    def exit_code(self, pid):
        return self._ask("poll", pid)

    def _ask(self, verb, details):
        with self._lock, suppress(ConnectionError):
            number = next(self._numbers)
            self._channel.sendall(f"{json.dumps([number, verb, details])}\n".encode())
            # A test that timed out here has left its answer unread.
            for answered, answer in map(json.loads, self._answers):
                if answered == number:
                    return answer
        raise RuntimeError(f"The zygote has ended:\n{self._log.read_text(errors='replace')}")


class Fork:
    """As much of `Popen` as the harness uses. The id stays this child's until `poll` reaps it."""

    def __init__(self, forker, pid, args):
        self._forker = forker
        self.pid = pid
        self.args = args
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._forker.exit_code(self.pid)
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
