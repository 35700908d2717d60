"""Erase deliveries, sent or not, together with their key hashes and the data in their reports.

`outbox.erase()` and the admin call `erase_recipient`. A purge calls `erase_deliveries` and
`erase_key_hashes`.

A *report* is the message that tells a `reply_to` operation how a delivery ended, and it repeats the
delivery's payload. A *key hash* is the `KeyHash` row that pruning leaves of a delivery's
idempotency key. A delivery is *in flight* while a worker has claimed it.
"""

import heapq
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from django.db.models import QuerySet

from django_actors import tenants
from django_actors.db import Database
from django_actors.db.sweeps import (
    CHUNK,
    ChangeRows,
    batched,
    id_chunks,
    lock_all_promptly,
    read_all,
    sweep_chunks,
)
from django_actors.deliveries import outcomes
from django_actors.deliveries.send import START_WITHIN
from django_actors.deliveries.store.transitions import DeliveryStore
from django_actors.erasure import mail_addresses
from django_actors.erasure.messages import LEFT_TO_ERASE, empty_reports, empty_reports_on
from django_actors.exceptions import ActorBusy, InvalidPayload
from django_actors.identifiers import exact_id, stored_name
from django_actors.mailbox.store.maintenance import delete_key_hashes
from django_actors.models import Delivery, Message
from django_actors.models.key_hash import KeyHash
from django_actors.records import DeliveryStatus
from django_actors.registry.recipients import form_digest, forms_erased_by, normalised_address
from django_actors.tenants import Tenant
from django_actors.timing import clock


def erase_recipient(db: Database, recipient: object, channel: object = None) -> int:
    """Erase the deliveries to a recipient, on one channel or on all.

    Return how many deliveries were deleted, plus how many mails to other people lost the address
    from their `cc`, `bcc` or `reply_to`.
    """
    search = RecipientSearch(db, recipient, channel)

    def erase_chunk(db: Database, ids: Sequence[int]) -> int:
        copies = search.copies.intersection(ids)
        edited = mail_addresses.remove_copies(db, sorted(copies), search.address)
        return edited + _delete_locked(db, [id_ for id_ in ids if id_ not in copies])

    try:
        count = _change_deliveries(db, search.deliveries(), erase_chunk)
        # Key hashes come after the deliveries, because pruning may just have turned a delivery into
        # a key hash.
        sweep_chunks(db, KeyHash, search.key_hashes(), delete_key_hashes)
        sweep_chunks(db, Message, search.reports(), empty_reports)
    except ActorBusy as busy:
        raise ActorBusy(
            "Other work kept a delivery or its report locked, so the erasure is not complete. "
            "Erase again."
        ) from busy
    return count


def erase_deliveries(db: Database, rows: QuerySet[Delivery]) -> int:
    """Delete deliveries, empty the reports on them, and return how many were deleted.

    The newest go first. Deleting the oldest delivery of an order key would let the next be sent.
    """
    return _change_deliveries(db, id_chunks(db, rows), _delete_locked)


def erase_key_hashes(db: Database, rows: QuerySet[KeyHash], tenant: Tenant) -> int:
    """Delete key hashes, except those of another tenant than `tenant`. Return how many."""
    chunks = batched(_ids_of_tenant(db, rows, tenant), CHUNK)
    return sweep_chunks(db, KeyHash, chunks, delete_key_hashes)


def _change_deliveries(db: Database, chunks: Iterable[list[int]], change: ChangeRows) -> int:
    """Lock and `change` deliveries, and return how many changed.

    Once this returns, no worker can start to send one of the deliveries as it was before. A worker
    may start a send up to `START_WITHIN` seconds after it asked for the row's lock. Any later, it
    must lock the row again, and then notices the change. So chunks that have a delivery in flight
    are changed last, in one transaction that first holds their locks for `START_WITHIN` seconds.

    Waiting before the change, and not after it, matters in two cases: a concurrent erasure has to
    wait for the same locks, and after a crash the rows are still there for the next erasure.
    """
    chunks_in_flight: list[list[int]] = []

    def change_unless_in_flight(db: Database, ids: Sequence[int]) -> int:
        if not _any_in_flight(db, ids):
            return change(db, ids)
        chunks_in_flight.append(list(ids))
        return 0

    def change_after_waiting() -> int:
        for ids in chunks_in_flight:
            lock_all_promptly(db, Delivery, ids)
        if any(_any_in_flight(db, ids) for ids in chunks_in_flight):
            time.sleep(START_WITHIN)
        return sum(change(db, ids) for ids in chunks_in_flight)

    count = sweep_chunks(db, Delivery, chunks, change_unless_in_flight)
    if chunks_in_flight:
        retrier = db.retrier()
        count += retrier.commit(retrier.keeping_result(change_after_waiting))
    return count


def _any_in_flight(db: Database, ids: Sequence[int]) -> bool:
    statuses = Delivery.objects.on(db).filter(pk__in=ids).values_list("status", flat=True)
    return DeliveryStatus.IN_FLIGHT in list(statuses)


def _delete_locked(db: Database, ids: Sequence[int]) -> int:
    """Delete locked deliveries, empty the reports on them, and return how many were deleted.

    An unfinished delivery ends here, so it sends its signal and its report, with no payload.
    """
    now = clock.now(db)
    locked = Delivery.objects.on(db).filter(pk__in=ids).order_by("pk")
    rows = list(locked.defer("payload", "fields_set", "progress", "result", "error", "failures"))
    empty_reports_on(db, [row.delivery_id for row in rows])
    for row in rows:
        if row.finished_at is None:
            outcomes.announce_erased(db, row, now)
    return DeliveryStore(db).erase(rows)


class RecipientSearch:
    """A search for one recipient's deliveries, reports and key hashes. It changes nothing.

    Mail is matched by its normalised address, and any other delivery by its exact recipient. Rows
    of another tenant than the current one are left out.
    """

    def __init__(self, db: Database, recipient: object, channel: object = None) -> None:
        if recipient == "":
            raise InvalidPayload('recipient is "", which every delivery with no recipient has.')
        self.db, self.recipient = db, exact_id(recipient, "recipient")
        self.channel = None if channel is None else stored_name(channel, "channel")
        #: The recipient as a normalised email address, or "" if it is no email address.
        self.address = normalised_address(self.recipient) or ""
        #: The ids of mails to other people that have the address in `cc`, `bcc` or `reply_to`.
        #: `deliveries()` yields them too, and adds each id here before it does.
        self.copies: set[int] = set()
        self._tenant = tenants.current()

    def deliveries(self) -> Iterator[list[int]]:
        """Yield the ids of the deliveries in chunks, newest first."""
        rows = Delivery.objects.on(self.db).all()
        if self.channel is not None:
            rows = rows.filter(channel=self.channel)
        searches = [self._ids(rows.filter(recipient=self.recipient))]
        if self.address:
            searches.append(self._ids(rows.filter(mail_address=self.address)))
            searches.append(self._parsed_matches(mail_addresses.unindexed_mail(rows, self.address)))
        newest_first = heapq.merge(*searches, reverse=True)
        without_duplicates = (id_ for id_, _ in groupby(newest_first))
        return batched(without_duplicates, CHUNK)

    def reports(self) -> Iterator[list[int]]:
        """Yield the ids of the reports in chunks, whether or not their deliveries still exist."""
        messages = Message.objects.on(self.db).filter(LEFT_TO_ERASE)
        for form in forms_erased_by(self.recipient):
            ids = self._ids(messages.filter(concerns=form_digest(form)))
            yield from batched(filter(self._is_report_on_the_channel, ids), CHUNK)

    def key_hashes(self) -> Iterator[list[int]]:
        """Yield the ids of the key hashes in chunks."""
        rows = KeyHash.objects.on(self.db).all()
        if self.channel is not None:
            rows = rows.filter(channel=self.channel)
        for form in forms_erased_by(self.recipient):
            yield from batched(self._ids(rows.filter(target=form_digest(form))), CHUNK)

    def _ids(self, rows: QuerySet[Any]) -> Iterator[int]:
        return _ids_of_tenant(self.db, rows, self._tenant)

    def _parsed_matches(self, candidates: QuerySet[Delivery]) -> Iterator[int]:
        """Read each candidate mail, and yield its id if it is sent or copied to the address."""
        mail = Delivery.objects.on(self.db).only("channel", "recipient", "payload")
        for id_ in self._ids(candidates):
            for row in read_all(self.db, mail.filter(pk=id_)):
                if normalised_address(row.recipient) == self.address:
                    yield id_
                elif mail_addresses.is_copied_to(row, self.address):
                    self.copies.add(id_)
                    yield id_

    def _is_report_on_the_channel(self, message_id: int) -> bool:
        if self.channel is None:
            return True
        message = Message.objects.on(self.db).filter(pk=message_id)
        for arguments in read_all(self.db, message.values_list("arguments", flat=True)):
            # The message's first argument is the stored `DeliveryReport`.
            report = next(iter(arguments.values()))
            return bool(report.get("channel") == self.channel)
        return False


def _ids_of_tenant(db: Database, rows: QuerySet[Any], tenant: Tenant) -> Iterator[int]:
    """Yield the ids of `rows`, newest first, without the rows of another tenant than `tenant`."""
    for ids in id_chunks(db, rows):
        if tenant:
            chunk = rows.model.objects.on(db).filter(pk__in=ids).order_by("-pk")
            senders = _sending_tenants(db, chunk)
            yield from (id_ for id_, sender in senders if not tenants.differ(tenant, sender))
        else:
            yield from ids


def _sending_tenants(db: Database, rows: QuerySet[Any]) -> list[tuple[int, Tenant | None]]:
    """Return each row's id, and the tenant that sent its work."""
    if rows.model is KeyHash:
        return read_all(db, rows.values_list("pk", "tenant"))
    stored = read_all(db, rows.values_list("pk", "carried", "isolated_by", named=True))
    return [(row.pk, tenants.sender_of(row)) for row in stored]
