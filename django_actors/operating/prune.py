"""Delete finished messages and deliveries that are older than their retention settings allow.

`manage.py actors_prune` and the worker's maintenance thread call this. Each batch is one short
transaction, which locks no actor and skips rows that are locked. A pruned row that had an
idempotency key leaves a `KeyHash` row, so that the key cannot run again. Key hashes are pruned only
if `KEY_RETENTION` is set.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Q, QuerySet

from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.statements import Rows
from django_actors.db.sweeps import lock_free_raw, read_all
from django_actors.deliveries.store import maintenance as delivery_store
from django_actors.deliveries.store.transitions import DeliveryStore
from django_actors.mailbox.store import maintenance as mailbox_store
from django_actors.models import Delivery, Message
from django_actors.models.deliveries import Gate
from django_actors.models.key_hash import KeyHash
from django_actors.records import DeliveryStatus, MessageStatus
from django_actors.timing import clock
from django_actors.timing.rates import LONGEST_PERIOD, nanoseconds

#: How many rows one transaction deletes at most.
BATCH = 500

#: The statuses of finished rows, without "dead", which has a retention setting of its own.
_FINISHED_STATUSES: dict[type[Message | Delivery], tuple[str, ...]] = {
    Message: (MessageStatus.COMPLETED, MessageStatus.REJECTED, MessageStatus.CANCELLED),
    Delivery: (DeliveryStatus.SUCCESS, DeliveryStatus.SUPPRESSED),
}


@dataclass(frozen=True, slots=True)
class ExpiredRows:
    """The rows of one table and one status that finished more than `age` ago."""

    db: Database
    model: type[Message | Delivery | KeyHash]
    #: None for key hashes, which have no status.
    status: str | None
    age: timedelta

    def condition(self) -> Q:
        """Return the filter that matches the rows."""
        is_old = Q(finished_at__lte=self._cutoff())
        return is_old & Q(status=self.status) if self.status else is_old

    def rows(self) -> QuerySet[Any]:
        return self.model.objects.on(self.db).filter(self.condition())

    def delete(self) -> Iterator[int]:
        """Delete the rows batch by batch, and yield the size of each batch."""
        while deleted := self.delete_batch():
            yield deleted
            if deleted < BATCH:
                return
            self.db.yield_write_lock()

    def delete_batch(self) -> int:
        """Delete up to `BATCH` of the oldest rows, and return how many were deleted."""
        db, cutoff = self.db, self._cutoff()
        finished_at_by_id: dict[int, object] = dict(db.retrying(lambda: self._oldest(cutoff)))

        def lock_and_delete() -> int:
            # Since it was read, a dead row may have been retried, and may even have finished again.
            locked = lock_free_raw(db, self.model, list(finished_at_by_id), ["finished_at"])
            unchanged = [
                id_ for id_, finished_at in locked if finished_at == finished_at_by_id[id_]
            ]
            return self._delete_locked(unchanged)

        return db.retrier().commit(lock_and_delete) if finished_at_by_id else 0

    def _cutoff(self) -> datetime:
        return clock.now_for_deleting(self.db) - self.age

    def _oldest(self, cutoff: datetime) -> Rows:
        if self.status is None:
            return mailbox_store.oldest_key_hashes(self.db, cutoff, BATCH)
        if self.model is Message:
            return mailbox_store.oldest_finished_messages(self.db, self.status, cutoff, BATCH)
        return delivery_store.oldest_finished_deliveries(self.db, self.status, cutoff, BATCH)

    def _delete_locked(self, ids: Sequence[int]) -> int:
        if self.model is Message:
            return mailbox_store.prune_messages(self.db, ids)
        if self.model is Delivery:
            return DeliveryStore(self.db).delete(ids)
        return mailbox_store.delete_key_hashes(self.db, ids)


def expired_rows(
    db: Database, older_than: timedelta | None = None, *, include_dead: bool = False
) -> list[ExpiredRows]:
    """Return everything that can be pruned, as one `ExpiredRows` for each table and status.

    `older_than` replaces the retention settings, and with `include_dead` also `DEAD_RETENTION`. It
    never applies to key hashes, because deleting a key hash lets its key run again.
    """
    retention = {Message: settings.MESSAGE_RETENTION, Delivery: settings.DELIVERY_RETENTION}
    groups = []
    for model, statuses in _FINISHED_STATUSES.items():
        age = retention[model] if older_than is None else older_than
        groups += [ExpiredRows(db, model, status, age) for status in statuses]
        dead_age = age if include_dead and older_than is not None else settings.DEAD_RETENTION
        # Messages and deliveries store this status as the same text.
        groups.append(ExpiredRows(db, model, MessageStatus.DEAD, dead_age))
    if settings.KEY_RETENTION is not None:
        groups.append(ExpiredRows(db, KeyHash, None, settings.KEY_RETENTION))
    return groups


def prune_rate_limit_rows(db: Database) -> int:
    """Delete up to `BATCH` unused rate-limit rows (model `Gate`), and return how many.

    A channel with `rate_per_key` has one such row for each fairness key. A row whose last send is
    longer ago than the longest period that a rate can have no longer limits anything.
    """
    cutoff = nanoseconds(clock.now_for_deleting(db) - LONGEST_PERIOD)
    unused = Gate.objects.on(db).filter(last_start__lt=cutoff).exclude(share=Gate.WHOLE_CHANNEL)
    ids = read_all(db, unused.values_list("pk", flat=True)[:BATCH])
    if not ids:
        return 0
    return db.retrier().commit(
        lambda: delivery_store.delete_unused_rate_limit_rows(db, ids, cutoff)
    )
