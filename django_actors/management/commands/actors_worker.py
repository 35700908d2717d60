"""The `actors_worker` command: check the options, and run a worker until it is told to stop.

From a command line, this process becomes the supervisor of the worker processes. Every child
process runs the same command line, and `run_from_argv` hands it over to its parent. Through
`call_command` there are no child processes. The worker itself is in `django_actors/worker/`.
"""

import argparse
import math
import os
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.db import connections

from django_actors.authorization import SHELL, authorize_administration
from django_actors.db import database
from django_actors.db.connection_pools import stop_pooling
from django_actors.exceptions import InvalidPayload
from django_actors.logs import worker_logger as logger
from django_actors.management import launching
from django_actors.management.command import (
    ActorsCommand,
    as_command_errors,
    databases_named,
    duration,
    printable,
    require_usable,
)
from django_actors.management.reloading import FileWatcher
from django_actors.management.work_selection import WorkSelection
from django_actors.operating.schema import refusal_of_worker
from django_actors.routing import served_aliases
from django_actors.sizes import memory_size
from django_actors.worker import child_main
from django_actors.worker.children import Launcher
from django_actors.worker.cores import usable_cores
from django_actors.worker.supervisor import Supervisor, SupervisorOptions

#: The highest value that `--threads` and `--processes` accept.
MAX_COUNT = 256
#: The options that need a supervisor.
_SUPERVISOR_OPTIONS = "processes", "grace", "max_memory", "reload"
#: Seconds that the interpreter gets to exit by itself after the command has failed.
_EXIT_SECONDS = 2


class Command(ActorsCommand):
    help = "Run enqueued messages, reminders and tasks, send deliveries, and prune old rows."
    #: The command line, or None when the command is run through `call_command`.
    argv: Sequence[str] | None = None

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add(
            "--processes",
            type=_process_count,
            metavar="N|auto",
            help="worker processes (default 1); auto is one for each core that may be used",
        )
        add(
            "--threads",
            type=int,
            default=4,
            metavar="N",
            help="actors to run at once in each process (default 4; always 1 on SQLite)",
        )
        add(
            "--grace",
            type=duration,
            metavar="AGE",
            help="when stopping, hand back what still runs after this long (default: wait)",
        )
        add(
            "--max-memory",
            type=_size,
            metavar="SIZE",
            help="replace a worker process that uses more than this, such as 500MiB",
        )
        add("--burst", action="store_true", help="exit when nothing is due")
        add("--reload", action="store_true", help="restart when code changes; for development")
        add("--only", type=str.lower, choices=["messages", "deliveries"], help="do only this")
        add_list = partial(add, action="append")
        add_list("--type", metavar="T", help="run actors of this type only; may be repeated")
        add_list(
            "--channel",
            metavar="C",
            help="send on this channel only, or on those like 'task:*'; may be repeated",
        )
        add_list(
            "--exclude-channel",
            metavar="C",
            help="leave out this channel, or those like 'task:*'; may be repeated",
        )

    def add_database_argument(self, parser: CommandParser) -> None:
        """Let `--database` be repeated, since one worker can serve several databases."""
        parser.add_argument(
            "--database",
            action="append",
            metavar="ALIAS",
            help="serve this database only; may be repeated",
        )

    def run_from_argv(self, argv: Sequence[str]) -> None:
        """Run the command from a shell, and make sure that the process exits after a failure."""
        self.argv, is_child = argv, child_main.is_child()
        try:
            super().run_from_argv(list(argv))
        except SystemExit as stop:
            # At exit, Python waits for every thread that is not a daemon, and the project may have
            # started one.
            code = stop.code if isinstance(stop.code, int) else 1
            timer = threading.Timer(_EXIT_SECONDS, os._exit, [code])
            timer.daemon = True
            timer.start()
            raise
        if is_child:
            # Whatever the project's script does after the command is for the supervisor alone.
            raise SystemExit(0)

    def execute(self, *args: Any, **options: Any) -> Any:
        """Run the command or, in a child process, serve the parent instead."""
        if self.argv and child_main.is_child():
            with as_command_errors():
                return child_main.serve_parent(partial(self._load_project, options))
        return super().execute(*args, **options)

    def _load_project(self, options: dict[str, Any]) -> None:
        """In a child, import what the system checks have imported in the supervisor."""
        if options["skip_checks"]:
            return
        if options["reload"]:
            # The code may have changed since the supervisor checked it.
            self.check()
        else:
            launching.import_urls()

    def handle(self, *args: Any, **options: Any) -> None:
        """Call `run` once for all the databases, where the base class calls it once for each."""
        with as_command_errors():
            self.run(**options)

    def run(self, **options: Any) -> None:
        self._verbosity = options["verbosity"]
        aliases = databases_named(options["database"] or served_aliases())
        _check_databases(aliases)
        if not 1 <= options["threads"] <= MAX_COUNT:
            raise CommandError(f"--threads must be from 1 to {MAX_COUNT}.")
        if options["reload"] and options["burst"]:
            raise CommandError("--reload keeps running, and --burst exits. Leave one of them out.")
        selection = WorkSelection(
            aliases=aliases,
            threads=options["threads"],
            burst=options["burst"],
            only=options["only"],
            types=options["type"] or [],
            channels=options["channel"] or [],
            excluded_channels=options["exclude_channel"] or [],
        )
        # This refuses unknown names before any process is started.
        selection.resolve()
        try:
            launcher = launching.launcher_for(self.argv, aliases)
        except launching.NoChildProcesses as obstacle:
            failure = self._work_in_this_process(selection, str(obstacle), options)
        else:
            failure = self._supervise(selection, launcher, options)
        if failure:
            raise CommandError(printable(f"The worker stopped. {failure}"))

    def _work_in_this_process(
        self, selection: WorkSelection, obstacle: str, options: dict[str, Any]
    ) -> str | None:
        for name in _SUPERVISOR_OPTIONS:
            if options[name] is not None and options[name] is not False:
                raise CommandError(
                    f"--{name.replace('_', '-')} needs child processes, and a worker has none "
                    f"{obstacle}. Leave it out."
                )
        logger.warning(
            "A worker has no child processes %s. It runs in this process, with thread executors, "
            "so a task that crashes, hangs or computes affects all its other work.",
            obstacle,
        )
        # The main thread makes no query from here on, so its connections would only stand idle.
        for alias in selection.aliases:
            database(alias).connection.close()
        worker = selection.build_worker()
        self._say(f"Worker {worker.name} started.")
        if not (failure := worker.run_without_supervisor().failure):
            self._say(f"Worker {worker.name} stopped.")
        return failure

    def _supervise(
        self, selection: WorkSelection, launcher: Launcher, options: dict[str, Any]
    ) -> str | None:
        supervisor_options = SupervisorOptions(
            aliases=selection.aliases,
            processes=_processes_to_start(options["processes"], selection.aliases),
            burst=options["burst"],
            grace=math.inf if options["grace"] is None else options["grace"].total_seconds(),
            max_memory=options["max_memory"],
            changed_file=FileWatcher().changed_file if options["reload"] else None,
        )
        connections.close_all()
        stop_pooling()
        return Supervisor(selection.build_worker, launcher, supervisor_options, self._say).run()

    def _say(self, text: str) -> None:
        if self._verbosity:
            self.stdout.write(printable(text))
            self.stdout.flush()


def _check_databases(aliases: list[str]) -> None:
    """Raise unless a worker is authorized on each database, and a single one is fit to work on."""
    for alias in aliases:
        authorize_administration("work", SHELL, alias)
    if len(aliases) == 1:
        # With several databases, the worker checks each on a thread of its own instead, so that an
        # unreachable database does not delay the rest.
        require_usable(database(aliases[0]), refusal_of_worker)
    if any(database(alias).in_transaction for alias in aliases):
        raise CommandError(
            "A worker's threads cannot see this open transaction. "
            "In a test, use django_actors.testing.drain()."
        )


def _processes_to_start(given: int | str | None, aliases: Sequence[str]) -> int:
    has_single_writer = any(database(alias).has_single_writer for alias in aliases)
    if not isinstance(given, int):
        return min(usable_cores(), MAX_COUNT) if given and not has_single_writer else 1
    if given > 1 and has_single_writer:
        raise CommandError(
            f"--processes {given} is refused on SQLite, where only one process can write at a "
            "time. Tasks still run side by side, each in a child process."
        )
    return given


def _process_count(text: str) -> int | str:
    """Parse `--processes` for argparse."""
    if (text := text.strip().lower()) == "auto":
        return text
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= MAX_COUNT):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto or a number from 1 to {MAX_COUNT}.")
    return int(text)


def _size(text: str) -> int:
    """Parse a `SIZE` option for argparse."""
    try:
        return memory_size(text, "the size")
    except InvalidPayload as error:
        raise argparse.ArgumentTypeError(str(error)) from None
