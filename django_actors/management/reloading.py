"""`actors_worker --reload`: one process watches the code, and an ordinary worker is its child.

Django's `run_with_reloader` does not fit. It runs its function on a daemon thread, which can
neither fork nor hear a signal, and drops it in mid-work. It also survives an error in
`django.setup()` only for `runserver`. So only its way of finding files is used.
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

#: Names the pipe whose closing tells a worker to stop. A signal would not do: Ctrl-C reaches both
#: processes, and a worker takes a second signal as the order to drop its work.
LIFELINE = "DJANGO_ACTORS_LIFELINE"
LOOK_EVERY = 0.5


def take_lifeline() -> int | None:
    """The pipe from the watcher, if one started this process."""
    descriptor = os.environ.pop(LIFELINE, None)
    return None if descriptor is None else int(descriptor)


def stop_when_cut(lifeline: int, stop: Callable[[], object]) -> None:
    def wait() -> None:
        os.read(lifeline, 1)
        stop()

    threading.Thread(target=wait, name="django-actors-lifeline", daemon=True).start()


class Watcher:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.say = say
        self.files = _ProjectFiles()
        self.worker: subprocess.Popen[bytes] | None = None
        self.signalled = False

    def run(self) -> None:
        """Keep a worker on the present code, until told to stop."""
        autoreload.autoreload_started.send(sender=self.files)
        with signals.handling(self._on_signal):
            while not self.signalled:
                self._run_one_worker()

    def _run_one_worker(self) -> None:
        seen = dict(self.files.snapshot_files())
        autoreload.ensure_echo_on()
        theirs, ours = os.pipe()
        self.worker = worker = subprocess.Popen(
            autoreload.get_child_arguments(),
            env={**os.environ, LIFELINE: str(theirs)},
            pass_fds=[theirs],
        )
        os.close(theirs)
        try:
            self._wait_for_change(seen, worker)
        finally:
            os.close(ours)
            worker.wait()

    def _wait_for_change(self, seen: dict[Path, float], worker: subprocess.Popen[bytes]) -> None:
        while not self.signalled:
            if worker.returncode is None and worker.poll() is not None:
                self.say("The worker has exited. It starts again when a file changes.")
            if changed := seen.items() ^ dict(self.files.snapshot_files()).items():
                self.say(f"{max(changed)[0]} changed. Restarting once current work has finished.")
                return
            time.sleep(LOOK_EVERY)

    def _on_signal(self, number: int, frame: object) -> None:
        if self.signalled:
            if self.worker:
                self.worker.send_signal(signal.SIGKILL)
            os._exit(128 + number)
        self.signalled = True


class _ProjectFiles(autoreload.StatReloader):
    """Also the project's code that this process has not imported, since the worker may have."""

    def watched_files(self, include_globs: bool = True) -> Iterator[Path]:
        yield from super().watched_files(include_globs)
        packages = {Path(app.path).resolve() for app in apps.get_app_configs()}
        for root in filter(_is_the_projects, autoreload.sys_path_directories()):
            yield from root.glob("*.py")
            packages.update(file.parent for file in root.glob("*/__init__.py"))
        for package in filter(_is_the_projects, packages):
            yield from package.rglob("*.py")


def _is_the_projects(folder: Path) -> bool:
    libraries = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return not any(folder.is_relative_to(Path(library).resolve()) for library in libraries)
