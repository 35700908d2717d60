"""Check that a database can be used: its server has safe settings, and its tables are migrated.

The management commands and the worker ask before they start. The system checks and `actors_doctor`
report the same findings.
"""

import threading
from functools import cache

from django.apps import apps
from django.core import checks
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from django_actors.db import Database
from django_actors.db.inspection import inspector
from django_actors.logs import worker_logger

_APP = "django_actors"
#: Django reloads every app's migrations package to read it, so threads must take turns at that.
_migration_loader_lock = threading.Lock()


@cache
def _required_migrations(package: str | None) -> list[tuple[str, str]]:
    """Return `(app, name)` for each migration that the library needs.

    `package` is only the cache's key, since `MIGRATION_MODULES` can change in a test.
    """
    graph = MigrationLoader(None).graph
    return [key for leaf in graph.leaf_nodes(_APP) for key in graph.forwards_plan(leaf)]


def table_names() -> list[str]:
    """Return the names of the library's tables."""
    return [model._meta.db_table for model in apps.get_app_config(_APP).get_models()]


def unapplied_migrations(db: Database) -> list[str]:
    """Return the names of the library's migrations that the database has yet to apply."""
    with _migration_loader_lock:
        required = _required_migrations(MigrationLoader.migrations_module(_APP)[0])
    applied = MigrationRecorder(db.connection).applied_migrations()
    return [name for app, name in required if (app, name) not in applied]


def engine_messages(db: Database) -> list[checks.CheckMessage]:
    """Return a check message for each server setting that would silently break a guarantee.

    An example is a setting with which a commit can be lost. The tables need not exist yet.
    """
    return [
        checks.CheckMessage(
            checks.ERROR if id_.startswith("E") else checks.WARNING,
            f"The database {db.alias!r} {problem}.",
            fix,
            id=f"django_actors.{id_}",
        )
        for id_, problem, fix in inspector(db).engine_problems(table_names())
    ]


def refusal_of_worker(db: Database) -> str | None:
    """Return why a worker may not start on this database, or None. Log any warnings.

    Only a worker is refused for the server's settings. The other commands must still run there, so
    that an operator can inspect and pause work.
    """
    errors = []
    for message in engine_messages(db):
        text = f"{message.msg} {message.hint} ({message.id})"
        if message.is_silenced():
            continue
        if message.is_serious():
            errors.append(text)
        else:
            worker_logger.warning("%s", text)
    return " ".join(errors) or refusal_of_command(db)


def refusal_of_command(db: Database) -> str | None:
    """Return why no command that needs the tables may run on this database, or None."""
    if unapplied_migrations(db):
        option = "" if db.alias == "default" else f" --database {db.alias}"
        return (
            f"django_actors has migrations that are not applied to the database {db.alias!r}. "
            f"Run `manage.py migrate{option}` first."
        )
    return None
