"""Whether a send has been asked to stop."""

from collections.abc import Collection
from weakref import WeakValueDictionary

from django_actors.db import Database, database
from django_actors.models import Delivery
from django_actors.records import ClaimedDelivery, DeliveryStatus

#: The id and claim count of each delivery whose send has been asked to stop.
Interrupted = set[tuple[int, int]]

#: What this process's workers keep track of, by alias and name. Their sends then need no query.
heard: WeakValueDictionary[tuple[str, str], Interrupted] = WeakValueDictionary()


def is_interrupted(claimed: ClaimedDelivery) -> bool:
    known = heard.get((claimed._database, claimed.claimed_by))
    if known is not None:
        return (claimed.id, claimed.claim_count) in known
    rows = Delivery.objects.on(database(claimed._database))
    return rows.filter(pk=claimed.id, interrupted_at__isnull=False).exists()


def interrupted_claims(db: Database, channels: Collection[str]) -> Interrupted:
    in_flight = Delivery.objects.on(db).filter(
        status=DeliveryStatus.IN_FLIGHT, channel__in=channels, next_attempt_at__isnull=False
    )
    return set(in_flight.filter(interrupted_at__isnull=False).values_list("pk", "claim_count"))
