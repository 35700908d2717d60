"""Claims that a project makes itself, through `Delivery.objects.claim` and `claim_digest`."""

from collections.abc import Iterable
from datetime import datetime

from django_actors import tenants
from django_actors.db import Database
from django_actors.deliveries.claim import Claim, given_time
from django_actors.deliveries.digests import DigestClaim
from django_actors.deliveries.opening import for_claimer
from django_actors.exceptions import Unauthorized
from django_actors.records import ClaimedDelivery


def claim_manually(
    db: Database,
    node_id: object,
    limit: object,
    ttl: object,
    channels: Iterable[str] | None,
    now: datetime | None,
    *,
    digests: bool,
) -> list[ClaimedDelivery]:
    claim = (DigestClaim if digests else Claim)(db, node_id, limit, ttl, channels, now)
    if tenants.current():
        raise Unauthorized(
            "A claim takes all tenants' deliveries, so it is refused inside a tenant. Claim "
            "outside any tenant, and read each delivery's tenant from its `carried`."
        )
    return for_claimer(db, claim.until_any(), given_time(now))
