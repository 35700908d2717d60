from collections.abc import Sequence
from functools import partial
from typing import Any

from django.db.models import QuerySet

from django_actors import tenants
from django_actors.db import Database
from django_actors.db.sweeps import locked_chunks
from django_actors.db.tables import INSTANCE
from django_actors.deliveries.store.changes import DeliveryStore
from django_actors.identifiers import Address
from django_actors.mailbox import ownership
from django_actors.mailbox.changes import announce_change
from django_actors.mailbox.lifecycle import announce_cancelled, with_actor
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.models import Delivery, Instance, Message
from django_actors.models.key_hash import delete_key_hashes
from django_actors.models.pruned_key import delete_pruned_keys
from django_actors.registry import actor_types


def destroy(db: Database, address: Address) -> bool:
    """Delete state, messages, reminders and what is left of keys. True if there were any."""
    return Destruction(db, address).run()


class Destruction:
    def __init__(self, db: Database, address: Address) -> None:
        self.db, self.address, self.retrier = db, address, db.retrier()
        #: Finds a row that the last try deleted.
        self._deleted: QuerySet[Any] | None = None

    def run(self) -> bool:
        return with_actor(self.retrier, self.address, self._try)

    def _try(self, instance: InstanceRow) -> bool:
        db, retrier, address, deleted = self.db, self.retrier, self.address, self._deleted
        if retrier.in_doubt and deleted is not None and not deleted.exists():
            # What the actor has been sent since belongs to its next life.
            db.roll_back()
            return True
        ownership.require_use(db, address, tenants.current(), instance)
        # In this order, an ack or a turn that owes a report either has enqueued it before the
        # messages are deleted, or finds that it owes none.
        owed = {"reply_type": address.actor_type, "reply_id": address.actor_id}
        for ids in locked_chunks(retrier, Delivery.objects.on(db).filter(**owed)):
            DeliveryStore(db).forget_reports(ids)
        for ids in locked_chunks(retrier, Message.objects.on(db).filter(**owed)):
            MessageStore(db).forget_reports(ids)
        found: QuerySet[Any] | None = None
        for ids in locked_chunks(retrier, Message.objects.of(db, address)):
            self._delete_messages(ids)
            found = Message.objects.on(db).filter(pk=ids[-1])
        # After the messages, since pruning may just have made a hash out of one.
        had_hashes = sum(iter(partial(delete_key_hashes, db, [address]), 0))
        if had_hashes or instance.state is not None or instance.remembered_keys != "[]":
            found = Instance.objects.on(db).filter(pk=instance.id)
        self._delete_instance(instance)
        self._deleted = found
        return found is not None

    def _delete_messages(self, ids: Sequence[int]) -> None:
        unfinished = Message.objects.on(self.db).filter(pk__in=ids, finished_at__isnull=True)
        announce_cancelled(self.db, unfinished.defer("arguments", "error"))
        MessageStore(self.db).delete_without_trace(ids)

    def _delete_instance(self, instance: InstanceRow) -> None:
        delete_pruned_keys(self.db, [instance.id])
        self.db.delete(INSTANCE, [instance.id])
        kind = actor_types.get(self.address.actor_type)
        if kind and kind.is_live:
            announce_change(self.db)
