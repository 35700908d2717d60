"""Write a value as JSON and read it back, by a pydantic schema from `schemas.py`.

The codecs in `typed.py` each hold one converter. Every write is a *round trip*: the JSON is read
back at once, and the value is refused unless the copy is equal.

`Converter` serves type hints that have no secret (`SecretStr` or `SecretBytes`), and its subclasses
serve hints that have one. To *seal* a secret is to encrypt it for storage. A `Flaw` is the internal
exception that says what is wrong with a value; callers see `InvalidPayload` on a write, and
`UndecodableValue` on a read.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import SchemaError, SchemaSerializer, SchemaValidator, ValidationError

from django_actors import keyring
from django_actors.codec import redaction, sealed, secrets
from django_actors.codec.comparison import difference
from django_actors.codec.flaws import (
    DATABASE_ERRORS,
    Flaw,
    failure,
    flaw_in,
    hiding_values,
    too_large,
)
from django_actors.codec.plain import MAX_DEPTH, dumps, loads, screen
from django_actors.codec.schemas import CONFIG, Schema, StorageSchemas
from django_actors.exceptions import (
    InvalidPayload,
    PayloadTooLarge,
    SecretUnavailable,
    UndecodableValue,
)

#: None for a single value. For a dict of named values, the names that have a type hint.
Names = Collection[str] | None


def converter_for(schemas: StorageSchemas, place: str, names: Names = None) -> "Converter":
    """Return the right kind of converter for a hint's schemas. `place` starts each error."""
    if not schemas.has_secrets:
        return Converter(schemas.declared, place, names)
    if schemas.declared is None:
        return _SealingConverter(schemas.sealed, place, names)
    return _CustomSerializerConverter(schemas, place, names)


class Converter:
    """Converts between values and JSON text by one schema. This class encrypts nothing."""

    def __init__(self, schema: Schema, place: str, names: Names) -> None:
        try:
            self._write = SchemaSerializer(schema, CONFIG).to_json
            self._read = SchemaValidator(schema, CONFIG).validate_json
        except SchemaError as error:
            raise TypeError(f"{place} has a type hint that cannot be stored: {error}") from error
        self._place = place
        self._names, self._named = names, names is not None
        self._whole_place = f"{place}s" if self._named else place
        # The dict around named values does not count towards their depth.
        self._levels = MAX_DEPTH + 1 if self._named else MAX_DEPTH

    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]:
        """Return the value's JSON, of at most `limit` bytes, and a copy read from that JSON."""
        try:
            size = screen(value, limit, levels=self._levels)
            if size > limit:
                raise self._too_large(value, size, limit)
            # This is the fast path. After any failure, the slow path repeats the work in order to
            # explain the failure.
            try:
                data = self._write(value, warnings="error", round_trip=True)
                if len(data) <= limit and (copy := self._read(data)) == value:
                    return data.decode(), copy
            except DATABASE_ERRORS:
                raise
            except Exception:
                pass
            return self._round_trip_slowly(value, limit)
        except Flaw as flaw:
            text = flaw.with_django_advice(value).sentence(self._place, named=self._named)
            raise InvalidPayload(text) from flaw.__cause__

    def decode(self, text: str) -> Any:
        """Return the value of stored JSON, or raise `UndecodableValue` or `SecretUnavailable`."""
        if sealed.STORED not in text:
            return self._decode(text)
        value = hiding_values(lambda: self._decode(sealed.for_parsing(text)))
        if any(map(secrets.is_sealed, self._hinted_leaves(value))):
            # During a deploy that changes a hint from `str` to `SecretStr`, the older code must not
            # use the encrypted text as if it were the value.
            raise SecretUnavailable(
                f"{self._whole_place}: a secret is stored where the hint is not SecretStr "
                "or SecretBytes."
            )
        return value

    def _hinted_leaves(self, value: Any) -> Iterator[Any]:
        """Yield the scalars within the value, leaving out names that have no type hint."""
        names = self._names
        return secrets.leaves(value if names is None else [value.get(name) for name in names])

    def _decode(self, text: str) -> Any:
        try:
            return self._read(text)
        except SecretUnavailable as error:
            raise SecretUnavailable(
                f"{self._whole_place}: a secret cannot be read. {error}"
            ) from None
        except Exception as error:
            flaw = failure("read", error)
            if isinstance(error, ValidationError):
                with suppress(ValueError, TypeError):
                    flaw = flaw_in(loads(text), error)
            raise UndecodableValue(flaw.sentence(self._place, named=self._named)) from None

    def _round_trip_slowly(self, value: Any, limit: int) -> tuple[str, Any]:
        """Repeat a failed round trip, and raise a `Flaw` that says what is wrong and where.

        The round trip succeeds after all if only `==` was too strict.
        """
        data = self._write_leniently(value)
        if len(data) > limit:
            raise self._too_large(value, len(data), limit)
        try:
            copy = self._read(data)
            flaw = difference(value, copy)
        except ValidationError as error:
            raise flaw_in(value, error) from None
        except DATABASE_ERRORS:
            raise
        except Exception as error:
            raise failure("read back", error) from error
        if flaw:
            raise flaw
        return data.decode(), copy

    def _write_leniently(self, value: Any) -> bytes:
        """Write the JSON with null for each object that has no JSON form.

        Reading the null back then fails at that object's path. If even this write fails, named
        values are written one at a time to find the name at fault.
        """
        try:
            return self._write(value, warnings=False, round_trip=True, fallback=lambda _: None)
        except Exception as error:
            flaw = failure("written", error)
            if self._named and len(value) > 1:
                for name, item in value.items():
                    self._write_leniently({name: item})
            elif self._named:
                flaw.path = list(value)
            raise flaw from error

    def _too_large(self, value: Any, size: int, limit: int) -> PayloadTooLarge:
        """Return the error for a value over the limit. Among named values, it names the largest."""
        if not self._named or not value:
            return too_large(self._place, size, limit)
        if len(value) == 1:
            return too_large(f"{self._place} {next(iter(value))}", size, limit)
        largest = max(
            value, key=lambda name: screen({name: value[name]}, limit, levels=self._levels)
        )
        return too_large(f"{self._place} {largest}, with the others,", size, limit)


class _SecretConverter(Converter):
    """The base for hints that have a secret.

    Its errors quote no value, and it tells `redaction` about each secret that it reads.
    """

    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]:
        return hiding_values(lambda: Converter.round_trip(self, value, limit))

    def decode(self, text: str) -> Any:
        value = hiding_values(lambda: Converter.decode(self, text))
        redaction.note(value)
        return value

    def _with_whole_values_decrypted(self, text: str) -> str:
        """Return the JSON with each value that `secrets.seal_json` encrypted as a whole decrypted.

        Values under a name that has no type hint are left as they are.
        """
        if sealed.STORED not in text:
            return text
        stored, names = loads(text), self._names
        try:
            if names is None:
                return dumps(secrets.open_json(stored))
            return dumps(stored | secrets.open_json({n: stored[n] for n in names if n in stored}))
        except SecretUnavailable as error:
            raise SecretUnavailable(
                f"{self._whole_place}: a secret cannot be read. {error}"
            ) from None

    def _require_key(self) -> None:
        try:
            keyring.current()
        except SecretUnavailable as error:
            raise SecretUnavailable(f"{self._whole_place}: a secret needs a key. {error}") from None


class _SealingConverter(_SecretConverter):
    """Encrypts each secret separately. This is the usual converter for a hint with a secret."""

    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]:
        text, copy = super().round_trip(value, limit)
        text, found = sealed.for_storing(text), list(filter(None, secrets.secrets_in(copy)))
        redaction.note(found)
        if text.count(sealed.STORED) < len(found):
            raise InvalidPayload(
                f"{self._whole_place} would have a secret stored in the clear. "
                "Remove the Json hint, or the plain validator, that is around it."
            )
        return text, copy

    def decode(self, text: str) -> Any:
        with suppress(UndecodableValue):
            return super().decode(text)
        # The hint may have had a custom serializer when the value was stored, and then the value
        # may have been encrypted as a whole.
        return hiding_values(
            lambda: _SecretConverter.decode(self, self._with_whole_values_decrypted(text))
        )

    def _round_trip_slowly(self, value: Any, limit: int) -> tuple[str, Any]:
        # Pydantic would report a missing encryption key as a fault in the value.
        if any(secrets.secrets_in(value)):
            self._require_key()
        return super()._round_trip_slowly(value, limit)


class _CustomSerializerConverter(_SecretConverter):
    """For a hint in which the project's own serializer could write a secret as plain text.

    The converter first tries to bypass that serializer and encrypt each secret separately. If that
    round trip fails, as it does when the hint's validators read only the serializer's output, the
    output is encrypted as a whole. Both forms can be read, and so can an unencrypted value.
    """

    def __init__(self, schemas: StorageSchemas, place: str, names: Names) -> None:
        super().__init__(schemas.declared, place, names)
        self._sealing = schemas.sealed and _SealingConverter(schemas.sealed, place, names)

    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]:
        if not self._has_secret(value, limit):
            return super().round_trip(value, limit)
        self._require_key()
        if not self._sealing:
            return self._seal_as_written(value, limit)
        try:
            return self._sealing.round_trip(value, limit)
        except InvalidPayload:
            with suppress(InvalidPayload):
                return self._seal_as_written(value, limit)
            raise

    def _seal_as_written(self, value: Any, limit: int) -> tuple[str, Any]:
        return hiding_values(lambda: self._seal_whole(value, limit))

    def _seal_whole(self, value: Any, limit: int) -> tuple[str, Any]:
        """Encrypt the serializer's whole output or, for named values, each one with a secret."""
        text, copy = super().round_trip(value, limit)
        redaction.note(copy)
        written = loads(text)
        if self._named:
            holders = (name for name in value if any(secrets.secrets_in(value[name])))
            text = dumps(written | {name: secrets.seal_json(written[name]) for name in holders})
        else:
            text = dumps(secrets.seal_json(written))
        if (size := len(text.encode())) > limit:
            raise self._too_large(value, size, limit)
        return text, copy

    def decode(self, text: str) -> Any:
        return hiding_values(lambda: self._decode_any_form(text))

    def _decode_any_form(self, text: str) -> Any:
        """Read JSON whose secrets were encrypted separately, as a whole, or not at all."""
        opened = self._with_whole_values_decrypted(text)
        # Only names that have a type hint decide which form the JSON is in. A secret under any
        # other name stays encrypted.
        if self._sealing and any(map(secrets.is_sealed, self._hinted_leaves(loads(opened)))):
            return self._sealing.decode(opened)
        return super().decode(opened)

    def _has_secret(self, value: Any, limit: int) -> bool:
        # Screen the value before walking it, since it may contain a cycle. A value that fails the
        # screening is refused later, when it is written.
        with suppress(Flaw):
            fits = screen(value, limit, levels=self._levels) <= limit
            return fits and any(secrets.secrets_in(value))
        return False
