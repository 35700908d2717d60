"""Run the checks of `manage.py actors_doctor`, which say whether an installation is sound.

A problem is `unsound` if work could be lost, run twice or never run. Any other problem is a
warning. The checks change nothing, and also run on a database that has no tables yet.

`installation.py` checks the settings, the server and the tables. `work.py` looks for stored work
that nothing will run. `round_trip.py` runs some work in a transaction that it rolls back.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from django.core.exceptions import ImproperlyConfigured
from django.db import Error

from django_actors.db import Database, database
from django_actors.db.inspection import Problem
from django_actors.exceptions import ActorError
from django_actors.operating.doctor import installation, work
from django_actors.operating.doctor.round_trip import round_trip

__all__ = ["Examination", "Problem", "examine"]

Check = Callable[[Database], Iterable[Problem]]

#: The checks that take no database, by name. They run even if the database is not supported.
_SETTINGS_CHECKS = {
    "settings": installation.system_checks,
    "hooks": installation.hooks,
    "routing": installation.routing,
}
#: Each check's name, its function, and its prerequisites. A check is skipped if a prerequisite
#: found an unsound problem, or was skipped itself.
_DATABASE_CHECKS: tuple[tuple[str, Check, tuple[str, ...]], ...] = (
    ("connection", installation.connection, ()),
    ("engine", installation.engine, ("connection",)),
    ("transactions", installation.transactions, ("connection",)),
    ("server", installation.server_limits, ("connection",)),
    ("clock", installation.clock_skew, ("connection",)),
    ("migrations", installation.migrations, ("connection", "routing")),
    ("indexes", installation.indexes, ("migrations",)),
    ("collations", installation.collations, ("migrations",)),
    ("sequences", installation.sequences, ("migrations",)),
    ("code", work.missing_code, ("migrations",)),
    ("state", work.state_without_migration, ("migrations",)),
    ("workers", work.unserved, ("migrations",)),
    ("order", work.stalled_order_keys, ("migrations",)),
    # If transactions are unsound, the round trip's rollback could leave rows behind.
    ("round trip", round_trip, ("settings", "migrations", "engine", "transactions")),
)


@dataclass(frozen=True, slots=True)
class Examination:
    """The result of one check."""

    name: str
    problems: tuple[Problem, ...] = ()
    #: If this check was skipped, the name of the check whose failure caused that.
    waits_for: str | None = None


def examine() -> Iterator[Examination]:
    """Run all checks in order, and yield the result of each."""
    # For each check that failed or was skipped: the name of the failed check that is the cause.
    causes: dict[str, str] = {}
    checks: list[tuple[str, Callable[[], Iterable[Problem]], tuple[str, ...]]] = [
        *((name, check, ()) for name, check in _SETTINGS_CHECKS.items()),
        *(
            (name, partial(_on_database, check), prerequisites)
            for name, check, prerequisites in _DATABASE_CHECKS
        ),
    ]
    for name, check, prerequisites in checks:
        if cause := next((causes[each] for each in prerequisites if each in causes), None):
            causes[name] = cause
            yield Examination(name, waits_for=cause)
            continue
        problems = _run(check)
        if any(problem.unsound for problem in problems):
            causes[name] = name
        yield Examination(name, problems)


def _on_database(check: Check) -> Iterable[Problem]:
    """Run a check on the current database. `database()` may raise, which `_run` then reports."""
    return check(database())


def _run(check: Callable[[], Iterable[Problem]]) -> tuple[Problem, ...]:
    """Return a check's problems. A configuration or database error becomes a problem too."""
    try:
        return tuple(check())
    except ImproperlyConfigured as error:
        return (Problem(str(error), "Correct that setting.", unsound=True),)
    except (Error, ActorError) as error:
        text = f"It failed with {type(error).__name__}: {' '.join(str(error).split())}"
        fix = (
            "Make sure that the database in DATABASES is up and not locked, and that its user may "
            "read and write the django_actors tables."
        )
        return (Problem(text, fix, unsound=True),)
