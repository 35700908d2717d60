"""The registry of the schedules that this process's code declares.

A schedule enqueues an operation or a task at set times. `schedules/declaration.py` fills this
registry, and `schedules/__init__.py` tells how a schedule runs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from django_actors.registry.introspection import Source
from django_actors.timing.schedules import Cron, Every


class Occurrence(NamedTuple):
    """The operation or task that a schedule enqueues each time, with its arguments bound."""

    #: Raises the error that `enqueue` would raise for bad arguments, but stores nothing.
    check: Callable[[], object]
    #: Enqueues the work once, in the current transaction.
    enqueue: Callable[[], object]


@dataclass(slots=True)
class Declaration:
    """One schedule, as a call of `django_actors.schedule()` declared it."""

    name: str
    #: The name of the operation or task, for operators to read.
    runs: str
    #: The same work, for code to read: either `task`, or `actor_type`, `actor_id` and `operation`.
    target: dict[str, str]
    timing: Every | Cron
    source: Source
    #: The alias of the only database on which the schedule runs, or None for every database.
    database: str | None
    #: None until the project calls the result of `schedule(...)` with the arguments.
    occurrence: Occurrence | None = None

    def timing_from(self, created_at: datetime) -> Every | Cron:
        """Return the timing, with an interval counted from `created_at`.

        Callers pass the creation time of the schedule's row, so every process gets the same times.
        """
        if isinstance(self.timing, Every):
            return replace(self.timing, start=created_at + self.timing.interval)
        return self.timing


#: Every schedule of this process, by name.
declarations: dict[str, Declaration] = {}


def declare(new: Declaration) -> None:
    """Register a schedule, or raise `TypeError` if its name is taken.

    If the declaring module has been reloaded, all schedules of its earlier import are dropped
    first.
    """
    for earlier in list(declarations.values()):
        if new.source.is_reload_of(earlier.source):
            del declarations[earlier.name]
    if taken := declarations.get(new.name):
        raise TypeError(
            f"The schedule {new.name!r} is already declared in {taken.source.module}. "
            "Give each schedule a name of its own."
        )
    declarations[new.name] = new


def runnable_schedules(alias: str) -> dict[str, Declaration]:
    """Return the schedules that run on this database and have been given their arguments."""
    return {
        name: declared
        for name, declared in sorted(declarations.items())
        if declared.occurrence and declared.database in (None, alias)
    }
