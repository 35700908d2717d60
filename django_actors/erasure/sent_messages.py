"""Forgetting the messages that one actor sent to others."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from uuid import UUID

from django.db.models import QuerySet

from django_actors.codec import dumps
from django_actors.db import Database, Retrier
from django_actors.db.sweeps import chunks, lock_all, sweep
from django_actors.db.tables import INSTANCE, PRUNED_KEY
from django_actors.erasure.reports import LEFT_TO_ERASE, empty_reports, empty_reports_on
from django_actors.identifiers import Address
from django_actors.mailbox import ownership, remembered_keys
from django_actors.mailbox.lifecycle import with_actor
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import NO_ARGUMENTS, InstanceRow
from django_actors.models import Instance, Message
from django_actors.models.pruned_key import PrunedKey
from django_actors.records import Origin, erased_error
from django_actors.tenants import Tenant


def forget_sent(db: Database, sender: UUID, sent: QuerySet[Message], tenant: Tenant) -> int:
    """Erase the messages and reports that carry the sender's data, and return how many changed."""
    sent = sent.filter(LEFT_TO_ERASE)
    messages = sent.exclude(origin=Origin.REPORT)
    count = sweep(db, sent.filter(origin=Origin.REPORT), empty_reports)
    count += sweep(db, messages.filter(idempotency_key=None), _erase_unkeyed)
    # A turn copies a keyed message's arguments into its actor's row, so the actor must be held.
    for ids in chunks(db, messages.exclude(idempotency_key=None)):
        for receiver, its in db.retrying(partial(_by_receiver, db, ids)).items():
            retrier = db.retrier()
            count += with_actor(retrier, receiver, partial(_erase_keyed, retrier, its))
            db.yield_write_lock()
    # A `PrunedKey` is a note of who sent a key that an actor remembers, once the key's message is
    # pruned. The notes come last, since pruning may just have replaced a message with one.
    for ids in chunks(db, PrunedKey.objects.on(db).filter(sender=sender)):
        for receiver, notes in db.retrying(partial(_notes_by_receiver, db, ids)).items():
            if db.retrying(partial(ownership.may_use, db, receiver, tenant)):
                count += with_actor(db.retrier(), receiver, partial(_delete_notes, db, notes))
                db.yield_write_lock()
    return count


def _erase_unkeyed(retrier: Retrier, ids: Sequence[int]) -> int:
    return len(_erase_locked(retrier, ids))


def _erase_locked(retrier: Retrier, ids: Sequence[int]) -> list[Message]:
    """Delete the finished messages, mark the others for deletion when they end, and return all."""
    db, mailboxes = retrier.db, MessageStore(retrier.db)
    rows = Message.objects.on(db).filter(pk__in=db.listed(ids))
    found = list(rows.only("request_id", "idempotency_key", "finished_at", "error"))
    empty_reports_on(retrier, [message.request_id for message in found])
    for message in found:
        if message.finished_at is None:
            error = message.error and dumps(erased_error(message.error))
            left = {"erased_arguments": NO_ARGUMENTS, "error": error}
            mailboxes.erase(message.pk, left, finished=False)
    mailboxes.delete([message.pk for message in found if message.finished_at])
    return found


def _by_receiver(db: Database, ids: Sequence[int]) -> dict[Address, list[int]]:
    found = defaultdict(list)
    for id_, *address in (
        Message.objects.on(db).filter(pk__in=ids).values_list("pk", *Address._fields)
    ):
        found[Address(*address)].append(id_)
    return found


def _erase_keyed(retrier: Retrier, ids: Sequence[int], receiver: InstanceRow) -> int:
    lock_all(retrier, Message, ids)
    if erased := _erase_locked(retrier, ids):
        # An unfinished message's key is remembered too, if the message was dead and is retried.
        _forget_keys(retrier.db, receiver, [message.idempotency_key for message in erased])
    else:
        retrier.db.roll_back()
    return len(erased)


def _notes_by_receiver(db: Database, ids: Sequence[int]) -> dict[Address, list[PrunedKey]]:
    notes = defaultdict(list)
    for note in PrunedKey.objects.on(db).filter(pk__in=ids):
        notes[note.instance_id].append(note)
    receivers = Instance.objects.on(db).filter(pk__in=notes).values_list("pk", *Address._fields)
    return {Address(*address): notes[id_] for id_, *address in receivers}


def _delete_notes(db: Database, notes: Sequence[PrunedKey], receiver: InstanceRow) -> int:
    if receiver.id != notes[0].instance_id:
        db.roll_back()
        return 0
    _forget_keys(db, receiver, [note.idempotency_key for note in notes])
    return db.delete(PRUNED_KEY, [note.pk for note in notes])


def _forget_keys(db: Database, receiver: InstanceRow, keys: Collection[str | None]) -> None:
    """Take the keys out of the receiver's remembered keys. Their hashes stop a resend."""
    left = remembered_keys.without(receiver.remembered_keys, set(keys))
    db.update(INSTANCE, [receiver.id], {"remembered_keys": left})
