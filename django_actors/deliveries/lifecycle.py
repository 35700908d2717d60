"""What a project or an operator does to stored deliveries: cancel, retry, pause and resume.

A delivery is a row of the outbox, and its channel is the named function that sends it. A worker
claims (reserves) the row, which is then in flight. A dead delivery has failed for good. A digest is
several deliveries that are sent as one, such as a summary email, and its rows share a `digest_id`.

`outbox.cancel`, the admin's actions and the management commands make these changes. Each runs in a
transaction of its own, or in a savepoint of the caller's.

Cancelling a running send only sets `interrupted_at` on its row. The channel's function finds out by
calling `ClaimedDelivery.interrupted()`, once its worker has polled `interrupted_claims`.
"""

from collections.abc import Callable, Collection
from typing import TypeVar
from uuid import UUID

from django_actors import tenants
from django_actors.db import Database
from django_actors.deliveries.outcomes import end_unsent
from django_actors.deliveries.store import queues
from django_actors.deliveries.store.transitions import DeliveryStore
from django_actors.identifiers import new_uuid
from django_actors.models import Delivery
from django_actors.records import DeliveryStatus
from django_actors.timing import clock

T = TypeVar("T")


def cancel_delivery(db: Database, delivery_id: UUID, *, interrupt: bool = False) -> bool:
    """End a pending delivery or, with `interrupt`, ask a running send to stop.

    Return False if there was nothing to cancel, or if the delivery was enqueued for another tenant
    (customer) than the one that the caller is acting for.
    """
    retrier, now, tenant = db.retrier(), clock.now(db), tenants.current()

    def cancel() -> bool:
        row = Delivery.objects.on(db).select_for_update().filter(delivery_id=delivery_id).first()
        if row and tenants.differ(tenant, tenants.sender_of(row)):
            return False
        if row and interrupt and row.status == DeliveryStatus.IN_FLIGHT:
            DeliveryStore(db).interrupt(row, now)
            return True
        if row is None or row.status != DeliveryStatus.PENDING:
            # An earlier try of this very call may have committed and then lost its connection. The
            # row then has this call's `now` in one of these columns.
            return any(
                retrier.has_committed(Delivery, delivery_id=delivery_id, **{column: now})
                for column in ("finished_at", "interrupted_at")
            )
        end_unsent(db, row, "was cancelled", now)
        return True

    return retrier.commit(cancel)


def retry_delivery(db: Database, delivery_id: UUID) -> list[Delivery]:
    """Make a dead delivery pending again, together with the dead rows of its digest.

    Return the rows that were changed, which are none if the delivery was not dead. Each row keeps
    its id and its idempotency key, and loses an `expires_at` that has passed.
    """
    rows, store = Delivery.objects.on(db), DeliveryStore(db)

    def retry() -> list[Delivery]:
        delivery = rows.filter(delivery_id=delivery_id).defer("payload", "progress").first()
        if delivery is None or delivery.status != DeliveryStatus.DEAD:
            return []
        by_pk = {row.pk: row for row in retried_with(db, delivery) or [delivery]}
        dead = store.lock_dead([*by_pk])
        digest_id = delivery.digest_id
        if digest_id and rows.filter(digest_id=digest_id, status=DeliveryStatus.SUCCESS).exists():
            # These rows died between two attempts, as by expiring, and the rest of the digest was
            # then sent without them. Receivers deduplicate by `digest_id`, so with the old id these
            # rows would be dropped as a repeat.
            digest_id = new_uuid()
        store.revive(delivery, dead, digest_id, clock.now(db))
        return [by_pk[pk] for pk in sorted(dead)]

    return _commit(db, retry)


def retried_with(db: Database, delivery: Delivery) -> list[Delivery]:
    """Return the rows that a retry of this delivery takes: itself, or its digest's dead rows.

    A digest is retried whole, since a receiver would drop a second part with the same `digest_id`.
    """
    if delivery.digest_id is None:
        return [delivery]
    dead = Delivery.objects.on(db).filter(digest_id=delivery.digest_id, status=DeliveryStatus.DEAD)
    return list(dead.defer("payload", "progress").order_by("pk"))


def pause_channel(db: Database, name: str) -> bool:
    """Stop new claims on a channel, but not running sends. Return False if already paused."""
    now = clock.now(db)
    return _commit(db, lambda: queues.pause(db, name, now))


def resume_channel(db: Database, name: str) -> bool:
    """Let a channel's deliveries be claimed again. Return False if the channel was not paused."""
    return _commit(db, lambda: queues.resume(db, name))


def _commit(db: Database, change: Callable[[], T]) -> T:
    """Commit a change, and return its result.

    If a try commits but loses its connection, the next try finds nothing left to do. The first
    try's result is then returned.
    """
    retrier = db.retrier()
    return retrier.commit(retrier.keeping_result(change))


def interrupted_claims(db: Database, channels: Collection[str]) -> set[tuple[int, int]]:
    """Return the primary key and `claim_count` of each send that has been asked to stop."""
    # Every row in flight has a `next_attempt_at`. The test is there because the queue's index is
    # partial, and the database uses it only for a query that repeats its condition.
    in_flight = Delivery.objects.on(db).filter(
        status=DeliveryStatus.IN_FLIGHT, channel__in=channels, next_attempt_at__isnull=False
    )
    return set(in_flight.filter(interrupted_at__isnull=False).values_list("pk", "claim_count"))
