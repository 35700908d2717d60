"""Notice changes to the project's files, for `actors_worker --reload`.

The supervisor asks a `FileWatcher`, and replaces its worker processes when a file has changed.
Django's `run_with_reloader` does not fit. It would exit in the middle of the worker's work, and it
survives an error in `django.setup()` only for `runserver`. So only Django's list of files is used.
"""

import site
import sysconfig
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from django.apps import apps
from django.utils import autoreload

#: Seconds between checks of the files.
_CHECK_INTERVAL = 0.5


class FileWatcher:
    def __init__(self) -> None:
        self._files = _ProjectFiles()
        # Receivers of this signal, Django's own among them, add templates and other files to watch.
        autoreload.autoreload_started.send(sender=self._files)
        self._modified_at: dict[Path, float] | None = None
        self._next_check_at = 0.0

    def changed_file(self) -> Path | None:
        """Return a file that has been changed, added or removed since the last call, if any."""
        if time.monotonic() < self._next_check_at:
            return None
        earlier = self._modified_at
        # A folder can vanish while it is being listed, as when git switches branches. The next
        # check then finds the change.
        with suppress(OSError):
            self._modified_at = dict(self._files.snapshot_files())
        self._next_check_at = time.monotonic() + _CHECK_INTERVAL
        if earlier is None or self._modified_at is None:
            return None
        changes = earlier.items() ^ self._modified_at.items()
        return max(changes)[0] if changes else None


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
