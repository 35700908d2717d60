"""Validate the ids, keys, names and small numbers that a project passes in, and make UUIDs.

Ids and keys are *exact*: they are never trimmed or changed in case, so two different strings always
name two different things. In each validator, `name` is what an error message calls the value.
"""

import os
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from uuid import UUID, uuid5

from django.utils.functional import Promise

from django_actors.exceptions import InvalidArguments, InvalidPayload

MAX_ID_LENGTH = 255
MAX_NAME_LENGTH = 100
MAX_PRIORITY = 100

Id = str | int | UUID

_TOO_MANY_DIGITS = 10**MAX_ID_LENGTH
#: PostgreSQL cannot store NUL in text, and a lone surrogate has no UTF-8 encoding.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
#: Printable ASCII, with no space at either end.
_NAME = re.compile(rf"[!-~]([ -~]{{0,{MAX_NAME_LENGTH - 2}}}[!-~])?")
_HEX_UUID = re.compile("[0-9a-f]{32}")
#: Namespaces for version 5 UUIDs. Those hashes are stored, so these values must never change.
_ACTOR_NAMESPACE = UUID("5f1c0c52-8d0e-4f0b-9a57-6b2f3a4d7e19")
_KEY_NAMESPACE = UUID("9e4b2f67-51ac-4d38-b0e9-c83d7f126a45")
#: Hyphens, and the spaces, invisible breaks and other dashes that a UUID picks up when it is pasted
#: from email or chat.
_SEPARATORS = re.compile(r"[-\s\xad\u200b\u2010-\u2015]")


class Address(NamedTuple):
    """Identifies one actor, by its type's name and its id."""

    actor_type: str
    actor_id: str

    def __str__(self) -> str:
        return f"{self.actor_type}({self.actor_id!r})"

    @property
    def digest(self) -> UUID:
        """A hash of the address, stored on rows that refer to the actor, such as what it sent.

        The hash is short to index, and does not spell out the actor's id.
        """
        return uuid5(_ACTOR_NAMESPACE, f"{self.actor_type}\0{self.actor_id}")

    def key_digest(self, key: str) -> UUID:
        """Return the hash by which an idempotency key is remembered once its message is pruned."""
        return _key_digest("message", key, *self)


class DeliveryKey(NamedTuple):
    """An idempotency key with the channel and recipient within which it is unique."""

    idempotency_key: str
    channel: str
    recipient: str

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> "DeliveryKey":
        return cls(columns["idempotency_key"], columns["channel"], columns["recipient"])

    @property
    def digest(self) -> UUID:
        """The hash by which the key is remembered once its delivery is pruned."""
        return _key_digest("delivery", *self)


def _key_digest(*parts: str) -> UUID:
    # These hashes are stored. If the formula changed, work with a pruned key could run again.
    return uuid5(_KEY_NAMESPACE, "\0".join(parts))


def exact_id(value: object, name: str) -> str:
    """Validate an actor id, a key or a recipient, and return the text to store."""
    if isinstance(value, str):
        # `str()` of a subclass, such as an enum member, may not be its text. `join` copies it.
        text = value if type(value) is str else "".join(value)
    elif isinstance(value, UUID):
        text = str(value)
    elif isinstance(value, int) and not isinstance(value, bool):
        if abs(value) >= _TOO_MANY_DIGITS:
            raise InvalidPayload(f"{name} has over {MAX_ID_LENGTH} digits.")
        text = str(int(value))
    else:
        kind = "lazy text" if isinstance(value, Promise) else type(value).__name__
        raise InvalidArguments(f"{name} is {kind}, expected str, int or UUID.")
    if not 1 <= len(text) <= MAX_ID_LENGTH:
        raise InvalidPayload(f"{name} has {len(text):,} characters, expected 1 to {MAX_ID_LENGTH}.")
    if _UNSTORABLE.search(text):
        raise InvalidPayload(f"{name} holds a NUL character or a lone surrogate: {text!r}.")
    return text


def optional_id(value: object, name: str) -> str | None:
    return None if value is None else exact_id(value, name)


def stored_name(value: object, name: str) -> str:
    """Validate the name of an actor type or a channel, and return it as a plain `str`."""
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise InvalidArguments(
            f"{name} must be 1 to {MAX_NAME_LENGTH} printable ASCII characters, got {value!r}."
        )
    return "".join(value)


def count(value: object, name: str, most: int = 1_000_000) -> int:
    """Return the value if it is an integer from 1 to `most`, or raise `InvalidPayload`."""
    if type(value) is not int or not 1 <= value <= most:
        raise InvalidPayload(f"{name} is {value!r}, expected 1 to {most:,}.")
    return value


def priority_of(value: object) -> int:
    """Return the value if it is a valid priority, or raise `InvalidPayload`."""
    if isinstance(value, bool) or not isinstance(value, int) or abs(value) > MAX_PRIORITY:
        raise InvalidPayload(
            f"priority is {value!r}, expected an integer from {-MAX_PRIORITY} to {MAX_PRIORITY}."
        )
    return int(value)


def new_uuid() -> UUID:
    """Return a version 7 UUID. It starts with the time, so an index on it grows at one end."""
    bits = time.time_ns() // 1_000_000 << 80 | int.from_bytes(os.urandom(10))
    # Overwrite six of the random bits with the version (7) and the variant (2).
    return UUID(int=bits & ~(0xF << 76 | 0x3 << 62) | 0x7 << 76 | 0x2 << 62)


def parse_uuid(value: object, name: str) -> UUID | None:
    """Parse a UUID in any usual spelling. Return None for text that is not a UUID."""
    if isinstance(value, UUID):
        return value
    if not isinstance(value, str):
        raise InvalidArguments(f"{name} is {type(value).__name__}, expected a UUID or its text.")
    text = _SEPARATORS.sub("", value).lower().removeprefix("uuid(").removesuffix(")").strip("\"'")
    text = text.removeprefix("urn:").removeprefix("uuid:").strip("{}")
    return UUID(text) if _HEX_UUID.fullmatch(text) else None
