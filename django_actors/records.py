"""The frozen values that the library hands to a project."""

from __future__ import annotations

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, NamedTuple
from uuid import UUID

from django.db.models import TextChoices
from django.utils.translation import gettext_lazy as _
from typing_extensions import TypeVar

from django_actors.codec import clean_text
from django_actors.timing import clock

R_co = TypeVar("R_co", covariant=True)
Payload = TypeVar("Payload", default=Any)
Result = TypeVar("Result", default=Any)
Payload_co = TypeVar("Payload_co", covariant=True, default=Any)
Result_co = TypeVar("Result_co", covariant=True, default=Any)

MAX_ERROR_LENGTH = 2_000
MAX_TRACEBACK_LENGTH = 16_000
#: Stands in for a text that an erasure has removed.
ERASED_TEXT = "(erased)"


class MessageStatus(TextChoices):
    """Where a message stands. Each member equals its lower-case name."""

    SCHEDULED = "scheduled", _("Scheduled")
    PENDING = "pending", _("Pending")
    COMPLETED = "completed", _("Completed")
    REJECTED = "rejected", _("Rejected")
    DEAD = "dead", _("Dead")
    CANCELLED = "cancelled", _("Cancelled")


UNFINISHED = (MessageStatus.SCHEDULED, MessageStatus.PENDING)


class Origin(TextChoices):
    CALLER = "caller", _("A caller")
    TURN = "turn", _("A turn")
    REMINDER = "reminder", _("A reminder")
    REPORT = "report", _("A report")


class DeliveryStatus(TextChoices):
    """Where a delivery stands. Each member equals its lower-case name."""

    PENDING = "pending", _("Pending")
    IN_FLIGHT = "in_flight", _("In flight")
    SUCCESS = "success", _("Success")
    DEAD = "dead", _("Dead")
    SUPPRESSED = "suppressed", _("Suppressed")


class ReplyTo(NamedTuple):
    """The operation that is owed a report."""

    actor_type: str
    actor_id: str
    operation: str
    #: If it has further parameters, JSON with the name of the one for the `report`, the others'
    #: `bound` arguments, and their `fields_set`.
    arguments: str | None = None


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    """An exception's class name and text."""

    name: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> ErrorInfo:
        try:
            text = str(error)
        except BaseException:
            text = "(the exception's __str__ failed)"
        return cls(clean_text(type(error).__name__, 200), clean_text(text, MAX_ERROR_LENGTH))

    def __str__(self) -> str:
        return f"{self.name}: {self.message}"


def stored_error(error: BaseException) -> dict[str, str]:
    """What `Message.error` holds."""
    info = ErrorInfo.of(error)
    parts = (clean_text(part, MAX_ERROR_LENGTH) for part in traceback.format_exception(error))
    return {
        "name": info.name,
        "message": info.message,
        "traceback": "".join(parts)[-MAX_TRACEBACK_LENGTH:],
    }


def erased_error(error: Mapping[str, Any] | None) -> dict[str, str] | None:
    """Return what an erasure leaves of a stored error: its name."""
    return {"name": error["name"], "message": ERASED_TEXT, "traceback": ""} if error else None


def erased_rejection(rejection: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return what an erasure leaves of a stored rejection: its code."""
    if not rejection:
        return None
    return {"code": rejection["code"], "message": ERASED_TEXT, "details": None}


@dataclass(frozen=True, slots=True)
class Rejection:
    """What a turn gave to `Rejected`."""

    code: str
    message: str
    details: Any = None


@dataclass(frozen=True, slots=True)
class Outcome(Generic[R_co]):
    """What has become of a message. `error` is its latest failure, unless it got past that."""

    status: MessageStatus
    result: R_co | None = None
    error: ErrorInfo | None = None
    rejection: Rejection | None = None
    attempts: int = 0

    @classmethod
    def from_stored(
        cls,
        status: str,
        result: Any,
        error: dict[str, Any] | None,
        rejection: dict[str, Any] | None,
        attempts: int,
    ) -> Outcome[Any]:
        return cls(
            MessageStatus(status),
            result,
            ErrorInfo(error["name"], error["message"]) if error else None,
            Rejection(rejection["code"], rejection["message"], rejection["details"])
            if rejection
            else None,
            attempts,
        )


@dataclass(frozen=True, slots=True)
class CurrentMessage:
    """The message that a turn is running. `attempt` counts from 1."""

    request_id: UUID
    idempotency_key: str | None
    attempt: int


@dataclass(frozen=True, slots=True)
class MessageReport(Generic[Result_co]):
    """Tells a `reply_to` operation how a message ended."""

    request_id: UUID
    outcome: Outcome[Result_co]


@dataclass(frozen=True, slots=True)
class DeliveryReport(Generic[Payload_co, Result_co]):
    """Tells a `reply_to` operation how a delivery ended. Only a success has a `result`."""

    delivery_id: UUID
    status: DeliveryStatus
    result: Result_co
    error: str | None
    payload: Payload_co


@dataclass(frozen=True, slots=True)
class ClaimedDelivery(Generic[Payload_co]):
    """A delivery under one claim.

    `claimed_by`, `claimed_at` and `claim_count` are the credential that `ack` checks.
    `delivery_id` is the same on every attempt, for the receiver to deduplicate on.
    """

    id: int
    delivery_id: UUID
    channel: str
    recipient: str
    payload: Payload_co
    idempotency_key: str | None
    digest_key: str | None
    digest_id: UUID | None
    attempts: int
    created_at: datetime
    expires_at: datetime | None
    claimed_by: str
    claimed_at: datetime
    claim_expires_at: datetime
    claim_count: int
    #: What the sender's carriers captured, by their names.
    carried: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    trace: str | None = field(default=None, compare=False, repr=False)
    priority: int = 0
    order_key: str | None = None
    fairness_key: str = ""
    #: The last ten before this attempt, as `Delivery.failures` has them.
    failures: Sequence[Mapping[str, Any]] = field(default=(), compare=False, repr=False)
    _fields_set: Any = field(default=None, compare=False, repr=False)
    _database: str = field(default="", compare=False, repr=False)

    def interrupted(self) -> bool:
        """Whether `outbox.cancel(..., interrupt=True)` has asked this send to stop."""
        # No field holds a function for this, since projects copy, pickle and serialize the record.
        from django_actors.deliveries.interrupted import is_interrupted

        return is_interrupted(self)


@dataclass(frozen=True, slots=True)
class Digest(Generic[Payload_co]):
    """Deliveries that go out as one. A retry has the same `digest_id` and the same rows."""

    digest_id: UUID
    recipient: str
    deliveries: tuple[ClaimedDelivery[Payload_co], ...]


@dataclass(frozen=True, slots=True, repr=False)
class Endpoint:
    """Where a webhook goes. It is signed with each of the `secrets`, so that they can rotate."""

    url: str
    secrets: Sequence[str]
    headers: Mapping[str, str] | None = None

    def __repr__(self) -> str:
        # Error reports show the values of local variables, and even the URL may hold a token.
        return "Endpoint(...)"


@dataclass(frozen=True, slots=True)
class Success:
    """The receiver has it. `result` is plain JSON, unless the channel is typed."""

    result: Any = None


@dataclass(frozen=True, slots=True)
class Retry:
    """Try again: `after` that long, or by the channel's backoff."""

    error: str | BaseException
    after: clock.Duration | None = None

    def __post_init__(self) -> None:
        if self.after is not None:
            clock.duration(self.after, "Retry: after")


@dataclass(frozen=True, slots=True)
class Snooze:
    """Not now: try again `after` that long. It costs no attempt."""

    after: clock.Duration

    def __post_init__(self) -> None:
        clock.duration(self.after, "Snooze: after")


@dataclass(frozen=True, slots=True)
class Dead:
    """Give up. The receiver may have acted."""

    error: str | BaseException


@dataclass(frozen=True, slots=True)
class Suppressed:
    """It was not sent, on purpose."""

    reason: str


Verdict = Success | Retry | Snooze | Dead | Suppressed
