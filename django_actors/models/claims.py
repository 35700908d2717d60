"""Taking deliveries under a claim."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from django.db.models import F, Q, QuerySet

from django_actors.db import database
from django_actors.exceptions import InvalidArguments, InvalidPayload
from django_actors.identifiers import exact_id, stored_name
from django_actors.models.endings import end_delivery, end_unsent
from django_actors.models.workers import PausedChannel
from django_actors.records import ClaimedDelivery, DeliveryStatus
from django_actors.timing import clock

if TYPE_CHECKING:
    from django_actors.models import Delivery

MAX_CLAIM = 10_000
MAX_LOST_CLAIMS = 10
#: A transaction looks no further once it has ended this many rows that must not be sent.
ENOUGH_ENDED = 200

PENDING, IN_FLIGHT = DeliveryStatus.PENDING.value, DeliveryStatus.IN_FLIGHT.value


def claim_ttl(value: object) -> timedelta:
    ttl = clock.duration(value, "ttl")
    if not ttl:
        raise InvalidPayload("ttl must be more than zero.")
    return ttl


def given_time(now: object) -> datetime | None:
    if now is not None and not isinstance(now, datetime):
        raise InvalidArguments(f"now is {type(now).__name__}, expected a datetime.")
    return None if now is None else clock.moment(now, "now")


def waiting_channels(deliveries: QuerySet[Delivery]) -> list[str]:
    """Every channel with unfinished rows: one step through the index each, however many rows."""
    found: set[str] = set()
    for status in PENDING, IN_FLIGHT:
        waiting = deliveries.filter(status=status, next_attempt_at__isnull=False)
        names, last = waiting.order_by("channel").values_list("channel", flat=True), ""
        while last := names.filter(channel__gt=last).first() or "":
            found.add(last)
    return sorted(found)


class Claim:
    """One call of `Delivery.objects.claim`."""

    digested = False

    def __init__(
        self,
        deliveries: QuerySet[Delivery],
        node_id: object,
        limit: object,
        ttl: object,
        now: object,
        channels: Iterable[str] | None,
    ) -> None:
        if type(limit) is not int or not 0 <= limit <= MAX_CLAIM:
            raise InvalidPayload(f"limit is {limit!r}, expected 0 to {MAX_CLAIM:,}.")
        if isinstance(channels, str):
            channels = [channels]
        self.deliveries = deliveries
        self.node_id = exact_id(node_id, "node_id")
        self.limit = limit
        self.ttl = claim_ttl(ttl)
        self.given_time = given_time(now)
        self.wanted = None if channels is None else {stored_name(c, "channel") for c in channels}
        self.db = database()

    def run(self) -> list[ClaimedDelivery]:
        while True:
            claimed = self.db.in_own_transaction(self._attempt)
            # Rows that only had to be ended are no reason to say that nothing is due. But a worker
            # asks again by itself, and meanwhile has other channels to serve and claims to extend.
            if claimed or self.ended < ENOUGH_ENDED or self.db.patience:
                return claimed

    def _attempt(self) -> list[ClaimedDelivery]:
        self.ended = 0
        self.now = self.given_time or clock.now()
        # Hosts' clocks differ, so a claim begins and expires by the one clock that they share.
        self.claim_time = self.given_time or self.db.now()
        channels = waiting_channels(self.deliveries) if self.wanted is None else self.wanted
        self.channels = set(channels) - set(PausedChannel.objects.values_list("channel", flat=True))
        return self.take()

    def take(self) -> list[ClaimedDelivery]:
        claimed: list[ClaimedDelivery] = []
        missed: set[int] = set()
        while wanted := self.limit - len(claimed):
            ids = [row[1] for row in self.oldest(wanted, ~Q(pk__in=missed))]
            rows = [row for row in self.lock(ids) if self.is_due(row)]
            claimed += self.hold(self.end_hopeless(rows))
            missed |= set(ids) - {row.pk for row in rows}
            if len(ids) < wanted or self.ended >= ENOUGH_ENDED:
                break
        return claimed

    def oldest(self, count: int, condition: Q, *fields: str) -> list[tuple[Any, ...]]:
        """(due time, id, *fields) of the first rows to claim. Read without locks."""
        due = Q(status=PENDING, next_attempt_at__lte=self.now)
        lapsed = Q(
            status=IN_FLIGHT, next_attempt_at__isnull=False, claim_expires_at__lte=self.claim_time
        )
        rows = self.deliveries.filter(condition, digested__in=[self.digested])
        found = rows.order_by("next_attempt_at", "id").values_list("next_attempt_at", "id", *fields)
        candidates = [
            row
            for channel in self.channels
            for state in (due, lapsed)
            for row in found.filter(state, channel=channel)[:count]
        ]
        return sorted(candidates, key=lambda row: (clock.utc(row[0]), row[1]))[:count]

    def lock(self, ids: Sequence[int]) -> list[Delivery]:
        # By primary key alone: on MySQL a locking range read locks more than it returns.
        locked = self.deliveries.filter(pk__in=ids).select_for_update(skip_locked=True)
        by_id = {row.pk: row for row in locked}
        return [by_id[id_] for id_ in ids if id_ in by_id]

    def is_due(self, row: Delivery) -> bool:
        if row.status == IN_FLIGHT:
            return clock.utc(row.claim_expires_at) <= self.claim_time
        return row.status == PENDING and clock.utc(row.next_attempt_at) <= self.now

    def end_hopeless(self, rows: Sequence[Delivery]) -> list[Delivery]:
        """End the rows that must not be sent again, and give the others."""
        others = []
        for row in rows:
            if row.expires_at and clock.utc(row.expires_at) <= self.now:
                end_unsent(self.db, row, "expired", self.now)
            elif row.status == IN_FLIGHT and row.lost_claims + 1 >= MAX_LOST_CLAIMS:
                error = f"Lost its claim {MAX_LOST_CLAIMS} times running."
                end_delivery(self.db, row, DeliveryStatus.DEAD, error, self.now)
            else:
                others.append(row)
        self.ended += len(rows) - len(others)
        return others

    def hold(self, rows: Sequence[Delivery], **columns: Any) -> list[ClaimedDelivery]:
        claimed_at = clock.for_project(self.claim_time)
        expires_at = clock.for_project(self.claim_time + self.ttl)
        if taken_over := [row.pk for row in rows if row.status == IN_FLIGHT]:
            self.deliveries.filter(pk__in=taken_over).update(lost_claims=F("lost_claims") + 1)
        self.deliveries.filter(pk__in=[row.pk for row in rows]).update(
            status=IN_FLIGHT,
            claimed_by=self.node_id,
            claimed_at=claimed_at,
            claim_expires_at=expires_at,
            claim_count=F("claim_count") + 1,
            **columns,
        )
        return [
            ClaimedDelivery(
                id=row.pk,
                delivery_id=row.delivery_id,
                channel=row.channel,
                recipient=row.recipient,
                payload=row.payload,
                idempotency_key=row.idempotency_key,
                digest_key=row.digest_key,
                digest_id=columns.get("digest_id"),
                attempts=row.attempts,
                created_at=row.created_at,
                expires_at=row.expires_at,
                claimed_by=self.node_id,
                claimed_at=claimed_at,
                claim_expires_at=expires_at,
                claim_count=row.claim_count + 1,
            )
            for row in rows
        ]
