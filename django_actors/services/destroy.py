"""Delete an actor: its state, messages, reminders and remembered keys."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from django.db.models import QuerySet

from django_actors.db import Database
from django_actors.db.rows import DELIVERY, INSTANCE, MESSAGE, InstanceRow, reply_columns
from django_actors.identifiers import Address
from django_actors.models import Delivery, Message
from django_actors.records import UNFINISHED
from django_actors.services.cancel import announce_cancelled
from django_actors.services.locking import with_actor_locked

CHUNK = 500


def destroy(address: Address) -> bool:
    """True if there was anything to delete."""

    def delete(db: Database, instance: InstanceRow) -> bool:
        # In this order, an ack or a turn that owes a report either has enqueued it before the
        # messages are deleted, or finds that it owes none.
        owed = {"reply_type": address.actor_type, "reply_id": address.actor_id}
        for table, model in (DELIVERY, Delivery), (MESSAGE, Message):
            for ids in _chunks(model.objects.filter(**owed)):
                db.update(table, ids, reply_columns(None))
        found = instance.state is not None
        for ids in _chunks(Message.objects.of(address)):
            chunk = Message.objects.filter(pk__in=ids, status__in=UNFINISHED)
            announce_cancelled(db, chunk.defer("arguments", "error"))
            db.delete(MESSAGE, ids)
            found = True
        db.delete(INSTANCE, [instance.id])
        return found or instance.remembered_keys != "[]"

    return with_actor_locked(address, delete)


def _chunks(rows: QuerySet[Any]) -> Iterator[list[int]]:
    """Ids, until none is left or only a trickle. Using a chunk must take it out of `rows`."""
    while ids := list(rows.values_list("pk", flat=True)[:CHUNK]):
        yield sorted(ids)
        if len(ids) < CHUNK:
            return
