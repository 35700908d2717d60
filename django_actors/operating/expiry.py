"""Destroy the actors that have stood idle for their class's `actor_expires_after`.

An index on `updated_at` would slow every turn. So the index has times that are no later:
`created_at`, and then `seen_at`, which is what `updated_at` was when this last looked.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet

from django_actors.db import Database
from django_actors.db.inspection import inspector
from django_actors.db.statements import SQL
from django_actors.db.tables import INSTANCE
from django_actors.identifiers import Address
from django_actors.mailbox.changes import announce_change
from django_actors.mailbox.store import instances
from django_actors.models import Delivery, Instance, Message
from django_actors.models.key_hash import HASHES_AT_ONCE, delete_key_hashes
from django_actors.models.pruned_key import delete_pruned_keys
from django_actors.operating.prune import Expired
from django_actors.registry import ActorType, actor_types
from django_actors.timing import clock

PAGE = 200


@dataclass(frozen=True, slots=True)
class Idle:
    """The actors of one type that have run no operation since the cutoff."""

    db: Database
    kind: ActorType
    age: timedelta

    def count(self, pruned: Sequence[Expired]) -> int:
        """Count the actors that `destroy` would take, once the expired rows were deleted."""
        cutoff = clock.now_for_deleting(self.db) - self.age
        return sum(len(self._due(ids, cutoff, pruned)) for ids in self._pages(cutoff))

    def destroy(self) -> Iterator[int]:
        """Gives how many went, for each page that it looked at."""
        db, cutoff = self.db, clock.now_for_deleting(self.db) - self.age
        for ids in self._pages(cutoff):
            wanted = db.retrying(partial(self._due_or_active, ids, cutoff))
            settle = partial(self._settle, wanted, cutoff)
            while (count := db.retrier().commit(settle) if wanted else 0) is None:
                yield 0
                db.yield_write_lock()
            yield count
            db.yield_write_lock()

    def _pages(self, cutoff: datetime) -> Iterator[list[int]]:
        rows = Instance.objects.on(self.db).filter(
            actor_type=self.kind.name, created_at__lte=cutoff
        )
        # MariaDB would sort by a column that IS NULL, and PostgreSQL would sort without it.
        fixed = [] if inspector(self.db).is_null_fixes_a_column else ["seen_at"]
        for some, key in (
            (rows.filter(seen_at=None), ("created_at", "pk")),
            (rows.filter(seen_at__lte=cutoff), ("seen_at", "created_at", "pk")),
        ):
            rest = ordered = some.order_by(*dict.fromkeys([*fixed, *key])).values_list(*key)
            while page := self.db.retrying(partial(_first, rest)):
                yield [row[-1] for row in page]
                rest = ordered.filter(_after(key, page[-1])) if len(page) == PAGE else rest.none()

    def _rows(self, ids: Sequence[int]) -> QuerySet[Instance, int]:
        return (
            Instance.objects.on(self.db)
            .filter(pk__in=self.db.listed(ids))
            .values_list("pk", flat=True)
        )

    def _due(
        self, ids: Sequence[int], cutoff: datetime, pruned: Sequence[Expired] = ()
    ) -> list[int]:
        """In one statement, since an ack turns a report to come into a message."""
        actor_type, actor_id = self.kind.name, OuterRef("actor_id")
        # Dead work can be retried, and then reports again.
        may_end = Q(finished_at=None) | Q(status="dead")
        owed = may_end & Q(reply_type=actor_type, reply_id=actor_id)
        messages = Message.objects.filter(*_not_among(pruned, Message))
        deliveries = Delivery.objects.filter(*_not_among(pruned, Delivery))
        return list(
            self._rows(ids).filter(
                ~Exists(messages.filter(actor_type=actor_type, actor_id=actor_id)),
                ~Exists(messages.filter(owed)),
                ~Exists(deliveries.filter(owed)),
                updated_at__lte=cutoff,
            )
        )

    def _active(self, ids: Sequence[int], cutoff: datetime) -> list[int]:
        return list(self._rows(ids).filter(updated_at__gt=cutoff))

    def _due_or_active(self, ids: Sequence[int], cutoff: datetime) -> list[int]:
        return self._due(ids, cutoff) + self._active(ids, cutoff)

    def _settle(self, ids: Sequence[int], cutoff: datetime) -> int | None:
        """Destroy the actors that are still due, and return how many.

        Return None, with no actor destroyed, if they have more key hashes than one transaction
        deletes. No message is deleted: one that is being enqueued now starts the actor afresh.
        """
        db = self.db
        held = instances.lock_unwanted(db, ids)
        db.update(INSTANCE, self._active(held, cutoff), {"seen_at": SQL("updated_at")})
        due = self._due(held, cutoff)
        addresses = self._rows(due).values_list(*Address._fields) if due else ()
        if delete_key_hashes(db, [Address(*address) for address in addresses]) == HASHES_AT_ONCE:
            return None
        delete_pruned_keys(db, due)
        if due and self.kind.is_live:
            announce_change(db)
        return db.delete(INSTANCE, due)


def _not_among(pruned: Sequence[Expired], model: type[Message | Delivery]) -> list[Q]:
    return [~each.condition() for each in pruned if each.model is model]


def _first(rows: QuerySet[Instance, Any]) -> list[Any]:
    return list(rows[:PAGE])


def _after(names: Sequence[str], values: Sequence[Any]) -> Q:
    """Sorts after these values. Its first test alone bounds the stretch of the index."""
    (name, *others), (value, *rest) = names, values
    later = Q((f"{name}__gt", value))
    return Q((f"{name}__gte", value)) & (later | _after(others, rest)) if others else later


def idle(db: Database, names: Iterable[str]) -> list[Idle]:
    """For those of these actor types that expire."""
    kinds = (actor_types[name] for name in names)
    return [Idle(db, kind, age) for kind in kinds if (age := kind.expires_after)]
