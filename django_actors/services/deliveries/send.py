"""Hand claimed deliveries to their channel, and ack its verdict if the claim still holds."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from itertools import groupby
from typing import NamedTuple

from django_actors.carried import restoring, shared
from django_actors.db import Database
from django_actors.db.lanes import Lane
from django_actors.db.surroundings import Surroundings
from django_actors.exceptions import (
    AckError,
    InvalidArguments,
    InvalidPayload,
    NonRetryableError,
    PayloadTooLarge,
)
from django_actors.logs import logger
from django_actors.models import Delivery
from django_actors.models.outbox import Outbox, Records
from django_actors.records import (
    ClaimedDelivery,
    Dead,
    DeliveryStatus,
    Digest,
    Retry,
    Success,
    Suppressed,
    Verdict,
)
from django_actors.registry.channels import Channel, RetryPolicy, retry_policy
from django_actors.services.deliveries import outcomes
from django_actors.services.deliveries.claim import Claim
from django_actors.services.deliveries.digests import DigestClaim
from django_actors.services.deliveries.outcomes import error_text
from django_actors.telemetry import telemetry
from django_actors.timing import clock

# MariaDB turns a list of a thousand ids into a join, which may scan the table.
CHUNK = 500

Waits = Callable[[object, str, int], timedelta]


def lanes_of(channels: Collection[Channel]) -> list[Lane]:
    """A process that lacks a channel's digest function leaves its digests for one that has it."""
    singles = [Lane(channel.name, False) for channel in channels]
    return singles + [Lane(channel.name, True) for channel in channels if channel.send_digest]


def claim_on(db: Database, lane: Lane, node_id: str, limit: int, ttl: float) -> Claim:
    kind = DigestClaim if lane.digested else Claim
    return kind(db, node_id, limit, ttl, [lane.channel])


@dataclass(eq=False, slots=True)
class Send:
    """One call of a channel's function: a single delivery, or a whole digest."""

    channel: Channel
    records: Records
    verdict: Verdict = field(init=False)
    error: BaseException | None = None

    @classmethod
    def for_each(cls, channel: Channel, claimed: Records) -> list[Send]:
        groups = groupby(claimed, lambda record: record.digest_id or record.id)
        return [cls(channel, list(records)) for _, records in groups]

    def run(self) -> None:
        Surroundings.clean().run(self._attempt)

    def _attempt(self) -> None:
        first, around = self.records[0], Surroundings.present()
        traces = [record.trace for record in self.records]
        # A digest can go on with only one trace, so it has links to all.
        parent, links = (None, traces) if len(traces) > 1 else (first.trace, [])
        work, id_ = (self.channel.name,), first.digest_id or first.delivery_id
        with telemetry().processing(work, id_, first.attempts + 1, parent, links) as fail:
            try:
                with restoring(shared([record.carried for record in self.records])):
                    around = Surroundings.present()
                    result = self._hand_over()
            except BaseException as error:
                in_main_thread = threading.current_thread() is threading.main_thread()
                if isinstance(error, KeyboardInterrupt) and in_main_thread:
                    raise
                self.error = error
                result = Dead(error) if isinstance(error, NonRetryableError) else Retry(error)
            self.verdict = result if isinstance(result, Verdict) else Success(result)
            if isinstance(result, Retry | Dead):
                cause = result.error if isinstance(result.error, BaseException) else result
                fail(type(cause).__qualname__)
                around.run(outcomes.log_failure, first, result.error, self.error)

    def _hand_over(self) -> object:
        first = self.records[0]
        if first.digest_id and self.channel.send_digest:
            digest = Digest(first.digest_id, first.recipient, tuple(self.records))
            return self.channel.send_digest(digest)
        return self.channel.send(first)

    def acks(self) -> list[tuple[ClaimedDelivery, Verdict]]:
        return [(record, self.verdict) for record in self.records]


class _Ack(NamedTuple):
    """What a verdict comes to. Rows with the same share one UPDATE."""

    status: DeliveryStatus
    error: str | None = None
    result: str | None = None
    retry_at: datetime | None = None


def ack_many(
    db: Database, pairs: Iterable[tuple[ClaimedDelivery, Verdict]], now: datetime | None = None
) -> list[ClaimedDelivery]:
    """End these attempts in one transaction. Gives back the records that were refused."""
    now, pairs = now or clock.now(), list(pairs)
    records = [require_credential(claimed) for claimed, _ in pairs]
    # A digest's rows share one wait. With a jitter each, the shortest would always win.
    waits = cache(lambda _group, channel, attempts: _backoff(channel, attempts))
    acks = [_ack_for(claimed, verdict, now, waits) for claimed, verdict in pairs]

    tries, written = db.tries(), set[int]()

    def has_landed(i: int) -> bool:
        claim = {"pk": records[i].id, "claim_count": records[i].claim_count}
        return i in written and tries.landed(Delivery, **claim, attempts=records[i].attempts + 1)

    def write() -> list[ClaimedDelivery]:
        refused = set(range(len(records)))
        for indexes in _by_credential(records):
            accepted = _write(db, {i: (*pairs[i], acks[i]) for i in indexes}, now)
            refused -= accepted
            written.update(accepted)
        return [records[i] for i in sorted(refused) if not has_landed(i)]

    return tries.commit(write) if records else []


def _write(
    db: Database, acks: dict[int, tuple[ClaimedDelivery, Verdict, _Ack]], now: datetime
) -> set[int]:
    """Write those of one credential's acks that hold, and give their keys."""
    outbox, accepted, announced = Outbox(db), set(), {}
    owes_report = outbox.lock_held([claimed for claimed, _, _ in acks.values()])
    alike: dict[_Ack, list[ClaimedDelivery]] = defaultdict(list)
    watched = {status: outcomes.is_watched(status) for status in DeliveryStatus}
    for key, (claimed, verdict, ack) in acks.items():
        if claimed.id in owes_report:
            accepted.add(key)
            alike[ack].append(claimed)
            if (owes_report.pop(claimed.id) or watched[ack.status]) and not ack.retry_at:
                announced[claimed.id] = getattr(verdict, "error", None)
    for (status, error, result, retry_at), records in alike.items():
        if retry_at:
            written = outbox.postpone(records, error, retry_at)
            outcomes.count_retries(db, records)
        else:
            written = outbox.finish(records, status, error, result, now)
        # SQLite locks no rows, so only the UPDATE's own test of the credential is sure.
        if written != len(records):
            raise lost(records[0])
    for row in Delivery.objects.on(db).filter(pk__in=announced).order_by("pk"):
        outcomes.announce(db, row, now, announced[row.pk])
    return accepted


def _ack_for(claimed: ClaimedDelivery, verdict: Verdict, now: datetime, waits: Waits) -> _Ack:
    match verdict:
        case Success(result=None):
            return _Ack(DeliveryStatus.SUCCESS)
        case Success(result):
            try:
                text = outcomes.stored_result(claimed.channel, result)
            except (InvalidPayload, PayloadTooLarge) as error:
                return _Ack(DeliveryStatus.DEAD, error_text(error))
            return _Ack(DeliveryStatus.SUCCESS, result=text)
        case Suppressed(reason):
            return _Ack(DeliveryStatus.SUPPRESSED, error_text(reason))
        case Dead(cause):
            return _Ack(DeliveryStatus.DEAD, error_text(cause))
        case Retry():
            return _retry(claimed, verdict, now, waits)
    raise InvalidArguments(
        f"The verdict is {type(verdict).__name__}, expected Success, Retry, Dead or Suppressed."
    )


def _retry(claimed: ClaimedDelivery, verdict: Retry, now: datetime, waits: Waits) -> _Ack:
    attempts, error = claimed.attempts + 1, error_text(verdict.error)
    expiry = claimed.expires_at and clock.utc(claimed.expires_at)
    if attempts >= retry_policy(claimed.channel).max_attempts or (expiry and expiry <= now):
        return _Ack(DeliveryStatus.DEAD, error)
    if verdict.after is None:
        retry_at = now + waits(claimed.digest_id or claimed.id, claimed.channel, attempts)
    else:
        retry_at = now + clock.duration(verdict.after, "after")
    return _Ack(DeliveryStatus.PENDING, error, retry_at=min(retry_at, expiry or retry_at))


def _backoff(channel: str, attempts: int) -> timedelta:
    try:
        return clock.duration(retry_policy(channel).wait(attempts), "backoff")
    except Exception:
        logger.exception("The backoff of channel %s failed; the default applies.", channel)
        return timedelta(seconds=RetryPolicy().wait(attempts))


def extend(db: Database, records: Records, ttl: timedelta, now: datetime | None = None) -> int:
    """Keep claims alive for `ttl` from now. Gives how many still held."""
    return _for_each_claim(
        db, records, lambda held: Outbox(db).extend(held, (now or db.now()) + ttl)
    )


def release(db: Database, records: Records) -> int:
    """Give back claims on rows that were never handed to their channel."""
    return _for_each_claim(db, records, Outbox(db).release)


def _for_each_claim(db: Database, records: Records, change: Callable[[Records], int]) -> int:
    claims = [[records[i] for i in indexes] for indexes in _by_credential(records)]
    return db.tries().commit(lambda: sum(map(change, claims)))


def _by_credential(records: Sequence[ClaimedDelivery]) -> list[list[int]]:
    """Indexes into `records`, in one order for every caller, so that batches cannot deadlock."""
    groups: dict[object, list[int]] = defaultdict(list)
    keys = [(r.claimed_by, r.claimed_at, r.claim_count, r.id) for r in records]
    for index in sorted(range(len(keys)), key=keys.__getitem__):
        groups[keys[index][:-1]].append(index)
    return [g[i : i + CHUNK] for g in groups.values() for i in range(0, len(g), CHUNK)]


def require_credential(claimed: object) -> ClaimedDelivery:
    if not isinstance(claimed, ClaimedDelivery):
        raise AckError(
            f"{AckError.code}: got {type(claimed).__name__}, which names no claim. "
            "Pass the record that Delivery.objects.claim() gave."
        )
    return claimed


def lost(claimed: ClaimedDelivery) -> AckError:
    return AckError(
        f"{AckError.code}: this claim on delivery {claimed.delivery_id} has been acked or taken "
        "over, or the row is gone. Nothing was written."
    )
