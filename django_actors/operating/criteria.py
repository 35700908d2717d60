"""What a list of rows is narrowed by."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple, Self
from uuid import UUID

from django_actors.exceptions import InvalidPayload
from django_actors.identifiers import exact_id, parse_uuid
from django_actors.timing import clock


class Period(NamedTuple):
    """From `start` until just before `end`. As text, the two in ISO 8601 with a slash between."""

    start: datetime
    end: datetime

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ValueError`."""
        start, end = map(datetime.fromisoformat, text.split("/"))
        if start.year not in clock.YEARS or end.year not in clock.YEARS:
            raise ValueError(f"{text!r} is out of range.")
        return cls(clock.utc(start), clock.utc(end))

    def __str__(self) -> str:
        return "/".join(f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}" for moment in self)


@dataclass(frozen=True, slots=True)
class Criteria:
    text: str = ""
    #: A stored status, or one of the stages that `db.inspection.stages` names, or "done".
    status: str | None = None
    #: An actor type or a channel.
    group: str | None = None
    #: Further columns, and the text that each must hold.
    exact: Mapping[str, str] = field(default_factory=dict)
    finished: Period | None = None

    @property
    def uuid(self) -> UUID | None:
        return parse_uuid(self.text, "The search")

    @property
    def spellings(self) -> list[str]:
        """As it was typed, and without the spaces that pasting adds."""
        return [text for text in {self.text, self.text.strip()} if is_storable(text)]

    @property
    def unfiltered(self) -> "Criteria":
        return Criteria(self.text)


def is_storable(text: str) -> bool:
    try:
        exact_id(text, "The text")
    except InvalidPayload:
        return False
    return True
