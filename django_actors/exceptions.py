"""Every exception that django-actors raises, or asks a project to raise."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured, PermissionDenied

if TYPE_CHECKING:
    from django_actors.actors.message_reference import MessageReference
    from django_actors.records import ErrorInfo

__all__ = [
    "AckError",
    "ActorBusy",
    "ActorDestroyed",
    "ActorError",
    "CallInsideTurn",
    "CallTimeout",
    "DeliveryGone",
    "DeliveryPruned",
    "IdempotencyConflict",
    "InvalidPayload",
    "MailboxFull",
    "MessageCancelled",
    "MessageFailed",
    "MessageGone",
    "MessagePruned",
    "NonRetryableError",
    "PayloadTooLarge",
    "QueryMutatedState",
    "Rejected",
    "SecretUnavailable",
    "Unauthorized",
    "UndecodableValue",
    "UnknownChannel",
]


class ActorError(Exception):
    """The parent of every exception here."""


class Rejected(ActorError):
    """Raise it in a turn to say no: the turn rolls back, is not retried, and the caller gets it."""

    def __init__(self, code: str, message: str, details: Any = None) -> None:
        super().__init__(code, message, details)
        self.code = code
        self.message = message
        self.details = details

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class NonRetryableError(ActorError):
    """Raise it in a turn or a channel to end the work as dead, with no further attempt."""


class QueryMutatedState(NonRetryableError):
    """A query changed its actor's state or tried to write to the database."""


class CallInsideTurn(NonRetryableError):
    """A turn tried to wait for an actor. Actors talk to each other by `enqueue`."""


class InvalidPayload(ActorError, ValueError):
    """A value would not come back from the database as it went in. Nothing was written."""


class InvalidArguments(InvalidPayload, TypeError):
    """Input of a kind that Python itself would refuse with a `TypeError`."""


class PayloadTooLarge(ActorError, ValueError):
    """A value is over its size limit. Nothing was written."""


class UndecodableValue(ActorError):
    """A stored value no longer fits its type hint. It stays as it is stored."""


class SecretUnavailable(ActorError, ImproperlyConfigured):
    """This process lacks the key, or the hint, for a secret. What is stored stays as it is."""


class Unauthorized(ActorError, PermissionDenied):
    """An authorization hook refused or is not set, or the work belongs to another tenant."""


class IdempotencyConflict(ActorError):
    """The idempotency key already stands for something else."""


class MailboxFull(ActorError):
    """The actor has `max_mailbox_length` messages waiting. Nothing was stored."""


class ActorBusy(ActorError):
    """The actor could not be had in time. Nothing was stored, so it is safe to try again."""


class CallTimeout(ActorError, TimeoutError):
    """The message is committed and will still run; `reference` follows it."""

    def __init__(self, reference: MessageReference[Any], reason: str = "") -> None:
        super().__init__()
        # Not given to OSError, which would read two arguments as an errno and its text.
        self.args = (reference, reason)
        self.reference = reference

    def __str__(self) -> str:
        reason = f" ({self.args[1]})" if self.args[1] else ""
        return (
            f"{self.reference} has not finished yet{reason}. It is stored and will still run: "
            "follow it with this exception's .reference."
        )


class MessageFailed(ActorError):
    """The message is dead; `error` says why and `reference` can retry it."""

    def __init__(self, error: ErrorInfo, reference: MessageReference[Any]) -> None:
        super().__init__(error, reference)
        self.error = error
        self.reference = reference

    def __str__(self) -> str:
        return f"{self.reference} failed with {self.error.name}: {self.error.message}"


class QueryFailed(MessageFailed, QueryMutatedState):
    """How `QueryMutatedState` reaches a caller, who may catch it under either name."""


class MessageCancelled(ActorError):
    """The message was cancelled before it ran."""


class MessageGone(ActorError):
    """The message's row no longer exists."""


class ActorDestroyed(MessageGone):
    """The actor was destroyed, and the message with it."""


class MessagePruned(ActorError):
    """A message with this key finished, but its outcome is no longer kept."""

    def __init__(self, idempotency_key: str) -> None:
        super().__init__(idempotency_key)
        self.idempotency_key = idempotency_key

    def __str__(self) -> str:
        return (
            f"The message with idempotency key {self.idempotency_key!r} has finished, and its "
            "outcome has been pruned. It will not run again."
        )


class DeliveryPruned(ActorError):
    """A delivery or a task with this key has ended, but its outcome is no longer kept."""

    def __init__(self, idempotency_key: str) -> None:
        super().__init__(idempotency_key)
        self.idempotency_key = idempotency_key

    def __str__(self) -> str:
        return (
            f"The delivery or task with idempotency key {self.idempotency_key!r} has ended, and "
            "its outcome has been pruned. It will not run again."
        )


class UnknownChannel(ActorError, LookupError):
    """No channel of that name is registered."""


class DeliveryGone(ActorError, LookupError):
    """No delivery has that id."""


class AckError(ActorError):
    """The record is not the delivery's current claim. Nothing was written."""

    code = "DELIVERY_NOT_ELIGIBLE"
