"""Read and write the scalar types that JSON lacks: dates, bytes, decimals, UUIDs and enums.

`schemas.py` puts these functions into pydantic's schemas. A *reader* runs before pydantic's strict
check of a type, and turns the JSON value into that type. A reader returns input that it cannot
convert unchanged, so that the strict check refuses the input and names the expected type.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum, Flag
from typing import Any, Self
from zoneinfo import ZoneInfo

from pydantic_core import PydanticKnownError, SchemaValidator, core_schema, to_json

from django_actors.codec.plain import MAX_DIGITS

Reader = Callable[[Any], Any]


def write_datetime(value: datetime) -> str:
    """Return ISO 8601 text. A named time zone follows in brackets, as in RFC 9557."""
    text = datetime.isoformat(value)
    if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key not in (None, "UTC"):
        return f"{text}[{value.tzinfo.key}]"
    return text


def read_datetime(text: str) -> datetime:
    """Read the text that `write_datetime` returns, or other ISO 8601 text with a date and time."""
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
    # The zone's rules have changed since the text was written. Keep the instant, and let the local
    # time change.
    return value.astimezone(tzinfo)


def read_time(text: str) -> time:
    if text[2:3] != ":":
        raise ValueError("a time starts with HH:")
    return time.fromisoformat(text)


# Both tables are keyed by pydantic's name for the type. Pydantic's own output is used for a type
# that is not in `WRITERS`.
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
    """Return the reader for a type that is stored as text. `kind` is a key of `READERS`."""
    read = READERS[kind]

    def reader(value: Any) -> Any:
        try:
            return read(value) if type(value) is str else value
        except (ValueError, ArithmeticError, LookupError, OSError):
            return value

    return reader


def enum_reader(cls: type[Enum], key: bool) -> Reader:
    """Return the reader for an enum. `key` is true for a dict's key, which JSON makes text."""
    if issubclass(cls, Flag):
        # Combinations of flags are not listed among the members.
        return lambda value: cls(int(value)) if key or type(value) is int else value
    return _choice_reader(cls, key, cls.__name__)


def literal_reader(choices: list[Any], key: bool) -> Reader:
    """Return the reader for a `Literal`. `key` is true for a dict's key, which JSON makes text."""
    return _choice_reader(choices, key, " or ".join(map(repr, choices)))


def _choice_reader(choices: Iterable[Any], key: bool, expected: str) -> Reader:
    """Return a reader that finds the choice whose JSON text equals the input's JSON text.

    Comparing text tells `true` from `1`, and matches a tuple although JSON has made it a list.
    """
    by_json = {to_json(choice, bytes_mode="base64"): choice for choice in choices}
    if key:
        by_json = {b'"%s"' % text: choice for text, choice in by_json.items()} | by_json

    def reader(value: Any) -> Any:
        try:
            return by_json[to_json(value)]
        except KeyError:
            raise PydanticKnownError("literal_error", {"expected": expected}) from None

    return reader


_read_text = text_reader("decimal")


class FloatWithDigits(float):
    """A number with a fraction or an exponent in a client's JSON, with its original text.

    The parser cannot know whether the hint is `float` or `Decimal`, and a `Decimal` must get every
    digit that the client wrote.
    """

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


# Error messages name a value's type, and a client should read "float" there.
FloatWithDigits.__name__ = "float"


def read_float(value: Any) -> Any:
    """Read a client's value for the hint `float`."""
    return float(value) if isinstance(value, FloatWithDigits) else value


def read_decimal(value: Any) -> Any:
    """Read a client's number or text for the hint `Decimal`, without losing a digit."""
    if isinstance(value, FloatWithDigits):
        value = value.text
    number = Decimal(value) if type(value) is int else _read_text(value)
    # Short text such as 1e999999999 is a number that would take hours to convert to an int.
    if isinstance(number, Decimal) and abs(number.adjusted()) >= MAX_DIGITS:
        raise ValueError(f"a Decimal's exponent must be within {MAX_DIGITS} of zero")
    return number
