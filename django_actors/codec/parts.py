"""The parts of a value, and the steps that lead to them."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

COLLECTIONS = (list, tuple, set, frozenset, deque)


class Attribute(str):
    """A step written `.name`, where any other is written `[key]`."""

    __slots__ = ()


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass or model instance; None for anything else."""
    kind: type = type(value)
    if (names := _dataclass_fields(kind)) is not None:
        return {name: getattr(value, name, None) for name in names}
    if isinstance(value, BaseModel):
        # Cached properties live in __dict__ too.
        declared = type(value).model_fields
        fields = {name: item for name, item in vars(value).items() if name in declared}
        return fields | (value.model_extra or {})
    return None


@lru_cache(maxsize=1024)
def _dataclass_fields(kind: type) -> tuple[str, ...] | None:
    if not dataclasses.is_dataclass(kind):
        return None
    return tuple(field.name for field in dataclasses.fields(kind))


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """What `value` holds, by step; None if it is not a container."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(map(Attribute, value._fields), value, strict=True))
    if isinstance(value, COLLECTIONS):
        return dict(enumerate(value))
    fields = fields_of(value)
    return None if fields is None else {Attribute(name): item for name, item in fields.items()}
