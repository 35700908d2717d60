"""End an attempt, if its claim still holds. One path serves single deliveries and digests."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import Any, NamedTuple

from django.db.models import F, TextField, Value

from django_actors.codec import clean_text, encode_plain
from django_actors.conf import settings
from django_actors.db import Database, database
from django_actors.exceptions import AckError, InvalidArguments, InvalidPayload, PayloadTooLarge
from django_actors.models import Delivery
from django_actors.models.endings import NO_CLAIM, announce, ended_columns, is_watched
from django_actors.records import (
    MAX_ERROR_LENGTH,
    ClaimedDelivery,
    Dead,
    DeliveryStatus,
    ErrorInfo,
    Retry,
    Success,
    Suppressed,
    Verdict,
)
from django_actors.registry.channels import RetryPolicy, retry_policy
from django_actors.timing import clock

logger = logging.getLogger("django_actors")

# MariaDB turns a list of a thousand ids into a join, which may scan the table.
CHUNK = 500

Waits = Callable[[object, str, int], timedelta]


class Change(NamedTuple):
    """What an ack writes. Rows that get the same change share one UPDATE."""

    status: DeliveryStatus
    error: str | None = None
    result: str | None = None
    retry_at: datetime | None = None

    def columns(self, now: datetime) -> dict[str, Any]:
        if self.status is DeliveryStatus.PENDING:
            return {"status": self.status, "error": self.error, "next_attempt_at": self.retry_at}
        result = self.result and Value(self.result, TextField())
        return {**ended_columns(self.status, self.error, now), "result": result}


def require_credential(claimed: object) -> None:
    if not isinstance(claimed, ClaimedDelivery):
        raise AckError(
            f"{AckError.code}: got {type(claimed).__name__}, which names no claim. "
            "Pass the record that Delivery.objects.claim() gave."
        )


def lost(claimed: ClaimedDelivery) -> AckError:
    return AckError(
        f"{AckError.code}: this claim on delivery {claimed.delivery_id} has been acked or taken "
        "over, or the row is gone. Nothing was written."
    )


def ack_many(
    pairs: Iterable[tuple[ClaimedDelivery, Verdict]], now: datetime | None = None
) -> list[ClaimedDelivery]:
    """Give back the records that were refused."""
    db, now, pairs = database(), now or clock.now(), list(pairs)
    for claimed, _ in pairs:
        require_credential(claimed)
    records = [claimed for claimed, _ in pairs]
    # A digest's rows share one wait. With a jitter each, the shortest would always win.
    waits = cache(lambda _group, channel, attempts: _backoff(channel, attempts))
    changes = [_change(claimed, verdict, now, waits) for claimed, verdict in pairs]

    def write() -> list[ClaimedDelivery]:
        refused = set(range(len(records)))
        for indexes in _by_credential(records):
            refused -= _ack(db, {i: (records[i], changes[i]) for i in indexes}, now)
        return [records[i] for i in sorted(refused)]

    return db.in_own_transaction(write) if records else []


def _ack(db: Database, acks: dict[int, tuple[ClaimedDelivery, Change]], now: datetime) -> set[int]:
    """Write those of one credential's acks that hold, and give their keys."""
    held = Delivery.objects.held_by([claimed for claimed, _ in acks.values()])
    with db.by_primary_key():
        replies = dict(held.select_for_update().order_by("pk").values_list("pk", "reply_id"))
    accepted, announced = set(), []
    alike: dict[Change, list[ClaimedDelivery]] = defaultdict(list)
    watched = {status: is_watched(status) for status in DeliveryStatus}
    for key, (claimed, change) in acks.items():
        if claimed.id in replies:
            reply = replies.pop(claimed.id)
            accepted.add(key)
            alike[change].append(claimed)
            if change.status is not DeliveryStatus.PENDING and (reply or watched[change.status]):
                announced.append(claimed.id)
    for change, records in alike.items():
        # SQLite locks no rows, so the UPDATE has to test the credential itself.
        columns = {**change.columns(now), **NO_CLAIM, "attempts": F("attempts") + 1}
        if Delivery.objects.held_by(records).update(**columns) != len(records):
            raise lost(records[0])
    for row in Delivery.objects.filter(pk__in=announced).order_by("pk"):
        announce(db, row, now)
    return accepted


def _by_credential(records: Sequence[ClaimedDelivery]) -> list[list[int]]:
    """Indexes into `records`, in one order for every caller, so that batches cannot deadlock."""
    groups: dict[object, list[int]] = defaultdict(list)
    for index, claimed in sorted(enumerate(records), key=lambda pair: _lock_order(pair[1])):
        groups[claimed.claimed_by, claimed.claimed_at, claimed.claim_count].append(index)
    return [g[i : i + CHUNK] for g in groups.values() for i in range(0, len(g), CHUNK)]


def _lock_order(claimed: ClaimedDelivery) -> tuple[str, datetime, int, int]:
    return claimed.claimed_by, claimed.claimed_at, claimed.claim_count, claimed.id


def _change(claimed: ClaimedDelivery, verdict: Verdict, now: datetime, waits: Waits) -> Change:
    match verdict:
        case Success(result=None):
            return Change(DeliveryStatus.SUCCESS)
        case Success(result):
            try:
                text = stored_result(claimed.channel, result)
            except (InvalidPayload, PayloadTooLarge) as error:
                return Change(DeliveryStatus.DEAD, error_text(error))
            return Change(DeliveryStatus.SUCCESS, result=text)
        case Suppressed(reason):
            return Change(DeliveryStatus.SUPPRESSED, error_text(reason))
        case Dead(cause):
            return Change(DeliveryStatus.DEAD, error_text(cause))
        case Retry():
            return _retry(claimed, verdict, now, waits)
    raise InvalidArguments(
        f"The verdict is {type(verdict).__name__}, expected Success, Retry, Dead or Suppressed."
    )


def stored_result(channel: str, result: object) -> str:
    place = f"Channel {channel!r}: result"
    return encode_plain(result, place=place, limit=settings.MAX_PAYLOAD_BYTES)


def _retry(claimed: ClaimedDelivery, verdict: Retry, now: datetime, waits: Waits) -> Change:
    policy, attempts = retry_policy(claimed.channel), claimed.attempts + 1
    expiry = claimed.expires_at and clock.utc(claimed.expires_at)
    if attempts >= policy.max_attempts or (expiry and expiry <= now):
        return Change(DeliveryStatus.DEAD, error_text(verdict.error))
    if verdict.after is None:
        retry_at = now + waits(claimed.digest_id or claimed.id, claimed.channel, attempts)
    else:
        retry_at = now + clock.duration(verdict.after, "after")
    return Change(
        DeliveryStatus.PENDING, error_text(verdict.error), None, min(retry_at, expiry or retry_at)
    )


def _backoff(channel: str, attempts: int) -> timedelta:
    try:
        return clock.duration(retry_policy(channel).wait(attempts), "backoff")
    except Exception:
        logger.exception("The backoff of channel %s failed; the default applies.", channel)
        return timedelta(seconds=RetryPolicy().wait(attempts))


def error_text(error: object) -> str:
    if isinstance(error, BaseException):
        return str(ErrorInfo.of(error))
    try:
        return clean_text(str(error), MAX_ERROR_LENGTH)
    except Exception:
        return f"({type(error).__name__}, whose __str__ failed)"


def extend(records: Sequence[ClaimedDelivery], ttl: timedelta, now: datetime | None = None) -> int:
    """Keep claims alive for `ttl` from now. Gives how many still held."""
    db = database()
    return db.in_own_transaction(
        lambda: _update_held(records, claim_expires_at=(now or db.now()) + ttl)
    )


def release(records: Sequence[ClaimedDelivery]) -> int:
    """Give back claims on rows that were never handed to their channel. It costs no attempt."""
    return database().in_own_transaction(
        lambda: _update_held(
            records,
            status=DeliveryStatus.PENDING,
            claimed_by=None,
            claimed_at=None,
            claim_expires_at=None,
        )
    )


def _update_held(records: Sequence[ClaimedDelivery], **columns: Any) -> int:
    return sum(
        Delivery.objects.held_by([records[i] for i in indexes]).update(**columns)
        for indexes in _by_credential(records)
    )
