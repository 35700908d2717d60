"""Whether the tables are what this code expects."""

import threading
from functools import cache

from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from django_actors.db import Database

_APP = "django_actors"
#: Django reloads every app's migrations package to read it.
_loading = threading.Lock()


@cache
def _needed(package: str | None) -> list[tuple[str, str]]:
    graph = MigrationLoader(None).graph
    return [key for leaf in graph.leaf_nodes(_APP) for key in graph.forwards_plan(leaf)]


def unapplied_migrations(db: Database) -> list[str]:
    with _loading:
        needed = _needed(MigrationLoader.migrations_module(_APP)[0])
    applied = MigrationRecorder(db.connection).applied_migrations()
    return [name for app, name in needed if (app, name) not in applied]


def refusal(db: Database) -> str | None:
    """In words, why nothing may be run on this database."""
    if unapplied_migrations(db):
        option = "" if db.alias == "default" else f" --database {db.alias}"
        return (
            f"django_actors has migrations that are not applied to the database {db.alias!r}. "
            f"Run `manage.py migrate{option}` first."
        )
    return None
