"""Store the verdicts of sends: the last of the three steps `claim`, `send` and ack.

A delivery is a row of the outbox, and its channel is the named function that sends it. A claim
reserves the row for one worker until an expiry, after which another worker may take the row over. A
digest is several deliveries that are sent in one call.

A verdict is a send's outcome: `Success`, `Retry`, `Snooze` (try later, and count no attempt),
`Dead` (failed for good) or `Suppressed` (deliberately not sent). An ack stores the verdict, which
either ends the delivery or makes it pending again. This module also has the other things that the
holder of a claim can do: extend the claim, confirm it, or give it back.

Each `ClaimedDelivery` record holds its claim's credential: `claimed_by`, `claimed_at` and
`claim_count`. Every write here names that credential, so nothing is written for a claim that has
already been acked, or that has expired and been taken over.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import NamedTuple

from django.db import Error

from django_actors.codec.redaction import OpenedSecrets
from django_actors.db import Database
from django_actors.deliveries import outcomes
from django_actors.deliveries.store.transitions import DeliveryStore, Records
from django_actors.deliveries.verdicts import AllowedRetry, Crashed, EncodedSuccess, Unsent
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
from django_actors.registry.channels import backoff_of, conversion_of, options_of_channel
from django_actors.timing import clock

#: Returns the wait before a retry, given the digest's or row's id, the channel, and the number of
#: failed attempts.
_Backoff = Callable[[object, str, int], timedelta]


class _Change(NamedTuple):
    """The values that a verdict stores. Deliveries with equal changes share one UPDATE."""

    status: DeliveryStatus
    error: str | None = None
    #: `result`, `result_fields_set` and `failures` are JSON text.
    result: str | None = None
    #: Which fields of a pydantic result were set explicitly, so that decoding can restore that.
    result_fields_set: str | None = None
    failures: str | None = None
    #: When the delivery is due again, or None if it ends.
    retry_at: datetime | None = None
    #: True for the verdicts `Unsent` and `Crashed`, if the delivery is due again.
    is_unsent: bool = False
    is_crash: bool = False


class _Ack(NamedTuple):
    record: ClaimedDelivery
    verdict: Verdict
    change: _Change


_SUCCESS_WITH_NO_RESULT = _Change(DeliveryStatus.SUCCESS)
_CANCELLED_IN_FLIGHT = "It was cancelled during an attempt that may have reached the receiver."


def ack_many(
    db: Database,
    pairs: Iterable[tuple[ClaimedDelivery, Verdict]],
    now: datetime | None = None,
    *,
    wait: bool = True,
) -> list[ClaimedDelivery]:
    """Store the verdicts in one transaction, and return the records whose claim was lost.

    Without `wait`, also return the records whose row another transaction has locked.
    """
    now = now or clock.now(db)
    pairs = [(record, _without_secrets(record, verdict)) for record, verdict in pairs]
    records = [require_credential(record) for record, _ in pairs]
    # A backoff has random jitter, and the cache makes a digest's rows share one value. A digest is
    # due when its first row is, so separate values would always give it the shortest wait.
    backoff = cache(lambda _send, channel, attempts: backoff_of(channel, attempts))
    acks = [_Ack(r, verdict, _change_for(r, verdict, now, backoff)) for r, verdict in pairs]

    # Acks are identified by their index, since a caller may pass the same record twice.
    retrier, written_by_any_try = db.retrier(), set[int]()

    def was_committed_by_earlier_try(index: int) -> bool:
        """Return True if an earlier run of `write` stored this ack, and then lost its connection.

        The next run finds the claim cleared, and must not report it as lost.
        """
        record = records[index]
        return index in written_by_any_try and retrier.has_committed(
            Delivery,
            pk=record.id,
            claim_count=record.claim_count,
            claimed_by=None,
            attempted_at=record.claimed_at,
        )

    def write() -> list[ClaimedDelivery]:
        refused = set(range(len(records)))
        for indexes in _indexes_by_credential(records):
            accepted = _write_acks(db, {index: acks[index] for index in indexes}, now, wait=wait)
            refused -= accepted
            written_by_any_try.update(accepted)
        return [records[i] for i in sorted(refused) if not was_committed_by_earlier_try(i)]

    return retrier.commit(write) if records else []


def _without_secrets(record: ClaimedDelivery, verdict: Verdict) -> Verdict:
    """Mask the payload's secrets (its encrypted fields) in a verdict's error or reason.

    A project that calls `Delivery.objects.claim()` gets the secrets decrypted, and may quote them
    in an error, which is stored as plain text.
    """
    if not isinstance(verdict, Retry | Dead | Suppressed):
        return verdict
    secrets, codecs = OpenedSecrets(), conversion_of(require_credential(record).channel).codecs
    # A channel has codecs only if its payload or result is typed.
    if codecs and codecs.payload.has_secrets:
        secrets.add(record.payload)
    return outcomes.mask_secrets(verdict, secrets)


def _change_for(
    record: ClaimedDelivery, verdict: Verdict, now: datetime, backoff: _Backoff
) -> _Change:
    """Return the values to store for a verdict. A result that cannot be stored makes it dead."""
    match verdict:
        case Success():
            return _success(record, verdict, now)
        case Suppressed(reason):
            return _Change(DeliveryStatus.SUPPRESSED, outcomes.error_text(reason))
        case Dead(cause):
            return _dead(record, cause, now)
        case Crashed(cause):
            dead = _dead(record, cause, now)
            is_last = record._lost_claims + 1 >= outcomes.MAX_LOST_CLAIMS
            return dead if is_last else _due_again(dead._replace(is_crash=True), record, now)
        case Retry():
            return _retry(record, verdict, now, backoff)
        case Unsent(after, reason):
            error_text = reason and outcomes.error_text(reason)
            unsent = _Change(DeliveryStatus.PENDING, error_text, is_unsent=True)
            return _due_again(unsent, record, now + clock.duration(after, ""))
        case Snooze(after):
            snooze = _Change(DeliveryStatus.PENDING)
            return _due_again(snooze, record, now + clock.duration(after, ""))
    raise InvalidArguments(
        f"The verdict is {type(verdict).__name__}, "
        "expected Success, Retry, Snooze, Dead or Suppressed."
    )


def _success(record: ClaimedDelivery, verdict: Success, now: datetime) -> _Change:
    if verdict.result is None:
        return _SUCCESS_WITH_NO_RESULT
    # A worker's send has encoded its result. A project that acks by hand has not.
    if not isinstance(verdict, EncodedSuccess):
        try:
            verdict = EncodedSuccess.of(verdict.result, conversion_of(record.channel))
        except (InvalidPayload, PayloadTooLarge) as error:
            return _dead(record, error, now)
    fields_set = verdict.fields_set
    return _Change(DeliveryStatus.SUCCESS, result=verdict.result, result_fields_set=fields_set)


def _dead(record: ClaimedDelivery, cause: object, now: datetime) -> _Change:
    failures = outcomes.with_failure(
        record.failures, cause, record.claimed_by, record.claimed_at, now
    )
    return _Change(DeliveryStatus.DEAD, outcomes.error_text(cause), failures=failures)


def _retry(record: ClaimedDelivery, verdict: Retry, now: datetime, backoff: _Backoff) -> _Change:
    """Schedule the next attempt, unless the delivery has no attempts left or has expired."""
    attempts, dead = record.attempts + 1, _dead(record, verdict.error, now)
    has_expired = record.expires_at and clock.utc(record.expires_at) <= now
    is_last = attempts >= options_of_channel(record.channel).max_attempts
    if has_expired or (is_last and not isinstance(verdict, AllowedRetry)):
        return dead
    if verdict.after is None:
        wait = backoff(record.digest_id or record.id, record.channel, attempts)
    else:
        wait = clock.duration(verdict.after, "after")
    return _due_again(dead, record, now + wait)


def _due_again(change: _Change, record: ClaimedDelivery, due_at: datetime) -> _Change:
    # A row past its `expires_at` is ended by the worker that next finds it due. So the row must
    # come due no later than it expires.
    due_at = min(due_at, clock.utc(record.expires_at or due_at))
    return change._replace(status=DeliveryStatus.PENDING, retry_at=due_at)


def _write_acks(db: Database, acks: dict[int, _Ack], now: datetime, *, wait: bool) -> set[int]:
    """Lock and update the rows of one credential. Return the keys of the acks that were written."""
    locked = DeliveryStore(db).lock_claimed([ack.record for ack in acks.values()], wait=wait)
    has_observers = {status: outcomes.has_observers(status) for status in DeliveryStatus}
    accepted: set[int] = set()
    records_by_change: dict[_Change, list[ClaimedDelivery]] = defaultdict(list)
    # The verdict's error, by primary key, for each row whose end must be announced: to its
    # `reply_to` actor (`owes_report`), or to the log, the metrics or a signal receiver.
    to_announce: dict[int, object] = {}
    for key, (record, verdict, wanted) in acks.items():
        # The row is removed from `locked`, so that a second ack of the same record is refused.
        if (row := locked.pop(record.id, None)) is None:
            continue
        change = wanted
        # A delivery that was cancelled during its send must not be tried again.
        if row.is_interrupted and wanted.retry_at:
            change = _Change(DeliveryStatus.DEAD, _CANCELLED_IN_FLIGHT, failures=wanted.failures)
        accepted.add(key)
        records_by_change[change].append(record)
        if not change.retry_at and (row.owes_report or has_observers[change.status]):
            to_announce[record.id] = getattr(verdict, "error", None)
    for change, records in records_by_change.items():
        # SQLite locks no rows, so only the UPDATE's own test of the credential is certain.
        if _write_change(db, records, change, now) != len(records):
            raise lost(records[0])
    if to_announce:
        for ended in Delivery.objects.on(db).filter(pk__in=to_announce).order_by("pk"):
            outcomes.announce(db, ended, now, to_announce[ended.pk])
    return accepted


def _write_change(db: Database, records: Records, change: _Change, now: datetime) -> int:
    """Apply one change to locked rows, and return how many rows were updated."""
    store, error, failures = DeliveryStore(db), change.error, change.failures
    if change.retry_at is None:
        return store.finish(
            records, change.status, error, change.result, failures, now, change.result_fields_set
        )
    if change.is_unsent:
        return store.put_off_unsent(records, change.retry_at, error)
    if change.is_crash:
        return store.record_crash(records, error, failures)
    if error is None:
        return store.snooze(records, change.retry_at)
    count = store.postpone(records, error, failures, change.retry_at)
    outcomes.count_retries(db, records)
    return count


def extend(db: Database, records: Records, ttl: timedelta, now: datetime | None = None) -> int:
    """Make claims expire `ttl` from now. Return how many of the rows still had their claim."""
    return _commit_by_credential(
        db, records, lambda group: DeliveryStore(db).extend(group, (now or db.now()) + ttl)
    )


def extend_without_waiting(db: Database, records: Records, ttl: timedelta) -> list[ClaimedDelivery]:
    """Extend the claims whose rows are not locked by another transaction.

    Return the records that were skipped and still have their claim, for the caller to try again.
    """
    store = DeliveryStore(db)
    skipped = _update_unlocked(db, records, lambda group: store.extend(group, db.now() + ttl))
    return still_claimed(db, skipped)


def record_time_outs(db: Database, records: Records) -> list[ClaimedDelivery]:
    """Mark sends as running past their time-out. Return those that were locked or have no claim."""
    store = DeliveryStore(db)
    return _update_unlocked(db, records, lambda group: store.record_time_out(group, db.now()))


def _update_unlocked(
    db: Database, records: Records, update: Callable[[Records], int]
) -> list[ClaimedDelivery]:
    """Call `update` with the records that have their claim and are free. Return the others."""
    updated = set[int]()

    def update_group(group: Records) -> int:
        locked = DeliveryStore(db).lock_claimed(group, wait=False)
        updated.update(locked)
        ours = [record for record in group if record.id in locked]
        return update(ours) if ours else 0

    _commit_by_credential(db, records, update_group)
    return [record for record in records if record.id not in updated]


def taken_over(db: Database, records: Records) -> list[ClaimedDelivery]:
    """Return the records whose row still exists, but no longer has their claim."""
    rows = Delivery.objects.on(db).filter(pk__in=[record.id for record in records])
    claims = {pk: claim for pk, *claim in rows.values_list("pk", "claimed_by", "claim_count")}
    return [r for r in records if r.id in claims and claims[r.id] != [r.claimed_by, r.claim_count]]


def still_claimed(db: Database, records: Records) -> list[ClaimedDelivery]:
    """Return the records whose claim has not been acked or taken over. It takes no lock."""
    if not records:
        return []
    rows = Delivery.objects.on(db).filter(pk__in=[r.id for r in records], claimed_by__isnull=False)
    claims = set(rows.values_list("pk", "claim_count"))
    return [record for record in records if (record.id, record.claim_count) in claims]


def confirm(db: Database, records: Records) -> bool:
    """Return True if one claim's rows are free to lock, still claimed, and have the same payloads.

    A send that starts late asks this, because `outbox.erase` may have deleted or rewritten its
    rows. A database error also returns False, so that the claim is given back and no attempt is
    counted.
    """
    try:
        stored = db.retrier().commit(lambda: DeliveryStore(db).probe_claimed(records))
    except (ActorBusy, Error):
        return False
    return stored == {record.id: record.payload for record in records}


def release(db: Database, records: Records) -> int:
    """Give back the claims on rows that were never handed to their channel's function."""
    return _commit_by_credential(db, records, DeliveryStore(db).release)


def _commit_by_credential(db: Database, records: Records, update: Callable[[Records], int]) -> int:
    """In one transaction, call `update` with each claim's records. Return the sum of its counts."""
    groups = [[records[i] for i in indexes] for indexes in _indexes_by_credential(records)]
    return db.retrier().commit(lambda: sum(map(update, groups)))


def _indexes_by_credential(records: Sequence[ClaimedDelivery]) -> list[list[int]]:
    """Group the indexes of `records` by credential.

    The groups and their rows are sorted, so that all callers lock rows in the same order and cannot
    deadlock.
    """
    credentials = [(r.claimed_by, r.claimed_at, r.claim_count) for r in records]
    groups: dict[object, list[int]] = defaultdict(list)
    for index in sorted(range(len(records)), key=lambda i: (credentials[i], records[i].id)):
        groups[credentials[index]].append(index)
    return list(groups.values())


def require_credential(claimed: object) -> ClaimedDelivery:
    """Return the argument if it is a claim's record. A `Delivery` or an id names no claim."""
    if not isinstance(claimed, ClaimedDelivery):
        raise AckError(
            f"{AckError.code}: got {type(claimed).__name__}, which names no claim. "
            "Pass the record that Delivery.objects.claim() gave."
        )
    return claimed


def lost(claimed: ClaimedDelivery) -> AckError:
    """Return the error for an ack or an extension whose claim no longer holds."""
    return AckError(
        f"{AckError.code}: this claim on delivery {claimed.delivery_id} has been acked or taken "
        "over, or the row is gone. Nothing was written."
    )
