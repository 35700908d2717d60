"""The argument and the result of `deliveries.claim`.

A claim is the transaction in which a worker reserves deliveries (rows of the outbox) for sending. A
send is one delivery, or a digest: several deliveries that are sent in one call.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from types import MappingProxyType
from typing import NamedTuple

from django_actors.deliveries.fairness import FairnessState
from django_actors.records import ClaimedDelivery


@dataclass(frozen=True, slots=True, kw_only=True)
class ClaimRequest:
    """What to claim, and for whom. The caller has validated the values."""

    #: The claimer's name, which is stored in `claimed_by`.
    node_id: str
    #: The most sends to claim. A digest is one send. With 0, the queues are only prepared.
    limit: int
    #: How long the claim lasts unless it is extended.
    ttl: timedelta
    #: The channels' names, or None for every channel that has unfinished deliveries.
    channels: Collection[str] | None
    #: Which fairness key (such as a customer) was served last, so that the keys take turns. The
    #: claim updates it.
    fairness: FairnessState
    #: The most stored bytes to claim, as `ClaimResult.sizes` counts them. None for no limit.
    max_bytes: int | None = None
    #: This many sends are claimed whatever their size, within `limit`. They count to `max_bytes`.
    min_sends: int = 1
    #: True to claim digests instead of single deliveries.
    digests: bool = False
    #: With `digests`: claim nothing, and only end the rows that are past their `expires_at`.
    only_expired: bool = False
    #: False to ignore `rate` and `rate_per_key`. `max_in_flight` always applies.
    obeys_rates: bool = True
    #: True if the claimer has nothing else to send on the channel. The claim may then spend time on
    #: marking a long backlog of one order key as blocked. That is not urgent, and only saves later
    #: claims from reading those rows again.
    is_channel_idle: bool = True
    #: For tests: a time that replaces every clock.
    now: datetime | None = None


class ClaimResult(NamedTuple):
    """What a claim took, and whether another claim could get more."""

    #: In the order in which to send them. The deliveries of one digest are next to each other.
    claimed: list[ClaimedDelivery]
    #: How many rows were ended instead: cancelled, expired, or with too many lost claims.
    ended: int = 0
    #: True if more rows wait to be made ready, so another claim should follow at once.
    has_more_ordering: bool = False
    #: True if another claim held a channel lock that this claim needed.
    was_lock_busy: bool = False
    #: If a rate kept rows from being claimed: the seconds until another claim may get more.
    retry_after: float | None = None
    #: The stored bytes of each claimed row's payload, progress and failures, by primary key.
    sizes: Mapping[int, int] = MappingProxyType({})
    #: True if the next send was due, and was left because it did not fit in `max_bytes`.
    is_out_of_bytes: bool = False
