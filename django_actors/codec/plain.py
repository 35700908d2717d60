"""JSON and text that have no type hint."""

import re
from typing import Any

from pydantic_core import from_json, to_json

from django_actors.codec.flaws import Flaw, too_large
from django_actors.codec.screening import screen
from django_actors.codec.sealed import STORED, for_parsing, for_storing, mask
from django_actors.exceptions import InvalidPayload

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def dumps(value: Any) -> str:
    """Compact JSON for a value already known to be plain JSON."""
    return for_storing(to_json(value).decode())


def loads(text: str) -> Any:
    return from_json(for_parsing(text))


def masked(value: Any) -> Any:
    """A loaded value as it may be shown: with asterisks for each secret."""
    text = dumps(value)
    return from_json(mask(text)) if STORED in text else value


def encode_plain(value: Any, *, place: str, limit: int) -> str:
    """Compact JSON of at most `limit` bytes, for a value that must be plain JSON."""
    try:
        size = screen(value, limit, plain=True)
    except Flaw as flaw:
        raise InvalidPayload(flaw.advising_on(value).sentence(place)) from None
    if size <= limit:
        data = to_json(value)
        size = len(data)
        if size <= limit:
            return data.decode()
    raise too_large(place, size, limit)


def clean_text(text: str, limit: int) -> str:
    """At most `limit` characters that any database will store."""
    cleaned = _UNSTORABLE.sub(lambda match: ascii(match[0])[1:-1], text[: limit + 1])
    return cleaned if len(cleaned) <= limit else f"{cleaned[: limit - 1]}…"[:limit]
