"""The parts of the codec that need no type hint: plain JSON, and the screening of any value.

*Plain JSON* is made of dicts with text keys, lists, text, numbers, booleans and None. `dumps` and
`loads` replace the `json` module for stored columns, because they preserve the special spelling of
encrypted secrets (see `sealed.py`).

*Screening* walks a value before it is serialized, and refuses what no hint could store. The walk
also estimates the size, because serializing cannot be interrupted, and a small value that refers to
one list many times can expand to more JSON than fits in memory.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import chain
from math import isfinite
from typing import Any

from pydantic import BaseModel, SecretBytes, SecretStr
from pydantic_core import from_json, to_json

from django_actors.codec.flaws import Flaw, describe, quote, too_large
from django_actors.codec.parts import COLLECTIONS, NON_JSON_SCALARS, fields_of, parts_of
from django_actors.codec.sealed import STORED, for_parsing, for_storing, mask
from django_actors.exceptions import InvalidPayload

#: PostgreSQL cannot store NUL in text, and a lone surrogate has no UTF-8 encoding.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")

#: The most levels of containers that a value may have.
MAX_DEPTH = 100
#: The most digits of an integer. Python and pydantic refuse to parse integers not much longer.
MAX_DIGITS = 4000
_INT_LIMIT = 10**MAX_DIGITS
#: An integer within this distance of zero is counted as one byte, with no further check.
_SMALL_INT = 10**9


def dumps(value: Any) -> str:
    """Return compact JSON for a value that is known to be plain JSON. Nothing is checked."""
    return for_storing(to_json(value).decode())


def loads(text: str) -> Any:
    """Parse stored JSON. Secrets stay encrypted, in a form that `dumps` writes back unchanged."""
    return from_json(for_parsing(text))


def masked(value: Any) -> Any:
    """Return a value from `loads` with asterisks for each encrypted secret, ready to be shown."""
    text = dumps(value)
    return from_json(mask(text)) if STORED in text else value


def encode_plain(value: Any, *, place: str, limit: int) -> str:
    """Check that a project's value is plain JSON, and return its text of at most `limit` bytes.

    Raise `InvalidPayload` or `PayloadTooLarge` otherwise, with a message that starts with `place`.
    """
    try:
        size = screen(value, limit, plain=True)
    except Flaw as flaw:
        raise InvalidPayload(flaw.with_django_advice(value).sentence(place)) from None
    if size <= limit:
        data = to_json(value)
        size = len(data)
        if size <= limit:
            return data.decode()
    raise too_large(place, size, limit)


def clean_text(text: str, limit: int) -> str:
    """Return the text cut to `limit` characters, with escapes for those that cannot be stored."""
    cleaned = _UNSTORABLE.sub(lambda match: ascii(match[0])[1:-1], text[: limit + 1])
    return cleaned if len(cleaned) <= limit else f"{cleaned[: limit - 1]}…"[:limit]


class _TooDeep(Flaw):
    def __init__(self) -> None:
        super().__init__(f"is nested over {MAX_DEPTH} levels deep")


def screen(value: Any, limit: int, *, levels: int = MAX_DEPTH, plain: bool = False) -> int:
    """Raise a `Flaw` if the value cannot be stored. Return a lower bound on its JSON's size.

    The walk stops as soon as the size is over `limit` bytes, and the caller must check for that.
    `levels` is the greatest depth allowed. With `plain`, only plain JSON is accepted.
    """
    try:
        return limit - _screen_items((value,), None, limit, levels, plain)
    except _TooDeep as flaw:
        raise _cycle_along(flaw.path, value) or flaw from None


def _screen_items(
    items: Iterable[Any], container: Any, bytes_left: int, levels: int, plain: bool
) -> int:
    """Screen the items of `container`, and return `bytes_left` minus their estimated size.

    Every stored value passes through this loop, so common types are handled without a call.
    """
    item = None
    try:
        for item in items:
            kind = type(item)
            if kind is str:
                bytes_left -= len(item) + 2
                if bytes_left >= 0 and ("\0" in item or not item.isascii()):
                    _check_text(item)
            elif (
                (kind is int and -_SMALL_INT < item < _SMALL_INT)
                or (kind is float and isfinite(item))
                or kind is bool
                or item is None
            ):
                bytes_left -= 1
            elif kind in NON_JSON_SCALARS and not plain:
                bytes_left -= _screen_non_json(item)
            elif (inner := item if kind is list else _contents(item, plain)) is None:
                bytes_left -= _screen_scalar(item, plain)
            elif levels:
                bytes_left = _screen_items(inner, item, bytes_left - 2, levels - 1, plain)
            else:
                raise _TooDeep
            if bytes_left < 0:
                break
    except Flaw as flaw:
        _prepend_step(flaw, item, container)
        raise
    return bytes_left


def _contents(value: Any, plain: bool) -> Iterable[Any] | None:
    """Return a container's keys and values for screening, or None for any other value."""
    if isinstance(value, dict):
        if plain:
            for key in value:
                if not isinstance(key, str):
                    raise Flaw(f"has a key that is {describe(key)}, expected str")
        # A subclass's `values()` may differ from what the dict holds, as in Django's QueryDict.
        return chain(value, dict.values(value))
    if isinstance(value, list if plain else COLLECTIONS):
        return value
    if plain or isinstance(value, (str, int, float)):
        return None
    if (fields := fields_of(value)) is not None:
        extra_names = value.model_extra if isinstance(value, BaseModel) else None
        return chain(extra_names, fields.values()) if extra_names else fields.values()
    return chain(value, value.values()) if isinstance(value, Mapping) else None


def _screen_scalar(value: Any, plain: bool) -> int:
    """Check a value that is not a container, and return a lower bound on its size in bytes."""
    if isinstance(value, str):
        _check_text(value)
        return len(value)
    if isinstance(value, int):
        if abs(value) >= _INT_LIMIT:
            raise Flaw(f"is an integer of over {MAX_DIGITS} digits")
        return value.bit_length() // 4 or 1
    if isinstance(value, float):
        if not isfinite(value):
            raise Flaw(f"is {describe(value)}, expected a finite number")
        return 3
    if plain:
        raise Flaw(f"is {describe(value)}, expected dict, list, str, int, float, bool or None")
    return _screen_non_json(value)


def _screen_non_json(value: Any) -> int:
    """Check a value of a type that JSON lacks, and return a lower bound on its size in bytes."""
    if isinstance(value, Decimal):
        if not value.is_finite():
            raise Flaw(f"is {quote(value)}, expected a finite number")
        return len(str(value))
    if isinstance(value, bytes | bytearray):
        return len(value) + 2
    if isinstance(value, SecretStr | SecretBytes):
        kind = str if isinstance(value, SecretStr) else bytes
        if not isinstance(value.get_secret_value(), kind):
            raise Flaw(f"is {describe(value)}, but does not hold {kind.__name__}")
        return len(value) + 2
    if isinstance(value, Iterator):
        raise Flaw(f"is {describe(value)}, which can be read only once; make a list of it")
    return 1


def _check_text(text: str) -> None:
    if "\0" in text:
        raise Flaw("holds a NUL character")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Flaw("holds a lone surrogate") from None


def _prepend_step(flaw: Flaw, item: Any, container: Any) -> None:
    """Add the step from `container` to `item` to the start of the flaw's path.

    An item that is not among the container's values is a key, and the flaw is reworded to say so.
    """
    if container is None:
        return
    for step, part in (parts_of(container) or {}).items():
        if part is item:
            flaw.path.insert(0, step)
            return
    flaw.problem = f"has a key that {flaw.problem}"


def _cycle_along(path: list[Any], value: Any) -> Flaw | None:
    """Return a flaw if following `path` from `value` reaches the same object twice."""
    seen = [value]
    for length, step in enumerate(path, 1):
        value = (parts_of(value) or {})[step]
        if any(value is earlier for earlier in seen):
            return Flaw("contains itself (a cycle)", path[:length])
        seen.append(value)
    return None
