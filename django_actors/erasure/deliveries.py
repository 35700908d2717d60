"""Deleting deliveries, sent or not, and what their reports repeat of them."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any

from django.db.models import QuerySet

from django_actors import tenants
from django_actors.db import Database, Retrier
from django_actors.db.sweeps import CHUNK, chunks, lock_all, sweep_chunks
from django_actors.db.tables import KEY_HASH
from django_actors.deliveries import outcomes
from django_actors.deliveries.send import START_WITHIN
from django_actors.deliveries.store.changes import DeliveryStore
from django_actors.erasure import mail_addresses
from django_actors.erasure.reports import LEFT_TO_ERASE, empty_reports, empty_reports_on
from django_actors.exceptions import ActorBusy, InvalidPayload
from django_actors.identifiers import exact_id, stored_name
from django_actors.models import Delivery, Message
from django_actors.models.key_hash import KeyHash
from django_actors.records import DeliveryStatus
from django_actors.registry.recipients import form_digest, forms_erased_by, normalised_address
from django_actors.tenants import Tenant
from django_actors.timing import clock

#: Changes locked deliveries, and returns how many.
Change = Callable[[Retrier, Sequence[int]], int]


class Addressed:
    """Finds one recipient's deliveries and the reports on them, but none of another tenant."""

    def __init__(self, db: Database, recipient: object, channel: object = None) -> None:
        if recipient == "":
            raise InvalidPayload('recipient is "", which every delivery with no recipient has.')
        self.db, self.recipient = db, exact_id(recipient, "recipient")
        self.channel = None if channel is None else stored_name(channel, "channel")
        self.address = normalised_address(self.recipient) or ""
        #: Of the ids that `deliveries` has given, the mails that are only copied to the address.
        self.copies: set[int] = set()
        self._tenant = tenants.current()

    def deliveries(self) -> Iterator[list[int]]:
        """Yield their ids in chunks, newest first."""
        rows = Delivery.objects.on(self.db).all()
        if self.channel is not None:
            rows = rows.filter(channel=self.channel)
        sources = [self._ids(rows.filter(recipient=self.recipient))]
        if self.address:
            sources.append(self._ids(rows.filter(mail_address=self.address)))
            sources.append(self._unindexed(mail_addresses.unindexed_mail(rows, self.address)))
        return _chunked(id_ for id_, _ in groupby(heapq.merge(*sources, reverse=True)))

    def reports(self) -> Iterator[list[int]]:
        """Yield the ids of the reports, whether or not their deliveries are still stored."""
        stored = Message.objects.on(self.db).filter(LEFT_TO_ERASE)
        for form in forms_erased_by(self.recipient):
            ids = self._ids(stored.filter(concerns=form_digest(form)))
            yield from _chunked(filter(self._is_on_the_channel, ids))

    def key_hashes(self) -> Iterator[list[int]]:
        """Yield the ids of the hashes that the recipient's pruned deliveries have left."""
        rows = KeyHash.objects.on(self.db).all()
        if self.channel is not None:
            rows = rows.filter(channel=self.channel)
        for form in forms_erased_by(self.recipient):
            yield from _chunked(self._ids(rows.filter(target=form_digest(form))))

    def _ids(self, rows: QuerySet[Any]) -> Iterator[int]:
        return _ids_of_tenant(self.db, rows, self._tenant)

    def _unindexed(self, candidates: QuerySet[Delivery]) -> Iterator[int]:
        mail = Delivery.objects.on(self.db).only("channel", "recipient", "payload")
        for id_ in self._ids(candidates):
            for row in _read(self.db, mail.filter(pk=id_)):
                if normalised_address(row.recipient) == self.address:
                    yield id_
                elif mail_addresses.is_copied_to(row, self.address):
                    self.copies.add(id_)
                    yield id_

    def _is_on_the_channel(self, report_id: int) -> bool:
        if self.channel is None:
            return True
        stored = Message.objects.on(self.db).filter(pk=report_id).values_list("arguments")
        reports = (next(iter(arguments.values())) for (arguments,) in _read(self.db, stored))
        return any(report.get("channel") == self.channel for report in reports)


def _ids_of_tenant(db: Database, rows: QuerySet[Any], tenant: Tenant) -> Iterator[int]:
    """Yield the rows' ids, newest first, except those that carry another tenant."""
    for ids in chunks(db, rows):
        if tenant:
            stored = rows.model.objects.on(db).filter(pk__in=ids).order_by("-pk")
            senders = _senders(db, stored)
            yield from (id_ for id_, sender in senders if not tenants.differ(tenant, sender))
        else:
            yield from ids


def _senders(db: Database, rows: QuerySet[Any]) -> list[tuple[int, Tenant | None]]:
    """Return each row's id, and the tenant that sent its work."""
    if rows.model is KeyHash:
        return _read(db, rows.values_list("pk", "tenant"))
    stored = _read(db, rows.values_list("pk", "carried", "isolated_by", named=True))
    return [(row.pk, tenants.sender_of(row)) for row in stored]


def _read(db: Database, rows: QuerySet[Any, Any]) -> list[Any]:
    return db.retrying(lambda: list(rows.all()))


def _chunked(ids: Iterator[int]) -> Iterator[list[int]]:
    while chunk := list(islice(ids, CHUNK)):
        yield chunk


def erase_recipient(db: Database, recipient: object, channel: object = None) -> int:
    """Return how many deliveries were deleted, or lost the address as a copy."""
    addressed = Addressed(db, recipient, channel)

    def change(retrier: Retrier, ids: Sequence[int]) -> int:
        copies = addressed.copies.intersection(ids)
        removed = mail_addresses.remove_copies(retrier, sorted(copies), addressed.address)
        return removed + _delete(retrier, [id_ for id_ in ids if id_ not in copies])

    try:
        count = _change_before_any_start(db, addressed.deliveries(), change)
        # After the deliveries, since pruning may just have made a hash out of one.
        sweep_chunks(db, KeyHash, addressed.key_hashes(), _delete_hashes)
        sweep_chunks(db, Message, addressed.reports(), empty_reports)
    except ActorBusy as busy:
        raise ActorBusy(
            "Other work kept a delivery or its report locked, so the erasure is not complete. "
            "Erase again."
        ) from busy
    return count


def erase(db: Database, rows: QuerySet[Delivery]) -> int:
    """Delete newest first, so that no delivery moves to the front of its order key meanwhile."""
    return _change_before_any_start(db, chunks(db, rows), _delete)


def erase_key_hashes(db: Database, rows: QuerySet[KeyHash], tenant: Tenant) -> int:
    """Delete these hashes of pruned deliveries, except another tenant's, and return how many."""
    return sweep_chunks(db, KeyHash, _chunked(_ids_of_tenant(db, rows, tenant)), _delete_hashes)


def _delete_hashes(retrier: Retrier, ids: Sequence[int]) -> int:
    return retrier.db.delete(KEY_HASH, ids)


def _change_before_any_start(db: Database, ids: Iterable[list[int]], change: Change) -> int:
    """Change deliveries so that, once this returns, no worker starts to send them as they were.

    A worker may start a send for `START_WITHIN` after it asked for the row's lock, and must then
    get the lock again. So claimed rows are kept locked for that long before they are changed.
    A second erasure waits for the same locks, and a crash leaves the rows to be found again.
    """
    claimed: list[list[int]] = []

    def unless_claimed(retrier: Retrier, chunk: list[int]) -> int:
        if not _any_in_flight(db, chunk):
            return change(retrier, chunk)
        claimed.append(chunk)
        return 0

    def after_waiting(retrier: Retrier) -> int:
        for chunk in claimed:
            lock_all(db.retrier(0), Delivery, chunk)
        if any(_any_in_flight(db, chunk) for chunk in claimed):
            time.sleep(START_WITHIN)
        return sum(change(retrier, chunk) for chunk in claimed)

    count = sweep_chunks(db, Delivery, ids, unless_claimed)
    if claimed:
        retrier = db.retrier()
        count += retrier.commit(partial(retrier.keeping_result(after_waiting), retrier))
    return count


def _any_in_flight(db: Database, ids: Sequence[int]) -> bool:
    statuses = Delivery.objects.on(db).filter(pk__in=ids).values_list("status", flat=True)
    return DeliveryStatus.IN_FLIGHT in list(statuses)


def _delete(retrier: Retrier, ids: Sequence[int]) -> int:
    db, now = retrier.db, clock.now(retrier.db)
    locked = Delivery.objects.on(db).filter(pk__in=ids).order_by("pk")
    rows = list(locked.defer("payload", "fields_set", "result", "error", "failures"))
    empty_reports_on(retrier, [row.delivery_id for row in rows])
    for row in rows:
        if row.finished_at is None:
            outcomes.announce_erased(db, row, now)
    return DeliveryStore(db).erase(rows)
