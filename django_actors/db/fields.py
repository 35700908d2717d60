"""Model fields and indexes that behave alike on every database.

The library's migrations import these classes, so their names and this module's path must stay. An
"exact" field returns what was stored: no database folds its case, drops characters or rewrites it.
"""

from __future__ import annotations

import copy
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Func, lookups
from django.db.models.expressions import Col
from django.db.models.fields.json import JSONExact

from django_actors.codec import dumps, loads
from django_actors.db.time_expressions import ExtractIsoYearOfUTC, ExtractYearOfUTC, extend_django
from django_actors.timing import clock

if TYPE_CHECKING:
    _CharField = models.CharField[Any, Any]
    _DateTimeField = models.DateTimeField[Any, Any]
    _JSONField = models.JSONField[Any, Any]
    _TextField = models.TextField[Any, Any]
else:
    _CharField, _DateTimeField = models.CharField, models.DateTimeField
    _JSONField, _TextField = models.JSONField, models.TextField


def exact_collation(connection: BaseDatabaseWrapper) -> str | None:
    """Return the collation in which case, accents and trailing spaces all count.

    SQLite's default collation is such a collation, so the result is None there.
    """
    if connection.vendor == "mysql":
        is_mariadb = connection.mysql_is_mariadb  # type: ignore[attr-defined]
        return "utf8mb4_nopad_bin" if is_mariadb else "utf8mb4_0900_bin"
    return "C" if connection.vendor == "postgresql" else None


class ExactCharField(_CharField):
    """A `CharField` that equals only the very same text. Ids and keys use it."""

    def db_parameters(self, connection: BaseDatabaseWrapper) -> dict[str, Any]:
        return {**super().db_parameters(connection), "collation": exact_collation(connection)}


def _text_type(connection: BaseDatabaseWrapper) -> str:
    # The database's own character set may be one that cannot hold every character.
    return "longtext CHARACTER SET utf8mb4" if connection.vendor == "mysql" else "text"


class ExactTextField(_TextField):
    """A `TextField` that can hold every Unicode character, whatever MySQL's defaults are."""

    def db_type(self, connection: BaseDatabaseWrapper) -> str:
        return _text_type(connection)


class JSONColumn(Col):
    """A reference to an `ExactJSONField` in a query.

    Lookups and functions see the column as the database's JSON type, so that they work as on any
    `JSONField`. A query that fetches the column gets the stored text.
    """

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        sql, params = self.as_sql(compiler, connection)
        return f"({sql}::jsonb)", params

    def as_mysql(self, compiler: Any, connection: Any) -> Any:
        # MySQL's JSON operators accept only a bare column, so only MariaDB gets the collation.
        sql, params = self.as_sql(compiler, connection)
        return f"({sql} COLLATE utf8mb4_bin)" if connection.mysql_is_mariadb else sql, params

    def select_format(self, compiler: Any, sql: Any, params: Any) -> Any:
        """Select the bare text, except in a subquery, whose outer query may need JSON."""
        is_fetched = not compiler.query.subquery
        return self.as_sql(compiler, compiler.connection) if is_fetched else (sql, params)


class _JSONTextExact(JSONExact):
    """The `exact` lookup of `ExactJSONField`."""

    def as_mysql(self, compiler: Any, connection: Any) -> Any:
        """Have MySQL parse the column, since Django has it parse the value that is compared."""
        if not self.rhs_is_direct_value():
            return self.as_sql(compiler, connection)
        parsed = Func(self.lhs, template="JSON_EXTRACT(%(expressions)s, '$')")
        return JSONExact(parsed, self.rhs).as_sql(compiler, connection)


class _JSONTextIsNull(lookups.IsNull):
    """The `isnull` lookup of `ExactJSONField`. It tests the bare column, and parses no JSON."""

    def process_lhs(self, compiler: Any, connection: Any, lhs: Any = None) -> Any:
        if isinstance(self.lhs, JSONColumn):
            return self.lhs.as_sql(compiler, connection)
        return super().process_lhs(compiler, connection, lhs)


class ExactJSONField(_JSONField):
    """A `JSONField` in a text column. `jsonb` and MySQL's `json` reorder keys and alter numbers."""

    def db_type(self, connection: BaseDatabaseWrapper) -> str:
        return _text_type(connection)

    def db_check(self, connection: BaseDatabaseWrapper) -> None:
        return None

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> Any:
        return value if hasattr(value, "as_sql") else dumps(value)

    def get_db_prep_save(self, value: Any, connection: Any) -> Any:
        if value is None and not self.null:
            return dumps(None)
        return super().get_db_prep_save(value, connection)

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        if value is None or not isinstance(expression, JSONColumn):
            return super().from_db_value(value, expression, connection)
        return loads(value)

    def get_col(self, alias: str, output_field: Any = None) -> JSONColumn:
        return JSONColumn(alias, self, output_field)


ExactJSONField.register_lookup(_JSONTextExact)
ExactJSONField.register_lookup(_JSONTextIsNull)
# On MariaDB, Django 6.1's own `in` for JSON reformats the column but not a subquery's values, and
# so misses the compact text that this field stores.
ExactJSONField.register_lookup(lookups.In)


def stored_time(moment: datetime) -> str:
    """Return a datetime as the text that a `UTCDateTimeField` stores, for use in plain SQL."""
    return clock.utc(moment).isoformat(" ").removesuffix("+00:00")


def read_time(stored: datetime | str) -> datetime:
    """Return an aware datetime for the value that a driver read from a `UTCDateTimeField`."""
    moment = datetime.fromisoformat(stored) if isinstance(stored, str) else stored
    # This is several times faster than `moment.replace(tzinfo=UTC)`.
    return datetime.combine(moment, moment.time(), UTC)


class UTCDateTimeField(_DateTimeField):
    """A `DateTimeField` that is stored in UTC, with no zone, whatever `USE_TZ` says.

    Local time repeats an hour every year, which would upset the order of stored times. A project
    still reads and writes the field as it does any other `DateTimeField`.
    """

    #: `time_expressions.py` recognizes this field by this attribute, since it cannot import it.
    is_utc = True

    def db_type(self, connection: BaseDatabaseWrapper) -> str | None:
        return "timestamp" if connection.vendor == "postgresql" else super().db_type(connection)

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> Any:
        value = value if prepared else self.get_prep_value(value)
        return stored_time(value) if isinstance(value, datetime) else value

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> datetime | None:
        return None if value is None else clock.for_project(read_time(value))


UTCDateTimeField.register_lookup(ExtractYearOfUTC)
UTCDateTimeField.register_lookup(ExtractIsoYearOfUTC)
extend_django()


class _PartialIndex(models.Index):
    """An index of only some rows. On MySQL, which has no partial indexes, it covers all rows.

    An `Index` with a `condition` would not be created on MySQL at all.
    """

    #: The condition for the rows that the index covers.
    rows: models.Q

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **kwargs: Any) -> Any:
        index = copy.copy(self)
        if schema_editor.connection.features.supports_partial_indexes:
            index.condition = self.rows
        return models.Index.create_sql(index, model, schema_editor, using, **kwargs)


class PendingIndex(_PartialIndex):
    """An index of the pending rows. Its first field must be `status`, which only MySQL needs."""

    rows = models.Q(status="pending")

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **kwargs: Any) -> Any:
        index = copy.copy(self)
        if schema_editor.connection.features.supports_partial_indexes:
            # `status` is left out of a partial index. PostgreSQL drops a test that the index's
            # condition implies, and with no test of the first column it could not seek.
            index.fields_orders = self.fields_orders[1:]
        return _PartialIndex.create_sql(index, model, schema_editor, using, **kwargs)


class DeadIndex(PendingIndex):
    """An index of the dead rows, which have failed for good. Its first field must be `status`."""

    rows = models.Q(status="dead")

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **kwargs: Any) -> Any:
        # On SQLite `status` stays in the index. Without that column, SQLite would prefer another
        # index that has it, and then sort the rows.
        base = _PartialIndex if schema_editor.connection.vendor == "sqlite" else PendingIndex
        return base.create_sql(self, model, schema_editor, using, **kwargs)


class SparseIndex(_PartialIndex):
    """An index of the rows in which the column named by `present` is not NULL."""

    def __init__(self, *, fields: list[str], name: str, present: str) -> None:
        super().__init__(fields=fields, name=name)
        self.present = present
        self.rows = models.Q((f"{present}__isnull", False))

    def deconstruct(self) -> Any:
        path, args, kwargs = super().deconstruct()
        return path, args, {**kwargs, "present": self.present}
