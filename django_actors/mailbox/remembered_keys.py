"""Reads and writes the column `remembered_keys`: an actor's latest idempotency keys.

Old messages are deleted, and the list outlives them. A deleted message also leaves a hash of its
key, and that is enough to stop a resend. But an entry here also has the operation and its
arguments. When someone looks up the key with `find_by`, the project's authorization hook needs
those to decide whether that person may learn that the key was used.

The column is a JSON list of `{"key": ..., "operation": ..., "arguments": ...}`, oldest first, with
a tab between the entries. JSON escapes any other tab, so new entries can be appended by splitting
the text, without parsing it.
"""

from collections.abc import Container, Sequence
from typing import Any

from django_actors.codec import dumps, loads, sealed
from django_actors.conf import settings
from django_actors.mailbox.store.rows import MessageRow

Entry = dict[str, Any]

_SEPARATOR = ",\t"


def search_text(key: str | None) -> str:
    """Return text that every stored list with this key contains.

    A match does not prove that the list has the key, since an entry's arguments may contain the
    text.
    """
    return f'"key":{dumps(key)}'


def find(stored: str, key: str) -> Entry | None:
    """Return the key's entry, or None. The list is parsed only if it may contain the key."""
    entries = loads(stored) if search_text(key) in stored else []
    return next((entry for entry in entries if entry["key"] == key), None)


def with_keys_of(stored: str, finished: Sequence[MessageRow]) -> str:
    """Return the list with the messages' keys appended, and the oldest dropped to fit."""
    max_keys, max_bytes = settings.RETAINED_IDEMPOTENCY_KEYS, settings.RETAINED_IDEMPOTENCY_BYTES
    new: dict[str, str | None] = {}
    for message in finished:
        prefix = f"{{{search_text(message.idempotency_key)},"
        new.pop(prefix, None)
        new[prefix] = _entry(prefix, message, max_bytes)
    # A list has no tab if it has fewer than two entries, or was last written as ordinary JSON.
    kept = stored[1:-1] if _SEPARATOR in stored else _SEPARATOR.join(map(dumps, loads(stored)))
    # A message that is retried after it died finishes twice. Its older entry is dropped.
    if repeated := tuple(prefix for prefix in new if prefix in kept):
        kept = _SEPARATOR.join(e for e in kept.split(_SEPARATOR) if not e.startswith(repeated))
    entries = _SEPARATOR.join(filter(None, [kept, *new.values()])).encode()
    # The size limit does not count the tabs.
    start, count = 0, entries.count(b"\t") + 1
    while count and (count > max_keys or len(entries) - start - (count - 1) + 2 > max_bytes):
        start, count = entries.find(b"\t", start) + 1, count - 1
    return f"[{entries[start:].decode()}]" if count else "[]"


def without(stored: str, keys: Container[str | None]) -> str:
    """Return the list with these keys left out."""
    return dumps([entry for entry in loads(stored) if entry["key"] not in keys])


def _entry(prefix: str, message: MessageRow, max_bytes: int) -> str | None:
    """Return the JSON of a message's entry, which is left without its arguments if they do not fit.

    Return None if even that is too long.
    """
    named = f'{prefix}"operation":{dumps(message.operation)}'
    # `for_copying` encrypts any secret in the JSON with the project's newest key.
    arguments = sealed.for_copying(message.arguments).replace("\t", "")
    forms = [f'{named},"arguments":{arguments}}}', f"{named}}}"]
    return next((entry for entry in forms if _size(entry) < max_bytes), None)


def _size(entry: str) -> int:
    """Return an entry's size in bytes, including the comma or bracket that follows it."""
    return len(entry.encode()) + 1
