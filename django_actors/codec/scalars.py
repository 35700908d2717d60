"""The text forms of values that JSON has no type for."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum, Flag
from typing import Any
from zoneinfo import ZoneInfo

from pydantic_core import PydanticKnownError, SchemaValidator, core_schema, to_json

Reader = Callable[[Any], Any]


def write_datetime(value: datetime) -> str:
    """ISO 8601, with a named zone in brackets (RFC 9557), since an offset is not a zone."""
    text = datetime.isoformat(value)
    if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key not in (None, "UTC"):
        return f"{text}[{value.tzinfo.key}]"
    return text


def read_datetime(text: str) -> datetime:
    stamp, _, zone = text.partition("[")
    if ":" not in stamp:
        raise ValueError("a date is not a datetime")
    value = datetime.fromisoformat(stamp)
    if not zone:
        return value
    if value.tzinfo is None:
        raise ValueError("a zone needs an offset")
    tzinfo = ZoneInfo(zone.removesuffix("]"))
    for fold in (0, 1):
        local = value.replace(tzinfo=tzinfo, fold=fold)
        if local.utcoffset() == value.utcoffset():
            return local
    # The zone's rules have changed since this was written, so keep the instant.
    return value.astimezone(tzinfo)


def read_time(text: str) -> time:
    if text[2:3] != ":":
        raise ValueError("a time starts with HH:")
    return time.fromisoformat(text)


# Both tables are keyed by pydantic's name for the type.
READERS: dict[str, Callable[[str], Any]] = {
    "bytes": lambda text: b64decode(text, validate=True),
    "date": date.fromisoformat,
    "datetime": read_datetime,
    "decimal": Decimal,
    "time": read_time,
    "timedelta": SchemaValidator(core_schema.timedelta_schema()).validate_python,
    "uuid": SchemaValidator(core_schema.uuid_schema()).validate_python,
}
WRITERS: dict[str, tuple[type, Callable[[Any], str]]] = {
    "bytes": (bytes, lambda value: b64encode(value).decode()),
    "datetime": (datetime, write_datetime),
    "time": (time, time.isoformat),
}


def text_reader(kind: str) -> Reader:
    """What cannot be read is passed on, for the strict schema to refuse by naming its type."""
    read = READERS[kind]

    def reader(value: Any) -> Any:
        try:
            return read(value) if type(value) is str else value
        except (ValueError, ArithmeticError, LookupError, OSError):
            return value

    return reader


def enum_reader(cls: type[Enum], key: bool) -> Reader:
    if issubclass(cls, Flag):
        # Combinations of flags are not listed among the members.
        return lambda value: cls(int(value)) if key or type(value) is int else value
    return _choice_reader(cls, key, cls.__name__)


def literal_reader(choices: list[Any], key: bool) -> Reader:
    return _choice_reader(choices, key, " or ".join(map(repr, choices)))


def _choice_reader(choices: Iterable[Any], key: bool, expected: str) -> Reader:
    """Matching by JSON text tells true from 1, and finds values such as tuples that JSON alters."""
    by_json = {to_json(choice, bytes_mode="base64"): choice for choice in choices}
    if key:
        by_json = {b'"%s"' % text: choice for text, choice in by_json.items()} | by_json

    def reader(value: Any) -> Any:
        try:
            return by_json[to_json(value)]
        except KeyError:
            raise PydanticKnownError("literal_error", {"expected": expected}) from None

    return reader
