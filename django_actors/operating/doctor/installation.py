"""The doctor's checks of the project's settings, the database server and the library's tables.

Each public function is one check of `manage.py actors_doctor`, and returns or yields the problems
that it finds. A problem is `unsound` if work could be lost, run twice or never run. Any other
problem is a warning. `doctor/__init__.py` lists the checks in the order in which they run.
"""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

from django.apps import apps
from django.core import checks
from django.db import router
from django.db.models import UniqueConstraint
from django.utils import timezone

from django_actors.authorization import allow_all
from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.fields import ExactCharField, exact_collation
from django_actors.db.inspection import Problem, inspector
from django_actors.operating.schema import engine_messages, table_names, unapplied_migrations
from django_actors.timing import clock

#: If the host's and the database's clocks differ by more than this, the doctor warns.
_WARNING_SKEW = timedelta(seconds=2)
#: If they differ by more than this, the installation is unsound.
_UNSOUND_SKEW = timedelta(minutes=1)
#: Each authorization hook's setting, and what the hook lets a caller do.
_HOOK_POWERS = {
    "AUTHORIZE_MESSAGE": "send any message to any actor",
    "AUTHORIZE_QUERY": "read any actor",
    "AUTHORIZE_DESTROY": "destroy any actor",
    "AUTHORIZE_ADMINISTRATION": "administer, whatever their permissions",
}


# The project's settings


def system_checks() -> Iterator[Problem]:
    """Run the library's Django system checks."""
    return _as_problems(checks.run_checks(tags=["django_actors"]))


def _as_problems(messages: Iterable[checks.CheckMessage]) -> Iterator[Problem]:
    """Convert the system check messages that the project has not silenced."""
    for message in messages:
        if not message.is_silenced():
            yield Problem(
                f"{message.msg} ({message.id})",
                message.hint or "Correct what it names.",
                unsound=message.is_serious(),
            )


def hooks() -> Iterator[Problem]:
    """Warn of each authorization hook that allows everyone.

    An unset hook is safe, because it allows only the `SYSTEM` context.
    """
    for name, power in _HOOK_POWERS.items():
        if getattr(settings, name) is allow_all:
            yield Problem(
                f'DJANGO_ACTORS["{name}"] is allow_all, so callers may {power}.',
                "Point it at a function that returns True only for allowed callers.",
            )


def routing() -> Iterator[Problem]:
    """Check that `DATABASE_ROUTERS` send all of the library's models to one database."""
    models = apps.get_app_config("django_actors").get_models()
    aliases = {model.__name__: router.db_for_write(model) for model in models}
    if len(set(aliases.values())) > 1:
        routes = ", ".join(f"{model} to {alias!r}" for model, alias in sorted(aliases.items()))
        yield Problem(
            f"The models are routed to different databases ({routes}), but commit together.",
            "Have DATABASE_ROUTERS give one database for the whole django_actors app.",
            unsound=True,
        )


# The database server


def connection(db: Database) -> Iterable[Problem]:
    """Check that the database answers. `examine` reports the error that is raised if not."""
    db.now()
    return ()


def engine(db: Database) -> Iterable[Problem]:
    """Check the server for settings that would silently break a guarantee."""
    return _as_problems(engine_messages(db))


def transactions(db: Database) -> Iterable[Problem]:
    """Check that transactions on the library's tables behave as the library needs."""
    return inspector(db).transaction_problems(table_names())


def server_limits(db: Database) -> Iterable[Problem]:
    """Check the server's limits and its own maintenance of the tables, such as vacuuming."""
    return inspector(db).server_problems(table_names())


def clock_skew(db: Database) -> Iterator[Problem]:
    """Check that this host's clock agrees with the database's."""
    before, database_time, after = clock.utc(timezone.now()), db.now(), clock.utc(timezone.now())
    # The database read its clock between `before` and `after`, so only a time outside them counts.
    skew, side = max((before - database_time, "ahead of"), (database_time - after, "behind"))
    if skew > _WARNING_SKEW:
        yield Problem(
            f"This host's clock is {skew.total_seconds():,.0f} s {side} the database's, so "
            "a due time that the project works out from timezone.now() is off by that much.",
            "Synchronize both hosts with NTP.",
            unsound=skew > _UNSOUND_SKEW,
        )


# The library's tables


def _models() -> list[Any]:
    return sorted(apps.get_app_config("django_actors").get_models(), key=lambda m: m.__name__)


def migrations(db: Database) -> Iterator[Problem]:
    """Check that the library's migrations are applied, and that its tables exist."""
    if unapplied := unapplied_migrations(db):
        yield Problem(
            f"Migrations are not applied to the database {db.alias!r}: {', '.join(unapplied)}.",
            f"Run: manage.py migrate --database {db.alias}",
            unsound=True,
        )
    elif missing := set(table_names()) - set(db.connection.introspection.table_names()):
        yield Problem(
            f"Every migration counts as applied, but {db.alias!r} lacks the tables "
            f"{', '.join(sorted(missing))}.",
            "Make sure that no router's allow_migrate() refuses django_actors there, and create "
            "them as `manage.py sqlmigrate django_actors 0001` shows.",
            unsound=True,
        )


def indexes(db: Database) -> Iterator[Problem]:
    """Check that each table has the unique constraints and the indexes of its model."""
    schema = inspector(db)
    for model in _models():
        table = model._meta.db_table
        unique, present = schema.unique_keys(table), schema.indexes(table)
        for name, columns in _unique_keys(model):
            if set(columns) not in unique:
                listed = ", ".join(columns)
                first = f"Drop the incomplete index {name}. " if name in present else ""
                yield Problem(
                    f"{table} has no unique index on ({listed}), so a race can store one twice.",
                    f"{first}Remove any duplicates. "
                    f"Run: CREATE UNIQUE INDEX {name} ON {table} ({listed})",
                    unsound=True,
                )
        for index in model._meta.indexes:
            if index.name not in present:
                yield Problem(
                    f"{table} lacks the index {index.name}, so work slows as the table grows.",
                    f"Run: {index.create_sql(model, db.connection.schema_editor())}",
                )


def _unique_keys(model: Any) -> Iterator[tuple[str, list[str]]]:
    """Yield an index name and the columns for each unique field and constraint of a model."""
    meta = model._meta
    for field in meta.fields:
        if field.unique and not field.primary_key:
            yield f"{meta.db_table}_{field.column}_unique", [field.column]
    for constraint in meta.constraints:
        if isinstance(constraint, UniqueConstraint):
            yield constraint.name, [meta.get_field(name).column for name in constraint.fields]


def collations(db: Database) -> Iterator[Problem]:
    """Check that the columns for ids and keys compare text exactly, including its case."""
    schema = inspector(db)
    expected = exact_collation(db.connection)
    for model in _models():
        table = model._meta.db_table
        actual = schema.collations(table)
        for field in model._meta.fields:
            collation = actual.get(field.column, expected)
            if isinstance(field, ExactCharField) and collation != expected:
                yield Problem(
                    f"{table}.{field.column} has the collation {collation or 'of the database'}, "
                    "but ids and keys must be compared and sorted exactly.",
                    schema.collation_fix(table, field),
                    unsound=True,
                )


def sequences(db: Database) -> Iterable[Problem]:
    """Check that a new row always gets a higher id, on which the order of work depends."""
    return inspector(db).sequence_problems(table_names())
