"""Interpret what an operator types or pastes to find work: search texts, filters and ids.

The admin builds a `Criteria` from a list's query string, and `operating.search` finds the rows for
it. The admin and the commands use `readings` and `pasted_uuid` to accept an id that was copied from
a sentence or a chat, together with the punctuation around it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple, Self
from uuid import UUID

from django_actors.exceptions import InvalidPayload
from django_actors.identifiers import exact_id, parse_uuid
from django_actors.timing import clock


class Period(NamedTuple):
    """The time from `start` until just before `end`. As text, `start/end` in ISO 8601."""

    start: datetime
    end: datetime

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the period that `str()` wrote as this text, or raise `ValueError`."""
        start, end = map(datetime.fromisoformat, text.split("/"))
        if start.year not in clock.YEARS or end.year not in clock.YEARS:
            raise ValueError(f"{text!r} is out of range.")
        return cls(clock.utc(start), clock.utc(end))

    def __str__(self) -> str:
        return "/".join(f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}" for moment in self)


@dataclass(frozen=True, slots=True)
class Criteria:
    """The search text and the filters of one list of messages, deliveries or instances."""

    #: What was typed into the search box: a whole id or key.
    text: str = ""
    #: A stored status, or another name that `status_filter` defines in a store's `monitoring`.
    status: str | None = None
    #: An actor type for messages and instances, and a channel for deliveries.
    type_or_channel: str | None = None
    #: Further column names, and the value that a row must have in each.
    exact: Mapping[str, str] = field(default_factory=dict)
    #: When the work must have finished.
    finished: Period | None = None

    @property
    def uuid(self) -> UUID | None:
        """The search text as a UUID, or None if it is not a UUID."""
        return parse_uuid(self.text, "The search")

    @property
    def spellings(self) -> list[str]:
        """The texts to look up: the search as typed, and without surrounding spaces."""
        return [text for text in {self.text, self.text.strip()} if is_storable(text)]

    @property
    def unfiltered(self) -> "Criteria":
        """The same search text, with no filters."""
        return Criteria(self.text)


def is_storable(text: str) -> bool:
    """Return whether a text could be a stored id or key, and so is safe to use in a query."""
    try:
        exact_id(text, "The text")
    except InvalidPayload:
        return False
    return True


#: The most variants of a pasted text that `readings` returns.
MAX_READINGS = 8

_SENTENCE_ENDS = tuple(".,;:!?\N{HORIZONTAL ELLIPSIS}\N{IDEOGRAPHIC FULL STOP}")
#: Quotation marks, brackets and Markdown, before and after a pasted text.
_OPENERS = tuple("`\"'*([<\u201c\u2018\u201e\xab")
_CLOSERS = tuple("`\"'*)]>\u201d\u2019\u201c\xbb")


def readings(text: str) -> list[str]:
    """Return the text, and then the text with one more layer of punctuation removed each time.

    Ids and keys may have punctuation of their own, so a caller should use the first reading that
    matches a row.
    """
    found = [text]
    while len(found) < MAX_READINGS and (inner := _without_outer_layer(found[-1].strip())):
        found.append(inner)
    return found


def pasted_uuid(value: object, name: str) -> UUID | None:
    """Like `parse_uuid`, but ignore any punctuation around the UUID."""
    candidates = readings(value) if isinstance(value, str) else [value]
    return next(filter(None, (parse_uuid(each, name) for each in candidates)), None)


def _without_outer_layer(text: str) -> str | None:
    """Remove a sentence's last mark, or else enclosing quotes. Return None if there are none."""
    if text.endswith(_SENTENCE_ENDS):
        return text[:-1]
    inner = text[1:] if text.startswith(_OPENERS) else text
    if text.endswith(_CLOSERS):
        inner = inner[:-1]
    return inner if inner != text else None
