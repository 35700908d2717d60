"""Encrypt the secrets that are stored in the clear, for `actors_migrate --reencrypt`.

A value is in the clear if its type hint was not yet a secret when the value was stored, or if 0.2
stored the value through a serializer that revealed the secret. Stored JSON does not say which
values are secrets, so each value is read and written again with the current type hint. A value that
does not fit the current hint stays as it is.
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

Row = Mapping[str, Any]

_REPLY = "reply_type", "reply_operation", "reply_arguments"
#: What `encrypted` reads of a row.
COLUMNS: dict[type, tuple[str, ...]] = {
    Instance: ("actor_type", "state", "state_version", "fields_set", "remembered_keys"),
    Message: ("actor_type", "operation", "arguments", "result", *_REPLY),
    Delivery: ("channel", "payload", "result", *_REPLY),
}


def candidates(model: type) -> Q:
    """Return the filter for the rows whose hints hold a secret."""
    types = [name for name, kind in actor_types.items() if _has_secrets(kind)]
    if model is Instance:
        return Q(actor_type__in=types)
    if model is Message:
        reports = [Origin.REPORT] if types else []
        return Q(actor_type__in=types) | Q(reply_type__in=types) | Q(origin__in=reports)
    typed = [
        name
        for name, channel in channels.items()
        if any(codec.has_secrets for codec in channel.conversion.codecs or ())
    ]
    return Q(channel__in=typed) | Q(reply_type__in=types)


def encrypted(model: type, row: Row) -> dict[str, Any]:
    """Return the columns of the row that change when its clear secrets are encrypted."""
    if model is Instance:
        return _state(row) | _changed(row, remembered_keys=_remembered(row))
    if model is Message:
        operation = find_operation(row["actor_type"], row["operation"])
        values = {
            "arguments": _arguments(operation, _loaded(row, "arguments")),
            "result": _value(operation.result if operation else None, _loaded(row, "result")),
        }
    else:
        codecs = conversion_of(row["channel"]).codecs or (None, None)
        values = {
            name: _value(codec, _loaded(row, name))
            for name, codec in zip(("payload", "result"), codecs, strict=True)
        }
    if reply := _loaded(row, "reply_arguments"):
        listener = find_operation(row["reply_type"], row["reply_operation"])
        values["reply_arguments"] = {**reply, "bound": _arguments(listener, reply["bound"])}
    return _changed(row, **values)


def _has_secrets(kind: ActorType) -> bool:
    codecs = [codec for each in kind.operations.values() for codec in each.build_codecs()]
    return kind.state.has_secrets or any(codec.has_secrets for codec in codecs)


def _loaded(row: Row, column: str) -> Any:
    return row[column] and loads(row[column])


def _changed(row: Row, **values: Any) -> dict[str, Any]:
    """Return as JSON text those columns that now hold more encrypted values than the row does."""
    texts = {column: dumps(value) for column, value in values.items()}
    return {column: text for column, text in texts.items() if _has_more_secrets(text, row[column])}


def _has_more_secrets(text: str, earlier: str | None) -> bool:
    return text.count(sealed.STORED) > (earlier or "").count(sealed.STORED)


def _value(codec: ValueCodec | FieldsCodec | None, stored: Any) -> Any:
    """Return a stored value with its secrets encrypted."""
    if codec and codec.has_secrets and stored is not None:
        with suppress(ActorError):
            return loads(codec.rewrite(dumps(stored)))
    return stored


def _state(row: Row) -> dict[str, Any]:
    kind = actor_types[row["actor_type"]]
    # State that is behind is encrypted when it is migrated.
    if row["state"] and kind.state.has_secrets and row["state_version"] == kind.cls.state_version:
        stored = InstanceRow(0, row["state"], row["state_version"], fields_set=row["fields_set"])
        state = State(kind, stored)
        with suppress(ActorError):
            text, fields_set, _ = state.encode(state.load())
            if _has_more_secrets(text, row["state"]):
                return {"state": text, "fields_set": fields_set}
    return {}


def _remembered(row: Row) -> list[dict[str, Any]]:
    """Encrypt the arguments that an actor keeps with its recent idempotency keys."""
    entries: list[dict[str, Any]] = _loaded(row, "remembered_keys") or []
    for entry in entries:
        if "arguments" in entry:
            operation = find_operation(row["actor_type"], entry["operation"])
            entry["arguments"] = _arguments(operation, entry["arguments"])
    return entries


def _arguments(operation: Operation | None, stored: dict[str, Any]) -> dict[str, Any]:
    if operation is None:
        return stored
    name = operation.report_parameter
    others = {key: value for key, value in stored.items() if key != name}
    arguments: dict[str, Any] = stored | _value(operation.arguments, others)
    if name and isinstance(report := stored.get(name), dict):
        arguments[name] = _report(operation, report)
    return arguments


def _report(listener: Operation, report: dict[str, Any]) -> dict[str, Any]:
    """Encrypt the secrets in a `MessageReport`, which has an outcome, or a `DeliveryReport`."""
    if outcome := report.get("outcome"):
        source = find_operation(report.get("actor_type", ""), report.get("operation", ""))
        result = _value(source.result if source else None, outcome["result"])
        return {**report, "outcome": {**outcome, "result": result}}
    named = zip(("payload", "result"), listener.report_codecs or (), strict=False)
    return report | {name: _value(codec, report.get(name)) for name, codec in named}
