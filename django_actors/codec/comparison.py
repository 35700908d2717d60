"""Compare two values more carefully than `==` does, and say where they differ.

`==` is sometimes too lax (`True == 1`) and sometimes too strict (a dataclass with `eq=False` never
equals its copy). `converters.py` calls `difference` when a value is not `==` to the copy that was
read back from its JSON. Other code calls `same`, for example to check that a repeated idempotency
key came with the same arguments.
"""

from collections import OrderedDict
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from django_actors.codec.flaws import Flaw, describe, quote
from django_actors.codec.parts import Attribute, parts_of
from django_actors.codec.schemas import UnstorableHint, storage_schemas

_SCALARS = (str, int, float, bool, type(None))
_PLAIN = (*_SCALARS, list, dict)


def same(a: Any, b: Any) -> bool:
    """Return whether two values are equal. Dict and set order are ignored, and True is not 1."""
    return difference(a, b) is None


def difference(sent: Any, back: Any) -> Flaw | None:
    """Return the first difference between a value and its copy, or None if there is none.

    `sent` is the value that the project passed, and `back` is the copy read from its JSON.
    """
    if type(sent) is not type(back) and not _may_change_type(sent, back):
        if type(back) in _PLAIN and type(sent) is not list:
            kind: type = type(sent)
            return _changed(sent, back, _advice(kind))
        return Flaw(f"is {describe(sent)}, expected {type(back).__name__}")
    if type(back) in _SCALARS:
        return None if sent == back else _changed(sent, back)
    if isinstance(sent, datetime) and sent.tzinfo and back.tzinfo:
        # Compare the instants by hand. In the hour that repeats when daylight saving ends, `==`
        # treats the two instants of one zone as equal, and as unequal to any time in another zone.
        apart = sent.replace(tzinfo=None) - back.replace(tzinfo=None)
        return None if apart + back.utcoffset() == sent.utcoffset() else _changed(sent, back)
    if isinstance(sent, set | frozenset):
        return _difference_in_keys(sent, back, "member")
    return _difference_within(sent, back)


def _difference_within(sent: Any, back: Any) -> Flaw | None:
    """Compare two containers part by part. Compare any other objects with `==`."""
    sent_parts, back_parts = _compared_parts(sent), _compared_parts(back)
    if sent_parts is None or back_parts is None:
        return None if sent == back else _changed(sent, back)
    if isinstance(sent, Mapping):
        if flaw := _difference_in_keys(sent, back, "key"):
            return flaw
        if isinstance(back, OrderedDict) and list(sent) != list(back):
            return Flaw("would come back in another order")
    elif sent_parts.keys() != back_parts.keys():
        return _changed(sent, back)
    for step, part in sent_parts.items():
        if flaw := difference(part, back_parts[step]):
            flaw.path.insert(0, step)
            return flaw
    return None


@lru_cache(maxsize=256)
def _advice(kind: type) -> str:
    """Return the end of an error message, for a type that was read back as plain JSON."""
    try:
        storage_schemas(kind)
    except UnstorableHint as error:
        return f". {error}".removesuffix(".")
    return "; name its exact type in the hint"


def _may_change_type(sent: Any, back: Any) -> bool:
    """Return whether `sent` may come back as the different type that `back` has.

    An int and a float may replace each other, and a subclass of a common built-in type may come
    back as that type. A bool must stay a bool.
    """
    if isinstance(sent, bool) or isinstance(back, bool):
        return False
    if type(back) in (int, float):
        return isinstance(sent, int | float)
    return type(back) in (str, list, tuple, dict, datetime) and isinstance(sent, type(back))


def _compared_parts(value: Any) -> Mapping[Any, Any] | None:
    """Return `parts_of(value)`, plus the private attributes of a pydantic model."""
    parts = parts_of(value)
    if parts is not None and isinstance(value, BaseModel) and value.__pydantic_private__:
        private = value.__pydantic_private__.items()
        return {**parts, **{Attribute(name): item for name, item in private}}
    return parts


def _difference_in_keys(sent: Any, back: Any, noun: str) -> Flaw | None:
    """Compare the members of two sets, or the keys of two dicts. `noun` is for the message."""
    copies = {item: item for item in back}
    for item in sent:
        if item not in copies or difference(item, copies[item]):
            return Flaw(f"has the {noun} {quote(item)}, which its type hint would not bring back")
    return None if len(sent) == len(back) else Flaw(f"would come back with other {noun}s")


def _changed(sent: Any, back: Any, advice: str = "") -> Flaw:
    before, after = describe(sent), describe(back)
    result = "changed" if before == after else f"as {after}"
    return Flaw(f"is {before}, which would come back {result}{advice}")
