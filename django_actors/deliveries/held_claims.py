"""What the holder of a claim can do before its ack: extend the claim, confirm it, or give it back.

A claim reserves a delivery (a row of the outbox) for one worker until an expiry, after which
another worker may take the row over. An ack (`ack.py`) stores the outcome of the send, and ends the
claim.

Each `ClaimedDelivery` record holds its claim's credential: `claimed_by`, `claimed_at` and
`claim_count`. Every write here names that credential, so nothing is written for a claim that has
already been acked or taken over.
"""

from collections.abc import Callable
from datetime import datetime, timedelta

from django.db import Error

from django_actors.db import Database
from django_actors.deliveries.ack import indexes_by_credential
from django_actors.deliveries.store.transitions import DeliveryStore, Records
from django_actors.exceptions import ActorBusy
from django_actors.models import Delivery
from django_actors.records import ClaimedDelivery


def extend(db: Database, records: Records, ttl: timedelta, now: datetime | None = None) -> int:
    """Make claims expire `ttl` from now. Return how many of the rows still had their claim."""
    return _commit_by_credential(
        db, records, lambda group: DeliveryStore(db).extend(group, (now or db.now()) + ttl)
    )


def extend_without_waiting(db: Database, records: Records, ttl: timedelta) -> list[ClaimedDelivery]:
    """Extend the claims whose rows are not locked by another transaction.

    Return the records that were skipped and still have their claim, for the caller to try again.
    """
    store = DeliveryStore(db)
    skipped = _update_unlocked(db, records, lambda group: store.extend(group, db.now() + ttl))
    return still_claimed(db, skipped)


def record_time_outs(db: Database, records: Records) -> list[ClaimedDelivery]:
    """Mark sends as running past their time-out. Return those that were locked or have no claim."""
    store = DeliveryStore(db)
    return _update_unlocked(db, records, lambda group: store.record_time_out(group, db.now()))


def _update_unlocked(
    db: Database, records: Records, update: Callable[[Records], int]
) -> list[ClaimedDelivery]:
    """Call `update` with the records that have their claim and are free. Return the others."""
    updated = set[int]()

    def update_group(group: Records) -> int:
        locked = DeliveryStore(db).lock_claimed(group, wait=False)
        updated.update(locked)
        ours = [record for record in group if record.id in locked]
        return update(ours) if ours else 0

    _commit_by_credential(db, records, update_group)
    return [record for record in records if record.id not in updated]


def taken_over(db: Database, records: Records) -> list[ClaimedDelivery]:
    """Return the records whose row still exists, but no longer has their claim."""
    rows = Delivery.objects.on(db).filter(pk__in=[record.id for record in records])
    claims = {pk: claim for pk, *claim in rows.values_list("pk", "claimed_by", "claim_count")}
    return [r for r in records if r.id in claims and claims[r.id] != [r.claimed_by, r.claim_count]]


def still_claimed(db: Database, records: Records) -> list[ClaimedDelivery]:
    """Return the records whose claim has not been acked or taken over. It takes no lock."""
    if not records:
        return []
    rows = Delivery.objects.on(db).filter(pk__in=[r.id for r in records], claimed_by__isnull=False)
    claims = set(rows.values_list("pk", "claim_count"))
    return [record for record in records if (record.id, record.claim_count) in claims]


def confirm(db: Database, records: Records) -> bool:
    """Return True if one claim's rows are free to lock, still claimed, and have the same payloads.

    A send that starts late asks this, because `outbox.erase` may have deleted or rewritten its
    rows. A database error also returns False, so that the claim is given back and no attempt is
    counted.
    """
    try:
        stored = db.retrier().commit(lambda: DeliveryStore(db).probe_claimed(records))
    except (ActorBusy, Error):
        return False
    return stored == {record.id: record.payload for record in records}


def release(db: Database, records: Records) -> int:
    """Give back the claims on rows that were never handed to their channel's function."""
    return _commit_by_credential(db, records, DeliveryStore(db).release)


def _commit_by_credential(db: Database, records: Records, update: Callable[[Records], int]) -> int:
    """In one transaction, call `update` with each claim's records. Return the sum of its counts."""
    groups = [[records[i] for i in indexes] for indexes in indexes_by_credential(records)]
    return db.retrier().commit(lambda: sum(map(update, groups)))
