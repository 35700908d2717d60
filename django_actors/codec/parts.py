"""Look inside any container in one way, be it a dict, list, set, dataclass or pydantic model.

A *part* is a value directly inside a container. A *step* is the key, index or field name that leads
to a part. The codec uses these to compare values, to find secrets, and to give the path of an
error.
"""

import dataclasses
from collections import deque
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

from pydantic import BaseModel

COLLECTIONS = (list, tuple, set, frozenset, deque)
NON_JSON_SCALARS = frozenset({Decimal, UUID, bytes, date, datetime, time, timedelta})
#: Common types that have no parts, and whose values cannot change.
SCALARS = NON_JSON_SCALARS | {str, int, float, bool, type(None)}


class Attribute(str):
    """A step that is a field name. An error shows it as `.name`, and other steps as `[key]`."""

    __slots__ = ()


def fields_of(value: Any) -> dict[str, Any] | None:
    """Return the fields of a dataclass or pydantic model by name, or None for any other value."""
    kind: type = type(value)
    if (names := _dataclass_fields(kind)) is not None:
        return {name: getattr(value, name, None) for name in names}
    if isinstance(value, BaseModel):
        # Only declared fields are taken, since `__dict__` also holds cached properties.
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
    """Return a mapping from step to part, or None if the value is not a container."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(map(Attribute, value._fields), value, strict=True))
    if isinstance(value, COLLECTIONS):
        return dict(enumerate(value))
    fields = fields_of(value)
    return None if fields is None else {Attribute(name): item for name, item in fields.items()}
