"""Forgetting the messages that one actor sent to others."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from uuid import UUID

from django.db.models import QuerySet

from django_actors.db import Database, Tries
from django_actors.db.rows import INSTANCE, PRUNED_KEY, InstanceRow
from django_actors.db.sweeps import chunks, lock_all, sweep
from django_actors.identifiers import Address
from django_actors.models import Instance, Message
from django_actors.models.mailboxes import Mailboxes
from django_actors.models.pruned_key import PrunedKey
from django_actors.records import Origin
from django_actors.services.erased_reports import empty_reports, empty_reports_on
from django_actors.services.messages import remembered
from django_actors.services.messages.lifecycle import with_actor


def forget_sent(db: Database, sender: UUID, sent: QuerySet[Message]) -> int:
    """Empty the reports among them, and delete the others that have finished. Gives how many."""
    finished = sent.exclude(origin=Origin.REPORT).filter(finished_at__isnull=False)
    count = sweep(db, sent.filter(origin=Origin.REPORT), empty_reports)
    count += sweep(db, finished.filter(idempotency_key=None), partial(_delete_finished, sender))
    for ids in chunks(db, finished):
        for receiver, its in db.retrying(partial(_by_receiver, db, ids)).items():
            tries = db.tries()
            count += with_actor(tries, receiver, partial(_delete_keyed, sender, tries, its))
            db.rest()
    # Last, since pruning may just have made one out of a message.
    for ids in chunks(db, PrunedKey.objects.on(db).filter(sender=sender)):
        for receiver, notes in db.retrying(partial(_notes_by_receiver, db, ids)).items():
            count += with_actor(db.tries(), receiver, partial(_delete_notes, db, notes))
            db.rest()
    return count


def _delete_finished(sender: UUID, tries: Tries, ids: Sequence[int]) -> int:
    return len(_deleted_keys(sender, tries, ids))


def _deleted_keys(sender: UUID, tries: Tries, ids: Sequence[int]) -> list[str | None]:
    """Of the locked messages that are still finished: a dead one may have been retried."""
    rows = Message.objects.on(tries.db).filter(
        pk__in=tries.db.listed(ids), finished_at__isnull=False
    )
    found = list(rows.values_list("pk", "request_id", "idempotency_key"))
    reports = empty_reports_on(tries, [request_id for _, request_id, _ in found])
    # One that has yet to run keeps what the sender bound to it, for its next purge to find.
    Mailboxes(tries.db).name_sender(reports, sender)
    Mailboxes(tries.db).delete([id_ for id_, _, _ in found])
    return [key for _, _, key in found]


def _by_receiver(db: Database, ids: Sequence[int]) -> dict[Address, list[int]]:
    found = defaultdict(list)
    for id_, *address in (
        Message.objects.on(db).filter(pk__in=ids).values_list("pk", *Address._fields)
    ):
        found[Address(*address)].append(id_)
    return found


def _delete_keyed(sender: UUID, tries: Tries, ids: Sequence[int], receiver: InstanceRow) -> int:
    lock_all(tries, Message, ids)
    if deleted := _deleted_keys(sender, tries, ids):
        _drop_arguments(tries.db, receiver, deleted)
    else:
        tries.db.roll_back()
    return len(deleted)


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
    _drop_arguments(db, receiver, [note.idempotency_key for note in notes])
    return db.delete(PRUNED_KEY, [note.pk for note in notes])


def _drop_arguments(db: Database, receiver: InstanceRow, of_keys: Collection[str | None]) -> None:
    left = remembered.without_arguments(receiver.remembered_keys, set(of_keys))
    db.update(INSTANCE, [receiver.id], {"remembered_keys": left})
