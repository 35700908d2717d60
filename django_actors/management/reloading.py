"""Restart the worker when the project's code changes, for `actors_worker --reload`.

The command's own process becomes the *reloader*. It watches the files, and runs an ordinary worker
as its child. The child inherits the reading end of a pipe, the *stop pipe*, and stops gracefully
when the reloader closes the other end or dies. A signal would not do: Ctrl-C reaches both
processes, and a worker that gets a second signal exits at once and drops its work.

Django's `run_with_reloader` does not fit. It would run the worker on a daemon thread, which can
neither fork safely nor handle signals, and would exit in the middle of the worker's work. It also
survives an error in `django.setup()` only for `runserver`. So only Django's helpers for finding the
files and for repeating the command line are used.
"""

import os
import signal
import site
import subprocess
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from django.apps import apps
from django.utils import autoreload

from django_actors.worker import signals

#: The environment variable that tells the child the file descriptor of its stop pipe.
_STOP_PIPE_VARIABLE = "DJANGO_ACTORS_STOP_PIPE"
#: Seconds between checks of the files.
_CHECK_INTERVAL = 0.5


def take_stop_pipe() -> int | None:
    """Return the stop pipe's file descriptor, or None if no reloader started this process.

    The variable is removed, so that processes which the worker starts do not inherit it.
    """
    descriptor = os.environ.pop(_STOP_PIPE_VARIABLE, None)
    return None if descriptor is None else int(descriptor)


def stop_when_closed(stop_pipe: int, stop: Callable[[], object]) -> None:
    """Start a thread that calls `stop` when the reloader's end of the stop pipe closes."""

    def wait() -> None:
        os.read(stop_pipe, 1)
        stop()

    threading.Thread(target=wait, name="django-actors-stop-pipe", daemon=True).start()


class Reloader:
    """Runs one worker after another as child processes. `say` prints a line for the developer."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.say = say
        self.files = _ProjectFiles()
        self.worker: subprocess.Popen[bytes] | None = None
        self.signalled = False

    def run(self) -> None:
        """Keep a worker running on the current code, until SIGTERM or SIGINT."""
        # Receivers of this signal, Django's own among them, add templates and other files to watch.
        autoreload.autoreload_started.send(sender=self.files)
        with signals.handling_stop_signals(self._on_signal):
            while not self.signalled:
                self._run_one_worker()

    def _run_one_worker(self) -> None:
        """Start a worker, and when a file changes or a signal arrives, stop it and wait for it."""
        mtimes = dict(self.files.snapshot_files())
        autoreload.ensure_echo_on()
        read_end, write_end = os.pipe()
        self.worker = worker = subprocess.Popen(
            autoreload.get_child_arguments(),
            env={**os.environ, _STOP_PIPE_VARIABLE: str(read_end)},
            pass_fds=[read_end],
        )
        os.close(read_end)
        try:
            self._wait_for_change(mtimes, worker)
        finally:
            os.close(write_end)
            worker.wait()

    def _wait_for_change(self, mtimes: dict[Path, float], worker: subprocess.Popen[bytes]) -> None:
        """Return when a file has been changed, added or removed since `mtimes`, or at a signal."""
        while not self.signalled:
            if worker.returncode is None and worker.poll() is not None:
                self.say("The worker has exited. It starts again when a file changes.")
            if changed := mtimes.items() ^ dict(self.files.snapshot_files()).items():
                path, _ = max(changed)
                self.say(f"{path} changed. Restarting once current work has finished.")
                return
            time.sleep(_CHECK_INTERVAL)

    def _on_signal(self, number: int, frame: object) -> None:
        """Stop gracefully at the first signal. At the second, kill the worker and exit at once."""
        if self.signalled:
            if self.worker:
                self.worker.send_signal(signal.SIGKILL)
            os._exit(128 + number)
        self.signalled = True


class _ProjectFiles(autoreload.StatReloader):
    """Lists the files that Django's reloader would watch, and all the project's other Python files.

    Django watches the modules that this process has imported, but the worker may import more.
    """

    def watched_files(self, include_globs: bool = True) -> Iterator[Path]:
        yield from super().watched_files(include_globs)
        packages = {Path(app.path).resolve() for app in apps.get_app_configs()}
        for root in filter(_is_project_folder, autoreload.sys_path_directories()):
            yield from root.glob("*.py")
            packages.update(file.parent for file in root.glob("*/__init__.py"))
        for package in filter(_is_project_folder, packages):
            yield from package.rglob("*.py")


def _is_project_folder(folder: Path) -> bool:
    """Return True unless the folder is in the standard library or among installed packages."""
    libraries = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return not any(folder.is_relative_to(Path(library).resolve()) for library in libraries)
