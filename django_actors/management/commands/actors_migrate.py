"""`manage.py actors_migrate`: migrate actors' stored state, or re-encrypt stored secrets.

`operating/migrate.py` and `operating/reencrypt.py` do the work. This module chooses what to run,
prints the results, and decides the exit status. The library's tables are migrated by Django's own
`manage.py migrate`, and not by this command.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from django.core.management.base import CommandError, CommandParser
from tqdm import tqdm

from django_actors import keyring
from django_actors.db import database
from django_actors.management.command import (
    ActorsCommand,
    actor_type_named,
    printable,
    require_usable,
)
from django_actors.models import Instance
from django_actors.operating.migrate import (
    StateResult,
    dry_run_migrations,
    migrate,
    outdated_instances,
    unloadable,
)
from django_actors.operating.reencrypt import (
    SECRET_COLUMNS,
    Findings,
    ModelWithSecrets,
    reencrypt_all,
)
from django_actors.registry import ActorType, actor_types

#: How often `--reencrypt` goes through the tables at most: once to do the work, once for the rows
#: that were being committed meanwhile, and once to confirm that nothing is left.
_MAX_REENCRYPT_RUNS = 3


class Command(ActorsCommand):
    help = "Bring stored state to each actor's current state_version. Safe beside live traffic."
    action = "migrate"
    runs_on_all_databases = True
    # `run` checks the tables itself. `--check` and `--dry-run` must work before a deploy, when the
    # library's newest migrations are not applied yet.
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
        if options["reencrypt"]:
            require_usable(db)
            if name is not None:
                raise CommandError("--reencrypt takes no TYPE: a key serves all that is stored.")
            self._reencrypt(check=options["check"], only_reads=only_reads)
            return
        list_tables = db.connection.introspection.table_names
        if not (only_reads and Instance._meta.db_table in db.retrying(list_tables)):
            require_usable(db)
        types = list(actor_types.values()) if name is None else [actor_type_named(name)]
        self._migrate_types(types, options, only_reads=only_reads)

    def _migrate_types(
        self, types: list[ActorType], options: dict[str, Any], *, only_reads: bool
    ) -> None:
        """Migrate or check the state of some actor types. Raise `CommandError` for any problem."""
        counts = {
            actor_type: count
            for actor_type in types
            if (count := outdated_instances(database(), actor_type).count())
        }
        unloadable_count = (
            sum(self._print_unloadable(actor_type) for actor_type in types) if only_reads else 0
        )
        if not counts and not unloadable_count:
            self.stdout.write("All stored state is up to date.")
            return
        failed = 0
        for actor_type, count in counts.items():
            if options["check"] and not options["dry_run"]:
                self.stdout.write(
                    f"{actor_type.name}: {count:,} behind version {actor_type.cls.state_version}."
                )
            else:
                failed += self._migrate_type(actor_type, count, options)
        problems = []
        if failed:
            problems.append(f"{failed:,} could not be migrated, and stay as they were stored.")
        if unloadable_count:
            problems.append(
                f"{unloadable_count:,} cannot be loaded by this code, so their turns would fail."
            )
        if problems:
            raise CommandError(" ".join(problems))
        if options["check"]:
            raise CommandError("Some state is behind. Run `manage.py actors_migrate`.")

    def _print_unloadable(self, actor_type: ActorType) -> int:
        """Print each actor whose current state fails to load, and return how many there are."""
        count = 0
        for address, error in unloadable(database(), actor_type):
            self.stderr.write(printable(f"{address}: {error}"))
            count += 1
        return count

    def _migrate_type(self, actor_type: ActorType, count: int, options: dict[str, Any]) -> int:
        """Migrate the `count` outdated states of one actor type, and return how many failed."""
        done = failed = 0
        run_migrations = dry_run_migrations if options["dry_run"] else migrate
        results: Iterable[StateResult] = run_migrations(database(), actor_type)
        if options["verbosity"] and self.stderr.isatty():
            results = _with_progress_bar(results, actor_type.name, count)
        for address, error in results:
            if error is None:
                done += 1
                continue
            failed += 1
            with tqdm.external_write_mode(sys.stderr):
                self.stderr.write(printable(f"{address}: {error}"))
        verb = "would migrate" if options["dry_run"] else "migrated"
        self.stdout.write(
            f"{actor_type.name}: {verb} {done:,} to version {actor_type.cls.state_version}."
        )
        return failed

    def _reencrypt(self, *, check: bool, only_reads: bool) -> None:
        """Re-encrypt or count outdated secrets. Raise `CommandError` if an old key must stay."""
        # This raises if no valid key is configured.
        keyring.current()
        reencrypted = Counter[ModelWithSecrets]()
        for _ in range(1 if only_reads else _MAX_REENCRYPT_RUNS):
            found = reencrypt_all(database(), dry_run=only_reads)
            reencrypted += found.reencrypted
            if not found.reencrypted.total():
                break
        if only_reads:
            self.stdout.write(f"To re-encrypt: {_row_counts(found.outdated)}.")
        else:
            self.stdout.write(f"Re-encrypted {_row_counts(reencrypted)}.")
        for line in found.problems:
            self.stderr.write(printable(line))
        if reasons := _reasons_to_keep_old_keys(found, check=check):
            raise CommandError(f"Do not retire a key yet. {' '.join(reasons)}")
        if not found.outdated.total():
            self.stdout.write("Every stored secret is under the first key.")


def _reasons_to_keep_old_keys(found: Findings, *, check: bool) -> list[str]:
    """Return a sentence, with its fix, for each problem that the last run found."""
    reasons = []
    if found.undecryptable.total():
        rows = _row_counts(found.undecryptable)
        reasons.append(f"No key in {keyring.SETTING} opens a secret of {rows}. Put its key back.")
    if found.locked.total():
        reasons.append(f"Other work kept {_row_counts(found.locked)} locked. Run it again.")
    if found.reencrypted.total():
        # Even the last run found new rows to re-encrypt.
        reasons.append("Some process still writes with another key. Deploy, and run it again.")
    if check and found.outdated.total():
        reasons.append("Run `manage.py actors_migrate --reencrypt`.")
    return reasons


def _row_counts(counts: Counter[ModelWithSecrets]) -> str:
    """Return a text such as "1 instance, 20 messages, 0 deliveries"."""
    return ", ".join(
        f"{counts[model]:,} "
        f"{model._meta.verbose_name if counts[model] == 1 else model._meta.verbose_name_plural}"
        for model in SECRET_COLUMNS
    )


def _with_progress_bar(
    results: Iterable[StateResult], name: str, count: int
) -> Iterable[StateResult]:
    try:
        has_size = all(os.get_terminal_size(sys.stderr.fileno()))
    except (OSError, ValueError):
        has_size = False
    # tqdm draws nothing on a terminal that reports its size as zero, as a container's often does.
    columns, rows = (None, None) if has_size else (79, 24)
    return tqdm(results, name, count, leave=False, ncols=columns, nrows=rows)
