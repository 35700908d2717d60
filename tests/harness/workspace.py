"""A temporary folder and the processes started for it, none of which outlives its owner."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.harness import janitor

PROJECT_ROOT = Path(__file__).resolve().parents[2]


class Workspace:
    def __init__(self, label):
        self.path = Path(tempfile.mkdtemp(prefix=f"django-actors-{label}-"))
        self._started = {}
        # In its own session, so that a signal to the owner's process group spares it.
        self._janitor = subprocess.Popen(
            [sys.executable, "-P", janitor.__file__, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def launch(self, command, log, *, quit_signal=0, **popen_options):
        """Start `command` with both of its output streams appended to `log`."""
        popen_options.setdefault("stdin", subprocess.DEVNULL)
        with log.open("ab") as output:
            process = subprocess.Popen(
                command,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **popen_options,
            )
        self._started[process] = (psutil.Process(process.pid), quit_signal)
        self._janitor.stdin.write(f"{process.pid} {quit_signal:d}\n".encode())
        return process

    def kill(self, process):
        """SIGKILL a process that `launch` gave, with its descendants."""
        if process.poll() is None:
            janitor.kill_tree(self._started[process][0])
            process.wait()

    def close(self):
        for process, (handle, quit_signal) in reversed(self._started.items()):
            if process.poll() is None:
                janitor.end(handle, quit_signal)
                process.wait()
        shutil.rmtree(self.path, ignore_errors=True)
        self._janitor.kill()
        self._janitor.wait()
        self._janitor.stdin.close()
