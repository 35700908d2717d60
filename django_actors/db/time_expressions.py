"""Makes a project's ORM queries on the library's time columns give the right results.

Two kinds of datetime column can meet in a query:

- A "UTC" column is a `UTCDateTimeField`. It holds UTC with no zone, even on PostgreSQL.
- Django's own columns hold "connection time". That is UTC by default, but local time if `USE_TZ` is
  off or the database has a `TIME_ZONE`. On PostgreSQL these columns have a zone.

Django's date functions and comparisons assume connection time, so this module converts their
operands. To do so it has to change classes of Django's, which `extend_django` lists. An expression
that involves no UTC column compiles to the same SQL as before.

Django's hooks on a field are not enough for this:

- Lookups and transforms that are registered on the field see only `created_at__date=...` and the
  like. They never see `TruncDay("created_at")`, `Now() - F("created_at")`, `LessThan(...)`, or a
  lookup on a project's field whose other side is a UTC column.
- The field's `get_col` could return an expression that always converts the column. But a column is
  not told where it is used, so ORDER BY, MIN and MAX would convert too, and could use no index.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from datetime import datetime
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

from django.conf import settings
from django.core.exceptions import FieldError
from django.core.signals import setting_changed
from django.db.backends.signals import connection_created
from django.db.models import DateTimeField, ExpressionWrapper, Func, Subquery, Value, lookups
from django.db.models.expressions import CombinedExpression, ExpressionList, TemporalSubtraction
from django.db.models.functions import Coalesce, Extract, Greatest, Least, Now
from django.db.models.functions.datetime import TruncBase
from django.db.models.sql import Query
from django.dispatch import receiver

_ALL_VENDORS = "postgresql", "mysql", "sqlite"
#: Functions that read their operand as connection time.
_DATE_FUNCTIONS = Extract, TruncBase
#: Expressions whose two sides must be in one time zone.
_COMPARISONS = (
    lookups.Exact,
    lookups.GreaterThan,
    lookups.GreaterThanOrEqual,
    lookups.LessThan,
    lookups.LessThanOrEqual,
    lookups.Range,
    lookups.In,
    TemporalSubtraction,
)
#: Expressions whose result is in the zone of their operands. Each operand is converted separately.
_PASS_THROUGH = CombinedExpression, ExpressionList, ExpressionWrapper, Coalesce, Greatest, Least


# Changes to Django's classes


@receiver([setting_changed, connection_created])
def extend_django(**kwargs: Any) -> None:
    """Make only those changes to Django's classes that the project's time zone settings need.

    This runs when the fields are imported. It runs again when a test changes a setting, and for
    each new connection, since a project may add databases while it runs. No change is made twice.
    """
    has_local_connections = not settings.USE_TZ or any(
        database.get("TIME_ZONE") for database in settings.DATABASES.values()
    )
    _give_trunc_a_plain_output_field()
    # If connections are in UTC, only PostgreSQL needs a conversion here. Django's AT TIME ZONE
    # shifts a timestamp that has no zone in the wrong direction.
    for vendor in _ALL_VENDORS if has_local_connections else ["postgresql"]:
        for function in _DATE_FUNCTIONS:
            _convert_before_compiling(function, vendor, _with_operands_in_connection_time)
    # If connections are in UTC, only MySQL needs a conversion here. Its `Now()` is in the server's
    # time zone.
    for vendor in _ALL_VENDORS if has_local_connections else ["mysql"]:
        for comparison in _COMPARISONS:
            _convert_before_compiling(comparison, vendor, _with_sides_in_one_zone)


@cache
def _convert_before_compiling(cls: type, vendor: str, convert: Callable[[Any], Any]) -> None:
    """Pass each expression of the class through `convert` before it is compiled for the vendor.

    This adds an `as_<vendor>` method, which is Django's documented way to adapt an expression to a
    database. If the class has that method already, the new method calls it.
    """
    original = getattr(cls, f"as_{vendor}", None)

    def as_vendor(self: Any, compiler: Any, connection: Any, **extra: Any) -> Any:
        return (original or type(self).as_sql)(convert(self), compiler, connection, **extra)

    setattr(cls, f"as_{vendor}", as_vendor)


@cache
def _give_trunc_a_plain_output_field() -> None:
    """Make `Trunc` of a UTC column a plain `DateTimeField`, by wrapping a private method.

    `Trunc` would take its operand's field, which would then read the local result as UTC.
    """
    original = TruncBase._resolve_output_field  # type: ignore[attr-defined]

    def resolve_output_field(self: Any) -> Any:
        field = original(self)
        return DateTimeField() if _is_utc(field) else field

    TruncBase._resolve_output_field = resolve_output_field  # type: ignore[attr-defined]


class ExtractYearOfUTC(Extract):
    """The `__year` of a UTC column.

    Django's `ExtractYear` is not used, because its lookups skip the extraction. They compare the
    bare column with the year's first and last moments in connection time.
    """

    lookup_name = "year"


class ExtractIsoYearOfUTC(Extract):
    """The `__iso_year` of a UTC column. It exists for the same reason as `ExtractYearOfUTC`."""

    lookup_name = "iso_year"


# SQL that converts between UTC and connection time


class _ToConnectionTime(Func):
    """Converts a value of a UTC column to connection time."""

    output_field: Any = DateTimeField()

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        return self.as_sql(compiler, connection, template="(%(expressions)s AT TIME ZONE 'UTC')")

    def as_mysql(self, compiler: Any, connection: Any) -> Any:
        [source] = self.source_expressions
        return _compile_converted(compiler, source, "CONVERT_TZ({}, '+00:00', %s)")

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        [source] = self.source_expressions
        _add_sqlite_function(connection)
        return _compile_converted(compiler, source, "actors_shift_time({}, 'UTC', %s)")


class _ToUTC(Func):
    """Converts connection time, or `Now()`, to the form that a UTC column holds."""

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        sql, params = compiler.compile(self.source_expressions[0])
        is_utc = connection.timezone_name == "UTC"
        return sql if is_utc else f"(({sql})::timestamptz AT TIME ZONE 'UTC')", params

    def as_mysql(self, compiler: Any, connection: Any) -> Any:
        [source] = self.source_expressions
        if isinstance(source, Now):
            # Django's `Now()` is in the server's time zone, which need not be the project's.
            return "UTC_TIMESTAMP(6)", ()
        return _compile_converted(compiler, source, "CONVERT_TZ({}, %s, '+00:00')")

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        [source] = self.source_expressions
        if isinstance(source, Now):
            # SQLite's clock is in UTC already.
            return compiler.compile(source)
        _add_sqlite_function(connection)
        return _compile_converted(compiler, source, "actors_shift_time({}, %s, 'UTC')")


class _NowInConnectionTime(Now):
    """The current time in connection time, which Django's `Now` returns only on PostgreSQL."""

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        return compiler.compile(_ToConnectionTime(_ToUTC(Now())))

    as_mysql = as_sqlite


def _compile_converted(compiler: Any, source: Any, conversion: str) -> Any:
    """Compile `source` inside the SQL `conversion`, or by itself if the connection is in UTC.

    In `conversion`, `{}` stands for the source, and `%s` for the connection's time zone.
    """
    sql, params = compiler.compile(source)
    zone = compiler.connection.timezone_name
    return (sql, params) if zone == "UTC" else (conversion.format(sql), (*params, zone))


def _add_sqlite_function(connection: Any) -> None:
    """Define `actors_shift_time` on an SQLite connection. It does what MySQL's CONVERT_TZ does."""
    connection.ensure_connection()
    if vars(connection).get("actors_functions_on") is not connection.connection:
        connection.connection.create_function("actors_shift_time", 3, _shift_time)
        connection.actors_functions_on = connection.connection


def _shift_time(stored: str | None, from_zone: str, to_zone: str) -> str | None:
    if stored is None:
        return None
    moment = datetime.fromisoformat(stored).replace(tzinfo=ZoneInfo(from_zone))
    return str(moment.astimezone(ZoneInfo(to_zone)).replace(tzinfo=None))


# Rewriting an expression's operands


def _is_utc(field: Any) -> bool:
    """Whether the field is a `UTCDateTimeField`."""
    return getattr(field, "is_utc", False)


def _datetime_field(expression: Any) -> Any:
    """Return the expression's output field if the expression is a datetime, and otherwise None."""
    try:
        field = expression.output_field
    except (AttributeError, FieldError):
        return None
    return field if isinstance(field, DateTimeField) else None


def _datetime_fields_in(operand: Any) -> Iterator[Any]:
    """Yield the field of each datetime from which the operand's value is computed."""
    if isinstance(operand, _PASS_THROUGH + _DATE_FUNCTIONS):
        for source in operand.get_source_expressions():
            yield from _datetime_fields_in(source)
    elif field := _datetime_field(operand):
        yield field


def _utc_field_in(operand: Any) -> Any:
    """Return the field of a UTC column from which the operand's value is computed, or None."""
    return next(filter(_is_utc, _datetime_fields_in(operand)), None)


def _map_sources(expression: Any, convert: Callable[[Any], Any]) -> Any:
    """Return the expression with `convert` applied to each operand: a copy, if any has changed."""
    sources = expression.get_source_expressions()
    converted = [convert(source) for source in sources]
    if all(new is old for new, old in zip(converted, sources, strict=True)):
        return expression
    expression = expression.copy()
    expression.set_source_expressions(converted)
    return expression


def _with_operands_in_connection_time(function: Any) -> Any:
    """Return an `Extract` or a `Trunc` in which each UTC column is converted to connection time."""
    return _map_sources(function, _in_connection_time)


def _in_connection_time(operand: Any) -> Any:
    if isinstance(operand, (*_DATE_FUNCTIONS, _ToConnectionTime)):
        # A nested date function converts its own operand when it is compiled.
        return operand
    if isinstance(operand, Func | CombinedExpression | ExpressionWrapper):
        return _map_sources(operand, _in_connection_time)
    return _ToConnectionTime(operand) if _is_utc(_datetime_field(operand)) else operand


def _with_sides_in_one_zone(comparison: Any) -> Any:
    """Return a lookup or a subtraction with both sides in one zone, if either has a UTC column.

    The other side is converted to UTC where possible, so that the column's index can be used.
    """
    lhs, rhs = comparison.lhs, comparison.rhs
    if not hasattr(rhs, "as_sql"):
        # The field of the left side converts a plain Python value.
        return comparison
    utc_field = _utc_field_in(lhs) or _utc_field_in(rhs)
    if not utc_field:
        return comparison
    converted = copy(comparison)
    converted.lhs = _in_utc(lhs, utc_field)
    if not isinstance(rhs, Query | Subquery):
        converted.rhs = _in_utc(rhs, utc_field)
    elif _datetime_field(rhs) and not _utc_field_in(rhs):
        # A subquery of several rows cannot be a function's argument, so the left side is converted.
        converted.lhs = _ToConnectionTime(converted.lhs)
    return converted


def _in_utc(operand: Any, utc_field: Any) -> Any:
    """Return one side of a comparison, with each datetime that is in connection time converted."""
    passes_times_through = isinstance(operand, _PASS_THROUGH) and any(_datetime_fields_in(operand))
    if passes_times_through and not isinstance(operand, TemporalSubtraction):
        return _map_sources(operand, lambda source: _in_utc(source, utc_field))
    if isinstance(operand, _DATE_FUNCTIONS):
        operand = _with_now_in_connection_time(operand)
    field = _datetime_field(operand)
    if field is None or _is_utc(field):
        return operand
    if isinstance(operand, Value):
        return Value(operand.value, utc_field)
    return _ToUTC(operand, output_field=utc_field)


def _with_now_in_connection_time(operand: Any) -> Any:
    """Replace each `Now()` inside a date function, which reads its operand as connection time."""
    if isinstance(operand, _PASS_THROUGH + _DATE_FUNCTIONS):
        return _map_sources(operand, _with_now_in_connection_time)
    return _NowInConnectionTime() if isinstance(operand, Now) else operand
