"""Put dead work back. It is the same row, so its id and key follow it; its attempts start over."""

from __future__ import annotations

from uuid import UUID

from django_actors import clock
from django_actors.db import Database, database
from django_actors.db.rows import InstanceRow
from django_actors.models import Delivery, Message
from django_actors.records import DeliveryStatus, MessageStatus
from django_actors.services import mailbox
from django_actors.services.locking import with_actor_locked


def retry_message(message: Message) -> bool:
    """True if it was dead. It joins the end of its mailbox."""

    def retry(db: Database, instance: InstanceRow) -> bool:
        dead = Message.objects.filter(pk=message.pk, status=MessageStatus.DEAD)
        if not dead.update(attempts=0, conflicts=0, error=None, finished_at=None):
            db.connection.set_rollback(True)
            return False
        mailbox.join(db, message.address, [message.pk])
        db.hint()
        return True

    return message.status == MessageStatus.DEAD and with_actor_locked(message.address, retry)


def retry_delivery(delivery_id: UUID) -> bool:
    """True if it was dead. Asking for it again overrides an `expires_at` that has passed."""
    db = database()

    def retry() -> bool:
        row = Delivery.objects.select_for_update().filter(delivery_id=delivery_id).first()
        if row is None or row.status != DeliveryStatus.DEAD:
            return False
        now = clock.now()
        Delivery.objects.filter(pk=row.pk).update(
            status=DeliveryStatus.PENDING,
            next_attempt_at=now,
            attempts=0,
            error=None,
            finished_at=None,
            expires_at=row.expires_at
            if row.expires_at and clock.utc(row.expires_at) > now
            else None,
        )
        db.hint()
        return True

    return db.in_own_transaction(retry)
