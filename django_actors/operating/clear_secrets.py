"""Encrypt the secrets that are stored in the clear, for `actors_migrate --reencrypt`.

A value is in the clear if its type hint was not yet a secret when the value was stored, or if
release 0.2 stored the value through a serializer that revealed the secret. Stored JSON does not say
which values are secrets, so each value is decoded and encoded again with the current type hint. A
value that does not fit the current hint stays as it is.

This module only works out the new texts. `reencrypt.py` reads, locks and writes the rows.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from django.db.models import Q

from django_actors.codec import FieldsCodec, ValueCodec, dumps, loads, sealed
from django_actors.exceptions import ActorError
from django_actors.mailbox.state import State
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.models import Delivery, Instance, Message
from django_actors.records import Origin
from django_actors.registry import ActorType, Operation, actor_types, channels, find_operation
from django_actors.registry.channels import conversion_of

#: A row's stored values by column name, with JSON as text.
Row = Mapping[str, Any]

_REPLY_COLUMNS = "reply_type", "reply_operation", "reply_arguments"
#: The columns that `encrypted_columns` needs in a row.
COLUMNS: dict[type, tuple[str, ...]] = {
    Instance: ("actor_type", "state", "state_version", "fields_set", "remembered_keys"),
    Message: ("actor_type", "operation", "arguments", "result", *_REPLY_COLUMNS),
    Delivery: ("channel", "payload", "result", *_REPLY_COLUMNS),
}


def candidates(model: type) -> Q:
    """Return the filter for the rows whose type hints may contain a secret."""
    types = [name for name, actor_type in actor_types.items() if _has_secrets(actor_type)]
    if model is Instance:
        return Q(actor_type__in=types)
    if model is Message:
        # A report repeats the result of another message, which may be of any actor type.
        reports = [Origin.REPORT] if types else []
        return Q(actor_type__in=types) | Q(reply_type__in=types) | Q(origin__in=reports)
    channel_names = [
        name
        for name, channel in channels.items()
        if any(codec.has_secrets for codec in channel.conversion.codecs or ())
    ]
    return Q(channel__in=channel_names) | Q(reply_type__in=types)


def encrypted_columns(model: type, row: Row) -> dict[str, Any]:
    """Return the new text of each column that changes when the row's secrets are encrypted."""
    if model is Instance:
        return _encrypted_state(row) | _changed_columns(
            row, remembered_keys=_encrypted_remembered(row)
        )
    if model is Message:
        operation = find_operation(row["actor_type"], row["operation"])
        values = {
            "arguments": _encrypted_arguments(operation, _json(row, "arguments")),
            "result": _encrypted_value(
                operation.result if operation else None, _json(row, "result")
            ),
        }
    else:
        codecs = conversion_of(row["channel"]).codecs or (None, None)
        values = {
            name: _encrypted_value(codec, _json(row, name))
            for name, codec in zip(("payload", "result"), codecs, strict=True)
        }
    if reply := _json(row, "reply_arguments"):
        # "bound" holds the arguments that `functools.partial` gave the `reply_to` operation.
        reply_to = find_operation(row["reply_type"], row["reply_operation"])
        values["reply_arguments"] = {
            **reply,
            "bound": _encrypted_arguments(reply_to, reply["bound"]),
        }
    return _changed_columns(row, **values)


def _has_secrets(actor_type: ActorType) -> bool:
    codecs = [codec for each in actor_type.operations.values() for codec in each.build_codecs()]
    return actor_type.state.has_secrets or any(codec.has_secrets for codec in codecs)


def _json(row: Row, column: str) -> Any:
    return row[column] and loads(row[column])


def _changed_columns(row: Row, **values: Any) -> dict[str, Any]:
    """Return as JSON text each of `values` that has more encrypted secrets than the row's column.

    Comparing the texts would not do, because encrypting a secret twice yields two different texts.
    """
    texts = {column: dumps(value) for column, value in values.items()}
    return {column: text for column, text in texts.items() if _has_more_secrets(text, row[column])}


def _has_more_secrets(text: str, earlier: str | None) -> bool:
    return text.count(sealed.STORED) > (earlier or "").count(sealed.STORED)


def _encrypted_value(codec: ValueCodec | FieldsCodec | None, stored: Any) -> Any:
    """Return a stored value with its secrets encrypted."""
    if codec and codec.has_secrets and stored is not None:
        with suppress(ActorError):
            return loads(codec.rewrite(dumps(stored)))
    return stored


def _encrypted_state(row: Row) -> dict[str, Any]:
    """Return the columns that change when the secrets in an actor's state are encrypted."""
    actor_type = actor_types[row["actor_type"]]
    # State with an older `state_version` is encrypted when it is migrated.
    if (
        row["state"]
        and actor_type.state.has_secrets
        and row["state_version"] == actor_type.cls.state_version
    ):
        stored = InstanceRow(0, row["state"], row["state_version"], fields_set=row["fields_set"])
        state = State(actor_type, stored)
        with suppress(ActorError):
            text, fields_set, _ = state.encode(state.load())
            if _has_more_secrets(text, row["state"]):
                return {"state": text, "fields_set": fields_set}
    return {}


def _encrypted_remembered(row: Row) -> list[dict[str, Any]]:
    """Return an actor's recent idempotency keys, with the secrets in their arguments encrypted."""
    entries: list[dict[str, Any]] = _json(row, "remembered_keys") or []
    for entry in entries:
        if "arguments" in entry:
            operation = find_operation(row["actor_type"], entry["operation"])
            entry["arguments"] = _encrypted_arguments(operation, entry["arguments"])
    return entries


def _encrypted_arguments(operation: Operation | None, stored: dict[str, Any]) -> dict[str, Any]:
    """Return an operation's stored arguments, with their secrets encrypted."""
    if operation is None:
        return stored
    # A `reply_to` operation takes a report as one argument, which the codec does not handle.
    name = operation.report_parameter
    others = {key: value for key, value in stored.items() if key != name}
    arguments: dict[str, Any] = stored | _encrypted_value(operation.arguments, others)
    if name and isinstance(report := stored.get(name), dict):
        arguments[name] = _encrypted_report(operation, report)
    return arguments


def _encrypted_report(reply_to: Operation, report: dict[str, Any]) -> dict[str, Any]:
    """Return a stored report with its secrets encrypted.

    A `MessageReport` has an "outcome", and a `DeliveryReport` has a "payload" and a "result".
    """
    if outcome := report.get("outcome"):
        source = find_operation(report.get("actor_type", ""), report.get("operation", ""))
        result = _encrypted_value(source.result if source else None, outcome["result"])
        return {**report, "outcome": {**outcome, "result": result}}
    named = zip(("payload", "result"), reply_to.report_codecs or (), strict=False)
    return report | {name: _encrypted_value(codec, report.get(name)) for name, codec in named}
