"""The immutable values that pass between the library and a project's code.

A *message* asks an actor to run one operation, and that run is a *turn*. A *delivery* asks a
channel's function to do something slow or external, and each attempt ends with a *verdict*. A
*report* tells an operation how a message or a delivery ended.

Projects import these classes from `django_actors` and `django_actors.outbox`. They are defined
here, with no model imports, so that every layer of the library can use them.
"""

from __future__ import annotations

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, NamedTuple
from uuid import UUID

from asgiref.sync import sync_to_async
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

#: The characters that are stored of an exception's text.
MAX_ERROR_LENGTH = 2_000
#: The characters that are stored of a traceback, counted from its end.
MAX_TRACEBACK_LENGTH = 16_000
#: Replaces a text that may have held personal data, after `outbox.erase` or a purge.
ERASED_TEXT = "(erased)"


class MessageStatus(TextChoices):
    """The status of a message. Each member equals its lower-case name."""

    #: It waits for its due time, and is not in the actor's mailbox yet.
    SCHEDULED = "scheduled", _("Scheduled")
    #: It is in the mailbox: waiting, running, or waiting for another attempt.
    PENDING = "pending", _("Pending")
    #: The operation returned, and its changes were committed.
    COMPLETED = "completed", _("Completed")
    #: The operation raised `Rejected`.
    REJECTED = "rejected", _("Rejected")
    #: It failed, and has no attempt left. It can be retried by hand.
    DEAD = "dead", _("Dead")
    CANCELLED = "cancelled", _("Cancelled")


UNFINISHED = (MessageStatus.SCHEDULED, MessageStatus.PENDING)


class Origin(TextChoices):
    """What sent a message. A caller is any code outside a turn."""

    CALLER = "caller", _("A caller")
    TURN = "turn", _("A turn")
    REMINDER = "reminder", _("A reminder")
    REPORT = "report", _("A report")


class DeliveryStatus(TextChoices):
    """The status of a delivery. Each member equals its lower-case name."""

    #: It waits for its first attempt, or for another.
    PENDING = "pending", _("Pending")
    #: A worker has claimed it, and may be sending it.
    IN_FLIGHT = "in_flight", _("In flight")
    SUCCESS = "success", _("Success")
    #: It has been given up. The receiver may have acted on one of its attempts.
    DEAD = "dead", _("Dead")
    #: It was not sent, on purpose.
    SUPPRESSED = "suppressed", _("Suppressed")


class ReplyTo(NamedTuple):
    """The stored form of `reply_to`: the operation that gets a report when the work ends."""

    actor_type: str
    actor_id: str
    operation: str
    #: None if the report is the operation's only parameter. Otherwise a JSON object with the keys
    #: "report" (the name of the report's parameter), "bound" (the other arguments) and
    #: "fields_set" (which fields were set explicitly on those arguments' pydantic models).
    arguments: str | None = None


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    """An exception's class name and text."""

    name: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> ErrorInfo:
        """Describe an exception, with its texts shortened and made safe to store."""
        try:
            text = str(error)
        except BaseException:
            text = "(the exception's __str__ failed)"
        return cls(clean_text(type(error).__name__, 200), clean_text(text, MAX_ERROR_LENGTH))

    def __str__(self) -> str:
        return f"{self.name}: {self.message}"


def stored_error(error: BaseException) -> dict[str, str]:
    """Return the value of `Message.error` for an exception: its name, text and traceback."""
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
    """The arguments of the `Rejected` exception that an operation raised."""

    code: str
    message: str
    details: Any = None


@dataclass(frozen=True, slots=True)
class Outcome(Generic[R_co]):
    """What has become of a message so far.

    `error` is the failure of its latest attempt, and is None once a later attempt has not failed.
    """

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
        """Build an outcome from the values of a message's columns."""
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
    """A delivery that has been claimed: reserved for one attempt, until `claim_expires_at`.

    A channel's function receives one. `claimed_by`, `claimed_at` and `claim_count` identify the
    claim, and `ack` checks that the row still has them. `delivery_id` is the same on every attempt,
    so the receiver can use it to drop duplicates.
    """

    id: int
    delivery_id: UUID
    channel: str
    recipient: str
    payload: Payload_co
    idempotency_key: str | None
    digest_key: str | None
    digest_id: UUID | None
    #: The number of attempts before this one.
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
    #: Up to ten of the latest failed attempts, as `Delivery.failures` has them.
    failures: Sequence[Mapping[str, Any]] = field(default=(), compare=False, repr=False)
    #: What an earlier attempt last gave to `save_progress`, or None.
    progress: Any = field(default=None, compare=False, repr=False)
    #: How many times in a row the process that had the delivery has died.
    _lost_claims: int = field(default=0, compare=False, repr=False)
    #: Which fields were set explicitly on the payload's pydantic models.
    _fields_set: Any = field(default=None, compare=False, repr=False)
    #: The alias of the database that holds the delivery.
    _database: str = field(default="", compare=False, repr=False)

    # These methods import from a higher layer. Callbacks in fields would avoid that, but projects
    # copy, pickle and serialize the record.

    def interrupted(self) -> bool:
        """Whether this send should end now: it has been cancelled, or has passed its `timeout`."""
        from django_actors.deliveries.running import is_interrupted

        return is_interrupted(self)

    def stopping(self) -> bool:
        """Whether the worker is stopping. A long send can save its progress, and snooze."""
        from django_actors.deliveries.running import is_stopping

        return is_stopping(self)

    def save_progress(self, value: Any) -> None:
        """Store plain JSON, which later attempts find in `progress`.

        Raise `AckError`, and store nothing, if the claim has been lost.
        """
        from django_actors.deliveries.running import save_progress

        save_progress(self, value)

    async def asave_progress(self, value: Any) -> None:
        """The async form of `save_progress`."""
        await sync_to_async(self.save_progress)(value)


@dataclass(frozen=True, slots=True)
class Digest(Generic[Payload_co]):
    """Several deliveries that are sent as one. A retry has the same `digest_id` and deliveries."""

    digest_id: UUID
    recipient: str
    deliveries: tuple[ClaimedDelivery[Payload_co], ...]


@dataclass(frozen=True, slots=True, repr=False)
class Endpoint:
    """Where a webhook goes. The request is signed with each of `secrets`, to allow rotation."""

    url: str
    secrets: Sequence[str]
    headers: Mapping[str, str] | None = None

    def __repr__(self) -> str:
        # Error reports show the values of local variables, and even the URL may hold a token.
        return "Endpoint(...)"


@dataclass(frozen=True, slots=True)
class Success:
    """The verdict that the send worked. `result` is plain JSON, unless the channel is typed."""

    result: Any = None


@dataclass(frozen=True, slots=True)
class Retry:
    """The verdict that the attempt failed. The next comes `after` that long, or by the backoff."""

    error: str | BaseException
    after: clock.Duration | None = None

    def __post_init__(self) -> None:
        if self.after is not None:
            clock.duration(self.after, "Retry: after")


@dataclass(frozen=True, slots=True)
class Snooze:
    """The verdict to try again `after` that long, without using up an attempt."""

    after: clock.Duration

    def __post_init__(self) -> None:
        clock.duration(self.after, "Snooze: after")


@dataclass(frozen=True, slots=True)
class Dead:
    """The verdict to give up. The receiver may have acted on the delivery all the same."""

    error: str | BaseException


@dataclass(frozen=True, slots=True)
class Suppressed:
    """The verdict that the delivery was not sent, on purpose."""

    reason: str


#: How one attempt at a delivery ended.
Verdict = Success | Retry | Snooze | Dead | Suppressed
