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
    databases_named,
    explaining,
    printable,
    require_usable,
)
from django_actors.operating.schema import refusal_of_worker
from django_actors.registry import actor_types, channels, get_channel
from django_actors.routing import served
from django_actors.worker import Duties, WorkerProcess

MAX_THREADS = 256
_EXIT_SECONDS = 2


class Command(ActorsCommand):
    help = "Run enqueued messages and reminders, send deliveries, and prune old rows."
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
        parser.add_argument(
            "--database",
            action="append",
            metavar="ALIAS",
            help="serve this database only; may be repeated",
        )

    def run_from_argv(self, argv: Sequence[str]) -> None:
        self.from_command_line = True
        try:
            super().run_from_argv(list(argv))
        except SystemExit as stop:
            # Python would wait at exit for any thread that a stuck turn has started.
            timer = threading.Timer(_EXIT_SECONDS, os._exit, [1 if stop.code else 0])
            timer.daemon = True
            timer.start()
            raise

    def handle(self, *args: Any, **options: Any) -> None:
        with explaining():
            self.run(**options)

    def run(self, **options: Any) -> None:
        aliases = _usable(databases_named(_each(options["database"] or served())))
        self._check(options)
        if any(database(alias).in_transaction for alias in aliases):
            raise CommandError(
                "A worker's threads cannot see this open transaction. "
                "In a test, use django_actors.testing.drain()."
            )
        named = [get_channel(name) for name in _each(options["channel"] or channels)]
        types = _each(actor_type_named(n).name for n in _each(options["type"] or actor_types))
        duties = Duties(
            threads=options["threads"],
            actor_types=[] if options["only"] == "deliveries" else types,
            channels=[] if options["only"] == "messages" else named,
        )
        worker = WorkerProcess(aliases, duties, burst=options["burst"])
        for alias in aliases:
            database(alias).connection.close()

        def say(text: str) -> None:
            if options["verbosity"]:
                self.stdout.write(printable(text))
                self.stdout.flush()

        lifeline = reloading.take_lifeline()
        if options["reload"] and lifeline is None:
            reloading.Watcher(say).run()
            return

        def on_start() -> None:
            # No earlier, since the worker forks before it has any thread.
            if lifeline is not None:
                reloading.stop_when_cut(lifeline, worker.stop)
            say(f"Worker {worker.name} started.")

        if failure := worker.run(on_start=on_start):
            raise CommandError(f"The worker stopped. {failure}")
        say(f"Worker {worker.name} stopped.")

    def _check(self, options: dict[str, Any]) -> None:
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


def _usable(aliases: list[str]) -> list[str]:
    for alias in aliases:
        authorize_administration("work", SHELL, alias)
    if len(aliases) == 1:
        # Several are looked at by the worker, so that one which is away holds up no other.
        require_usable(database(aliases[0]), refusal_of_worker)
    return aliases


def _each(names: Iterable[str]) -> list[str]:
    """`call_command` passes one name as it is, and not in a list."""
    return list(dict.fromkeys([names] if isinstance(names, str) else names))
