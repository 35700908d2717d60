"""Destroying an actor, and then all that its turns sent.

Whatever is left at any step can still be found from the actor's address, so a purge that was cut
short is finished by the next.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from django.db.models import Max, Min, QuerySet

from django_actors import tenants
from django_actors.db import Database, Retrier
from django_actors.db.sweeps import CHUNK, chunks, lock_all, locked_chunks, sweep
from django_actors.deliveries.store.changes import DeliveryStore
from django_actors.erasure.admin_log import forget_actor_id
from django_actors.erasure.deliveries import erase, erase_key_hashes
from django_actors.erasure.destroy import Destruction
from django_actors.erasure.reports import LEFT_TO_ERASE, empty_reports
from django_actors.erasure.sent_messages import forget_sent
from django_actors.exceptions import ActorBusy
from django_actors.identifiers import Address
from django_actors.mailbox import ownership
from django_actors.mailbox.lifecycle import with_actor
from django_actors.mailbox.pruning import prune_messages
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.models import Delivery, Message
from django_actors.models.key_hash import KeyHash
from django_actors.records import Origin
from django_actors.tenants import Tenant


class Sent(NamedTuple):
    deliveries: QuerySet[Delivery]
    messages: QuerySet[Message]
    #: The reports on those messages, which may outlast them.
    reports: QuerySet[Message]


class Reach(NamedTuple):
    """How many rows a purge would find now."""

    #: Messages to the actor itself.
    own: int
    #: Deliveries that the actor sent, and those of them that have not ended.
    deliveries: int
    unended: int
    #: Messages that the actor sent to other actors.
    finished: int
    unfinished: int
    #: Reports to other actors, which would be emptied.
    reports: int


def reach(db: Database, address: Address) -> Reach:
    own, digest = Message.objects.of(db, address), address.digest

    def sent_among(rows: QuerySet[Any]) -> list[QuerySet[Any]]:
        unnamed = rows.filter(sender=None, sent_by__in=own.values("request_id"))
        return [rows.filter(sender=digest), unnamed]

    def count(parts: list[QuerySet[Any]], **filters: Any) -> int:
        return sum(part.filter(**filters).count() for part in parts)

    others = Message.objects.on(db).exclude(**address._asdict()).filter(LEFT_TO_ERASE)
    deliveries = sent_among(Delivery.objects.on(db))
    messages = sent_among(others.exclude(origin=Origin.REPORT))
    reports = others.filter(origin=Origin.REPORT)
    emptied = [
        *sent_among(reports),
        reports.filter(concerns=digest),
        *(reports.filter(sent_by__in=part.values("delivery_id")) for part in deliveries),
        *(reports.filter(sent_by__in=part.values("request_id")) for part in messages),
    ]
    first, *rest = (part.values("pk") for part in emptied)
    return Reach(
        own.count(),
        count(deliveries),
        count(deliveries, finished_at=None),
        count(messages, finished_at__isnull=False),
        count(messages, finished_at=None),
        first.union(*rest).count(),
    )


def purge_actor(db: Database, address: Address) -> bool:
    """True if there was anything."""
    begun = False
    # Tenants share the data of a shared actor, so its purge reaches what it sent for any of them.
    tenant = {} if ownership.is_shared(address) else tenants.current()
    try:
        for ids in _long_history(db, address):
            retrier = db.retrier()
            with_actor(retrier, address, partial(_shed, retrier, address, ids))
            begun = True
        destruction = _Destruction(db, address)
        found, begun = destruction.run() or begun, True
        deliveries, messages, reports = (
            db.retrying(partial(_except_other_tenants, rows, tenant)) for rows in destruction.sent
        )
        changed = erase(db, deliveries) + forget_sent(db, address.digest, messages, tenant)
        # After the deliveries, since pruning may just have made a hash out of one.
        hashes = KeyHash.objects.on(db).filter(sender=address.digest)
        changed += erase_key_hashes(db, hashes, tenant)
        changed += sweep(db, reports, empty_reports) + forget_actor_id(db, address)
        return bool(changed) or found
    except ActorBusy as busy:
        if not begun:
            raise
        cause = str(busy).removesuffix(" Nothing was stored.")
        raise ActorBusy(f"The purge of {address} is not complete. {cause} Purge again.") from busy


def _except_other_tenants(rows: QuerySet[Any], tenant: Tenant) -> QuerySet[Any]:
    """Leave out what the actor's id sent while it was another tenant's, before a `destroy`."""
    if not tenant:
        return rows
    # Rows with one `isolated_by` have one tenant, so one row of each such group is enough to read.
    samples = rows.exclude(isolated_by=None).values("isolated_by").annotate(first=Min("pk"))
    firsts = rows.filter(pk__in=[sample["first"] for sample in samples])
    others = [
        row.isolated_by
        for row in firsts.only("carried", "isolated_by")
        if tenants.differ(tenant, tenants.of_row(row))
    ]
    return rows.exclude(isolated_by__in=others)


def _long_history(db: Database, address: Address) -> Iterator[list[int]]:
    """Yield full chunks of the actor's finished messages, to delete before the actor itself.

    Each chunk gets a short transaction, since on SQLite a long one holds up every actor.
    """
    finished = Message.objects.of(db, address).filter(position=None, finished_at__isnull=False)
    return (ids for ids in chunks(db, finished, "position") if len(ids) == CHUNK)


def _shed(retrier: Retrier, address: Address, ids: Sequence[int], instance: InstanceRow) -> None:
    db = retrier.db
    ownership.require_use(db, address, tenants.current(), instance)
    lock_all(retrier, Message, ids)
    still = Message.objects.on(db).filter(pk__in=ids, finished_at__isnull=False)
    ids = list(still.values_list("pk", flat=True))
    _name_sender(retrier, address, ids)
    prune_messages(db, ids)


def _name_sender(retrier: Retrier, address: Address, ids: Sequence[int]) -> None:
    """Release 0.1 stored only which message's turn sent a row, and these are about to go."""
    db = retrier.db
    turns = list(Message.objects.on(db).filter(pk__in=ids).values_list("request_id", flat=True))
    for model, table in (Delivery, DeliveryStore(db)), (Message, MessageStore(db)):
        for unnamed in locked_chunks(
            retrier, model.objects.on(db).filter(sent_by__in=turns, sender=None)
        ):
            table.name_sender(unnamed, address.digest)


class _Destruction(Destruction):
    sent: Sent

    def _delete_messages(self, ids: Sequence[int]) -> None:
        _name_sender(self.retrier, self.address, ids)
        super()._delete_messages(ids)

    def _delete_instance(self, instance: InstanceRow) -> None:
        # While the actor is held. What is sent later is its next life's.
        self.sent = Sent(
            self._so_far(Delivery), self._so_far(Message), self._so_far(Message, "concerns")
        )
        super()._delete_instance(instance)

    def _so_far(self, model: Any, column: str = "sender") -> QuerySet[Any]:
        rows: QuerySet[Any] = model.objects.on(self.db).filter(**{column: self.address.digest})
        return rows.filter(pk__lte=rows.aggregate(last=Max("pk"))["last"] or 0)
