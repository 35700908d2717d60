"""Whether two values are the same, where `==` is too lax (True, 1) or too strict (eq=False)."""

from collections import OrderedDict
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from django_actors.codec.flaws import Flaw, describe, quote
from django_actors.codec.parts import Attribute, parts_of
from django_actors.codec.schemas import Unstorable, forms_of

_SCALARS = (str, int, float, bool, type(None))
_PLAIN = (*_SCALARS, list, dict)


def same(a: Any, b: Any) -> bool:
    """Whether two decoded values are the same. Dict and set order do not matter; True is not 1."""
    return difference(a, b) is None


def difference(sent: Any, back: Any) -> Flaw | None:
    """The first way in which `back` is not what was `sent`."""
    if type(sent) is not type(back) and not _will_do(sent, back):
        if type(back) in _PLAIN and type(sent) is not list:
            kind: type = type(sent)
            return _changed(sent, back, _advice(kind))
        return Flaw(f"is {describe(sent)}, expected {type(back).__name__}")
    if type(back) in _SCALARS:
        return None if sent == back else _changed(sent, back)
    if isinstance(sent, datetime) and sent.tzinfo and back.tzinfo:
        # In a repeated hour, == confuses the two instants of one zone and matches no other zone.
        apart = sent.replace(tzinfo=None) - back.replace(tzinfo=None)
        return None if apart + back.utcoffset() == sent.utcoffset() else _changed(sent, back)
    if isinstance(sent, set | frozenset):
        return _unmatched(sent, back, "member")
    return _difference_within(sent, back)


def _difference_within(sent: Any, back: Any) -> Flaw | None:
    ours, theirs = _compared_parts(sent), _compared_parts(back)
    if ours is None or theirs is None:
        return None if sent == back else _changed(sent, back)
    if isinstance(sent, Mapping):
        if flaw := _unmatched(sent, back, "key"):
            return flaw
        if isinstance(back, OrderedDict) and list(sent) != list(back):
            return Flaw("would come back in another order")
    elif ours.keys() != theirs.keys():
        return _changed(sent, back)
    for step, part in ours.items():
        if flaw := difference(part, theirs[step]):
            flaw.path.insert(0, step)
            return flaw
    return None


@lru_cache(maxsize=256)
def _advice(kind: type) -> str:
    try:
        forms_of(kind)
    except Unstorable as error:
        return f". {error}".removesuffix(".")
    return "; name its exact type in the hint"


def _will_do(sent: Any, back: Any) -> bool:
    if isinstance(sent, bool) or isinstance(back, bool):
        return False
    if type(back) in (int, float):
        return isinstance(sent, int | float)
    return type(back) in (str, list, tuple, dict, datetime) and isinstance(sent, type(back))


def _compared_parts(value: Any) -> Mapping[Any, Any] | None:
    parts = parts_of(value)
    if parts is not None and isinstance(value, BaseModel) and value.__pydantic_private__:
        private = value.__pydantic_private__.items()
        return {**parts, **{Attribute(name): item for name, item in private}}
    return parts


def _unmatched(sent: Any, back: Any, noun: str) -> Flaw | None:
    twins = {item: item for item in back}
    for item in sent:
        if item not in twins or difference(item, twins[item]):
            return Flaw(f"has the {noun} {quote(item)}, which its type hint would not bring back")
    return None if len(sent) == len(back) else Flaw(f"would come back with other {noun}s")


def _changed(sent: Any, back: Any, advice: str = "") -> Flaw:
    before, after = describe(sent), describe(back)
    result = "changed" if before == after else f"as {after}"
    return Flaw(f"is {before}, which would come back {result}{advice}")
