"""Erase stored messages: those that a purged actor sent, and the reports on erased work.

A finished message is deleted. An unfinished message must still run, so it only gets its
`erased_arguments` column set. The UPDATE that ends any message reads that column, so this works
even while the message's turn is running.

A *report* is the message that tells a `reply_to` operation how a message or a delivery ended. Its
first argument repeats that work's payload or result. Any further arguments are *bound arguments*,
which the sender gave with `functools.partial`. A report is not deleted but *emptied*: it keeps only
how the work ended.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet

from django_actors.codec import dumps
from django_actors.db import Database
from django_actors.db.sweeps import batched, id_chunks, lock_all, lock_all_promptly, sweep
from django_actors.identifiers import Address
from django_actors.mailbox import ownership, remembered_keys
from django_actors.mailbox.lifecycle import run_with_actor_locked
from django_actors.mailbox.store import maintenance as mailbox_store
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import NO_ARGUMENTS, InstanceRow
from django_actors.models import Instance, Message
from django_actors.models.mailbox import PrunedKey
from django_actors.records import MessageStatus, Origin, erased_error
from django_actors.reports import emptied_outcome, emptied_report
from django_actors.tenants import Tenant

#: Leaves out the unfinished messages that an earlier erasure has already dealt with.
LEFT_TO_ERASE = Q(erased_arguments=None) | Q(finished_at__isnull=False)

#: How many reports one statement reads. Each may hold megabytes.
_REPORTS_AT_ONCE = 20
#: The columns that emptying a report reads.
_REPORT_COLUMNS = (
    *("pk", "status", "finished_at", "arguments", "erased_arguments"),
    *("carried", "error", "rejection"),
)


# Reports


def reports_on(db: Database, work_ids: Sequence[UUID]) -> QuerySet[Message]:
    """Return the reports on some work, given by its `delivery_id`s or `request_id`s."""
    return Message.objects.on(db).filter(sent_by__in=work_ids, origin=Origin.REPORT)


def empty_reports_on(db: Database, work_ids: Sequence[UUID]) -> None:
    """Lock and empty the reports on some deliveries or messages.

    The caller must have locked those deliveries or messages, so that no report can be added.
    """
    ids = list(reports_on(db, work_ids).values_list("pk", flat=True))
    lock_all_promptly(db, Message, ids)
    empty_reports(db, ids)


def empty_reports(db: Database, ids: Sequence[int]) -> int:
    """Empty locked reports, and return how many changed. Their actors need not be locked."""
    count = 0
    for some_ids in batched(ids, _REPORTS_AT_ONCE):
        reports = Message.objects.on(db).filter(LEFT_TO_ERASE, pk__in=some_ids)
        for row in reports.values(*_REPORT_COLUMNS):
            _empty_report(db, row)
            count += 1
    return count


def _empty_report(db: Database, row: Mapping[str, Any]) -> None:
    (parameter, report), *bound_arguments = row["arguments"].items()
    only_report = {parameter: emptied_report(report)}
    finished = row["finished_at"] is not None
    # Setting `erased_arguments` also forbids an operator to retry a dead message. A dead report can
    # still run once it is emptied, so the column is left unset, unless the erasure removes
    # something that the report needs to run: its bound arguments or its carried values.
    stays_retryable = row["status"] == MessageStatus.DEAD and not (
        bound_arguments or row["carried"] or row["erased_arguments"]
    )
    remains = {
        # An unfinished report keeps its bound arguments until it has run.
        "arguments": only_report if finished else {**only_report, **dict(bound_arguments)},
        "erased_arguments": None if stays_retryable else only_report,
        # The report's own result or error may repeat the data that the report held.
        **emptied_outcome(row),
    }
    texts = {column: value and dumps(value) for column, value in remains.items()}
    mailbox_store.erase_message(db, row["pk"], texts, finished=finished)


# The messages that a purged actor sent


def erase_sent_messages(db: Database, sender: UUID, sent: QuerySet[Message], tenant: Tenant) -> int:
    """Erase the messages and reports in `sent`, and return how many rows changed.

    `sender` is the purged actor's `Address.digest`. An actor keeps its latest idempotency keys,
    with their arguments, in its `remembered_keys` column. The sender's keys are removed there too.
    """
    sent = sent.filter(LEFT_TO_ERASE)
    messages = sent.exclude(origin=Origin.REPORT)
    count = sweep(db, sent.filter(origin=Origin.REPORT), empty_reports)
    count += sweep(db, messages.filter(idempotency_key=None), _erase_unkeyed)

    # A turn copies a keyed message's arguments into `remembered_keys`, so a keyed message is erased
    # under the lock of the actor that receives it.
    for chunk in id_chunks(db, messages.exclude(idempotency_key=None)):
        for receiver, ids in db.retrying(partial(_messages_by_receiver, db, chunk)).items():
            count += _erase_keyed(db, receiver, ids)
            db.yield_write_lock()

    # A `PrunedKey` says who sent a remembered key whose message has been pruned. These rows come
    # last, because pruning may just have replaced a message with one.
    for chunk in id_chunks(db, PrunedKey.objects.on(db).filter(sender=sender)):
        for receiver, keys in db.retrying(partial(_pruned_keys_by_receiver, db, chunk)).items():
            if db.retrying(partial(ownership.may_use, db, receiver, tenant)):
                count += run_with_actor_locked(
                    db.retrier(), receiver, partial(_erase_pruned_keys, db, keys)
                )
                db.yield_write_lock()
    return count


def _erase_unkeyed(db: Database, ids: Sequence[int]) -> int:
    return len(_erase_locked(db, ids))


def _erase_keyed(db: Database, receiver: Address, ids: Sequence[int]) -> int:
    """Lock the receiver, erase its messages and forget their keys. Return how many were erased."""
    retrier = db.retrier()

    def erase(instance: InstanceRow) -> int:
        lock_all(retrier, Message, ids)
        if erased := _erase_locked(db, ids):
            # The key of an unfinished message is remembered too, if it was dead and is retried.
            _forget_keys(db, instance, [message.idempotency_key for message in erased])
        else:
            # The receiver may have been destroyed, and locking it has then created an empty row.
            db.roll_back()
        return len(erased)

    return run_with_actor_locked(retrier, receiver, erase)


def _erase_locked(db: Database, ids: Sequence[int]) -> list[Message]:
    """Delete the finished messages, and have the others deleted when they end. Return them all."""
    rows = Message.objects.on(db).filter(pk__in=db.for_pk_in(ids))
    messages = list(rows.only("request_id", "idempotency_key", "finished_at", "error"))
    empty_reports_on(db, [message.request_id for message in messages])
    for message in messages:
        if message.finished_at is None:
            error = message.error and dumps(erased_error(message.error))
            remains = {"erased_arguments": NO_ARGUMENTS, "error": error}
            mailbox_store.erase_message(db, message.pk, remains, finished=False)
    MessageStore(db).delete([message.pk for message in messages if message.finished_at])
    return messages


def _erase_pruned_keys(db: Database, keys: Sequence[PrunedKey], receiver: InstanceRow) -> int:
    """Make the locked receiver forget keys whose messages are pruned, and return how many."""
    if receiver.id != keys[0].instance_id:
        # The actor that remembered the keys has been destroyed since they were read.
        db.roll_back()
        return 0
    _forget_keys(db, receiver, [key.idempotency_key for key in keys])
    return mailbox_store.delete_pruned_keys(db, [key.pk for key in keys])


def _forget_keys(db: Database, receiver: InstanceRow, keys: Collection[str | None]) -> None:
    """Remove keys from the receiver's remembered keys. Their `KeyHash` rows still stop a resend."""
    remaining = remembered_keys.without(receiver.remembered_keys, set(keys))
    mailbox_store.rewrite_instance(db, receiver.id, {"remembered_keys": remaining})


def _messages_by_receiver(db: Database, ids: Sequence[int]) -> dict[Address, list[int]]:
    ids_by_receiver = defaultdict(list)
    messages = Message.objects.on(db).filter(pk__in=ids)
    for id_, actor_type, actor_id in messages.values_list("pk", "actor_type", "actor_id"):
        ids_by_receiver[Address(actor_type, actor_id)].append(id_)
    return ids_by_receiver


def _pruned_keys_by_receiver(db: Database, ids: Sequence[int]) -> dict[Address, list[PrunedKey]]:
    keys_by_instance = defaultdict(list)
    for key in PrunedKey.objects.on(db).filter(pk__in=ids):
        keys_by_instance[key.instance_id].append(key)
    receivers = Instance.objects.on(db).filter(pk__in=keys_by_instance)
    return {
        Address(actor_type, actor_id): keys_by_instance[id_]
        for id_, actor_type, actor_id in receivers.values_list("pk", "actor_type", "actor_id")
    }
