"""The codecs that the rest of the library uses to store values by their type hints.

A codec is built once, when an actor or a channel is registered, and raises `TypeError` then if a
hint cannot be stored. `encode` raises `InvalidPayload` for a value that would not be read back
equal, and `PayloadTooLarge` for one over the limit. `decode` raises `UndecodableValue` for stored
JSON that does not fit the hint. `converters.py` does the work.
"""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from django_actors.codec import fields_set
from django_actors.codec.converters import converter_for
from django_actors.codec.flaws import Flaw
from django_actors.codec.plain import dumps, loads, screen
from django_actors.codec.schemas import (
    StorageSchemas,
    UnstorableHint,
    divisible_names,
    has_models,
    has_validators_with_info,
    object_storage_schemas,
    storage_schemas,
)
from django_actors.codec.sealed import mask

#: A size limit, in bytes, for rewriting a value that was accepted when it was first stored.
_NO_LIMIT = 2**31


class ValueCodec:
    """Stores one value, such as a result. `place` starts each error: "Cart.add: result"."""

    def __init__(self, hint: Any, *, place: str) -> None:
        schemas = _schemas_or_type_error(hint, place)
        self._converter = converter_for(schemas, place)
        self.has_secrets = schemas.has_secrets
        self._has_models = has_models(schemas)
        scalars = (type(None), bool, int, str)
        exact = type(None) if hint is None else hint
        #: Values of exactly these types always come back equal, so they are not read back.
        self._verbatim = [kind for kind in scalars if hint is Any or exact is kind]

    def encode(self, value: Any, *, limit: int) -> str:
        """Return the value as compact JSON of at most `limit` bytes."""
        if type(value) in self._verbatim:
            try:
                if screen(value, limit) <= limit and len(data := to_json(value)) <= limit:
                    return data.decode()
            except Flaw:
                # The round trip below finds the same flaw, and words the error.
                pass
        return self._converter.round_trip(value, limit)[0]

    def fields_set_of(self, value: Any) -> str | None:
        """Return JSON that says which fields of the value's pydantic models were set explicitly.

        Return None if all were. `fields_set.py` describes the format.
        """
        tree = self._has_models and fields_set.read(value, whole_models=False)
        return dumps(tree) if tree else None

    def decode(self, text: str) -> Any:
        return self._converter.decode(text)

    def rewrite(self, text: str) -> str:
        """Decode and encode stored JSON, which encrypts values whose hint has become a secret."""
        return self.encode(self.decode(text), limit=_NO_LIMIT)

    def view(self, stored: Any, tree: fields_set.Tree | None = None) -> Any:
        """Convert parsed JSON to the hint's type, for a reader who will not store it again.

        If the hint has no secret, any encrypted secret is read as asterisks and is not an error.
        `tree` is the parsed result of `fields_set_of`.
        """
        text = dumps(stored)
        value = self.decode(text if self.has_secrets else mask(text))
        if tree:
            fields_set.apply(tree, value)
        return value


class FieldsCodec:
    """Stores named values, such as arguments or state fields, as one JSON object.

    `place` comes before the name in an error message, as in "Cart: state field".
    """

    def __init__(self, hints: Mapping[str, Any], *, place: str) -> None:
        self.names = list(hints)
        self._known = frozenset(hints)
        try:
            schemas = object_storage_schemas(hints)
        except UnstorableHint:
            # Find the hint that is at fault, so that the error can name it.
            for name, hint in hints.items():
                _schemas_or_type_error(hint, f"{place} {name}")
            raise
        self._converter = converter_for(schemas, place, self._known)
        self.has_secrets = schemas.has_secrets
        self.has_models = has_models(schemas)
        #: Whether each value may be converted by itself, and the names whose lists and dicts may
        #: then be converted in parts. See `pieces.py`.
        self.is_divisible = not (self.has_secrets or has_validators_with_info(schemas))
        self.divisible_names = divisible_names(schemas.declared or schemas.sealed)

    def encode(self, values: Mapping[str, Any], *, limit: int) -> str:
        """Return the values as compact JSON of at most `limit` bytes, in the hints' order."""
        return self.round_trip(values, limit=limit)[0]

    def round_trip(self, values: Mapping[str, Any], *, limit: int) -> tuple[str, dict[str, Any]]:
        """Return the JSON that `encode` returns, and a copy of `values` decoded from it."""
        return self._converter.round_trip({name: values[name] for name in self.names}, limit)

    def round_trip_one(self, name: str, value: Any, *, limit: int) -> tuple[str, Any]:
        """Return a JSON object that has only this value, and a copy of the value."""
        text, copy = self._converter.round_trip({name: value}, limit)
        return text, copy[name]

    def decode(self, text: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return two dicts: the decoded values that have a hint, and the rest as plain JSON.

        A name that the JSON lacks is left out, and is not an error.
        """
        values = self._converter.decode(text)
        if self._known.issuperset(values):
            return values, {}
        unknown = {name: values.pop(name) for name in list(values) if name not in self._known}
        return values, unknown

    def rewrite(self, text: str) -> str:
        """Decode and encode stored JSON, which encrypts values whose hint has become a secret.

        Values under a name that has no hint are kept unchanged.
        """
        values, unknown = self.decode(text)
        return dumps(loads(self._converter.round_trip(values, _NO_LIMIT)[0]) | unknown)


def _schemas_or_type_error(hint: Any, place: str) -> StorageSchemas:
    try:
        return storage_schemas(hint)
    except UnstorableHint as error:
        name = hint.__name__ if isinstance(hint, type) else hint
        raise TypeError(f"{place} is declared as {name}, which cannot be stored. {error}") from None
