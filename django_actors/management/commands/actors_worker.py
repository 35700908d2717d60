"""The `actors_worker` command: check the options, and run a worker until it is told to stop.

The worker itself is in `django_actors/worker/`. With `--reload`, this process only watches the
code, and runs the same command line in a child process (`management/reloading.py`).
"""

import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from django.core.management.base import CommandError, CommandParser

from django_actors.authorization import SHELL, authorize_administration
from django_actors.db import database
from django_actors.management import reloading
from django_actors.management.command import (
    ActorsCommand,
    actor_type_named,
    as_command_errors,
    databases_named,
    printable,
    require_usable,
)
from django_actors.operating.schema import refusal_of_worker
from django_actors.registry import actor_types, channels, get_channel
from django_actors.routing import served_aliases
from django_actors.worker import WorkerOptions, WorkerProcess

#: The highest value that `--threads` accepts.
MAX_THREADS = 256
#: Seconds that the interpreter gets to exit by itself after the command has failed.
_EXIT_SECONDS = 2


class Command(ActorsCommand):
    help = "Run enqueued messages and reminders, send deliveries, and prune old rows."
    #: False when the command is run through `call_command`.
    from_command_line = False

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--threads",
            type=int,
            default=4,
            metavar="N",
            help="actors to run at once on each database (default 4; always 1 on SQLite)",
        )
        parser.add_argument("--burst", action="store_true", help="exit when nothing is due")
        parser.add_argument(
            "--reload", action="store_true", help="restart when code changes; for development"
        )
        parser.add_argument(
            "--only", type=str.lower, choices=["messages", "deliveries"], help="do only this"
        )
        parser.add_argument(
            "--type",
            action="append",
            metavar="T",
            help="run actors of this type only; may be repeated",
        )
        parser.add_argument(
            "--channel",
            action="append",
            metavar="C",
            help="send on this channel only; may be repeated",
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
        self.from_command_line = True
        try:
            super().run_from_argv(list(argv))
        except SystemExit as stop:
            # At exit, Python waits for every thread that is not a daemon, and a stuck turn may have
            # started one.
            timer = threading.Timer(_EXIT_SECONDS, os._exit, [1 if stop.code else 0])
            timer.daemon = True
            timer.start()
            raise

    def handle(self, *args: Any, **options: Any) -> None:
        """Call `run` once for all the databases, where the base class calls it once for each."""
        with as_command_errors():
            self.run(**options)

    def run(self, **options: Any) -> None:
        aliases = databases_named(_distinct(options["database"] or served_aliases()))
        _check_databases(aliases)
        self._check_options(options)
        if any(database(alias).in_transaction for alias in aliases):
            raise CommandError(
                "A worker's threads cannot see this open transaction. "
                "In a test, use django_actors.testing.drain()."
            )
        chosen_channels = [get_channel(name) for name in _distinct(options["channel"] or channels)]
        type_names = _distinct(options["type"] or actor_types)
        chosen_types = _distinct(actor_type_named(name).name for name in type_names)
        worker_options = WorkerOptions(
            threads=options["threads"],
            actor_types=[] if options["only"] == "deliveries" else chosen_types,
            channels=[] if options["only"] == "messages" else chosen_channels,
        )
        worker = WorkerProcess(aliases, worker_options, burst=options["burst"])
        # The main thread makes no query from here on, so its connections would only stand idle.
        for alias in aliases:
            database(alias).connection.close()

        def say(text: str) -> None:
            if options["verbosity"]:
                self.stdout.write(printable(text))
                self.stdout.flush()

        # The reloader's child has `--reload` on its command line too, but also has a stop pipe.
        stop_pipe = reloading.take_stop_pipe()
        if options["reload"] and stop_pipe is None:
            reloading.Reloader(say).run()
            return

        def on_start() -> None:
            # This starts a thread, so it must wait until the worker has forked.
            if stop_pipe is not None:
                reloading.stop_when_closed(stop_pipe, worker.stop)
            say(f"Worker {worker.name} started.")

        if failure := worker.run(on_start=on_start):
            raise CommandError(f"The worker stopped. {failure}")
        say(f"Worker {worker.name} stopped.")

    def _check_options(self, options: dict[str, Any]) -> None:
        if not 1 <= options["threads"] <= MAX_THREADS:
            raise CommandError(f"--threads must be from 1 to {MAX_THREADS}.")
        if options["only"] == "messages" and options["channel"]:
            raise CommandError("--channel has no effect with --only messages.")
        if options["only"] == "deliveries" and options["type"]:
            raise CommandError("--type has no effect with --only deliveries.")
        if options["reload"] and options["burst"]:
            raise CommandError("--reload keeps running, and --burst exits. Leave one of them out.")
        if options["reload"] and not self.from_command_line:
            raise CommandError(
                "--reload runs its command line again, so call_command cannot use it."
            )
        if options["reload"] and os.name != "posix":
            raise CommandError("--reload does not work on Windows. Leave it out, or use WSL.")


def _check_databases(aliases: list[str]) -> None:
    """Raise unless a worker is authorized on each database, and a single one is fit to work on."""
    for alias in aliases:
        authorize_administration("work", SHELL, alias)
    if len(aliases) == 1:
        # With several databases, the worker checks each on a thread of its own instead, so that an
        # unreachable database does not delay the rest.
        require_usable(database(aliases[0]), refusal_of_worker)


def _distinct(names: Iterable[str]) -> list[str]:
    """Return the names in order, without repeats. `call_command` may pass one name as a string."""
    return list(dict.fromkeys([names] if isinstance(names, str) else names))
