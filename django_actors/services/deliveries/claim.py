"""Take due deliveries under a claim. `send` goes on from here."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django.db.models.expressions import RawSQL

from django_actors.db import Database
from django_actors.db.database import Statement, id_list
from django_actors.db.fields import read_time
from django_actors.db.lanes import UNFINISHED, Due, Lane
from django_actors.exceptions import InvalidArguments, InvalidPayload
from django_actors.identifiers import exact_id, stored_name
from django_actors.models import Delivery, PausedChannel
from django_actors.models.outbox import Outbox
from django_actors.records import ClaimedDelivery, DeliveryStatus
from django_actors.services.deliveries import outcomes
from django_actors.telemetry import telemetry
from django_actors.timing import clock

MAX_CLAIM = 10_000
SUSPECT_AFTER = 3
MAX_LOST_CLAIMS = 10
#: A transaction looks no further once it has ended this many rows that must not be sent.
ENOUGH_ENDED = 200


def claim_ttl(value: object) -> timedelta:
    ttl = clock.duration(value, "ttl")
    if not ttl:
        raise InvalidPayload("ttl must be more than zero.")
    return ttl


def given_time(now: object) -> datetime | None:
    if now is not None and not isinstance(now, datetime):
        raise InvalidArguments(f"now is {type(now).__name__}, expected a datetime.")
    return None if now is None else clock.moment(now, "now")


def waiting_channels(db: Database) -> list[str]:
    """Every channel with unfinished rows: one step through the index each, however many rows."""
    found: set[str] = set()
    for status in UNFINISHED:
        waiting = Delivery.objects.on(db).filter(status=status, next_attempt_at__isnull=False)
        names, last = waiting.order_by("channel").values_list("channel", flat=True), ""
        while last := names.filter(channel__gt=last).first() or "":
            found.add(last)
    return sorted(found)


class Claim:
    """Up to `limit` single deliveries, oldest first. `now` replaces every clock, for tests."""

    digested = False

    def __init__(
        self,
        db: Database,
        node_id: object,
        limit: object,
        ttl: object,
        channels: Iterable[str] | None,
        now: object = None,
    ) -> None:
        if type(limit) is not int or not 0 <= limit <= MAX_CLAIM:
            raise InvalidPayload(f"limit is {limit!r}, expected 0 to {MAX_CLAIM:,}.")
        self.db, self.node_id, self.limit = db, exact_id(node_id, "node_id"), limit
        self.ttl, self.given_time = claim_ttl(ttl), given_time(now)
        names = [channels] if isinstance(channels, str) else channels
        self.channels = None if names is None else {stored_name(name, "channel") for name in names}

    def once(self) -> list[ClaimedDelivery]:
        """One transaction, for a worker, which has other channels to serve and claims to extend."""
        return self.db.tries().commit(self._begin)

    def until_any(self) -> list[ClaimedDelivery]:
        """Rows that only had to be ended are no reason to say that nothing is due."""
        while not (claimed := self.once()) and self.ended >= ENOUGH_ENDED:
            pass
        return claimed

    def _begin(self) -> list[ClaimedDelivery]:
        db, self.ended = self.db, 0
        self.now, self.claim_time = self.given_time or clock.now(), self.given_time or db.now()
        self.due = Due(db, self.now, self.claim_time)
        channels = set(waiting_channels(db) if self.channels is None else self.channels)
        channels -= set(PausedChannel.objects.on(db).values_list("channel", flat=True))
        lanes = [Lane(name, self.digested) for name in channels]
        self.ranges = [rows for lane in lanes for rows in self.due.claimable(lane)]
        return self.take()

    def take(self) -> list[ClaimedDelivery]:
        """Read candidates without locks, lock them, and check them again."""
        claimed: list[ClaimedDelivery] = []
        missed = [0]
        while wanted := self.limit - len(claimed):
            ids = [row[1] for row in self.oldest(wanted, (f"id NOT IN ({id_list(missed)})", ()))]
            rows = [row for row in self.lock(ids) if row.is_due]
            claimed += self.hold(self.end_hopeless(rows))
            missed += set(ids) - {row.pk for row in rows}
            if len(ids) < wanted or self.ended >= ENOUGH_ENDED:
                break
        return claimed

    def oldest(self, count: int, where: Statement, *more: str) -> list[Any]:
        """(due time, id, *more) of the first rows to claim."""
        columns = ", ".join(["next_attempt_at", "id", *more])
        ranges = [rows.narrowed(where[0], *where[1]) for rows in self.ranges]
        found = [row for rows in ranges for row in self.db.rows(*rows.select(columns, count))]
        return sorted(found, key=lambda row: (read_time(row[0]), row[1]))[:count]

    def lock(self, ids: Sequence[int]) -> list[Any]:
        """The deliveries that are free, each with `is_due`."""
        # By primary key alone: on MySQL a locking range read locks more than it returns.
        rows = Delivery.objects.on(self.db).filter(pk__in=ids).select_for_update(skip_locked=True)
        by_id = {row.pk: row for row in rows.annotate(is_due=RawSQL(*self.due.column()))}
        return [by_id[id_] for id_ in ids if id_ in by_id]

    def end_hopeless(self, rows: Sequence[Delivery]) -> list[Any]:
        """End the rows that must not be sent again, and give the others."""
        others = []
        for row in rows:
            if row.expires_at and clock.utc(row.expires_at) <= self.now:
                outcomes.end_unsent(self.db, row, "expired", self.now)
            elif row.status == DeliveryStatus.IN_FLIGHT and row.lost_claims + 1 >= MAX_LOST_CLAIMS:
                error = f"Lost its claim {MAX_LOST_CLAIMS} times running."
                outcomes.end(self.db, row, DeliveryStatus.DEAD, error, self.now)
            else:
                others.append(row)
        self.ended += len(rows) - len(others)
        return others

    def hold(self, rows: Sequence[Delivery], digest: UUID | None = None) -> list[ClaimedDelivery]:
        at, until = self.claim_time, self.claim_time + self.ttl
        Outbox(self.db).claim(rows, self.node_id, at, until, digest)
        recorder = telemetry()
        for row in rows if recorder.is_on else ():
            if not row.claim_count:
                recorder.waited((row.channel,), row.next_attempt_at)
        claimed_at, claim_expires_at = clock.for_project(at), clock.for_project(until)
        return [
            ClaimedDelivery(
                id=row.pk,
                delivery_id=row.delivery_id,
                channel=row.channel,
                recipient=row.recipient,
                payload=row.payload,
                idempotency_key=row.idempotency_key,
                digest_key=row.digest_key,
                digest_id=digest,
                attempts=row.attempts,
                created_at=row.created_at,
                expires_at=row.expires_at,
                claimed_by=self.node_id,
                claimed_at=claimed_at,
                claim_expires_at=claim_expires_at,
                claim_count=row.claim_count + 1,
                carried=row.carried or {},
                trace=row.trace,
            )
            for row in rows
        ]


def suspects(db: Database, records: Sequence[ClaimedDelivery]) -> set[int]:
    """The ids of those that have lost so many claims running that they may be killing workers."""
    ids = [r.id for r in records if r.claim_count - r.attempts > SUSPECT_AFTER]
    rows = Delivery.objects.on(db).filter(pk__in=ids, lost_claims__gte=SUSPECT_AFTER)
    return set(rows.values_list("pk", flat=True)) if ids else set()
