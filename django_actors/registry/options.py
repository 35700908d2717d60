"""The options of one operation, as `@operation(...)` or `@query(...)` declares them."""

from dataclasses import dataclass
from typing import Self

from django_actors.conf import LONGEST_WAIT
from django_actors.exceptions import InvalidPayload
from django_actors.identifiers import count, priority_of
from django_actors.timing import clock


@dataclass(frozen=True, slots=True)
class Options:
    """The keywords of `@operation(...)` or `@query(...)`, with durations in seconds.

    An option that is None falls back on the actor class's attribute, or on the settings.
    """

    #: Only turns, reminders, reports and the context `SYSTEM` may send it.
    internal: bool = False
    priority: int = 0
    max_attempts: int | None = None
    backoff: float | None = None
    turn_timeout: float | None = None
    #: It is a query whose result can be followed with `.watch()`.
    live: bool = False

    @classmethod
    def checked(
        cls,
        internal: bool,
        priority: object,
        max_attempts: object,
        backoff: object,
        turn_timeout: object,
    ) -> Self:
        """Validate the keywords that a project gave to `@operation`, and return them as options."""
        return cls(
            internal,
            priority_of(priority),
            None if max_attempts is None else count(max_attempts, "max_attempts"),
            _optional_seconds(backoff, "backoff"),
            _optional_seconds(turn_timeout, "turn_timeout"),
        )


def _optional_seconds(value: object, name: str) -> float | None:
    if value is None:
        return None
    duration = clock.duration(value, name)
    if not duration or duration > LONGEST_WAIT:
        raise InvalidPayload(f"{name} is {value!r}, expected more than zero and at most 7 days.")
    return duration.total_seconds()
