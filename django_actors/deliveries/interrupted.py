"""Whether a running send has been asked to stop, by `outbox.cancel(..., interrupt=True)`.

The cancel only sets `interrupted_at` on the row. A channel's function finds out by calling
`ClaimedDelivery.interrupted()`, which ends in `is_interrupted`.
"""

from collections.abc import Collection
from weakref import WeakValueDictionary

from django_actors.db import Database, database
from django_actors.models import Delivery
from django_actors.records import ClaimedDelivery, DeliveryStatus

#: The primary key and `claim_count` of each delivery whose send has been asked to stop.
InterruptedClaims = set[tuple[int, int]]

#: The interrupted claims that each worker in this process has found by polling, by database alias
#: and worker name. A worker's sends look here, and so need no query of their own.
known_to_workers: WeakValueDictionary[tuple[str, str], InterruptedClaims] = WeakValueDictionary()


def is_interrupted(claimed: ClaimedDelivery) -> bool:
    """Return True if the send of a claimed delivery has been asked to stop."""
    known = known_to_workers.get((claimed._database, claimed.claimed_by))
    if known is not None:
        return (claimed.id, claimed.claim_count) in known
    rows = Delivery.objects.on(database(claimed._database))
    return rows.filter(pk=claimed.id, interrupted_at__isnull=False).exists()


def interrupted_claims(db: Database, channels: Collection[str]) -> InterruptedClaims:
    """Return the claims on these channels whose sends have been asked to stop."""
    in_flight = Delivery.objects.on(db).filter(
        status=DeliveryStatus.IN_FLIGHT, channel__in=channels, next_attempt_at__isnull=False
    )
    return set(in_flight.filter(interrupted_at__isnull=False).values_list("pk", "claim_count"))
