"""Reports: how the end of a message or a delivery reaches its `reply_to` operation.

They are built by hand and not by the codec, since no limit on size or depth may stop one.
"""

from __future__ import annotations

from datetime import datetime
from typing import Any
from uuid import UUID

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_actors.codec import dumps, loads
from django_actors.db import Database
from django_actors.db.fields import ExactCharField
from django_actors.db.rows import MESSAGE, MessageRow
from django_actors.identifiers import MAX_ID_LENGTH, MAX_NAME_LENGTH, Address, new_uuid
from django_actors.records import (
    DeliveryReport,
    DeliveryStatus,
    MessageReport,
    Origin,
    Outcome,
    ReplyTo,
)
from django_actors.registry import Operation, Unrunnable, typed_result


class Reporting(models.Model):
    """Work that may owe a report, and may have been sent by a turn."""

    reply_type = ExactCharField(_("reply to type"), max_length=MAX_NAME_LENGTH, null=True)
    reply_id = ExactCharField(_("reply to id"), max_length=MAX_ID_LENGTH, null=True)
    reply_operation = ExactCharField(_("reply to operation"), max_length=MAX_NAME_LENGTH, null=True)
    # The request id of the turn that sent it. For a report, the id of what it reports on.
    sent_by = models.UUIDField(_("sent by"), null=True)

    class Meta:
        abstract = True

    @property
    def reply_to(self) -> ReplyTo | None:
        if self.reply_type is None:
            return None
        return ReplyTo(self.reply_type, self.reply_id, self.reply_operation)


def enqueue_report(
    db: Database, reply_to: ReplyTo, about: UUID, report: dict[str, Any], now: datetime
) -> None:
    message = MessageRow(
        new_uuid(),
        Address(reply_to.actor_type, reply_to.actor_id),
        reply_to.operation,
        dumps({"report": report}),
        origin=Origin.REPORT.value,
        sent_by=about,
    )
    db.insert(MESSAGE, message.columns(now))
    db.hint(MESSAGE)


def decode_report(operation: Operation, arguments: str) -> dict[str, Any]:
    """The arguments of an operation that takes a report."""
    stored: Any = next(iter(loads(arguments).values()), None)
    fields = stored.keys() if isinstance(stored, dict) else ()
    report: MessageReport | DeliveryReport
    if operation.report_type is MessageReport and "outcome" in fields:
        outcome = stored["outcome"]
        report = MessageReport(
            UUID(stored["request_id"]),
            Outcome.from_stored(
                outcome["status"],
                typed_result(stored.get("actor_type"), stored.get("operation"), outcome["result"]),
                outcome["error"],
                outcome["rejection"],
                outcome["attempts"],
            ),
        )
    elif operation.report_type is DeliveryReport and "delivery_id" in fields:
        report = DeliveryReport(
            UUID(stored["delivery_id"]),
            DeliveryStatus(stored["status"]),
            stored["result"],
            stored["error"],
            stored["payload"],
        )
    else:
        raise Unrunnable(f"{operation.label} takes another kind of argument than the message has")
    return {operation.names[0]: report}
