"""Delete finished rows that are past their retention, in short transactions that lock no actor."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.db.models import Q, QuerySet

from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.statements import adapt
from django_actors.db.tables import GATE
from django_actors.deliveries.store.changes import DeliveryStore
from django_actors.mailbox.pruning import prune_messages
from django_actors.models import Delivery, Message
from django_actors.models.gate import Gate
from django_actors.models.key_hash import KeyHash
from django_actors.records import DeliveryStatus, MessageStatus
from django_actors.timing import clock
from django_actors.timing.rates import LONGEST_PERIOD, nanoseconds

BATCH = 500

_KEPT_ALIKE: dict[type[Message | Delivery], tuple[str, ...]] = {
    Message: (MessageStatus.COMPLETED, MessageStatus.REJECTED, MessageStatus.CANCELLED),
    Delivery: (DeliveryStatus.SUCCESS, DeliveryStatus.SUPPRESSED),
}


@dataclass(frozen=True, slots=True)
class Expired:
    """The rows of one table and status that are due to go."""

    db: Database
    model: type[Message | Delivery | KeyHash]
    #: None for key hashes, which have no status.
    status: str | None
    age: timedelta

    def condition(self) -> Q:
        is_old = Q(finished_at__lte=clock.now_for_deleting(self.db) - self.age)
        return is_old & Q(status=self.status) if self.status else is_old

    def rows(self) -> QuerySet[Any]:
        return self.model.objects.on(self.db).filter(self.condition())

    def delete_batch(self) -> int:
        db, table = self.db, self.model._meta.db_table
        # With a plain LIMIT and old statistics, each batch would sort all that is left.
        of_status, params = ("status = %s AND ", [str(self.status)]) if self.status else ("", [])
        oldest = (
            f"SELECT id, finished_at FROM {table} WHERE {of_status}finished_at <= %s "
            f"ORDER BY finished_at {db.first_rows(BATCH)}"
        )
        params.append(adapt(clock.now_for_deleting(self.db) - self.age))
        ended: dict[int, object] = dict(db.retrying(lambda: db.rows(oldest, params)))

        def delete() -> int:
            # Checked again under the lock: a dead row may have been retried, and even ended again.
            locked = db.lock(table, [*ended], "id, finished_at", ("1 = 1", ()), wait=False)
            unchanged = [id_ for id_, finished_at in locked if finished_at == ended[id_]]
            if self.model is Message:
                return prune_messages(db, unchanged)
            if self.model is Delivery:
                return DeliveryStore(db).delete(unchanged)
            return db.delete(table, unchanged)

        return db.retrier().commit(delete) if ended else 0

    def delete(self) -> Iterator[int]:
        """Delete them all, giving each batch's size."""
        while deleted := self.delete_batch():
            yield deleted
            if deleted < BATCH:
                return
            self.db.yield_write_lock()


def prune_gates(db: Database) -> int:
    """Delete some rows of fairness keys that no rate can remember any longer."""
    forgotten = nanoseconds(clock.now_for_deleting(db) - LONGEST_PERIOD)
    old = Gate.objects.on(db).filter(last_start__lt=forgotten).exclude(share=Gate.WHOLE_CHANNEL)
    ids = db.retrying(lambda: list(old.values_list("pk", flat=True)[:BATCH]))

    def delete() -> int:
        locked = db.lock(GATE, ids, "id", ("last_start < %s", [forgotten]), wait=False)
        return db.delete(GATE, [id_ for (id_,) in locked])

    return db.retrier().commit(delete) if ids else 0


def expired(
    db: Database, older_than: timedelta | None = None, *, include_dead: bool = False
) -> list[Expired]:
    """`older_than` replaces the settings, but reaches dead rows only with `include_dead`.

    It never applies to key hashes, since deleting one lets its key run again.
    """
    ages = {Message: settings.MESSAGE_RETENTION, Delivery: settings.DELIVERY_RETENTION}
    found = []
    for model, statuses in _KEPT_ALIKE.items():
        age = ages[model] if older_than is None else older_than
        found += [Expired(db, model, status, age) for status in statuses]
        dead_age = age if include_dead and older_than is not None else settings.DEAD_RETENTION
        found.append(Expired(db, model, MessageStatus.DEAD, dead_age))
    if settings.KEY_RETENTION is not None:
        found.append(Expired(db, KeyHash, None, settings.KEY_RETENTION))
    return found
