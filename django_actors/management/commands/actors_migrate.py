import os
import sys
from collections.abc import Iterable
from typing import Any

from django.core.management.base import CommandError, CommandParser
from tqdm import tqdm

from django_actors.db import database
from django_actors.db.tables import INSTANCE
from django_actors.management.command import (
    ActorsCommand,
    actor_type_named,
    printable,
    require_usable,
)
from django_actors.management.reencrypting import reencrypt
from django_actors.operating.migrate import Migrated, behind, migrate, try_migrating, unloadable
from django_actors.registry import ActorType, actor_types


class Command(ActorsCommand):
    help = "Bring stored state to each actor's current state_version. Safe beside live traffic."
    action = "migrate"
    visits_all = True
    # `run` decides, since state can be checked before the library's own migrations are applied.
    needs_tables = False

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("type", nargs="?", metavar="TYPE", help="only this actor type")
        parser.add_argument(
            "--check",
            action="store_true",
            help="change nothing; exit 1 if any state is behind or fails to load",
        )
        parser.add_argument(
            "--dry-run",
            action="store_true",
            help="run the migrations, load all state, and save nothing",
        )
        parser.add_argument(
            "--reencrypt", action="store_true", help="instead, put every secret under the first key"
        )

    def run(self, **options: Any) -> None:
        name, db = options["type"], database()
        only_reads = options["check"] or options["dry_run"]
        tables = db.connection.introspection.table_names
        if options["reencrypt"] or not (only_reads and INSTANCE in db.retrying(tables)):
            require_usable(db)
        if options["reencrypt"]:
            if name is not None:
                raise CommandError("--reencrypt takes no TYPE: a key serves all that is stored.")
            reencrypt(self, check=options["check"], dry_run=options["dry_run"])
            return
        kinds = list(actor_types.values()) if name is None else [actor_type_named(name)]
        self._visit_state(kinds, options, only_reads=only_reads)

    def _visit_state(
        self, kinds: list[ActorType], options: dict[str, Any], *, only_reads: bool
    ) -> None:
        counts = {kind: count for kind in kinds if (count := behind(database(), kind).count())}
        unloaded = sum(self._name_unloadable(kind) for kind in kinds) if only_reads else 0
        if not counts and not unloaded:
            self.stdout.write("All stored state is up to date.")
            return
        failed = 0
        for kind, count in counts.items():
            if options["check"] and not options["dry_run"]:
                self.stdout.write(
                    f"{kind.name}: {count:,} behind version {kind.cls.state_version}."
                )
            else:
                failed += self._migrate(kind, count, options)
        problems = []
        if failed:
            problems.append(f"{failed:,} could not be migrated, and stay as they were stored.")
        if unloaded:
            problems.append(
                f"{unloaded:,} cannot be loaded by this code, so their turns would fail."
            )
        if problems:
            raise CommandError(" ".join(problems))
        if options["check"]:
            raise CommandError("Some state is behind. Run `manage.py actors_migrate`.")

    def _name_unloadable(self, kind: ActorType) -> int:
        count = 0
        for address, error in unloadable(database(), kind):
            self.stderr.write(printable(f"{address}: {error}"))
            count += 1
        return count

    def _migrate(self, kind: ActorType, count: int, options: dict[str, Any]) -> int:
        done = failed = 0
        run_migrations = try_migrating if options["dry_run"] else migrate
        results: Iterable[Migrated] = run_migrations(database(), kind)
        if options["verbosity"] and self.stderr.isatty():
            results = _with_progress_bar(results, kind.name, count)
        for address, error in results:
            if error is None:
                done += 1
                continue
            failed += 1
            with tqdm.external_write_mode(sys.stderr):
                self.stderr.write(printable(f"{address}: {error}"))
        verb = "would migrate" if options["dry_run"] else "migrated"
        self.stdout.write(f"{kind.name}: {verb} {done:,} to version {kind.cls.state_version}.")
        return failed


def _with_progress_bar(results: Iterable[Migrated], name: str, count: int) -> Iterable[Migrated]:
    try:
        sized = all(os.get_terminal_size(sys.stderr.fileno()))
    except (OSError, ValueError):
        sized = False
    # tqdm draws nothing on a terminal that gives its size as zero, as a container's often does.
    columns, rows = (None, None) if sized else (79, 24)
    return tqdm(results, name, count, leave=False, ncols=columns, nrows=rows)
