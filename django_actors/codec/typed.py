"""Conversion by type hints. A value is stored only after it has been read back and found equal."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import SchemaError, SchemaSerializer, SchemaValidator, ValidationError, to_json

from django_actors.codec.comparison import difference
from django_actors.codec.flaws import Flaw, flaw_in, shorten, too_large
from django_actors.codec.plain import loads
from django_actors.codec.schemas import (
    CONFIG,
    Schema,
    Unstorable,
    has_models,
    object_schema,
    schema_for,
)
from django_actors.codec.screening import MAX_DEPTH, screen
from django_actors.exceptions import InvalidPayload, PayloadTooLarge, UndecodableValue


class ValueCodec:
    """Stores one value, such as a result. `place` starts each error: "Cart.add: result"."""

    def __init__(self, hint: Any, *, place: str) -> None:
        self._converter = _Converter(_checked_schema(hint, place), place, named=False)
        scalars = (type(None), bool, int, str)
        exact = type(None) if hint is None else hint
        self._verbatim = [kind for kind in scalars if hint is Any or exact is kind]

    def encode(self, value: Any, *, limit: int) -> str:
        """Compact JSON of at most `limit` UTF-8 bytes."""
        if type(value) in self._verbatim:
            try:
                if screen(value, limit) <= limit and len(data := to_json(value)) <= limit:
                    return data.decode()
            except Flaw:
                pass
        return self._converter.round_trip(value, limit)[0]

    def decode(self, text: str) -> Any:
        return self._converter.decode(text)


class FieldsCodec:
    """Stores named values as one JSON object. `place` precedes a name: "Cart: state field"."""

    def __init__(self, hints: Mapping[str, Any], *, place: str) -> None:
        self._names = list(hints)
        self._known = frozenset(hints)
        try:
            schema = object_schema(hints)
        except Unstorable:
            for name, hint in hints.items():
                _checked_schema(hint, f"{place} {name}")
            raise
        self._converter = _Converter(schema, place, named=True)
        self.has_models = has_models(schema)

    def encode(self, values: Mapping[str, Any], *, limit: int) -> str:
        """Compact JSON of at most `limit` UTF-8 bytes, in the order of the hints."""
        return self.round_trip(values, limit=limit)[0]

    def round_trip(self, values: Mapping[str, Any], *, limit: int) -> tuple[str, dict[str, Any]]:
        """The text, and a copy of `values` decoded from it."""
        return self._converter.round_trip({name: values[name] for name in self._names}, limit)

    def decode(self, text: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The known names that are present, decoded, and the unknown ones as plain JSON."""
        values = self._converter.decode(text)
        if self._known.issuperset(values):
            return values, {}
        unknown = {name: values.pop(name) for name in list(values) if name not in self._known}
        return values, unknown


class _Converter:
    def __init__(self, schema: Schema, place: str, *, named: bool) -> None:
        try:
            self._write = SchemaSerializer(schema, CONFIG).to_json
            self._read = SchemaValidator(schema, CONFIG).validate_json
        except SchemaError as error:
            raise TypeError(f"{place} has a type hint that cannot be stored: {error}") from error
        self._place = place
        self._named = named
        # The object that holds named values is not one of their levels.
        self._levels = MAX_DEPTH + named

    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]:
        try:
            size = screen(value, limit, levels=self._levels)
            if size > limit:
                raise self._too_large(value, size, limit)
            # Whatever fails here is tried again below, where there is time to explain it.
            try:
                data = self._write(value, warnings="error", round_trip=True)
                if len(data) <= limit and (copy := self._read(data)) == value:
                    return data.decode(), copy
            except Exception:
                pass
            return self._round_trip_slowly(value, limit)
        except Flaw as flaw:
            text = flaw.advising_on(value).sentence(self._place, named=self._named)
            raise InvalidPayload(text) from flaw.__cause__

    def decode(self, text: str) -> Any:
        try:
            return self._read(text)
        except Exception as error:
            flaw = _failure("read", error)
            if isinstance(error, ValidationError):
                with suppress(ValueError, TypeError):
                    flaw = flaw_in(loads(text), error)
            raise UndecodableValue(flaw.sentence(self._place, named=self._named)) from None

    def _round_trip_slowly(self, value: Any, limit: int) -> tuple[str, Any]:
        """Find the flaw, or that there is none and `==` was only too strict."""
        data = self._write_anyhow(value)
        if len(data) > limit:
            raise self._too_large(value, len(data), limit)
        try:
            copy = self._read(data)
            flaw = difference(value, copy)
        except ValidationError as error:
            raise flaw_in(value, error) from None
        except Exception as error:
            raise _failure("read back", error) from error
        if flaw:
            raise flaw
        return data.decode(), copy

    def _write_anyhow(self, value: Any) -> bytes:
        """What has no JSON form is written as null, so that reading it back shows where it is."""
        try:
            return self._write(value, warnings=False, round_trip=True, fallback=lambda _: None)
        except Exception as error:
            flaw = _failure("written", error)
            if self._named and len(value) > 1:
                for name, item in value.items():
                    self._write_anyhow({name: item})
            elif self._named:
                flaw.path = list(value)
            raise flaw from error

    def _too_large(self, value: Any, size: int, limit: int) -> PayloadTooLarge:
        if not self._named or not value:
            return too_large(self._place, size, limit)
        if len(value) == 1:
            return too_large(f"{self._place} {next(iter(value))}", size, limit)
        largest = max(
            value, key=lambda name: screen({name: value[name]}, limit, levels=self._levels)
        )
        return too_large(f"{self._place} {largest}, with the others,", size, limit)


def _failure(verb: str, error: Exception) -> Flaw:
    return Flaw(f"cannot be {verb}: {type(error).__name__}: {shorten(str(error)).rstrip('.')}")


def _checked_schema(hint: Any, place: str) -> Schema:
    try:
        return schema_for(hint)
    except Unstorable as error:
        name = hint.__name__ if isinstance(hint, type) else hint
        raise TypeError(f"{place} is declared as {name}, which cannot be stored. {error}") from None
