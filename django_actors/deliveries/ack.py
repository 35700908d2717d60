"""End an attempt with its verdict, if the claim still holds. Or extend or give back a claim."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import NamedTuple

from django.db import Error

from django_actors.codec.redaction import OpenedSecrets
from django_actors.db import Database
from django_actors.db.tables import DELIVERY
from django_actors.deliveries import failures, outcomes
from django_actors.deliveries.failures import error_text
from django_actors.deliveries.store.changes import DeliveryStore, Records
from django_actors.exceptions import (
    AckError,
    ActorBusy,
    InvalidArguments,
    InvalidPayload,
    PayloadTooLarge,
)
from django_actors.models import Delivery
from django_actors.records import (
    ClaimedDelivery,
    Dead,
    DeliveryStatus,
    Retry,
    Snooze,
    Success,
    Suppressed,
    Verdict,
)
from django_actors.registry.channels import backoff_of, conversion_of, retry_policy
from django_actors.timing import clock

Waits = Callable[[object, str, int], timedelta]


class Unsent(Snooze):
    """The library's own verdict on a delivery that its channel was never given."""


class _Ack(NamedTuple):
    """What a verdict comes to. Rows with the same share one UPDATE."""

    status: DeliveryStatus
    error: str | None = None
    result: str | None = None
    retry_at: datetime | None = None
    failures: str | None = None
    unsent: bool = False
    result_fields_set: str | None = None

    @property
    def is_snooze(self) -> bool:
        return self.status is DeliveryStatus.PENDING and self.error is None

    def interrupted(self) -> "_Ack":
        error = "It was cancelled during an attempt that may have reached the receiver."
        return _Ack(DeliveryStatus.DEAD, error, failures=self.failures)


_PLAIN_SUCCESS = _Ack(DeliveryStatus.SUCCESS)


def ack_many(
    db: Database,
    pairs: Iterable[tuple[ClaimedDelivery, Verdict]],
    now: datetime | None = None,
    *,
    wait: bool = True,
) -> list[ClaimedDelivery]:
    """End these attempts in one transaction. Gives back the records that were refused.

    Without `wait`, it also gives back those whose row another transaction has locked.
    """
    now = now or clock.now(db)
    pairs = [(claimed, _without_secrets(claimed, verdict)) for claimed, verdict in pairs]
    records = [require_credential(claimed) for claimed, _ in pairs]
    # A digest's rows share one wait. With a jitter each, the shortest would always win.
    waits = cache(lambda _group, channel, attempts: backoff_of(channel, attempts))
    acks = [_ack_for(claimed, verdict, now, waits) for claimed, verdict in pairs]

    retrier, written = db.retrier(), set[int]()

    def has_landed(i: int) -> bool:
        record = records[i]
        claim = {"pk": record.id, "claim_count": record.claim_count, "claimed_by": None}
        return i in written and retrier.has_committed(
            Delivery, **claim, attempted_at=record.claimed_at
        )

    def write() -> list[ClaimedDelivery]:
        refused = set(range(len(records)))
        for indexes in _by_credential(records):
            accepted = _write(db, {i: (*pairs[i], acks[i]) for i in indexes}, now, wait)
            refused -= accepted
            written.update(accepted)
        return [records[i] for i in sorted(refused) if not has_landed(i)]

    return retrier.commit(write) if records else []


def _without_secrets(claimed: ClaimedDelivery, verdict: Verdict) -> Verdict:
    """Mask the payload's secrets, which are open if the project has claimed the delivery itself."""
    if not isinstance(verdict, Retry | Dead | Suppressed):
        return verdict
    secrets, codecs = OpenedSecrets(), conversion_of(require_credential(claimed).channel).codecs
    if codecs and codecs.payload.has_secrets:
        secrets.add(claimed.payload)
    return failures.masked(verdict, secrets)


def _write(
    db: Database, acks: dict[int, tuple[ClaimedDelivery, Verdict, _Ack]], now: datetime, wait: bool
) -> set[int]:
    """Write those of one credential's acks that hold, and give their keys."""
    outbox, accepted, announced = DeliveryStore(db), set(), {}
    held = outbox.lock_held([claimed for claimed, _, _ in acks.values()], wait=wait)
    alike: dict[_Ack, list[ClaimedDelivery]] = defaultdict(list)
    watched = {status: outcomes.is_watched(status) for status in DeliveryStatus}
    for key, (claimed, verdict, asked) in acks.items():
        if claimed.id in held:
            owes_report, is_interrupted = held.pop(claimed.id)
            ack = asked.interrupted() if is_interrupted and asked.retry_at else asked
            accepted.add(key)
            alike[ack].append(claimed)
            if (owes_report or watched[ack.status]) and not ack.retry_at:
                announced[claimed.id] = getattr(verdict, "error", None)
    for ack, records in alike.items():
        if ack.retry_at is None:
            written = outbox.finish(
                records, ack.status, ack.error, ack.result, ack.failures, now, ack.result_fields_set
            )
        elif ack.is_snooze:
            written = outbox.snooze(records, ack.retry_at, unsent=ack.unsent)
        else:
            written = outbox.postpone(records, ack.error, ack.failures, ack.retry_at)
            outcomes.count_retries(db, records)
        # SQLite locks no rows, so only the UPDATE's own test of the credential is sure.
        if written != len(records):
            raise lost(records[0])
    for row in Delivery.objects.on(db).filter(pk__in=announced).order_by("pk") if announced else ():
        outcomes.announce(db, row, now, announced[row.pk])
    return accepted


def _ack_for(claimed: ClaimedDelivery, verdict: Verdict, now: datetime, waits: Waits) -> _Ack:
    match verdict:
        case Success(result=None):
            return _PLAIN_SUCCESS
        case Success(result):
            try:
                text = conversion_of(claimed.channel).encode_result(result)
            except (InvalidPayload, PayloadTooLarge) as error:
                return _failed(claimed, error, now)
            tree = conversion_of(claimed.channel).result_fields_set(result)
            return _Ack(DeliveryStatus.SUCCESS, result=text, result_fields_set=tree)
        case Suppressed(reason):
            return _Ack(DeliveryStatus.SUPPRESSED, error_text(reason))
        case Dead(cause):
            return _failed(claimed, cause, now)
        case Retry():
            return _retry(claimed, verdict, now, waits)
        case Snooze(after):
            snooze = _Ack(DeliveryStatus.PENDING, unsent=isinstance(verdict, Unsent))
            return _again(snooze, claimed, now + clock.duration(after, ""))
    raise InvalidArguments(
        f"The verdict is {type(verdict).__name__}, "
        "expected Success, Retry, Snooze, Dead or Suppressed."
    )


def _failed(claimed: ClaimedDelivery, cause: object, now: datetime) -> _Ack:
    kept = failures.with_another(
        claimed.failures, cause, claimed.claimed_by, claimed.claimed_at, now
    )
    return _Ack(DeliveryStatus.DEAD, error_text(cause), failures=kept)


def _retry(claimed: ClaimedDelivery, verdict: Retry, now: datetime, waits: Waits) -> _Ack:
    attempts, failed = claimed.attempts + 1, _failed(claimed, verdict.error, now)
    has_expired = claimed.expires_at and clock.utc(claimed.expires_at) <= now
    if attempts >= retry_policy(claimed.channel).max_attempts or has_expired:
        return failed
    if verdict.after is None:
        wait = waits(claimed.digest_id or claimed.id, claimed.channel, attempts)
    else:
        wait = clock.duration(verdict.after, "after")
    return _again(failed, claimed, now + wait)


def _again(ack: _Ack, claimed: ClaimedDelivery, at: datetime) -> _Ack:
    at = min(at, clock.utc(claimed.expires_at or at))
    return ack._replace(status=DeliveryStatus.PENDING, retry_at=at)


def extend(db: Database, records: Records, ttl: timedelta, now: datetime | None = None) -> int:
    """Keep claims alive for `ttl` from now. Gives how many still held."""
    return _for_each_claim(
        db, records, lambda held: DeliveryStore(db).extend(held, (now or db.now()) + ttl)
    )


def extend_free(db: Database, records: Records, ttl: timedelta) -> list[ClaimedDelivery]:
    """The same, with no wait for a lock. Gives back the locked ones whose claim still holds."""
    free: set[int] = set()

    def extend_some(held: Records) -> int:
        locked = DeliveryStore(db).lock_held(held, wait=False)
        free.update(locked)
        records = [record for record in held if record.id in locked]
        return DeliveryStore(db).extend(records, db.now() + ttl) if records else 0

    _for_each_claim(db, records, extend_some)
    return still_held(db, [record for record in records if record.id not in free])


def still_held(db: Database, records: Records) -> list[ClaimedDelivery]:
    rows = Delivery.objects.on(db).filter(pk__in=[r.id for r in records], claimed_by__isnull=False)
    claims = set(rows.values_list("pk", "claim_count")) if records else set()
    return [record for record in records if (record.id, record.claim_count) in claims]


def confirm(db: Database, records: Records) -> bool:
    """Return True if one claim's rows are free to lock, still claimed, and have the same payloads.

    Any trouble gives False, so that the worker gives the claim back and spends no attempt.
    """

    def look() -> bool:
        held = DeliveryStore(db).lock_held(records, wait=False)
        stored = dict(Delivery.objects.on(db).filter(pk__in=held).values_list("pk", "payload"))
        if db.is_multi_primary:
            db.touch_locked_rows(DELIVERY, [*held])
        else:
            # A commit may wait for a standby, for longer than the answer is of use.
            db.roll_back()
        return stored == {record.id: record.payload for record in records}

    try:
        return db.retrier().commit(look)
    except (ActorBusy, Error):
        return False


def release(db: Database, records: Records) -> int:
    """Give back claims on rows that were never handed to their channel."""
    return _for_each_claim(db, records, DeliveryStore(db).release)


def _for_each_claim(db: Database, records: Records, change: Callable[[Records], int]) -> int:
    claims = [[records[i] for i in indexes] for indexes in _by_credential(records)]
    return db.retrier().commit(lambda: sum(map(change, claims)))


def _by_credential(records: Sequence[ClaimedDelivery]) -> list[list[int]]:
    """Indexes into `records`, in one order for every caller, so that batches cannot deadlock."""
    groups: dict[object, list[int]] = defaultdict(list)
    keys = [(r.claimed_by, r.claimed_at, r.claim_count, r.id) for r in records]
    for index in sorted(range(len(keys)), key=keys.__getitem__):
        groups[keys[index][:-1]].append(index)
    return list(groups.values())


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
