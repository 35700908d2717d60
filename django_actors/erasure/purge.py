"""Purge an actor: destroy it, and then erase the messages and deliveries that its turns sent.

`ref.destroy(purge=True)` and the admin call `purge_actor`. A sent row is found by its `sender`
column, which holds `Address.digest`, a hash of the sending actor's type and id. So a purge that was
cut short is finished by the next, even though the actor is gone. The package's docstring says what
happens to each kind of row.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from django.db.models import Min, QuerySet

from django_actors import tenants
from django_actors.db import Database
from django_actors.db.sweeps import CHUNK, id_chunks, lock_all, sweep
from django_actors.erasure.admin_log import forget_actor_id
from django_actors.erasure.deliveries import erase_deliveries, erase_key_hashes
from django_actors.erasure.destroy import destroy_for_purge
from django_actors.erasure.messages import LEFT_TO_ERASE, empty_reports, erase_sent_messages
from django_actors.exceptions import ActorBusy
from django_actors.identifiers import Address
from django_actors.mailbox import ownership
from django_actors.mailbox.lifecycle import run_with_actor_locked
from django_actors.mailbox.store.maintenance import prune_messages
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.models import Delivery, Message
from django_actors.models.key_hash import KeyHash
from django_actors.records import Origin
from django_actors.tenants import Tenant


def purge_actor(db: Database, address: Address) -> bool:
    """Purge the actor, and return True if there was anything to delete or to erase.

    Raise `ActorBusy` if other work keeps an actor or a row locked for `CALL_TIMEOUT`.
    """
    # All tenants use the data of a shared actor, so its purge covers what it sent for any of them.
    tenant = {} if ownership.is_shared(address) else tenants.current()
    has_committed = False
    try:
        for ids in _full_chunks_of_finished_messages(db, address):
            _prune_own_messages(db, address, ids)
            has_committed = True
        was_stored, sent = destroy_for_purge(db, address)
        was_stored = was_stored or has_committed
        has_committed = True

        deliveries, messages, reports = (
            db.retrying(partial(_without_other_tenants, rows, tenant)) for rows in sent
        )
        changed = erase_deliveries(db, deliveries)
        changed += erase_sent_messages(db, address.digest, messages, tenant)
        # Key hashes come after the deliveries, because pruning may just have turned a delivery into
        # a key hash.
        key_hashes = KeyHash.objects.on(db).filter(sender=address.digest)
        changed += erase_key_hashes(db, key_hashes, tenant)
        changed += sweep(db, reports, empty_reports)
        changed += forget_actor_id(db, address)
        return was_stored or changed > 0
    except ActorBusy as busy:
        if not has_committed:
            raise
        cause = str(busy).removesuffix(" Nothing was stored.")
        raise ActorBusy(f"The purge of {address} is not complete. {cause} Purge again.") from busy


def _full_chunks_of_finished_messages(db: Database, address: Address) -> Iterator[list[int]]:
    """Yield the ids of most of the actor's finished messages, to delete before the actor itself.

    Destroying an actor is one transaction, and on SQLite a long transaction blocks every actor. So
    a long history is deleted first, chunk by chunk. A last, partial chunk is left to the destroy.
    """
    finished = Message.objects.of(db, address).filter(position=None, finished_at__isnull=False)
    return (ids for ids in id_chunks(db, finished, null_column="position") if len(ids) == CHUNK)


def _prune_own_messages(db: Database, address: Address, ids: Sequence[int]) -> None:
    """Delete finished messages of the actor as pruning would, in a transaction that locks it."""
    retrier = db.retrier()

    def prune(instance: InstanceRow) -> None:
        ownership.require_use(db, address, tenants.current(), instance)
        lock_all(retrier, Message, ids)
        # A dead message may have been retried since its id was read.
        still_finished = Message.objects.on(db).filter(pk__in=ids, finished_at__isnull=False)
        prune_messages(db, list(still_finished.values_list("pk", flat=True)))

    run_with_actor_locked(retrier, address, prune)


def _without_other_tenants(rows: QuerySet[Any], tenant: Tenant) -> QuerySet[Any]:
    """Leave out the messages or deliveries that were sent for another tenant than `tenant`.

    Such rows exist if another tenant had an actor at the same address, and destroyed it.
    """
    if not tenant:
        return rows
    # Rows with the same `isolated_by` have the same tenant, so one row of each group is read.
    groups = rows.exclude(isolated_by=None).values("isolated_by").annotate(first_id=Min("pk"))
    samples = rows.filter(pk__in=[group["first_id"] for group in groups])
    other_tenants = [
        row.isolated_by
        for row in samples.only("carried", "isolated_by")
        if tenants.differ(tenant, tenants.of_row(row))
    ]
    return rows.exclude(isolated_by__in=other_tenants)


class PurgeCounts(NamedTuple):
    """How many rows a purge would delete or erase."""

    #: Messages to the actor itself.
    own: int
    #: Deliveries that the actor sent.
    deliveries: int
    #: How many of those deliveries have not ended.
    unended: int
    #: Finished and unfinished messages that the actor sent to other actors.
    finished: int
    unfinished: int
    #: Reports to other actors, which would be emptied.
    reports: int


def count_purge(db: Database, address: Address) -> PurgeCounts:
    """Count what a purge of the actor would change now, for the admin's confirmation page."""
    digest = address.digest
    deliveries = Delivery.objects.on(db).filter(sender=digest)
    to_other_actors = Message.objects.on(db).exclude(**address._asdict()).filter(LEFT_TO_ERASE)
    messages = to_other_actors.exclude(origin=Origin.REPORT).filter(sender=digest)
    reports = to_other_actors.filter(origin=Origin.REPORT).values("pk")
    reports_to_empty = reports.filter(sender=digest).union(
        reports.filter(concerns=digest),
        reports.filter(sent_by__in=deliveries.values("delivery_id")),
        reports.filter(sent_by__in=messages.values("request_id")),
    )
    return PurgeCounts(
        own=Message.objects.of(db, address).count(),
        deliveries=deliveries.count(),
        unended=deliveries.filter(finished_at=None).count(),
        finished=messages.filter(finished_at__isnull=False).count(),
        unfinished=messages.filter(finished_at=None).count(),
        reports=reports_to_empty.count(),
    )
