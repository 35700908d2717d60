"""Stop work that has not run."""

from __future__ import annotations

from collections.abc import Iterable
from uuid import UUID

from django_actors.db import Database, database
from django_actors.db.rows import MESSAGE, InstanceRow, MessageRow, finished_columns
from django_actors.models import Delivery, Message
from django_actors.models.endings import end_unsent
from django_actors.records import UNFINISHED, DeliveryStatus, MessageStatus
from django_actors.services import mailbox
from django_actors.services.endings import Ending, announce, report
from django_actors.services.locking import with_actor_locked
from django_actors.timing import clock


def cancel_message(message: Message) -> bool:
    """True if it had not finished. Cancelling a reminder's occurrence ends the reminder."""

    tried = False

    def cancel(db: Database, instance: InstanceRow) -> bool:
        nonlocal tried
        row = Message.objects.filter(pk=message.pk)
        rows = list(row.filter(status__in=UNFINISHED))
        if not rows:
            # An earlier try may have committed unheard.
            cancelled = tried and row.filter(status=MessageStatus.CANCELLED).exists()
            db.connection.set_rollback(True)
            return cancelled
        tried = True
        columns = finished_columns(MessageStatus.CANCELLED, clock.now())
        db.update(MESSAGE, [message.pk], {**columns, "error": None})
        announce_cancelled(db, rows)
        mailbox.mend(db, message.address, instance)
        return True

    return message.status in UNFINISHED and with_actor_locked(message.address, cancel)


def announce_cancelled(db: Database, messages: Iterable[Message]) -> None:
    endings = [
        Ending(
            MessageRow(m.request_id, m.address, m.operation, "", reply_to=m.reply_to, id=m.pk),
            MessageStatus.CANCELLED,
            m.attempts,
        )
        for m in messages
    ]
    for ending in endings:
        report(db, ending)
    announce(db, endings)


def cancel_delivery(delivery_id: UUID) -> bool:
    """True if it was pending."""
    db = database()
    now = clock.now()
    tried = False

    def cancel() -> bool:
        nonlocal tried
        row = Delivery.objects.select_for_update().filter(delivery_id=delivery_id).first()
        if row is None or row.status != DeliveryStatus.PENDING:
            # An earlier try may have committed unheard.
            return tried and row is not None and row.finished_at == clock.for_project(now)
        tried = True
        end_unsent(db, row, "was cancelled", now)
        return True

    return db.in_own_transaction(cancel)
