"""What follows when a delivery (a row of the outbox) fails or ends.

The callers are `ack`, which stores a send's outcome (its "verdict"), `claim`, which reserves rows
for sending and ends those that have expired, a cancel, and `outbox.erase`, which deletes a
recipient's deliveries.

A failure is logged, and added to the list in the row's `failures` column. An end is "announced". If
the delivery names an actor's operation as its `reply_to`, a report (a message that says how the
delivery ended) is enqueued for that operation in the same transaction. After the commit come the
log record, the metrics and the signal `delivery_finished`.

A row's `carried` values are the context of its enqueue, such as the tenant or the language. The
report and the signal's receivers run in that context. Secrets are a payload's encrypted fields.
"""

import logging
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from django_actors.carried import Carried
from django_actors.codec import clean_text, dumps, masked
from django_actors.codec.redaction import OpenedSecrets
from django_actors.db import Database
from django_actors.db.execution_context import (
    AfterCommit,
    ExecutionContext,
    send_with_carried_values,
)
from django_actors.deliveries.store.transitions import DeliveryStore
from django_actors.logs import logger
from django_actors.models import Delivery
from django_actors.records import (
    MAX_ERROR_LENGTH,
    ClaimedDelivery,
    Dead,
    DeliveryReport,
    DeliveryStatus,
    ErrorInfo,
    Retry,
    Suppressed,
    Verdict,
)
from django_actors.registry.channels import conversion_of, is_task_queue
from django_actors.registry.recipients import erasure_form, form_digest
from django_actors.reports import ERASED_CONTENT, ReportSubject, enqueue_report
from django_actors.signals import delivery_finished
from django_actors.telemetry import telemetry
from django_actors.timing import clock

#: A delivery is dead once the process that had it has died this many times in a row.
MAX_LOST_CLAIMS = 10
#: How many of its latest failures a delivery keeps.
KEPT_FAILURES = 10
#: How many characters of a traceback's end a stored failure keeps.
MAX_TRACEBACK_LENGTH = 8_000


# Failures


class DescribedError(Exception):
    """Stands for an exception by the texts that are stored of it, and so can always be pickled."""

    def __init__(self, text: str, class_path: str, traceback_text: str) -> None:
        super().__init__(text, class_path, traceback_text)
        self.text, self.class_path, self.traceback_text = text, class_path, traceback_text

    @classmethod
    def of(cls, error: BaseException) -> "DescribedError":
        if isinstance(error, DescribedError):
            return error
        class_path = clean_text(f"{type(error).__module__}.{type(error).__qualname__}", 500)
        parts = (clean_text(part, MAX_ERROR_LENGTH) for part in traceback.format_exception(error))
        return cls(error_text(error), class_path, "".join(parts)[-MAX_TRACEBACK_LENGTH:])

    def __str__(self) -> str:
        return self.traceback_text


def error_text(error: object) -> str:
    """Return text that is safe to store for an exception, or for any value given as an error."""
    if isinstance(error, DescribedError):
        return error.text
    if isinstance(error, BaseException):
        return str(ErrorInfo.of(error))
    try:
        return clean_text(str(error), MAX_ERROR_LENGTH)
    except Exception:
        return f"({type(error).__name__}, whose __str__ failed)"


def mask_secrets(verdict: Verdict, secrets: OpenedSecrets) -> Verdict:
    """Return the verdict with none of the decrypted `secrets` in its error or reason."""
    if secrets and isinstance(verdict, Retry | Dead):
        if isinstance(verdict.error, BaseException):
            return replace(verdict, error=secrets.masked_error(verdict.error))
        return replace(verdict, error=secrets.masked_text(error_text(verdict.error)))
    if secrets and isinstance(verdict, Suppressed):
        return replace(verdict, reason=secrets.masked_text(error_text(verdict.reason)))
    return verdict


def with_failure(
    earlier: Sequence[Mapping[str, Any]],
    cause: object,
    node_id: str,
    started: datetime,
    now: datetime,
) -> str:
    """Return the JSON for a delivery's `failures` column, with one more failure at its end."""
    failure = {
        "at": now.isoformat(),
        "started_at": clock.utc(started).isoformat(),
        "by": node_id,
        "error": error_text(cause),
        "exception": None,
        "traceback": None,
    }
    if isinstance(cause, BaseException):
        described = DescribedError.of(cause)
        failure.update(exception=described.class_path, traceback=described.traceback_text)
    return dumps([*earlier, failure][-KEPT_FAILURES:])


def log_failure(claimed: ClaimedDelivery, cause: object, raised: BaseException | None) -> None:
    """Log a failed attempt. `raised` is the exception, if the channel's function raised one."""
    attempt, text = claimed.attempts + 1, "%s failed on attempt %d: %r"
    extra = _log_fields(claimed, attempt)
    logger.warning(text, name_of(claimed), attempt, error_text(cause), exc_info=raised, extra=extra)


def log_wait(claimed: ClaimedDelivery, reason: str) -> None:
    """Log that this worker could not start a delivery, which spends no attempt."""
    logger.warning("%s waits for a worker that can run it. %s", name_of(claimed), reason)


def name_of(row: Delivery | ClaimedDelivery) -> str:
    """Return the words with which a log names a delivery, and a task's function.

    The recipient of any other delivery may be personal data, and is left out.
    """
    name = f"Delivery {row.delivery_id} on channel {row.channel}"
    return f"{name} (task {row.recipient!r})" if is_task_queue(row.channel) else name


def _log_fields(row: Delivery | ClaimedDelivery, attempt: int) -> dict[str, object]:
    return {"delivery_id": str(row.delivery_id), "channel": row.channel, "attempt": attempt}


def count_retries(db: Database, records: Sequence[ClaimedDelivery]) -> None:
    """Add failed attempts that will be retried to the metrics, once the ack has committed."""
    recorder = telemetry()
    if not recorder.is_on:
        return
    for record in records:
        call = recorder.committed, (record.channel,), DeliveryStatus.PENDING
        db.connection.on_commit(AfterCommit(ExecutionContext.current(), *call))


# Ends


def end(db: Database, row: Delivery, status: DeliveryStatus, error: str, now: datetime) -> None:
    """End a locked delivery without an ack, and announce its end."""
    DeliveryStore(db).stop(row, status, error, now)
    announce(db, row, now)


def end_unsent(db: Database, row: Delivery, cause: str, now: datetime) -> None:
    """End a locked delivery that must not be sent. `cause` completes "It ...", as in "expired"."""
    status, error = _unsent_status_and_error(row, cause)
    end(db, row, status, error, now)


def _unsent_status_and_error(row: Delivery, cause: str) -> tuple[DeliveryStatus, str]:
    """Return the status "suppressed" if no send can ever have begun, and otherwise "dead"."""
    # `claim_count` counts every time that the row was reserved, and `unsent_claims` the times that
    # it was given back before the channel's function was called.
    if row.claim_count > row.unsent_claims:
        error = f"It {cause} after an attempt that may have reached the receiver."
        return DeliveryStatus.DEAD, error
    return DeliveryStatus.SUPPRESSED, f"It {cause} before it was sent."


def has_observers(status: str) -> bool:
    """Return True if a signal receiver, the log or the metrics want to hear of such an end.

    If none does and no report is owed, an ack need not read the row back to announce it.
    """
    is_logged = logger.isEnabledFor(_log_level(status))
    return bool(delivery_finished.receivers) or is_logged or telemetry().is_on


def announce(db: Database, row: Delivery, now: datetime, cause: object = None) -> None:
    """Enqueue the report of a delivery that has just ended, and signal once that is committed.

    `cause` is the verdict's error. If it is an exception, the log record gets its traceback.
    """
    content = {"channel": row.channel, "result": row.result, "payload": row.payload}
    # These two columns say which fields of a pydantic payload or result were set explicitly.
    if row.fields_set:
        content["fields_set"] = row.fields_set
    if row.result_fields_set:
        content["result_fields_set"] = row.result_fields_set
    _announce(db, row, content, now, cause)


def announce_erased(db: Database, row: Delivery, now: datetime) -> None:
    """Announce the end of an unfinished delivery that is being erased, without its payload."""
    status, row.error = _unsent_status_and_error(row, "was erased")
    row.status, row.result = status.value, None
    _announce(db, row, ERASED_CONTENT, now, None)


def _announce(
    db: Database, row: Delivery, content: Mapping[str, Any], now: datetime, cause: object
) -> None:
    if row.reply_to:
        report = {"delivery_id": str(row.delivery_id), "status": row.status, "error": row.error}
        # The report may outlive the delivery's row. This hash of the normalised recipient lets a
        # later `outbox.erase` still find the report.
        concerns = form_digest(erasure_form(row.channel, row.recipient)) if row.recipient else None
        subject = ReportSubject(
            row.delivery_id,
            row.sender,
            Carried.of(row),
            row.priority,
            concerns,
            content is ERASED_CONTENT,
        )
        enqueue_report(db, row.reply_to, subject, {**report, **content}, now)
    if has_observers(row.status):
        context = ExecutionContext.empty().on_database(db.alias)
        db.connection.on_commit(AfterCommit(context, _tell_observers, row, cause))


def _log_level(status: str) -> int:
    return logging.ERROR if status == DeliveryStatus.DEAD else logging.DEBUG


def _tell_observers(row: Delivery, cause: object) -> None:
    telemetry().committed((row.channel,), row.status)
    cause_text = f" The cause: {row.error!r}" if row.status == DeliveryStatus.DEAD else ""
    logger.log(
        _log_level(row.status),
        "%s ended %s.%s",
        *(name_of(row), row.status, cause_text),
        exc_info=cause if isinstance(cause, BaseException) else None,
        extra=_log_fields(row, row.attempts),
    )
    if delivery_finished.receivers:
        send = partial(
            delivery_finished.send_robust,
            type(row),
            delivery_id=row.delivery_id,
            channel=row.channel,
            recipient=row.recipient,
            status=DeliveryStatus(row.status),
            result=masked(row.result),
            error=row.error,
        )
        send_with_carried_values(row.carried or {}, send)


def report_on(row: Delivery) -> DeliveryReport:
    """Return the report of an ended delivery, with payload and result in the channel's types."""
    conversion = conversion_of(row.channel)
    result = row.result
    if result is not None:
        result = conversion.readable_result(result, row.result_fields_set)
    payload = conversion.readable_payload(row.payload, row.fields_set)
    return DeliveryReport(row.delivery_id, DeliveryStatus(row.status), result, row.error, payload)
