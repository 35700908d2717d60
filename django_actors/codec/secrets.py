"""Find the secrets in a pydantic schema or a value, and encrypt and decrypt them.

A *secret* is a `SecretStr` or `SecretBytes`, and a *sealed* secret is its encrypted text, which
`sealed.py` describes. A schema is pydantic's core schema: a tree of dicts, called nodes.

`schemas.py` uses `SchemaSecrets` to mark the nodes that are secrets, and `stored_schema` to add
encryption to each. Normally each secret is encrypted separately. `seal_json` encrypts a whole value
instead, for a hint that works only with the project's own serializer.
"""

from base64 import b64encode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import SecretBytes, SecretStr
from pydantic_core import (
    PydanticCustomError,
    PydanticKnownError,
    PydanticSerializationUnexpectedValue,
    core_schema,
    from_json,
    to_json,
)

from django_actors import keyring
from django_actors.codec.parts import parts_of
from django_actors.codec.sealed import MASK, PARSED
from django_actors.exceptions import SecretUnavailable

Schema = Any
Secret = SecretStr | SecretBytes

# The plaintext starts with a tag for its type, so that a union can tell `SecretStr` from
# `SecretBytes`.
_STR, _BYTES = b"s", b"b"
#: The tag for the JSON of a whole value, as the project's own serializer wrote it.
_JSON = b"j"

#: The key that marks a node as a secret to encrypt. Its value is the secret's class.
TO_SEAL = "to_seal"
#: The keys of a node that hold data, which must not be searched for further nodes.
_NOT_SCHEMAS = {"default", "metadata", "config", "expected", "members"}


def class_of(node: Schema) -> type[Secret] | None:
    """Return the secret's class if the node is a secret, or else None.

    An optional secret, and a secret with constraints or validators, count too.
    """
    match node:
        case {"type": "function-after", "function": {"function": type() as cls}} if issubclass(
            cls, Secret
        ):
            return cls
        case (
            {"type": "nullable", "schema": inner}
            | {"type": "lax-or-strict", "lax_schema": inner}
            | {"type": "json-or-python", "json_schema": inner}
            | {"type": "chain", "steps": [inner, *_]}
            | {"function": {"function": _}, "schema": inner}
        ):
            return class_of(inner)
    return None


def stored_schema(cls: type[Secret], plain: Schema) -> Schema:
    """Wrap `plain`, the node that reads a secret's plaintext, with encryption and decryption."""

    def write(value: Any) -> str | None:
        if value is None:
            return None
        if not isinstance(value, cls):
            raise PydanticSerializationUnexpectedValue(f"Expected {cls.__name__}")
        # An empty secret has nothing to hide, so it is stored unencrypted and needs no key.
        return PARSED + keyring.current().encrypt(_tagged(value)) if value else ""

    return core_schema.no_info_before_validator_function(
        Decryptor(_STR if issubclass(cls, SecretStr) else _BYTES),
        plain,
        serialization=core_schema.plain_serializer_function_ser_schema(write),
    )


def _tagged(secret: Secret) -> bytes:
    if isinstance(secret, SecretStr):
        return _STR + str.encode(secret.get_secret_value(), errors="surrogatepass")
    return _BYTES + secret.get_secret_value()


def seal_json(value: Any) -> str:
    """Encrypt a plain JSON value as a whole, and return a sealed secret in its parsed form."""
    return PARSED + keyring.current().encrypt(_JSON + to_json(value))


def open_json(value: Any) -> Any:
    """Undo `seal_json` at any depth of plain JSON. Other secrets stay encrypted."""
    if isinstance(value, dict):
        return {key: open_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [open_json(item) for item in value]
    if is_sealed(value) and (data := _decrypt(value)).startswith(_JSON):
        return from_json(data[1:])
    return value


def _decrypt(sealed: str) -> bytes:
    data = keyring.current().decrypt(sealed.removeprefix(PARSED))
    if data is None:
        raise SecretUnavailable(f"No key in {keyring.SETTING} opens it. Put its key back.")
    return data


def refuse_mask(value: Any) -> Any:
    """Refuse the asterisks as a client's value for a secret.

    Responses show asterisks for a secret. A client that sends such a response back would otherwise
    overwrite the real secret with them.
    """
    if value == MASK:
        raise PydanticCustomError(
            "masked_secret", "it is the mask that an answer shows for a secret; send the secret"
        )
    return value


@dataclass(frozen=True, slots=True)
class Decryptor:
    """A pydantic `before` validator that turns a sealed secret into its plaintext.

    The plaintext has the form that a client would send: text, or base64 for bytes.
    """

    tag: bytes
    #: Whether to accept an unencrypted value, which was stored before its hint became a secret.
    takes_plain: bool = True

    def __call__(self, value: Any) -> Any:
        if not is_sealed(value):
            if self.takes_plain:
                return value
            raise PydanticKnownError("string_type")
        data = _decrypt(value)
        if data[:1] != self.tag:
            raise PydanticKnownError("string_type" if self.tag == _STR else "bytes_type")
        if self.tag == _STR:
            return data[1:].decode(errors="surrogatepass")
        return b64encode(data[1:]).decode()


def with_secrets_first(union: Schema) -> Schema:
    """Reorder a union's members, so that a sealed secret and a `str` are never confused.

    The secret members are tried first, accepting only sealed values. The other members come next.
    The secret members are tried again last, for a value that was stored unencrypted.
    """
    first, others, last = [], [], []
    for choice in union["choices"]:
        match choice[0] if isinstance(choice, tuple) else choice:
            case {"function": {"function": Decryptor(tag)} as function} as schema:
                only_sealed = {**function, "function": Decryptor(tag, takes_plain=False)}
                first.append({**schema, "function": only_sealed})
                last.append(choice)
            case _:
                others.append(choice)
    if not first:
        return union
    rest = [core_schema.union_schema(others)] if others else []
    return {**union, "choices": first + rest + last, "mode": "left_to_right"}


def is_sealed(value: Any) -> bool:
    """Return whether a parsed JSON value is an encrypted secret."""
    return isinstance(value, str) and value.startswith(PARSED)


def secrets_in(value: Any) -> Iterator[Secret]:
    """Yield each `SecretStr` and `SecretBytes` at any depth of a value."""
    return (leaf for leaf in leaves(value) if isinstance(leaf, Secret))


def leaves(value: Any) -> Iterator[Any]:
    """Yield everything within a value that is not a container, and any key that is a secret."""
    if (parts := parts_of(value)) is None:
        yield value
    else:
        for step, part in parts.items():
            if isinstance(step, Secret):
                yield step
            yield from leaves(part)


class SchemaSecrets:
    """Finds the secrets in pydantic's schema, and the project's own serializers around them.

    Such a serializer could write a secret as plain text, so storage has to bypass it or encrypt its
    output.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        nodes = list(_nodes(schema))
        self._by_ref = {node["ref"]: node for node in nodes if "ref" in node}
        self.has_secrets = any(map(class_of, nodes))
        self._ids_with_serializer = {
            id(node)
            for node in nodes
            if self.has_secrets and _has_own_serializer(node) and self._holds_secret(node, set())
        }
        self.has_serializers = bool(self._ids_with_serializer)
        #: True if some secret is outside all of the project's serializers.
        self.has_bare_secret = self.has_secrets and self._holds_secret(
            schema, set(self._ids_with_serializer)
        )

    def for_sealing(self) -> Schema:
        """Return a copy of the schema without those serializers, and with `TO_SEAL` on secrets."""
        return self._copy(self._schema)

    def _holds_secret(self, node: Any, skipped_ids: set[int]) -> bool:
        """Return whether a secret can be reached from the node without passing a skipped node.

        Each visited node is added to `skipped_ids`, since a schema may be recursive.
        """
        if id(node) in skipped_ids:
            return False
        skipped_ids.add(id(node))
        match node:
            case {"type": "definitions", "schema": inner}:
                return self._holds_secret(inner, skipped_ids)
            case {"type": "definition-ref", "schema_ref": name}:
                return self._holds_secret(self._by_ref.get(name), skipped_ids)
            case {"type": "function-after"} if class_of(node) and not class_of(node["schema"]):
                return True
        return any(self._holds_secret(part, skipped_ids) for part in _children(node).values())

    def _copy(self, node: Any) -> Any:
        parts = {step: self._copy(part) for step, part in _children(node).items()}
        if isinstance(node, list | tuple):
            return type(node)(parts.values())
        if not isinstance(node, dict):
            return node
        copy = node | parts
        if id(node) in self._ids_with_serializer:
            del copy["serialization"]
        return {**copy, TO_SEAL: cls} if (cls := class_of(node)) else copy


def refusing_masks(node: Any) -> Any:
    """Return a copy of the schema in which secrets, and unions with one, refuse the asterisks."""
    if isinstance(node, list | tuple):
        return type(node)(map(refusing_masks, node))
    if not isinstance(node, dict):
        return node
    copy = dict(node)
    if not class_of(node):
        copy |= {step: refusing_masks(part) for step, part in _children(node).items()}
    if not _may_be_secret(node):
        return copy
    ref = copy.pop("ref", None)
    return core_schema.no_info_before_validator_function(refuse_mask, copy, ref=ref)


def _may_be_secret(node: Any) -> bool:
    match node:
        case {"type": "union", "choices": choices}:
            return any(_may_be_secret(c[0] if isinstance(c, tuple) else c) for c in choices)
    return class_of(node) is not None


def _is_schema(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("type"), str)


def _children(node: Any) -> Mapping[Any, Any]:
    if _is_schema(node):
        return {name: part for name, part in node.items() if name not in _NOT_SCHEMAS}
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def _nodes(node: Any) -> Iterator[Schema]:
    if _is_schema(node):
        yield node
    for part in _children(node).values():
        yield from _nodes(part)


def _has_own_serializer(node: Schema) -> bool:
    """Return whether the project gave this node a serializer.

    Pydantic's `get_secret_value` counts as the project's, since it reveals the secret.
    """
    function = node.get("serialization", {}).get("function")
    function = getattr(function, "func", function)
    is_pydantics = str(getattr(function, "__module__", "")).startswith("pydantic.")
    return function is not None and (not is_pydantics or function.__name__ == "get_secret_value")
