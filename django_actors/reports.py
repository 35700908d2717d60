"""Reports: how the end of a message or a delivery reaches its `reply_to` operation.

They are built by hand and not by the codec, since no limit on size or depth may stop one.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django_actors.carried import Carried
from django_actors.codec import dumps, loads, masked, same, sealed
from django_actors.db import Database
from django_actors.exceptions import IdempotencyConflict, UndecodableValue
from django_actors.identifiers import Address, new_uuid
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import MessageRow
from django_actors.models.reporting import Reporting
from django_actors.records import (
    ERASED_TEXT,
    DeliveryReport,
    DeliveryStatus,
    MessageReport,
    Origin,
    Outcome,
    ReplyTo,
    erased_error,
    erased_rejection,
)
from django_actors.registry import Operation, Unrunnable, find_operation, typed_result

#: In a report on a delivery that has been erased.
ERASED = {"payload": None, "result": None, "erased": True}


class Subject(NamedTuple):
    """The message or delivery that a report is on."""

    id: UUID
    #: The digest of the actor whose data the report repeats.
    sender: UUID | None
    carried: Carried
    priority: int
    #: The digest of the delivery's recipient, or of the message's sender.
    concerns: UUID | None
    #: If so, the report has been emptied, and loses its bound arguments when it has run.
    is_erased: bool


def enqueue_report(
    db: Database, reply_to: ReplyTo, about: Subject, report: dict[str, Any], now: datetime
) -> None:
    more = loads(reply_to.arguments) if reply_to.arguments else {}
    unbound = {more.get("report", "report"): report}
    arguments = sealed.copied(dumps({**unbound, **more.get("bound", {})}))
    message = MessageRow(new_uuid(), Address(*reply_to[:2]), reply_to.operation, arguments)
    message.origin, message.fields_set = Origin.REPORT.value, more.get("fields_set")
    message.sent_by, message.sender, message.concerns = about.id, about.sender, about.concerns
    message.carried, message.priority = about.carried, about.priority
    message.erased_arguments = dumps(unbound) if about.is_erased else None
    MessageStore(db).add(message, now)


def emptied(report: Mapping[str, Any]) -> dict[str, Any]:
    """Return what an erasure leaves of a stored report: how the work ended."""
    if "delivery_id" in report:
        kept = {name: report[name] for name in ("delivery_id", "status")}
        return {**kept, **ERASED, "error": report["error"] and ERASED_TEXT}
    # `result_fields_set` names the keys of the result's dicts.
    kept = {name: value for name, value in report.items() if name != "result_fields_set"}
    return {**kept, "outcome": report["outcome"] | emptied_outcome(report["outcome"])}


def emptied_outcome(outcome: Mapping[str, Any]) -> dict[str, Any]:
    error, rejection = erased_error(outcome["error"]), erased_rejection(outcome["rejection"])
    return {"result": None, "error": error, "rejection": rejection}


def require_same_reply_to(original: Reporting, given: ReplyTo | None, key: str) -> None:
    """Refuse a resent key that asks for another report: only the stored report is ever sent."""
    stored = original.reply_to
    if given and not stored and given.operation == original.reply_operation:
        # The actor that was owed the report has been destroyed, which left only this name.
        return
    if stored != given and not (stored and given and _is_same_target(stored, given)):
        raise IdempotencyConflict(
            f"The idempotency key {key!r} has been used with another reply_to, or with none. Work "
            "reports to one place only, so give the same reply_to each time, or use a new key."
        )


def _is_same_target(stored: ReplyTo, given: ReplyTo) -> bool:
    operation = find_operation(given.actor_type, given.operation)
    if operation is None or stored._replace(arguments=None) != given._replace(arguments=None):
        return False
    try:
        return same(_bound_arguments(operation, stored), _bound_arguments(operation, given))
    except (Unrunnable, UndecodableValue):
        return False


def _bound_arguments(operation: Operation, reply_to: ReplyTo) -> dict[str, Any]:
    """Decode what a `functools.partial` bound, so that it compares as a message's arguments do."""
    bound = loads(reply_to.arguments)["bound"] if reply_to.arguments else {}
    return operation.decode_arguments(dumps(bound), **{str(operation.report_parameter): None})


def decode_report(operation: Operation, text: str, tree: str | None) -> dict[str, Any]:
    """The arguments of an operation that takes a report."""
    others, name = loads(text), str(operation.report_parameter)
    # It comes first, and its parameter may have been renamed since.
    stored: Any = others.pop(name if name in others else next(iter(others), ""), None)
    fields = stored.keys() if isinstance(stored, dict) else ()
    report: MessageReport | DeliveryReport
    if operation.report_type is MessageReport and "outcome" in fields:
        outcome, source = stored["outcome"], (stored.get("actor_type"), stored.get("operation"))
        report = MessageReport(
            UUID(stored["request_id"]),
            Outcome.from_stored(
                outcome["status"],
                typed_result(*source, outcome["result"], stored.get("result_fields_set")),
                outcome["error"],
                outcome["rejection"],
                outcome["attempts"],
            ),
        )
    elif operation.report_type is DeliveryReport and "delivery_id" in fields:
        payload, result = stored["payload"], stored["result"]
        if (codecs := operation.report_codecs) and not stored.get("erased"):
            payload = codecs.payload.view(payload, stored.get("fields_set"))
            result = codecs.result.view(result, stored.get("result_fields_set"))
        else:
            payload, result = masked(payload), masked(result)
        status = DeliveryStatus(stored["status"])
        report = DeliveryReport(
            UUID(stored["delivery_id"]), status, result, stored["error"], payload
        )
    else:
        raise Unrunnable(f"{operation.label} takes another kind of argument than the message has")
    return operation.decode_arguments(dumps(others), tree, **{name: report})
