"""Read the JSON body of an HTTP request as an operation's arguments, by their type hints.

`http/parsing.py` calls this module. Unlike stored JSON, a client's JSON may be malformed or
designed to be expensive to parse, so its depth and the length of its numbers are limited.
"""

import json
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NoReturn

from pydantic_core import SchemaValidator, ValidationError

from django_actors.codec.flaws import describe, flaw_in, hiding_values, quote
from django_actors.codec.plain import MAX_DEPTH, MAX_DIGITS
from django_actors.codec.scalars import FloatWithDigits
from django_actors.codec.schemas import CONFIG, client_schema
from django_actors.exceptions import InvalidPayload

#: Matches strings, and all other text except brackets and braces. A string's closing quote is
#: optional, so that an unclosed string is scanned only once.
_ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)


class ClientReader:
    """Converts a client's JSON object to Python values, with one type hint for each name.

    `place` comes before the name in an error message, as in "Cart.add: argument".
    """

    def __init__(self, hints: Mapping[str, Any], *, place: str) -> None:
        schema, self._has_secrets = client_schema(hints)
        self._convert = SchemaValidator(schema, CONFIG).validate_python
        self._place = place

    def read(self, text: str) -> dict[str, Any]:
        """Return the object's members, or raise `InvalidPayload`.

        A member that has a hint is converted to that type, and any other member stays plain JSON. A
        missing member is not an error here.
        """
        return hiding_values(lambda: self._read(text)) if self._has_secrets else self._read(text)

    def _read(self, text: str) -> dict[str, Any]:
        values = parse_object(text)
        try:
            converted: dict[str, Any] = self._convert(values)
        except ValidationError as error:
            raise InvalidPayload(flaw_in(values, error).sentence(self._place, named=True)) from None
        except Exception as error:
            # A project's validator crashed on unexpected input. The exception's text was not
            # written for clients, so only the exception's class is named.
            raise InvalidPayload(
                f"{self._place}s cannot be read: a validator raised {type(error).__name__}."
            ) from error
        return converted


def parse_object(text: str) -> dict[str, Any]:
    """Parse a JSON object, and refuse deep nesting, duplicate names, huge integers and NaN."""
    # The parser is recursive, so the depth is checked before parsing. The outer object does not
    # count as a level.
    steps = (1 if bracket in "[{" else -1 for bracket in _ALL_BUT_BRACKETS.sub("", text))
    if any(depth > MAX_DEPTH + 1 for depth in accumulate(steps)):
        raise InvalidPayload(f"The JSON is nested over {MAX_DEPTH} levels deep.")
    try:
        value = json.loads(
            text,
            object_pairs_hook=_object,
            parse_int=_integer,
            parse_float=FloatWithDigits,
            parse_constant=_refuse_constant,
        )
    except json.JSONDecodeError as error:
        raise InvalidPayload(f"The JSON is malformed. {error}.") from None
    if not isinstance(value, dict):
        raise InvalidPayload(f"The JSON is {describe(value)}, expected an object.")
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for name, value in pairs:
        if name in members:
            raise InvalidPayload(f"The JSON has a duplicate name, {quote(name)}, in one object.")
        members[name] = value
    return members


def _integer(text: str) -> int:
    if len(text.lstrip("-")) > MAX_DIGITS:
        raise InvalidPayload(f"The JSON has an integer of over {MAX_DIGITS} digits.")
    return int(text)


def _refuse_constant(name: str) -> NoReturn:
    raise InvalidPayload(f"The JSON is malformed. {name} is not a JSON number.")
