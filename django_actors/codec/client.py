"""JSON that a client wrote. Unlike stored text, it may be malformed or built to be costly."""

import json
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NoReturn

from pydantic_core import SchemaValidator, ValidationError

from django_actors.codec.flaws import describe, discreetly, flaw_in, quote
from django_actors.codec.numbers import WrittenFloat
from django_actors.codec.schemas import CONFIG, client_schema
from django_actors.codec.screening import MAX_DEPTH, MAX_DIGITS
from django_actors.exceptions import InvalidPayload

# A string's closing quote is optional, so that an unclosed one is passed over only once.
_ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)


class ClientReader:
    """Reads a JSON object by type hints. `place` precedes a name: "Cart.add: argument"."""

    def __init__(self, hints: Mapping[str, Any], *, place: str) -> None:
        schema, self._has_secrets = client_schema(hints)
        self._convert = SchemaValidator(schema, CONFIG).validate_python
        self._place = place

    def read(self, text: str) -> dict[str, Any]:
        """The names that are present: typed if they have a hint, else as plain JSON."""
        return discreetly(lambda: self._read(text)) if self._has_secrets else self._read(text)

    def _read(self, text: str) -> dict[str, Any]:
        values = parse_object(text)
        try:
            converted: dict[str, Any] = self._convert(values)
        except ValidationError as error:
            raise InvalidPayload(flaw_in(values, error).sentence(self._place, named=True)) from None
        except Exception as error:
            # A validator met a shape that it did not expect. Its text was not written for clients.
            raise InvalidPayload(
                f"{self._place}s cannot be read: a validator raised {type(error).__name__}."
            ) from error
        return converted


def parse_object(text: str) -> dict[str, Any]:
    # The parser recurses, so the depth is measured first. The object itself is not a level.
    steps = (1 if bracket in "[{" else -1 for bracket in _ALL_BUT_BRACKETS.sub("", text))
    if any(depth > MAX_DEPTH + 1 for depth in accumulate(steps)):
        raise InvalidPayload(f"The JSON is nested over {MAX_DEPTH} levels deep.")
    try:
        value = json.loads(
            text,
            object_pairs_hook=_object,
            parse_int=_integer,
            parse_float=WrittenFloat,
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
