"""Claims that a project makes itself, through `Delivery.objects.claim` and `claim_digest`.

A claim reserves due deliveries (rows of the outbox) for a limited time, as a worker does. This
module validates the project's arguments, takes the claim, and decodes typed payloads. The project
then sends the deliveries in its own way, and stores each outcome with `outbox.ack`.

A "send" is one delivery, or one digest: several deliveries that go out together. A tenant is a
customer whose data is kept apart, and code runs "inside" one while acting for that customer.
"""

from collections.abc import Iterable
from datetime import datetime

from django_actors import tenants
from django_actors.db import Database
from django_actors.deliveries.ack import ack_many
from django_actors.deliveries.claim import claim_ttl, claim_until_any, given_time
from django_actors.deliveries.claim_request import ClaimRequest
from django_actors.deliveries.claimed_records import decode_payloads, group_by_send
from django_actors.deliveries.fairness import FairnessState
from django_actors.deliveries.store.transitions import Records
from django_actors.deliveries.verdicts import Unsent
from django_actors.exceptions import InvalidPayload, Unauthorized
from django_actors.identifiers import exact_id, stored_name
from django_actors.records import ClaimedDelivery
from django_actors.registry.channels import conversion_of

#: The most sends that one call may ask for.
MAX_LIMIT = 10_000

#: Fairness keys (labels such as a customer's id) are served in turn. This is the cursor that
#: remembers which key was served last. All manual claims in this process share it, so that each
#: call carries on where the previous call stopped.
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
    """Return the records with their payloads decoded to the channel's type, if it declares one.

    A send is left out if this process lacks an encryption key that it needs. Its rows are acked
    with the outcome `Unsent`, which ends the claim, makes them pending again after a second, and
    counts no attempt. A process that has the key can then take them.
    """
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
