"""Destroy the actors that have run no operation for their class's `actor_expires_after`.

`manage.py actors_prune` and the worker's maintenance thread call this. An actor expires only if it
has no stored message, and no message or delivery is still to send it a report (`reply_to`).

`Instance.updated_at` says when an actor last ran an operation, but an index on that column would
slow every turn. So candidates are found through two indexed columns that are never later than
`updated_at`: `created_at`, and `seen_at`. When a candidate turns out to have been active, expiry
copies its `updated_at` to `seen_at`. The actor is then no candidate until `seen_at` is old enough.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from itertools import chain

from django.db.models import Exists, OuterRef, Q, QuerySet

from django_actors.db import Database
from django_actors.db.sweeps import queryset_pages
from django_actors.identifiers import Address
from django_actors.mailbox.change_notifications import announce_change
from django_actors.mailbox.store import instances
from django_actors.mailbox.store import maintenance as mailbox_store
from django_actors.models import Delivery, Instance, Message
from django_actors.operating.prune import ExpiredRows
from django_actors.registry import ActorType, actor_types
from django_actors.timing import clock

#: How many candidates one statement reads, and one transaction destroys.
PAGE_SIZE = 200


@dataclass(frozen=True, slots=True)
class IdleActors:
    """The actors of one type that have run no operation for `age`."""

    db: Database
    actor_type: ActorType
    age: timedelta

    def count(self, pruned: Sequence[ExpiredRows]) -> int:
        """Count the actors that `destroy` would delete, if the `pruned` rows were deleted first."""
        cutoff = clock.now_for_deleting(self.db) - self.age
        return sum(len(self._expirable(ids, cutoff, pruned)) for ids in self._candidates(cutoff))

    def destroy(self) -> Iterator[int]:
        """Destroy the actors in short steps, and yield how many each step destroyed."""
        db, cutoff = self.db, clock.now_for_deleting(self.db) - self.age
        for candidates in self._candidates(cutoff):
            ids = db.retrying(partial(self._expirable_or_active, candidates, cutoff))
            if not ids:
                yield 0
                continue
            while True:
                destroyed = db.retrier().commit(partial(self._lock_and_destroy, ids, cutoff))
                yield destroyed or 0
                db.yield_write_lock()
                if destroyed is not None:
                    break

    def _candidates(self, cutoff: datetime) -> Iterator[list[int]]:
        """Yield pages of the ids of actors that may have been idle since `cutoff`."""
        db = self.db
        old = Instance.objects.on(db).filter(
            actor_type=self.actor_type.name, created_at__lte=cutoff
        )
        never_seen, seen_long_ago = old.filter(seen_at=None), old.filter(seen_at__lte=cutoff)
        for page in chain(
            queryset_pages(db, never_seen, ["created_at", "pk"], PAGE_SIZE, null_column="seen_at"),
            queryset_pages(db, seen_long_ago, ["seen_at", "created_at", "pk"], PAGE_SIZE),
        ):
            yield [row.pk for row in page]

    def _rows(self, ids: Sequence[int]) -> QuerySet[Instance]:
        return Instance.objects.on(self.db).filter(pk__in=self.db.for_pk_in(ids))

    def _expirable(
        self, ids: Sequence[int], cutoff: datetime, pruned: Sequence[ExpiredRows] = ()
    ) -> list[int]:
        """Return the ids of the actors that are idle, have no message, and await no report.

        This must be one statement. An ack turns an awaited report into a message, so two statements
        could see neither.
        """
        actor_type, actor_id = self.actor_type.name, OuterRef("actor_id")
        # Dead work can be retried, and then sends another report.
        may_still_report = Q(finished_at=None) | Q(status="dead")
        owes_report = may_still_report & Q(reply_type=actor_type, reply_id=actor_id)
        messages = Message.objects.filter(*_not_pruned(pruned, Message))
        deliveries = Delivery.objects.filter(*_not_pruned(pruned, Delivery))
        expirable = self._rows(ids).filter(
            ~Exists(messages.filter(actor_type=actor_type, actor_id=actor_id)),
            ~Exists(messages.filter(owes_report)),
            ~Exists(deliveries.filter(owes_report)),
            updated_at__lte=cutoff,
        )
        return list(expirable.values_list("pk", flat=True))

    def _active(self, ids: Sequence[int], cutoff: datetime) -> list[int]:
        """Return the ids of the actors that have run an operation since `cutoff`."""
        return list(self._rows(ids).filter(updated_at__gt=cutoff).values_list("pk", flat=True))

    def _expirable_or_active(self, ids: Sequence[int], cutoff: datetime) -> list[int]:
        """Return the ids that `_lock_and_destroy` would change. No other actor needs locking."""
        return self._expirable(ids, cutoff) + self._active(ids, cutoff)

    def _lock_and_destroy(self, ids: Sequence[int], cutoff: datetime) -> int | None:
        """Destroy the actors that are still expirable once locked, and return how many.

        Actors that are locked, or that a caller or a worker is about to run, are skipped. No
        message is deleted, so a message that is being enqueued right now starts a new actor.

        If the actors have more key hashes than one transaction should delete, this deletes only key
        hashes and returns None. The caller must then call it again.
        """
        db = self.db
        locked = instances.lock_unused(db, ids)
        mailbox_store.set_seen_at(db, self._active(locked, cutoff))
        expirable = self._expirable(locked, cutoff)
        if not expirable:
            return 0
        names = self._rows(expirable).values_list("actor_type", "actor_id")
        deleted_hashes = mailbox_store.delete_some_key_hashes(db, [Address(*row) for row in names])
        if deleted_hashes == mailbox_store.KEY_HASHES_AT_ONCE:
            return None
        if self.actor_type.is_live:
            announce_change(db)
        return mailbox_store.delete_instances(db, expirable)


def _not_pruned(pruned: Sequence[ExpiredRows], model: type[Message | Delivery]) -> list[Q]:
    """Return the filters that leave out the `pruned` rows of one model."""
    return [~group.condition() for group in pruned if group.model is model]


def idle_actors(db: Database, type_names: Iterable[str]) -> list[IdleActors]:
    """Return the `IdleActors` of each named actor type that sets `actor_expires_after`."""
    named_types = (actor_types[name] for name in type_names)
    return [IdleActors(db, each, each.expires_after) for each in named_types if each.expires_after]
