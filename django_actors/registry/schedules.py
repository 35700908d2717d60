"""The schedules that this process declares, by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from django_actors.registry.sources import Source
from django_actors.timing.schedules import Cron, Every


class Occurrence(NamedTuple):
    """What a schedule sends, with its arguments."""

    #: Raises what `enqueue` would for the arguments, and stores nothing.
    check: Callable[[], object]
    enqueue: Callable[[], object]


@dataclass(slots=True)
class Declaration:
    name: str
    #: The operation or task, in words.
    runs: str
    timing: Every | Cron
    source: Source
    #: None if it holds for each database.
    database: str | None
    #: None until the result of `schedule(...)` is called.
    occurrence: Occurrence | None = None

    def timing_from(self, created_at: datetime) -> Every | Cron:
        """An interval counts from the schedule's row, which is the same for every process."""
        if isinstance(self.timing, Every):
            return replace(self.timing, start=created_at + self.timing.interval)
        return self.timing


declarations: dict[str, Declaration] = {}


def declare(new: Declaration) -> None:
    for earlier in list(declarations.values()):
        if new.source.is_reload_of(earlier.source):
            del declarations[earlier.name]
    if taken := declarations.get(new.name):
        raise TypeError(
            f"The schedule {new.name!r} is already declared in {taken.source.module}. "
            "Give each schedule a name of its own."
        )
    declarations[new.name] = new


def complete(alias: str) -> dict[str, Declaration]:
    ready = (each for _, each in sorted(declarations.items()) if each.occurrence)
    return {each.name: each for each in ready if each.database in (None, alias)}
