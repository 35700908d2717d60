"""What is done to deliveries between their sends: cancel, retry, pause and resume."""

from collections.abc import Callable
from typing import TypeVar
from uuid import UUID

from django_actors import tenants
from django_actors.db import Database
from django_actors.db.tables import DELIVERY, PAUSED_CHANNEL
from django_actors.deliveries.outcomes import end_unsent
from django_actors.deliveries.store.changes import DeliveryStore
from django_actors.identifiers import new_uuid
from django_actors.models import Delivery, PausedChannel
from django_actors.records import DeliveryStatus
from django_actors.timing import clock

T = TypeVar("T")


def cancel_delivery(db: Database, delivery_id: UUID, *, interrupt: bool = False) -> bool:
    """True if it was pending or, with `interrupt`, in flight."""
    retrier, now, tenant = db.retrier(), clock.now(db), tenants.current()

    def cancel() -> bool:
        row = Delivery.objects.on(db).select_for_update().filter(delivery_id=delivery_id).first()
        if row and tenants.differ(tenant, tenants.sender_of(row)):
            return False
        if row and interrupt and row.status == DeliveryStatus.IN_FLIGHT:
            DeliveryStore(db).interrupt(row, now)
            return True
        if row is None or row.status != DeliveryStatus.PENDING:
            marks = ["finished_at", "interrupted_at"]
            return any(
                retrier.has_committed(Delivery, delivery_id=delivery_id, **{m: now}) for m in marks
            )
        end_unsent(db, row, "was cancelled", now)
        return True

    return retrier.commit(cancel)


def retry_delivery(db: Database, delivery_id: UUID) -> list[Delivery]:
    """The rows that it put back: none unless it was dead, and more than one for a digest.

    It is the same row, with its id and key. Asking again overrides an `expires_at` that has passed.
    """
    rows = Delivery.objects.on(db)

    def retry() -> list[Delivery]:
        asked = rows.filter(delivery_id=delivery_id).defer("payload").first()
        if asked is None or asked.status != DeliveryStatus.DEAD:
            return []
        group = {row.pk: row for row in retried_with(db, asked) or [asked]}
        dead = [id_ for (id_,) in db.lock(DELIVERY, [*group], "id", ("status = 'dead'", ()))]
        digest = asked.digest_id
        if digest and rows.filter(digest_id=digest, status=DeliveryStatus.SUCCESS).exists():
            # The digest went on without these rows, and its receiver would drop them as a repeat.
            digest = new_uuid()
        DeliveryStore(db).revive(asked, dead, digest, clock.now(db))
        return [group[id_] for id_ in sorted(dead)]

    return _change(db, retry)


def retried_with(db: Database, delivery: Delivery) -> list[Delivery]:
    """A digest goes back whole: a receiver would drop a second part under the same `digest_id`."""
    if delivery.digest_id is None:
        return [delivery]
    dead = Delivery.objects.on(db).filter(digest_id=delivery.digest_id, status=DeliveryStatus.DEAD)
    return list(dead.defer("payload").order_by("pk"))


def pause_channel(db: Database, name: str) -> bool:
    """True if it was not paused already. Its deliveries wait, and sends under way finish."""
    columns = {"channel": name, "paused_at": clock.now(db)}
    return bool(_change(db, lambda: db.insert(PAUSED_CHANNEL, columns, unique=True)))


def resume_channel(db: Database, name: str) -> bool:
    """True if it was paused."""
    paused = PausedChannel.objects.on(db).filter(channel=name)

    def resume() -> bool:
        db.notify(DELIVERY)
        return bool(db.delete(PAUSED_CHANNEL, list(paused.values_list("pk", flat=True))))

    return _change(db, resume)


def _change(db: Database, change: Callable[[], T]) -> T:
    retrier = db.retrier()
    return retrier.commit(retrier.keeping_result(change))
