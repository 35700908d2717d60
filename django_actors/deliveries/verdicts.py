"""The verdicts that only the library gives, and how a verdict gets from one process to another.

A verdict is the outcome of a send, which is one call of a channel's function for a delivery (a row
of the outbox). A project's function returns one of the public verdicts in `records.py`. Each class
here is a special case of one of those, and `ack` stores it.
"""

from dataclasses import dataclass

from django_actors.deliveries.outcomes import DescribedError, error_text
from django_actors.deliveries.store.transitions import CANNOT_RUN
from django_actors.records import (
    ClaimedDelivery,
    Dead,
    Retry,
    Snooze,
    Success,
    Suppressed,
    Verdict,
)
from django_actors.registry.payloads import Conversion
from django_actors.timing import clock
from django_actors.timing.backoff import backoff

#: The seconds for which a delivery is put off, when it is not at fault, double between these two.
_SHORTEST_WAIT, _LONGEST_WAIT = 1.0, 30.0


@dataclass(frozen=True, slots=True)
class EncodedSuccess(Success):
    """A success whose `result` is already JSON text, so that the ack runs none of its code."""

    #: Which fields of a pydantic result were set explicitly, as JSON text.
    fields_set: str | None = None

    @classmethod
    def of(cls, result: object, conversion: Conversion) -> "EncodedSuccess":
        """Encode a result. Raise if it cannot be stored."""
        return cls(conversion.encode_result(result), conversion.result_fields_set(result))


@dataclass(frozen=True, slots=True)
class AllowedRetry(Retry):
    """A failed attempt that the task's own `max_attempts` lets run again, whatever its queue's."""


@dataclass(frozen=True, slots=True)
class Crashed(Retry):
    """The child process died that was rerunning a send which may have crashed its worker.

    Like the death of a worker, this counts a lost claim and no attempt, and has no backoff.
    """


@dataclass(frozen=True, slots=True)
class Unsent(Snooze):
    """The delivery was never handed to its channel's function.

    Unlike a plain `Snooze`, it is counted in `unsent_claims`. If the delivery is later cancelled,
    that count shows that its receiver cannot have had it.
    """

    #: Stored as the delivery's `error`, to tell an operator why the delivery waits.
    reason: str | None = None

    @classmethod
    def for_another_worker(cls, record: ClaimedDelivery, cause: object) -> "Unsent":
        """Return the verdict on a delivery that this worker cannot run."""
        return cls(growing_wait(record), f"{CANNOT_RUN}{cause}")


@dataclass(frozen=True, slots=True)
class HitByStopSignal(Snooze):
    """The send failed after a stop signal had been sent to every process of the worker.

    The signal may have ended a program that the send had started, so no attempt is counted.
    """


def growing_wait(record: ClaimedDelivery) -> float:
    """Return the seconds to put off a delivery that is not at fault. They grow with its claims."""
    return backoff(record.claim_count - record.attempts, _SHORTEST_WAIT, _LONGEST_WAIT)


def portable(verdict: Verdict) -> Verdict:
    """Return a verdict that is stored alike, but holds no object of the project's, to pickle."""
    if type(verdict) in (EncodedSuccess, Unsent, HitByStopSignal):
        return verdict
    match verdict:
        case Retry(error, after):
            kind = AllowedRetry if isinstance(verdict, AllowedRetry) else Retry
            wait = None if after is None else clock.duration(after, "after")
            return kind(_portable_error(error), wait)
        case Dead(error):
            return Dead(_portable_error(error))
        case Snooze(after):
            return Snooze(clock.duration(after, "after"))
        case Suppressed(reason):
            return Suppressed(error_text(reason))
    # A send encodes every result but None.
    return Success()


def _portable_error(error: object) -> DescribedError | str:
    return DescribedError.of(error) if isinstance(error, BaseException) else error_text(error)
