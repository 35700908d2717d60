"""`actors_migrate --reencrypt`: how often to sweep, and what to say."""

from collections import Counter

from django.core.management.base import BaseCommand, CommandError

from django_actors import keyring
from django_actors.db import database
from django_actors.management.command import printable
from django_actors.operating.reencrypt import COLUMNS, Table, sweep

#: One to do it, one for what was being committed meanwhile, and one to find nothing.
MOST_SWEEPS = 3


def reencrypt(command: BaseCommand, *, check: bool, dry_run: bool) -> None:
    keyring.current()
    only_looks, renewed = check or dry_run, Counter[Table]()
    for _ in range(1 if only_looks else MOST_SWEEPS):
        found = sweep(database(), dry_run=only_looks)
        renewed += found.renewed
        if not found.renewed.total():
            break
    if only_looks:
        command.stdout.write(f"To re-encrypt: {_in_words(found.outdated)}.")
    else:
        command.stdout.write(f"Re-encrypted {_in_words(renewed)}.")
    for line in found.named:
        command.stderr.write(printable(line))
    problems = [
        (found.unopened, f"No key in {keyring.SETTING} opens a secret of {{}}. Put its key back."),
        (found.locked, "Other work kept {} locked. Run it again."),
        (found.renewed, "Some process still writes with another key. Deploy, and run it again."),
        (found.outdated if check else Counter(), "Run `manage.py actors_migrate --reencrypt`."),
    ]
    if said := [text.format(_in_words(counts)) for counts, text in problems if counts.total()]:
        raise CommandError(f"Do not retire a key yet. {' '.join(said)}")
    if not found.outdated.total():
        command.stdout.write("Every stored secret is under the first key.")


def _in_words(counts: Counter[Table]) -> str:
    return ", ".join(
        f"{counts[model]:,} "
        f"{model._meta.verbose_name if counts[model] == 1 else model._meta.verbose_name_plural}"
        for model in COLUMNS
    )
