"""Reads one message as a model instance, for code that asks how the message ended.

That code is `find_by`, a message reference, and whatever waits for a message to finish.

The ORM takes several times longer to compile a query for all of a message's columns than the
database takes to answer it. So the SQL here is built once.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any
from uuid import UUID

from django.db import models

from django_actors.codec import loads
from django_actors.db import Database
from django_actors.db.fields import ExactJSONField, UTCDateTimeField
from django_actors.db.statements import Preparable, as_uuid
from django_actors.db.tables import MESSAGE
from django_actors.models import Message

#: Converts a column's value, other than NULL, from the driver's form to the model's.
_Converter = Callable[[Any], Any]


def by_id(db: Database, id_: int) -> Message | None:
    """Return the message with this primary key, or None."""
    return _read(db, "id", id_)


def by_request_id(db: Database, request_id: UUID, defer: str = "") -> Message | None:
    """Return the message with this request id, or None. `defer` names a field to leave unread."""
    return _read(db, "request_id", request_id.hex, defer)


def status_of(db: Database, request_id: UUID) -> str | None:
    """Return the status of the message with this request id, or None if there is no such row."""
    sql = Preparable(f"SELECT status FROM {MESSAGE} WHERE request_id = %s")
    return next((status for (status,) in db.rows(sql, [request_id.hex])), None)


def _read(db: Database, unique_column: str, value: object, defer: str = "") -> Message | None:
    sql, converters = _query(unique_column, defer)
    for row in db.rows(sql, [value]):
        values = [
            stored if stored is None or convert is None else convert(stored)
            for stored, convert in zip(row, converters.values(), strict=True)
        ]
        return Message.from_db(db.alias, [*converters], values)
    return None


@cache
def _query(unique_column: str, defer: str) -> tuple[str, dict[str, _Converter | None]]:
    """Return the SELECT, and the converter for each of its columns, by name."""
    fields = [field for field in Message._meta.concrete_fields if field.name != defer]
    converters = {field.name: _converter(field) for field in fields}
    sql = f"SELECT {', '.join(converters)} FROM {MESSAGE} WHERE {unique_column} = %s"
    return Preparable(sql), converters


def _converter(field: object) -> _Converter | None:
    """Return the converter for a field, or None if every driver gives the model's value."""
    match field:
        case ExactJSONField():
            return loads
        case UTCDateTimeField():
            return partial(field.from_db_value, expression=None, connection=None)
        case models.UUIDField():
            return as_uuid
        case models.BooleanField():
            return bool
    return None
