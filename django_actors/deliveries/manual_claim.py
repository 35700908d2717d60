"""Claims that a project makes itself, through `Delivery.objects.claim` and `claim_digest`.

This module validates the project's arguments, calls `claim`, and decodes typed payloads. The
project then sends the deliveries in its own way, and calls `outbox.ack`.
"""

from collections.abc import Iterable
from datetime import datetime

from django_actors import tenants
from django_actors.db import Database
from django_actors.deliveries.ack import Unsent, ack_many
from django_actors.deliveries.claim import ClaimRequest, claim_ttl, claim_until_any, given_time
from django_actors.deliveries.fairness import FairnessState
from django_actors.deliveries.send import decode_payloads, group_by_send
from django_actors.deliveries.store.changes import Records
from django_actors.exceptions import InvalidPayload, Unauthorized
from django_actors.identifiers import exact_id, stored_name
from django_actors.records import ClaimedDelivery
from django_actors.registry.channels import conversion_of

MAX_LIMIT = 10_000

#: All manual claims in this process share one place in each round robin over fairness keys.
_FAIRNESS = FairnessState()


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
    """Claim up to `limit` single deliveries or digests, and return them with decoded payloads."""
    if type(limit) is not int or not 0 <= limit <= MAX_LIMIT:
        raise InvalidPayload(f"limit is {limit!r}, expected 0 to {MAX_LIMIT:,}.")
    names = [channels] if isinstance(channels, str) else channels
    request = ClaimRequest(
        node_id=exact_id(node_id, "node_id"),
        limit=limit,
        ttl=claim_ttl(ttl),
        now=given_time(now),
        channels=None if names is None else {stored_name(name, "channel") for name in names},
        fairness=_FAIRNESS,
        digests=digests,
    )
    if tenants.current():
        raise Unauthorized(
            "A claim takes all tenants' deliveries, so it is refused inside a tenant. Claim "
            "outside any tenant, and read each delivery's tenant from its `carried`."
        )
    return _decode_or_give_back(db, claim_until_any(db, request), request.now)


def _decode_or_give_back(
    db: Database, claimed: Records, now: datetime | None
) -> list[ClaimedDelivery]:
    """Decode typed payloads. Give back and leave out each send whose encryption key is missing."""
    decoded: list[ClaimedDelivery] = []
    for records in group_by_send(claimed):
        conversion = conversion_of(records[0].channel)
        if not conversion.codecs:
            decoded += records
        elif isinstance(typed := decode_payloads(records, conversion.readable_payload), Unsent):
            ack_many(db, [(record, typed) for record in records], now)
        else:
            decoded += typed
    return decoded
