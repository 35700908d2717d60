"""What `@operation(...)` may say about one operation."""

from dataclasses import dataclass
from typing import Self

from django_actors.conf import LONGEST_WAIT
from django_actors.exceptions import InvalidPayload
from django_actors.identifiers import count, priority_of
from django_actors.timing import clock


@dataclass(frozen=True, slots=True)
class Options:
    """None leaves the choice to the class, or to the settings."""

    internal: bool = False
    priority: int = 0
    max_attempts: int | None = None
    backoff: float | None = None
    turn_timeout: float | None = None
    #: A query that can be watched.
    live: bool = False

    @classmethod
    def checked(
        cls, internal: bool, priority: object, attempts: object, backoff: object, timeout: object
    ) -> Self:
        return cls(
            internal,
            priority_of(priority),
            None if attempts is None else count(attempts, "max_attempts"),
            _seconds(backoff, "backoff"),
            _seconds(timeout, "turn_timeout"),
        )


def _seconds(value: object, name: str) -> float | None:
    if value is None:
        return None
    duration = clock.duration(value, name)
    if not duration or duration > LONGEST_WAIT:
        raise InvalidPayload(f"{name} is {value!r}, expected more than zero and at most 7 days.")
    return duration.total_seconds()
