"""Destroy an actor: delete its state, messages, reminders and idempotency keys in one transaction.

`ref.destroy()` and the admin call `destroy`. A purge (`purge.py`) starts with `destroy_for_purge`.
The actor's address can be used again at once, and then starts a new actor with no state.
"""

from typing import Any, NamedTuple, cast

from django.db.models import Max, QuerySet

from django_actors import tenants
from django_actors.db import Database, Retrier
from django_actors.db.sweeps import locked_chunks
from django_actors.deliveries.store import maintenance as delivery_store
from django_actors.identifiers import Address
from django_actors.mailbox import ownership
from django_actors.mailbox.change_notifications import announce_change
from django_actors.mailbox.lifecycle import announce_cancelled, run_with_actor_locked
from django_actors.mailbox.store import maintenance as mailbox_store
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.models import Delivery, Instance, Message
from django_actors.registry import actor_types


class SentRows(NamedTuple):
    """What an actor had sent when it was destroyed, without what a new actor there sends later."""

    deliveries: QuerySet[Delivery]
    #: Messages to other actors, and the reports that repeat this actor's data.
    messages: QuerySet[Message]
    #: The reports on the messages that the actor sent. They may outlast those messages.
    reports: QuerySet[Message]


class _Destroyed(NamedTuple):
    #: A queryset for one of the deleted rows, or None if the actor had nothing stored.
    deleted_row: QuerySet[Any] | None
    #: Only set for a purge.
    sent: SentRows | None


def destroy(db: Database, address: Address) -> bool:
    """Destroy the actor. Return True if it had any state, message, reminder or key."""
    return _destroy(db, address, find_sent=False).deleted_row is not None


def destroy_for_purge(db: Database, address: Address) -> tuple[bool, SentRows]:
    """Destroy the actor. Return what `destroy` returns, and the rows that the actor had sent."""
    deleted_row, sent = _destroy(db, address, find_sent=True)
    return deleted_row is not None, cast(SentRows, sent)


def _destroy(db: Database, address: Address, *, find_sent: bool) -> _Destroyed:
    retrier = db.retrier()
    latest = _Destroyed(None, None)

    def attempt(instance: InstanceRow) -> _Destroyed:
        nonlocal latest
        if retrier.in_doubt and latest.deleted_row is not None and not latest.deleted_row.exists():
            # The previous attempt lost its connection, but did commit. Whatever is stored at the
            # address now belongs to a new actor, and must stay.
            db.roll_back()
            return latest
        ownership.require_use(db, address, tenants.current(), instance)
        deleted_row = _delete_locked_actor(retrier, address, instance)
        latest = _Destroyed(deleted_row, _sent_so_far(db, address) if find_sent else None)
        return latest

    return run_with_actor_locked(retrier, address, attempt)


def _delete_locked_actor(
    retrier: Retrier, address: Address, instance: InstanceRow
) -> QuerySet[Any] | None:
    """Delete the actor's rows. Return a queryset for one of them, or None if it had nothing.

    After a lost connection, that queryset tells whether the transaction committed.
    """
    db, deleted_row = retrier.db, None

    # Work that is to report to this actor loses its `reply_to` before the messages are deleted. So
    # a concurrent ack or turn either has enqueued its report by then, or finds that it owes none.
    reports_here = {"reply_type": address.actor_type, "reply_id": address.actor_id}
    for ids in locked_chunks(retrier, Delivery.objects.on(db).filter(**reports_here)):
        delivery_store.drop_reply_to(db, ids)
    for ids in locked_chunks(retrier, Message.objects.on(db).filter(**reports_here)):
        mailbox_store.drop_reply_to(db, ids)

    for ids in locked_chunks(retrier, Message.objects.of(db, address)):
        unfinished = Message.objects.on(db).filter(pk__in=ids, finished_at__isnull=True)
        announce_cancelled(db, unfinished.defer("arguments", "error"))
        MessageStore(db).delete_without_key_hashes(ids)
        deleted_row = Message.objects.on(db).filter(pk=ids[-1])

    # Key hashes come after the messages, because pruning may just have turned a message into one.
    had_key_hashes = False
    while mailbox_store.delete_some_key_hashes(db, [address]):
        had_key_hashes = True

    mailbox_store.delete_instances(db, [instance.id])
    actor_type = actor_types.get(address.actor_type)
    if actor_type and actor_type.is_live:
        announce_change(db)

    # Locking an unknown actor creates an empty instance row, so that row alone counts for nothing.
    if had_key_hashes or instance.state is not None or instance.remembered_keys != "[]":
        return Instance.objects.on(db).filter(pk=instance.id)
    return deleted_row


def _sent_so_far(db: Database, address: Address) -> SentRows:
    """Return querysets that end at the newest rows that the actor has sent.

    The actor must be locked, so that any row with a higher id comes from a new actor.
    """

    def up_to_newest(rows: QuerySet[Any]) -> QuerySet[Any]:
        return rows.filter(pk__lte=rows.aggregate(newest=Max("pk"))["newest"] or 0)

    return SentRows(
        deliveries=up_to_newest(Delivery.objects.on(db).filter(sender=address.digest)),
        messages=up_to_newest(Message.objects.on(db).filter(sender=address.digest)),
        reports=up_to_newest(Message.objects.on(db).filter(concerns=address.digest)),
    )
