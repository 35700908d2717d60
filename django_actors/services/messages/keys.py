"""Idempotency keys: what a resent key stands for, and the list that outlives pruning."""

from collections.abc import Container, Sequence
from typing import Any

from django_actors.codec import dumps, fields_set, loads, sealed
from django_actors.conf import settings
from django_actors.db import Database, instances
from django_actors.db.rows import MessageRow
from django_actors.exceptions import IdempotencyConflict, MessagePruned
from django_actors.identifiers import Address
from django_actors.models import Message
from django_actors.registry import actor_types

Entry = dict[str, Any]


def by_key(db: Database, address: Address, key: str) -> tuple[Message | None, Entry | None]:
    """The key's message or, if that has been pruned, what its actor remembers of it."""
    while True:
        id_, remembered = instances.read_key(db, address, key)
        if id_ is None:
            return None, next((entry for entry in loads(remembered) if entry["key"] == key), None)
        for message in Message.objects.on(db).filter(pk=id_):
            return message, None


def find_original(db: Database, message: MessageRow) -> Message | None:
    """The stored message that this one repeats. Raises if its key cannot be sent."""
    key = message.idempotency_key
    if key is None:
        return None
    original, entry = by_key(db, message.address, key)
    if original is not None:
        _require_same(message, original.operation, original.arguments, original.fields_set)
        message.carried.require_same_isolation(original, key)
        db.vouch()
    elif entry is not None:
        _require_same(message, entry["operation"], entry.get("arguments"))
        db.vouch()
        raise MessagePruned(key)
    return original


def is_remembered(db: Database, message: MessageRow) -> bool:
    key = message.idempotency_key
    if key is None:
        return False
    _, remembered = instances.read_key(db, message.address, key)
    return any(entry["key"] == key for entry in loads(remembered))


def _require_same(
    message: MessageRow, name: str, arguments: dict[str, Any] | None, tree: Any = None
) -> None:
    operation = actor_types[message.address.actor_type].operations[message.operation]
    if (
        name != operation.name
        or not (arguments is None or operation.same_arguments(arguments, message.arguments))
        or (tree and message.fields_set and not fields_set.agree(tree, loads(message.fields_set)))
    ):
        raise IdempotencyConflict(
            f"The idempotency key {message.idempotency_key!r} has been used on {message.address} "
            "for a different request. Use a new key for each new request."
        )


def remember(remembered: str, finished: Sequence[MessageRow]) -> str:
    """The stored list, with these messages' keys at its end and both bounds kept."""
    most, room = settings.RETAINED_IDEMPOTENCY_KEYS, settings.RETAINED_IDEMPOTENCY_BYTES
    entries = {entry["key"]: dumps(entry) for entry in loads(remembered)}
    for message in finished:
        start = dumps({"key": message.idempotency_key, "operation": message.operation})
        entry = f'{start[:-1]},"arguments":{sealed.copied(message.arguments)}}}'
        entries.pop(message.idempotency_key, None)
        if _size(start) < room:
            entries[message.idempotency_key] = entry if _size(entry) < room else start
    kept: list[str] = []
    room -= 1
    for entry in reversed(entries.values()):
        room -= _size(entry)
        if room < 0 or len(kept) == most:
            break
        kept.append(entry)
    return f"[{','.join(reversed(kept))}]"


def without_arguments(remembered: str, keys: Container[str | None]) -> str:
    """The stored list, in which these keys still replay, whatever their arguments."""
    entries = loads(remembered)
    for entry in entries:
        if entry["key"] in keys:
            entry.pop("arguments", None)
    return dumps(entries)


def _size(entry: str) -> int:
    """With the comma or bracket that follows it."""
    return len(entry.encode()) + 1
