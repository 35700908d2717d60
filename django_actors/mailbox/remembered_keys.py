"""An actor's list of its last keys, which outlives their messages.

A key's hash is enough to stop a resend. An entry here also has the operation and its arguments,
which an authorization hook needs before a lookup may say that the key was used.

The list is JSON with a tab before each entry but the first. No other tab can be in it, so every
keyed turn adds to it without parsing it.
"""

from collections.abc import Container, Sequence
from typing import Any

from django_actors.codec import dumps, loads, sealed
from django_actors.conf import settings
from django_actors.mailbox.store.rows import MessageRow

Entry = dict[str, Any]

_BETWEEN = ",\t"


def mention(key: str | None) -> str:
    """Text that is in every list that has the key. Arguments may hold it too."""
    return f'"key":{dumps(key)}'


def find(stored: str, key: str) -> Entry | None:
    entries = loads(stored) if mention(key) in stored else []
    return next((entry for entry in entries if entry["key"] == key), None)


def with_keys_of(stored: str, finished: Sequence[MessageRow]) -> str:
    """With these at its end, and both bounds kept."""
    most, room = settings.RETAINED_IDEMPOTENCY_KEYS, settings.RETAINED_IDEMPOTENCY_BYTES
    new: dict[str, str | None] = {}
    for message in finished:
        start = f"{{{mention(message.idempotency_key)},"
        new.pop(start, None)
        new[start] = _entry(start, message, room)
    kept = _entries(stored)
    if repeated := tuple(start for start in new if start in stored):
        kept = [entry for entry in kept if not entry.startswith(repeated)]
    kept = [*kept, *filter(None, new.values())][-most:] if most else []
    excess, dropped = _size(",".join(kept)) + 1 - room, 0
    while excess > 0 and dropped < len(kept):
        excess -= _size(kept[dropped])
        dropped += 1
    return f"[{_BETWEEN.join(kept[dropped:])}]"


def without(stored: str, keys: Container[str | None]) -> str:
    """Return the list with these keys left out."""
    return dumps([entry for entry in loads(stored) if entry["key"] not in keys])


def _entry(start: str, message: MessageRow, room: int) -> str | None:
    """With its arguments, if they fit."""
    named = f'{start}"operation":{dumps(message.operation)}'
    arguments = sealed.copied(message.arguments).replace("\t", "")
    forms = [f'{named},"arguments":{arguments}}}', f"{named}}}"]
    return next((entry for entry in forms if _size(entry) < room), None)


def _entries(stored: str) -> list[str]:
    # Other writers, release 0.1 among them, put no tabs in.
    return stored[1:-1].split(_BETWEEN) if _BETWEEN in stored else [*map(dumps, loads(stored))]


def _size(entry: str) -> int:
    """With the comma or bracket that follows it."""
    return len(entry.encode()) + 1
