"""Put dead work back. It is the same row, so its id and key follow it; its attempts start over."""

from __future__ import annotations

from uuid import UUID

from django_actors.db import Database, database
from django_actors.db.rows import DELIVERY, MESSAGE, InstanceRow
from django_actors.identifiers import new_uuid
from django_actors.models import Delivery, Message
from django_actors.records import DeliveryStatus, MessageStatus
from django_actors.services import mailbox
from django_actors.services.locking import with_actor_locked
from django_actors.timing import clock


def retry_message(message: Message) -> bool:
    """True if it was dead. It joins the end of its mailbox."""

    def retry(db: Database, instance: InstanceRow) -> bool:
        dead = Message.objects.filter(pk=message.pk, status=MessageStatus.DEAD)
        # With no schedule: the series of a reminder went on when this occurrence died.
        afresh = {"attempts": 0, "conflicts": 0, "error": None, "finished_at": None}
        if not dead.update(**afresh, queued_at=clock.now(), schedule=None):
            db.connection.set_rollback(True)
            return False
        mailbox.join(db, message.address, [message.pk])
        db.hint(MESSAGE)
        return True

    return message.status == MessageStatus.DEAD and with_actor_locked(message.address, retry)


def retry_delivery(delivery_id: UUID) -> int:
    """How many rows it put back: none unless it was dead, and more than one for a digest.

    Asking for it again overrides an `expires_at` that has passed.
    """
    db = database()

    def retry() -> int:
        asked = Delivery.objects.filter(delivery_id=delivery_id).defer("payload").first()
        if asked is None or asked.status != DeliveryStatus.DEAD:
            return 0
        group = Delivery.objects.filter(pk__in=[row.pk for row in retried_with(asked)])
        locked = group.select_for_update().order_by("pk").values_list("pk", "status", "expires_at")
        with db.by_primary_key():
            dead = {id_: expiry for id_, status, expiry in locked if status == DeliveryStatus.DEAD}
        now = clock.now()
        columns = {"status": DeliveryStatus.PENDING.value, "next_attempt_at": now, "attempts": 0}
        db.update(DELIVERY, list(dead), {**columns, "error": None, "finished_at": None})
        expired = [id_ for id_, expiry in dead.items() if expiry and clock.utc(expiry) <= now]
        db.update(DELIVERY, expired, {"expires_at": None})
        sent = Delivery.objects.filter(digest_id=asked.digest_id, status=DeliveryStatus.SUCCESS)
        if asked.digest_id and sent.exists():
            # The digest went on without these rows, and its receiver would drop them as a repeat.
            db.update(DELIVERY, list(dead), {"digest_id": new_uuid()})
        db.hint(DELIVERY)
        return len(dead)

    return db.in_own_transaction(retry)


def retried_with(delivery: Delivery) -> list[Delivery]:
    """A digest goes back whole: a receiver would drop a second part under the same `digest_id`."""
    if delivery.digest_id is None:
        return [delivery]
    dead = Delivery.objects.filter(digest_id=delivery.digest_id, status=DeliveryStatus.DEAD)
    return list(dead.defer("payload").order_by("pk"))
