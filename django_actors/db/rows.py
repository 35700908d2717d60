"""Rows as the hot statements read and write them: JSON stays text until something needs it."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

from django_actors.db.fields import stored_time
from django_actors.identifiers import Address
from django_actors.records import MessageStatus, Origin, ReplyTo

INSTANCE = "django_actors_instance"
MESSAGE = "django_actors_message"
DELIVERY = "django_actors_delivery"
PAUSED_CHANNEL = "django_actors_pausedchannel"

# A mailbox runs in id order, and most messages have this position, which says just that. One that
# joins late (it was scheduled, or dead) has a position between two ids, STRIDE apart.
BY_ID = 0
STRIDE = 1 << 20

NO_MARK = {"started_by": None, "started_at": None}


@dataclass(slots=True)
class InstanceRow:
    id: int
    state: str | None = None
    state_version: int = 0
    remembered_keys: str = "[]"
    started_by: str | None = None
    has_mail: bool = False
    created: bool = False
    mark_age: float = 0.0
    #: The first messages, if they were read with it.
    mail: list[MessageRow] | None = None


@dataclass(slots=True)
class MessageRow:
    """An unfinished message. Until it is stored, `id` is None."""

    request_id: UUID
    address: Address
    operation: str
    arguments: str
    idempotency_key: str | None = None
    max_attempts: int | None = None
    reply_to: ReplyTo | None = None
    due_at: datetime | None = None
    reminder: str | None = None
    schedule: str | None = None
    origin: str = Origin.CALLER.value
    sent_by: UUID | None = None
    is_query: bool = False
    is_call: bool = False
    id: int | None = None
    position: int = BY_ID
    ready: bool = True
    attempts: int = 0
    conflicts: int = 0
    crashes: int | None = None

    @property
    def order(self) -> int:
        return self.position or (self.id or 0) * STRIDE

    def columns(self, now: datetime) -> dict[str, Any]:
        """The values that store it: in the mailbox, or scheduled if it has a due time."""
        stamp = stored_time(now)
        columns: dict[str, Any] = {
            "request_id": self.request_id,
            "actor_type": self.address.actor_type,
            "actor_id": self.address.actor_id,
            "operation": self.operation,
            "arguments": self.arguments,
            "idempotency_key": self.idempotency_key,
            "max_attempts": self.max_attempts,
            "reminder": self.reminder,
            "schedule": self.schedule,
            "sent_by": self.sent_by,
            # None is left out of the INSERT, for the column's default.
            "origin": None if self.origin == "caller" else self.origin,
            "is_query": self.is_query or None,
            "is_call": self.is_call or None,
            "created_at": stamp,
            "queued_at": self.due_at or stamp,
            **reply_columns(self.reply_to),
        }
        if self.due_at is None:
            columns.update(status=MessageStatus.PENDING.value, position=BY_ID, ready=1)
        else:
            columns.update(status=MessageStatus.SCHEDULED.value, due_at=self.due_at)
        return columns


def reply_columns(reply_to: ReplyTo | None) -> dict[str, str | None]:
    reply_type, reply_id, operation = reply_to or (None, None, None)
    return {"reply_type": reply_type, "reply_id": reply_id, "reply_operation": operation}


def finished_columns(status: str, now: datetime) -> dict[str, Any]:
    """The values that take a message out of its mailbox, and off every list of waiting work."""
    return {
        "status": str(status),
        "finished_at": now,
        "queued_at": None,
        "position": None,
        "ready": None,
        "due_at": None,
        "crashes": None,
        "reminder": None,
    }
