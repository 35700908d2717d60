"""Get pydantic's core schema for a type hint, and rewrite the schema for exact storage.

A core schema is a tree of dicts (*nodes*), from which pydantic-core builds a validator and a
serializer. Pydantic's own schema coerces types, renames fields by alias, omits excluded fields and
ignores unknown fields. Each of those would change a stored value, so the rewrite turns them off,
whatever a model's own configuration says. Strictness is set on each scalar, because pydantic's
strict mode cannot read JSON that has passed through a `before` validator.

Throughout, `client` is true if the schema will read an HTTP client's parsed JSON and not stored
text, and `key` is true within a dict's key, which JSON always writes as text.
"""

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from pydantic_core import PydanticSerializationUnexpectedValue, core_schema

from django_actors.codec import secrets
from django_actors.codec.flaws import MODEL_LABEL
from django_actors.codec.parts import fields_of
from django_actors.codec.scalars import (
    READERS,
    WRITERS,
    enum_reader,
    literal_reader,
    read_decimal,
    read_float,
    text_reader,
)
from django_actors.codec.secrets import TO_SEAL, SchemaSecrets, refusing_masks

Schema = Any

CONFIG = core_schema.CoreConfig(strict=False, ser_json_bytes="base64", loc_by_alias=False)
#: The keys of a node under which there are further nodes to rewrite.
_KEYS_OF_SUBSCHEMAS = {
    *("schema", "items_schema", "values_schema", "extras_schema", "arguments_schema", "fields"),
    *("choices", "steps", "definitions", "json_schema", "lax_schema", "strict_schema"),
    *("serialization", "return_schema"),
}
#: The keys of a node that the rewrite removes. Most of them rename, add or omit fields.
_DROPPED_KEYS = {
    *("alias", "validation_alias", "serialization_alias", "computed_fields", "init", "strict"),
    *("serialization_exclude", "serialization_exclude_if", "metadata", TO_SEAL),
}
#: The keys of a rewritten list or dict that has no rule of its own, apart from its elements' hints.
_KEYS_OF_PLAIN_COLLECTION = {"type", "items_schema", "keys_schema", "values_schema", "fail_fast"}
#: Node types: scalars, types that cannot be stored, and types that cannot be a dict's key.
_SCALARS = {"str", "bool", "int", "float", "enum", "literal", *READERS}
_UNSTORABLE = {"callable", "generator", "is-subclass"}
_COMPOUND = {"tuple", "frozenset", "dataclass", "model", "call", "named-tuple"}
# Pydantic's serializers for numbers would write True as 1, and the round trip would not notice,
# since `True == 1`. This serializer writes `true`, which the strict validator refuses.
_WRITE_UNCHANGED = {"serialization": {"type": "any"}}
_FIX = "Use plain values, a dataclass or a pydantic model; for a Django model, its primary key."


class UnstorableHint(Exception):
    """No value of a type hint can be stored. The message says what to use instead."""


class StorageSchemas(NamedTuple):
    """The schemas by which the values of one type hint are stored.

    A hint with no secret (`SecretStr` or `SecretBytes`) has only `declared`. A hint with a secret
    usually has only `sealed`. If the project has its own serializer around a secret, the hint has
    `declared`, and also `sealed` if the hint can be stored without that serializer.
    """

    #: Uses the hint's own serializers, and encrypts nothing.
    declared: Schema | None
    #: Encrypts each secret, and bypasses the project's serializers around secrets.
    sealed: Schema | None
    has_secrets: bool


def storage_schemas(hint: Any) -> StorageSchemas:
    """Return the schemas for one value, or raise `UnstorableHint`."""
    schema = _pydantic_schema(hint)
    found, sealed = SchemaSecrets(schema), None
    if found.has_secrets:
        try:
            sealed = _rewrite(found.for_sealing(), client=False)
        except UnstorableHint:
            # The project's serializers may still store the hint, if they cover every secret.
            if found.has_bare_secret:
                raise
    is_only_sealed = sealed and not found.has_serializers
    declared = None if is_only_sealed else _rewrite(schema, client=False)
    return StorageSchemas(declared, sealed, found.has_secrets)


def object_storage_schemas(hints: Mapping[str, Any]) -> StorageSchemas:
    """Return the schemas for a dict of named values, or raise `UnstorableHint`."""
    declared, sealed, has_secrets = storage_schemas(_as_tuple_hint(hints))
    return StorageSchemas(
        declared and _as_object(hints, declared), sealed and _as_object(hints, sealed), has_secrets
    )


def client_schema(hints: Mapping[str, Any]) -> tuple[Schema, bool]:
    """Return the schema that reads a client's parsed JSON object, and whether it has secrets."""
    schema = _pydantic_schema(_as_tuple_hint(hints))
    has_secrets = SchemaSecrets(schema).has_secrets
    checked = refusing_masks(schema) if has_secrets else schema
    return _as_object(hints, _rewrite(checked, client=True)), has_secrets


def _pydantic_schema(hint: Any) -> Schema:
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(hint)
        adapter.rebuild(raise_errors=True)
    except PydanticUndefinedAnnotation as error:
        raise UnstorableHint(f"Define {error.name} at the top level of its module.") from error
    except PydanticUserError as error:
        if error.code == "typed-dict-version":
            raise UnstorableHint(
                "On Python 3.11, import TypedDict from typing_extensions."
            ) from None
        raise UnstorableHint(_FIX) from None
    return adapter.core_schema


def _as_tuple_hint(hints: Mapping[str, Any]) -> Any:
    """Return `tuple[A, B, ...]` of the hints, so that pydantic builds one schema for them all.

    The hints then share their definitions, and no name can clash with an attribute of pydantic's.
    """
    return tuple.__class_getitem__(tuple(hints.values()))


def _as_object(hints: Mapping[str, Any], whole: Schema) -> Schema:
    """Turn the schema of `_as_tuple_hint` into that of a dict, with optional and extra names."""
    shared = whole["type"] == "definitions"
    items = (whole["schema"] if shared else whole)["items_schema"]
    fields = {
        name: core_schema.typed_dict_field(items[i], required=False) for i, name in enumerate(hints)
    }
    schema = core_schema.typed_dict_schema(fields, extra_behavior="allow", config=CONFIG)
    return {**whole, "schema": schema} if shared else schema


def _rewrite(node: Any, client: bool, *, key: bool = False) -> Any:
    """Return a rewritten copy of a node. The original belongs to a model, and must not change."""
    if isinstance(node, list | tuple):
        return type(node)(_rewrite(item, client, key=key) for item in node)
    if not isinstance(node, dict):
        return node
    kind = node.get("type")
    # This dict is not a node, but maps field names or a tagged union's tags to nodes.
    if not isinstance(kind, str) and not isinstance(node.get("name"), str):
        return {name: _rewrite(item, client, key=key) for name, item in node.items()}
    if kind in _UNSTORABLE or node.get("init_only") or node.get("cls") is type:
        raise UnstorableHint(f"An iterator, function, class or InitVar has no stored form. {_FIX}")
    if key and kind in _COMPOUND:
        raise UnstorableHint(
            "A dict's keys must be simple values, such as str, int, UUID or an enum."
        )
    if not client and (secret := node.get(TO_SEAL)):
        return _rewrite_secret(secret, node, key)
    schema = {
        name: _rewrite(item, client, key=key) if name in _KEYS_OF_SUBSCHEMAS else item
        for name, item in node.items()
        if name not in _DROPPED_KEYS and name != "ref"
    }
    if "keys_schema" in schema:
        schema["keys_schema"] = _rewrite(schema["keys_schema"], client, key=True)
    if "config" in schema:
        schema["config"] = {**schema["config"], **CONFIG}
    schema = (
        _rewrite_scalar(schema, client, key)
        if kind in _SCALARS
        else _rewrite_container(schema, client)
    )
    return {**schema, "ref": node["ref"]} if "ref" in node else schema


def _rewrite_secret(cls: type[secrets.Secret], node: Schema, key: bool) -> Schema:
    """Return a node that encrypts a secret when writing, and decrypts it when reading."""
    if key:
        raise UnstorableHint("A secret cannot be a dict's key.")
    plain = _rewrite({name: item for name, item in node.items() if name != "ref"}, client=True)
    schema = secrets.stored_schema(cls, plain)
    return {**schema, "ref": node["ref"]} if "ref" in node else schema


def _rewrite_scalar(schema: Schema, client: bool, key: bool) -> Schema:
    """Make a scalar's node strict, and add the reader and writer that its type needs."""
    match kind := schema["type"]:
        case "str" | "bool":
            return {**schema, "strict": not key}
        case "int":
            return {**_WRITE_UNCHANGED, **schema, "strict": not key}
        case "float":
            finite = {**_WRITE_UNCHANGED, **schema, "strict": not key, "allow_inf_nan": False}
            return _with_reader(read_float, finite) if client else finite
        case "decimal" if client:
            return _with_reader(read_decimal, {**schema, "strict": True})
        case "enum":
            return _with_reader(enum_reader(schema["cls"], key), {**schema, "strict": True})
        case "literal" if all(type(choice) is str for choice in schema["expected"]):
            return schema
        case "literal":
            return _with_reader(
                literal_reader(schema["expected"], key), {**_WRITE_UNCHANGED, **schema}
            )
    if kind in WRITERS:
        schema.setdefault("serialization", _serializer(*WRITERS[kind]))
    return _with_reader(text_reader(kind), {**schema, "strict": True})


def _rewrite_container(schema: Schema, client: bool) -> Schema:
    """Adjust a node that is not a scalar. Its children have been rewritten already."""
    match schema:
        case {"type": "json-or-python", "json_schema": form} if client:
            # A client's input is parsed before it is validated, but must follow the rules for JSON.
            return form
        case {"type": "list" | "tuple" | "set" | "frozenset" | "dict"}:
            return {**schema, "fail_fast": True}
        case {"type": "typed-dict" | "dataclass-args" | "model-fields"}:
            allowed = schema.get("extra_behavior") == "allow"
            return {**schema, "extra_behavior": "allow" if allowed else "forbid"}
        case {"type": "dataclass", "cls": cls}:
            # Pydantic-core would reuse the class's own validator and ignore the rewritten node,
            # unless the node has a generic origin.
            return {"generic_origin": cls, **schema}
        case {"type": "tagged-union", "choices": choices}:
            # A tag that is an enum member is read from JSON as its value.
            by_value = {getattr(tag, "value", tag): choice for tag, choice in choices.items()}
            return {**schema, "choices": choices | by_value}
        case {"type": "model"}:
            return _rewrite_model(schema, client)
        case {"type": "call", "function": named_tuple, "arguments_schema": arguments}:
            items = [item["schema"] for item in arguments["arguments_schema"]]
            writer = _serializer(named_tuple, tuple, core_schema.tuple_schema(items))
            return {"serialization": writer, **schema}
        case {"lax_schema": {"function": {"function": collections.OrderedDict}, "schema": form}}:
            # Pydantic 2.12 writes in the order of insertion, ignoring move_to_end().
            writer = _serializer(collections.OrderedDict, lambda value: dict(value.items()), form)
            return {**schema, "serialization": writer}
        case {"type": "union"}:
            return secrets.with_secrets_first(schema)
    return schema


class _ClientFields(dict[str, Any]):
    """A model's validated fields with defaults filled in. `given` names those the client sent."""

    def __init__(self, written: dict[str, Any], read: Callable[[Any], dict[str, Any]]) -> None:
        super().__init__(read(written))
        self.given = set(written)


def has_models(node: Any) -> bool:
    """Return whether a rewritten schema contains a pydantic model."""
    return _has_text(node, MODEL_LABEL)


def has_validators_with_info(node: Any) -> bool:
    """Return whether a schema has a validator that can read other fields, through `info.data`."""
    return _has_text(node, "with-info")


def _has_text(node: Any, start: str) -> bool:
    if isinstance(node, dict | list | tuple):
        parts = node.values() if isinstance(node, dict) else node
        return any(_has_text(part, start) for part in parts)
    return isinstance(node, str) and node.startswith(start)


def divisible_names(whole: Schema) -> frozenset[str]:
    """Return the names, in a schema of named values, whose list or dict may be converted in parts.

    Such a field has no constraint, validator or serializer that would have to see all its elements.
    """

    def is_divisible(node: Schema) -> bool:
        if node["type"] == "nullable" and node.keys() == {"type", "schema"}:
            return is_divisible(node["schema"])
        return node["type"] in ("list", "dict", "any") and node.keys() <= _KEYS_OF_PLAIN_COLLECTION

    fields = (whole["schema"] if whole["type"] == "definitions" else whole)["fields"]
    return frozenset(name for name, field in fields.items() if is_divisible(field["schema"]))


def _rewrite_model(schema: Schema, client: bool) -> Schema:
    """Return a node that converts a pydantic model by way of a dict of its fields.

    For a node of the type `model`, pydantic-core would reuse the class's own schema and ignore the
    rewritten one. The instance is built as unpickling builds it, so nothing is validated twice.
    """
    cls, inner = schema["cls"], schema["schema"]
    if schema.get("root_model"):
        writer = _serializer(cls, lambda model: model.root, inner)
        return core_schema.no_info_after_validator_function(
            cls.model_construct, inner, serialization=schema.get("serialization", writer)
        )
    declared = cls.model_fields
    allows_extra = schema["config"].get("extra_fields_behavior") == "allow"

    def as_dict(node: Schema) -> Schema:
        if node["type"] != "model-fields":
            return {**node, "schema": as_dict(node["schema"])}
        fields = {
            name: core_schema.typed_dict_field(
                field["schema"], required=field["schema"]["type"] != "default"
            )
            for name, field in node["fields"].items()
        }
        plain = core_schema.typed_dict_schema(
            fields,
            extras_schema=node.get("extras_schema"),
            extra_behavior="allow" if allows_extra else "forbid",
            config=schema["config"],
        )
        return (
            core_schema.no_info_wrap_validator_function(_ClientFields, plain) if client else plain
        )

    def build(fields: dict[str, Any]) -> Any:
        model = cls.__new__(cls)
        names = fields.given if isinstance(fields, _ClientFields) else set(fields)
        extra = {name: fields.pop(name) for name in list(fields) if name not in declared}
        model.__setstate__(
            {
                "__dict__": fields,
                "__pydantic_fields_set__": names,
                "__pydantic_extra__": extra if allows_extra else None,
                "__pydantic_private__": None,
            }
        )
        if "post_init" in schema:
            model.model_post_init(None)
        return model

    form = as_dict(inner)
    # Wrap the dict in a union of one member, whose label puts the model's name into error
    # locations. No other way to do that is free at run time.
    labelled = core_schema.union_schema(
        [(form, f"{MODEL_LABEL}{cls.__name__}")], auto_collapse=False
    )
    return core_schema.no_info_after_validator_function(
        build,
        labelled,
        serialization=schema.get("serialization", _serializer(cls, fields_of, form)),
    )


def _with_reader(read: Callable[[Any], Any], schema: Schema) -> Schema:
    return core_schema.no_info_before_validator_function(read, schema)


def _serializer(cls: type, write: Callable[[Any], Any], form: Schema = None) -> Schema:
    """Return a serializer that calls `write` on instances of `cls`. `form` describes its output."""

    def checked(value: Any) -> Any:
        if isinstance(value, cls):
            return write(value)
        # This exception makes a union try its next member type.
        raise PydanticSerializationUnexpectedValue(f"Expected {cls.__name__}")

    return core_schema.plain_serializer_function_ser_schema(checked, return_schema=form)
