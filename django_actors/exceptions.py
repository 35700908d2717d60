"""Every exception that django-actors raises, or asks a project to raise.

A *message* is a stored request for an actor to run an operation, and a *turn* is one run of that
operation. A *delivery* is a row of the outbox, which a *channel* sends. Work is *dead* when it has
failed and will not be tried again, and *pruned* when retention has deleted its row.
"""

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
    "ProcessDied",
    "QueryMutatedState",
    "Rejected",
    "SecretUnavailable",
    "TimeLimitExceeded",
    "Unauthorized",
    "UndecodableValue",
    "UnknownChannel",
]


class ActorError(Exception):
    """The base class of every exception in this module."""


class Rejected(ActorError):
    """Raise this in an operation to refuse the request.

    The turn is rolled back and is not retried, and the caller gets this exception.
    """

    def __init__(self, code: str, message: str, details: Any = None) -> None:
        super().__init__(code, message, details)
        self.code = code
        self.message = message
        self.details = details

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class NonRetryableError(ActorError):
    """Raise this in an operation or a channel to end the work as dead, with no further attempt."""


class QueryMutatedState(NonRetryableError):
    """A query changed its actor's state or tried to write to the database."""


class CallInsideTurn(NonRetryableError):
    """An operation tried to wait for an actor, which could deadlock. Use `enqueue` instead."""


class InvalidPayload(ActorError, ValueError):
    """A value is invalid, or would not be read back as it was given. Nothing was written."""


class InvalidArguments(InvalidPayload, TypeError):
    """An `InvalidPayload` that is also a `TypeError`, as for an argument of the wrong type."""


class PayloadTooLarge(ActorError, ValueError):
    """A value is over its size limit. Nothing was written."""


class UndecodableValue(ActorError):
    """A stored value does not fit its current type hint. The stored value is left unchanged."""


class SecretUnavailable(ActorError, ImproperlyConfigured):
    """A secret cannot be encrypted or decrypted. What is stored is left unchanged.

    This process lacks the key in `ENCRYPTION_KEYS`, or found a stored secret where its type hint is
    not `SecretStr` or `SecretBytes`.
    """


class Unauthorized(ActorError, PermissionDenied):
    """An authorization hook refused or is not set, or the work belongs to another tenant."""


class IdempotencyConflict(ActorError):
    """The idempotency key has already been used for a different request, or by another sender."""


class MailboxFull(ActorError):
    """The actor has `max_mailbox_length` messages waiting. Nothing was stored."""


class ActorBusy(ActorError):
    """The actor or the database stayed busy too long. Nothing was stored; it is safe to retry."""


class CallTimeout(ActorError, TimeoutError):
    """The wait for a result timed out, but the message is stored and will still run.

    Use `reference` to check on the message, or to wait again.
    """

    def __init__(self, reference: MessageReference[Any], reason: str = "") -> None:
        super().__init__()
        # `TimeoutError` is an `OSError`, whose constructor would take two arguments as an errno and
        # its text. So `args` is set directly.
        self.args = (reference, reason)
        self.reference = reference

    def __str__(self) -> str:
        reason = f" ({self.args[1]})" if self.args[1] else ""
        return (
            f"{self.reference} has not finished yet{reason}. It is stored and will still run: "
            "follow it with this exception's .reference."
        )


class MessageFailed(ActorError):
    """The message failed and will not be retried. `error` says why; `reference` can retry it."""

    def __init__(self, error: ErrorInfo, reference: MessageReference[Any]) -> None:
        super().__init__(error, reference)
        self.error = error
        self.reference = reference

    def __str__(self) -> str:
        return f"{self.reference} failed with {self.error.name}: {self.error.message}"


class QueryFailed(MessageFailed, QueryMutatedState):
    """Raised to the caller of a query that changed state. Either base class catches it."""


class MessageCancelled(ActorError):
    """The message was cancelled before it ran."""


class MessageGone(ActorError):
    """The message's row no longer exists."""


class ActorDestroyed(MessageGone):
    """The actor was destroyed, which deleted the message too."""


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


class TimeLimitExceeded(ActorError):
    """A task or a send has run for its whole `timeout`.

    In a child process it is raised inside the running code, which then has 5 seconds to clean up.
    """


class ProcessDied(ActorError):
    """The child process of a task or a send crashed, exited, or was killed. The text says why."""


class AckError(ActorError):
    """`ack` was given a record that is not the delivery's current claim. Nothing was written.

    For example, the claim has expired and another worker has claimed the delivery since.
    """

    code = "DELIVERY_NOT_ELIGIBLE"
