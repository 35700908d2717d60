"""Work out how `actors_worker` starts a child process, and finish loading the project in one.

Each child is a new interpreter that runs the command line again. This module finds the program, the
arguments, the folder and the environment variables that give the child the same project.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import chdir, suppress
from pathlib import Path

import psutil
from django.conf import settings
from django.urls import get_resolver
from django.utils import autoreload

from django_actors.db import database
from django_actors.logs import worker_logger as logger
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
    launcher = _same_program(argv[1:]) or _django_itself(argv[1:])
    program, *arguments = launcher.arguments
    return launcher._replace(arguments=[program, *_interpreter_flags(), *arguments])


def _same_program(arguments: Sequence[str]) -> Launcher | None:
    """Return how to run this process's program again, if a shell gave it exactly `arguments`."""
    # A script may have changed `sys.argv`, and would then change the child's a second time.
    if not list(arguments) == sys.argv[1:] == sys.orig_argv[-len(arguments) :]:
        return None
    folder = _starting_folder()
    try:
        with chdir(folder):
            command = list(map(str, autoreload.get_child_arguments()))
    except RuntimeError:
        # The program was no file, as with `python -c`.
        return None
    return Launcher(command, folder, _environment())


def _django_itself(arguments: Sequence[str]) -> Launcher:
    """Return how to run Django's command line, with this process's settings and import path."""
    if not settings.SETTINGS_MODULE:
        raise NoChildProcesses("in a script that has no settings module")
    logger.warning(
        "This script builds the worker's command line itself, so child processes do not run it. "
        "They lack any actor, channel or set-up that only the script has."
    )
    # The variable PYTHONPATH would also reach any other Python that a task starts, and break it.
    code = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
        "from django.core.management import execute_from_command_line; execute_from_command_line()"
    )
    environment = {**_environment(), "DJANGO_SETTINGS_MODULE": settings.SETTINGS_MODULE}
    return Launcher([sys.executable, "-c", code, *arguments], str(Path.cwd()), environment)


def _environment() -> dict[str, str]:
    """Return this process's environment, with any folders that PYTHONPATH has lost put back.

    A wrapper such as `opentelemetry-instrument` gets into a process through that variable, and then
    removes itself from it. The children do the worker's work, and so need the wrapper too.
    """
    environment = dict(os.environ)
    with suppress(psutil.Error, KeyError):
        original = psutil.Process().environ()["PYTHONPATH"]
        kept = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
        # If folders have been added, the project has set the variable on purpose.
        if set(kept) <= set(original.split(os.pathsep)):
            environment["PYTHONPATH"] = original
    return environment


def _starting_folder() -> str:
    """Return the folder that this process was started in, though it may have changed folder since.

    Relative paths on the command line are meant from there. Python keeps no record of the folder,
    except that it makes a script's relative path absolute by putting the folder in front.
    """
    script, typed = getattr(sys.modules["__main__"], "__file__", ""), os.sep + sys.argv[0]
    if not script.endswith(typed):
        return str(Path.cwd())
    return script.removesuffix(typed) or os.sep


def _interpreter_flags() -> list[str]:
    """Return the options of `python` that this process has, and that Django does not pass on."""
    flags = sys.flags
    counts = {
        "-B": flags.dont_write_bytecode,
        "-E": flags.ignore_environment,
        "-O": flags.optimize,
        "-P": flags.safe_path,
        "-s": flags.no_user_site,
        "-u": getattr(sys.__stdout__, "write_through", False),
    }
    return [flag for flag, count in counts.items() for _ in range(count)]


def import_urls() -> None:
    """Import the URLconf, as the system checks do in the supervisor.

    The views import much of a project, which may connect signal receivers that its tasks rely on.
    """
    if getattr(settings, "ROOT_URLCONF", None):
        _ = get_resolver().url_patterns
