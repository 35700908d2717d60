"""What follows when a delivery fails or ends, whether by an ack, a claim or a cancel."""

import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from django_actors.carried import Carried
from django_actors.codec import masked
from django_actors.db import Database
from django_actors.db.execution_context import AfterCommit, ExecutionContext, tell_receivers
from django_actors.deliveries.failures import error_text
from django_actors.deliveries.store.changes import DeliveryStore
from django_actors.logs import logger
from django_actors.models import Delivery
from django_actors.records import ClaimedDelivery, DeliveryReport, DeliveryStatus
from django_actors.registry.channels import conversion_of
from django_actors.registry.recipients import erasure_form, form_digest
from django_actors.reports import ERASED, Subject, enqueue_report
from django_actors.signals import delivery_finished
from django_actors.telemetry import telemetry


def log_failure(claimed: ClaimedDelivery, cause: object, raised: BaseException | None) -> None:
    about = _about(claimed, claimed.attempts + 1)
    text = "Delivery %s on channel %s failed on attempt %d: %r"
    logger.warning(text, *about.values(), error_text(cause), exc_info=raised, extra=about)


def _about(row: Delivery | ClaimedDelivery, attempt: int) -> dict[str, object]:
    return {"delivery_id": str(row.delivery_id), "channel": row.channel, "attempt": attempt}


def end_unsent(db: Database, row: Delivery, cause: str, now: datetime) -> None:
    """Stop a locked row."""
    end(db, row, *_unsent_ending(row, cause), now)


def _unsent_ending(row: Delivery, cause: str) -> tuple[DeliveryStatus, str]:
    """Once its channel may have had it, nobody can say that it was not sent."""
    if row.claim_count > (row.unsent_claims or 0):
        error = f"It {cause} after an attempt that may have reached the receiver."
        return DeliveryStatus.DEAD, error
    return DeliveryStatus.SUPPRESSED, f"It {cause} before it was sent."


def end(db: Database, row: Delivery, status: DeliveryStatus, error: str, now: datetime) -> None:
    DeliveryStore(db).stop(row, status, error, now)
    announce(db, row, now)


def is_watched(status: str) -> bool:
    """Whether `announce` has more to do for such an ending than send a report."""
    is_logged = logger.isEnabledFor(_level(status))
    return bool(delivery_finished.receivers) or is_logged or telemetry().is_on


def announce(db: Database, row: Delivery, now: datetime, cause: object = None) -> None:
    """Enqueue the report of a row that has just ended, and signal once that is committed."""
    content = {"channel": row.channel, "result": row.result, "payload": row.payload}
    if row.fields_set:
        content["fields_set"] = row.fields_set
    if row.result_fields_set:
        content["result_fields_set"] = row.result_fields_set
    _announce(db, row, content, now, cause)


def announce_erased(db: Database, row: Delivery, now: datetime) -> None:
    """The same for an unfinished row that is about to be deleted."""
    status, row.error = _unsent_ending(row, "was erased")
    row.status, row.result = status.value, None
    _announce(db, row, ERASED, now, None)


def _announce(
    db: Database, row: Delivery, content: Mapping[str, Any], now: datetime, cause: object
) -> None:
    if row.reply_to:
        report = {"delivery_id": str(row.delivery_id), "status": row.status, "error": row.error}
        concerns = form_digest(erasure_form(row.channel, row.recipient)) if row.recipient else None
        about = Subject(
            row.delivery_id,
            row.sender,
            Carried.of(row),
            row.priority or 0,
            concerns,
            content is ERASED,
        )
        enqueue_report(db, row.reply_to, about, {**report, **content}, now)
    db.connection.on_commit(AfterCommit(ExecutionContext.clean().on(db.alias), _signal, row, cause))


def report_on(row: Delivery) -> DeliveryReport:
    """For a row that has ended, with the types of its channel."""
    conversion = conversion_of(row.channel)
    result = row.result
    if result is not None:
        result = conversion.readable_result(result, row.result_fields_set)
    payload = conversion.readable_payload(row.payload, row.fields_set)
    return DeliveryReport(row.delivery_id, DeliveryStatus(row.status), result, row.error, payload)


def count_retries(db: Database, records: Sequence[ClaimedDelivery]) -> None:
    recorder = telemetry()
    for record in records if recorder.is_on else ():
        counted = recorder.committed, (record.channel,), DeliveryStatus.PENDING
        db.connection.on_commit(AfterCommit(ExecutionContext.present(), *counted))


def _level(status: str) -> int:
    return logging.ERROR if status == DeliveryStatus.DEAD else logging.DEBUG


def _signal(row: Delivery, cause: object) -> None:
    telemetry().committed((row.channel,), row.status)
    logger.log(
        _level(row.status),
        "Delivery %s on channel %s ended %s.",
        *(row.delivery_id, row.channel, row.status),
        exc_info=cause if isinstance(cause, BaseException) else None,
        extra=_about(row, row.attempts),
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
        tell_receivers(row.carried or {}, send)
