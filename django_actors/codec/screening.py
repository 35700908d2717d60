"""The checks that need no type hint.

They come before serializing, which cannot be interrupted: a few shared references can stand for
more JSON than fits in memory.
"""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from math import isfinite
from typing import Any
from uuid import UUID

from pydantic import BaseModel, SecretBytes, SecretStr

from django_actors.codec.flaws import Flaw, describe, quote
from django_actors.codec.parts import COLLECTIONS, fields_of, parts_of

MAX_DEPTH = 100
# Python and pydantic both refuse to parse integers not much longer than this.
MAX_DIGITS = 4000
_TOO_LONG = 10**MAX_DIGITS
_SHORT = 10**9
_LEAVES = frozenset({Decimal, UUID, bytes, date, datetime, time, timedelta})


class _TooDeep(Flaw):
    def __init__(self) -> None:
        super().__init__(f"is nested over {MAX_DEPTH} levels deep")


def screen(value: Any, limit: int, *, levels: int = MAX_DEPTH, plain: bool = False) -> int:
    """Raise any Flaw; else give a lower bound on the JSON's size, stopping once past `limit`."""
    try:
        return limit - _spend((value,), None, limit, levels, plain)
    except _TooDeep as flaw:
        raise _cycle_along(flaw.path, value) or flaw from None


def _spend(items: Iterable[Any], owner: Any, room: int, levels: int, plain: bool) -> int:
    """The room left after `items`. Every stored value passes here, so common types are inline."""
    item = None
    try:
        for item in items:
            kind = type(item)
            if kind is str:
                room -= len(item) + 2
                if room >= 0 and ("\0" in item or not item.isascii()):
                    _check_text(item)
            elif (
                (kind is int and -_SHORT < item < _SHORT)
                or (kind is float and isfinite(item))
                or kind is bool
                or item is None
            ):
                room -= 1
            elif kind in _LEAVES and not plain:
                room -= _weigh_beyond_json(item)
            elif (inner := item if kind is list else _contents(item, plain)) is None:
                room -= _weigh(item, plain)
            elif levels:
                room = _spend(inner, item, room - 2, levels - 1, plain)
            else:
                raise _TooDeep
            if room < 0:
                break
    except Flaw as flaw:
        _locate(flaw, item, owner)
        raise
    return room


def _contents(value: Any, plain: bool) -> Iterable[Any] | None:
    if isinstance(value, dict):
        if plain:
            for key in value:
                if not isinstance(key, str):
                    raise Flaw(f"has a key that is {describe(key)}, expected str")
        # A subclass may show other values than it holds, as Django's QueryDict does.
        return chain(value, dict.values(value))
    if isinstance(value, list if plain else COLLECTIONS):
        return value
    if plain or isinstance(value, (str, int, float)):
        return None
    if (fields := fields_of(value)) is not None:
        extra_names = value.model_extra if isinstance(value, BaseModel) else None
        return chain(extra_names, fields.values()) if extra_names else fields.values()
    return chain(value, value.values()) if isinstance(value, Mapping) else None


def _weigh(value: Any, plain: bool) -> int:
    if isinstance(value, str):
        _check_text(value)
        return len(value)
    if isinstance(value, int):
        if abs(value) >= _TOO_LONG:
            raise Flaw(f"is an integer of over {MAX_DIGITS} digits")
        return value.bit_length() // 4 or 1
    if isinstance(value, float):
        if not isfinite(value):
            raise Flaw(f"is {describe(value)}, expected a finite number")
        return 3
    if plain:
        raise Flaw(f"is {describe(value)}, expected dict, list, str, int, float, bool or None")
    return _weigh_beyond_json(value)


def _weigh_beyond_json(value: Any) -> int:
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


def _locate(flaw: Flaw, item: Any, owner: Any) -> None:
    if owner is None:
        return
    for step, part in (parts_of(owner) or {}).items():
        if part is item:
            flaw.path.insert(0, step)
            return
    flaw.problem = f"has a key that {flaw.problem}"


def _cycle_along(path: list[Any], value: Any) -> Flaw | None:
    seen = [value]
    for length, step in enumerate(path, 1):
        value = (parts_of(value) or {})[step]
        if any(value is earlier for earlier in seen):
            return Flaw("contains itself (a cycle)", path[:length])
        seen.append(value)
    return None
