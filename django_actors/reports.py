"""Reports: the one place where the mailbox engine and the deliveries engine meet.

A message or a delivery can name an actor's operation as its `reply_to`. When that work ends, its
engine calls `enqueue_report` in the same transaction. The *report* is a new message to that
operation, whose argument says how the work ended. So this is how the deliveries engine sends to an
actor, although the two engines import nothing of each other. When the report's turn runs,
`decode_report` turns the stored argument into a `MessageReport` or a `DeliveryReport`.

A report is built as plain JSON here, and not by the codec that encodes other arguments, because the
codec's limits on size and depth must never stop a report.

To *erase* work is to remove its personal data, as `outbox.erase` and `destroy(purge=True)` do. Its
reports are then emptied, and keep only how the work ended.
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
from django_actors.models.base import Reporting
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

#: Takes the place of the payload and the result in a report on an erased delivery.
ERASED_CONTENT = {"payload": None, "result": None, "erased": True}


class ReportSubject(NamedTuple):
    """What a report inherits from the message or delivery that it is about."""

    #: The message's request id, or the delivery's id.
    id: UUID
    #: The `Address.digest` of the actor whose data the report repeats. A purge searches by it.
    sender: UUID | None
    #: The values, such as the tenant, under which the work ran and the report will run.
    carried: Carried
    priority: int
    #: A hash of the delivery's recipient, or of the actor that sent the message. An erasure finds
    #: the report by it, even after the work's own row has been pruned.
    concerns: UUID | None
    #: Whether the work has been erased. The caller has then emptied the report, and the arguments
    #: that `reply_to` bound are removed once the report has run.
    is_erased: bool


def enqueue_report(
    db: Database, reply_to: ReplyTo, subject: ReportSubject, report: dict[str, Any], now: datetime
) -> None:
    """Store the report as a message to the `reply_to` operation, in the current transaction."""
    # `ReplyTo.arguments` explains the binding. An operation with only one parameter has none.
    binding = loads(reply_to.arguments) if reply_to.arguments else {}
    report_argument = {binding.get("report", "report"): report}
    # Secrets that are copied to a new row are encrypted under the newest key.
    arguments = sealed.for_copying(dumps({**report_argument, **binding.get("bound", {})}))
    address = Address(reply_to.actor_type, reply_to.actor_id)
    message = MessageRow(new_uuid(), address, reply_to.operation, arguments)
    message.origin = Origin.REPORT.value
    message.fields_set = binding.get("fields_set")
    message.sent_by = subject.id
    message.sender = subject.sender
    message.concerns = subject.concerns
    message.carried = subject.carried
    message.priority = subject.priority
    message.erased_arguments = dumps(report_argument) if subject.is_erased else None
    MessageStore(db).add(message, now)


def emptied_report(report: Mapping[str, Any]) -> dict[str, Any]:
    """Return what an erasure leaves of a stored report: how the work ended."""
    if "delivery_id" in report:
        kept = {name: report[name] for name in ("delivery_id", "status")}
        return {**kept, **ERASED_CONTENT, "error": report["error"] and ERASED_TEXT}
    # `result_fields_set` goes too, because it holds the keys of the result's dicts, which are data.
    kept = {name: value for name, value in report.items() if name != "result_fields_set"}
    return {**kept, "outcome": report["outcome"] | emptied_outcome(report["outcome"])}


def emptied_outcome(outcome: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a message's stored outcome that an erasure overwrites, with new values."""
    error, rejection = erased_error(outcome["error"]), erased_rejection(outcome["rejection"])
    return {"result": None, "error": error, "rejection": rejection}


def require_same_reply_to(original: Reporting, given: ReplyTo | None, key: str) -> None:
    """Refuse a resend whose `reply_to` differs from that of the key's `original` work.

    Only the original's report is ever sent, so the resender would wait for its own in vain.
    """
    stored = original.reply_to
    if given and not stored and given.operation == original.reply_operation:
        # The actor that was owed the report has been destroyed. That cleared the original's
        # `reply_to` except for the operation's name, so nothing else can be compared.
        return
    if stored != given and not (stored and given and _is_same_target(stored, given)):
        raise IdempotencyConflict(
            f"The idempotency key {key!r} has been used with another reply_to, or with none. Work "
            "reports to one place only, so give the same reply_to each time, or use a new key."
        )


def _is_same_target(stored: ReplyTo, given: ReplyTo) -> bool:
    """Whether both name one operation of one actor, with equal bound arguments once decoded."""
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


def decode_report(operation: Operation, text: str, fields_set: str | None) -> dict[str, Any]:
    """Return the keywords with which to call an operation that takes a report.

    `text` and `fields_set` are the message's stored arguments. Raise `Unrunnable` if they do not
    hold the kind of report that the operation takes.
    """
    other_arguments, name = loads(text), str(operation.report_parameter)
    # The report is stored as the first argument. It is found by that position if its stored name
    # is not the parameter's, which may have been renamed.
    stored: Any = other_arguments.pop(
        name if name in other_arguments else next(iter(other_arguments), ""), None
    )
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
    return operation.decode_arguments(dumps(other_arguments), fields_set, **{name: report})
