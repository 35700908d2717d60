"""Work out how `actors_worker` starts a child process, and finish loading the project in one."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from django.conf import settings
from django.urls import get_resolver
from django.utils import autoreload

from django_actors.db import database
from django_actors.worker.children import Launcher


class NoChildProcesses(Exception):
    """This worker cannot have child processes. The text completes "A worker has none ..."."""


def launcher_for(argv: Sequence[str] | None, aliases: Sequence[str]) -> Launcher:
    """Return how to run the command line `argv` in a new interpreter, or raise `NoChildProcesses`.

    As for Django's own reloader, the child runs the same `manage.py`, which may set things up
    before Django does. But a script of the project's may have built `argv` itself, among other work
    that must not be repeated. The child then runs Django directly, with the same settings module.
    """
    if argv is None:
        # A child would lack the caller's changes to the settings, and a test's mocks.
        raise NoChildProcesses("through call_command")
    if os.name != "posix":
        raise NoChildProcesses("on Windows")
    if any(database(alias).is_in_memory for alias in aliases):
        raise NoChildProcesses("with an in-memory database")
    environment, folder = dict(os.environ), str(Path.cwd())
    if list(argv[1:]) == sys.argv[1:]:
        # Django raises if the program was no file, as with `python -c`.
        with suppress(RuntimeError):
            return Launcher(list(map(str, autoreload.get_child_arguments())), folder, environment)
    if not settings.SETTINGS_MODULE:
        raise NoChildProcesses("in a script that has no settings module")
    environment["DJANGO_SETTINGS_MODULE"] = settings.SETTINGS_MODULE
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return Launcher([sys.executable, "-m", "django", *argv[1:]], folder, environment)


def import_urls() -> None:
    """Import the URLconf, as the system checks do in the supervisor.

    The views import much of a project, which may connect signal receivers that its tasks rely on.
    """
    if getattr(settings, "ROOT_URLCONF", None):
        _ = get_resolver().url_patterns
