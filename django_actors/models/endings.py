"""What happens when a delivery ends, whether by an ack, a claim or a cancel."""

from __future__ import annotations

import logging
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from django_actors.db import Database
from django_actors.db.isolation import run_logged
from django_actors.db.rows import DELIVERY
from django_actors.models.reports import enqueue_report
from django_actors.records import DeliveryStatus
from django_actors.signals import delivery_finished

if TYPE_CHECKING:
    from django_actors.models import Delivery

logger = logging.getLogger("django_actors")

NO_CLAIM = {"claimed_by": None, "claimed_at": None, "claim_expires_at": None, "lost_claims": 0}


def ended_columns(status: DeliveryStatus, error: str | None, now: datetime) -> dict[str, Any]:
    return {"status": status.value, "error": error, "next_attempt_at": None, "finished_at": now}


def end_unsent(db: Database, row: Delivery, cause: str, now: datetime) -> None:
    """Stop a locked row. Once it has been claimed, nobody can say that it was not sent."""
    if row.claim_count:
        error = f"It {cause} after an attempt that may have reached the receiver."
        end_delivery(db, row, DeliveryStatus.DEAD, error, now)
    else:
        end_delivery(db, row, DeliveryStatus.SUPPRESSED, f"It {cause} before it was sent.", now)


def end_delivery(
    db: Database, row: Delivery, status: DeliveryStatus, error: str, now: datetime
) -> None:
    """End a locked row with no attempt."""
    db.update(DELIVERY, [row.pk], {**ended_columns(status, error, now), **NO_CLAIM})
    row.status, row.error = status.value, error
    announce(db, row, now)


def is_watched(status: str) -> bool:
    """Whether `announce` has more to do for such an ending than send a report."""
    return bool(delivery_finished.receivers) or logger.isEnabledFor(_level(status))


def announce(db: Database, row: Delivery, now: datetime) -> None:
    """Enqueue the report of a row that has just ended, and signal once that is committed."""
    if row.reply_to:
        report = {
            "delivery_id": str(row.delivery_id),
            "status": row.status,
            "result": row.result,
            "error": row.error,
            "payload": row.payload,
        }
        enqueue_report(db, row.reply_to, row.delivery_id, report, now)
    db.connection.on_commit(partial(run_logged, partial(_signal, row)))


def _level(status: str) -> int:
    return logging.ERROR if status == DeliveryStatus.DEAD else logging.DEBUG


def _signal(row: Delivery) -> None:
    logger.log(
        _level(row.status),
        "Delivery %s on channel %s ended %s.",
        row.delivery_id,
        row.channel,
        row.status,
        extra={
            "delivery_id": str(row.delivery_id),
            "channel": row.channel,
            "attempt": row.attempts,
        },
    )
    delivery_finished.send_robust(
        type(row),
        delivery_id=row.delivery_id,
        channel=row.channel,
        recipient=row.recipient,
        status=DeliveryStatus(row.status),
        result=row.result,
        error=row.error,
    )
