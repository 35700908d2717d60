"""Store the verdicts of sends: the last of the three steps `claim`, `send` and ack.

A delivery is a row of the outbox, and its channel is the named function that sends it. A claim
reserves the row for one worker until an expiry, after which another worker may take the row over. A
digest is several deliveries that are sent in one call.

A verdict is a send's outcome: `Success`, `Retry`, `Snooze` (try later, and count no attempt),
`Dead` (failed for good) or `Suppressed` (deliberately not sent). An ack stores the verdict, which
either ends the delivery or makes it pending again. `held_claims` has the other things that the
holder of a claim can do.

Each `ClaimedDelivery` record holds its claim's credential: `claimed_by`, `claimed_at` and
`claim_count`. Every write here names that credential, so nothing is written for a claim that has
already been acked, or that has expired and been taken over.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import NamedTuple

from django_actors.codec.redaction import OpenedSecrets
from django_actors.db import Database
from django_actors.db.buffer import Buffer
from django_actors.deliveries import outcomes
from django_actors.deliveries.store.locked_rows import read_ended
from django_actors.deliveries.store.transitions import DeliveryStore, Records
from django_actors.deliveries.verdicts import AllowedRetry, Crashed, EncodedSuccess, Unsent
from django_actors.exceptions import (
    AckError,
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
    """What a verdict stores, apart from a result. Deliveries with equal changes share an UPDATE."""

    status: DeliveryStatus
    error: str | None = None
    #: Which fields of a pydantic result were set explicitly, so that decoding can restore that.
    #: This and `failures` are JSON text.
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


_PLAIN_SUCCESS = _Change(DeliveryStatus.SUCCESS)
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
    pairs = [(record, _storable(require_credential(record), verdict)) for record, verdict in pairs]
    records = [record for record, _ in pairs]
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
        refused, to_announce = set(range(len(records))), dict[int, object]()
        for indexes in indexes_by_credential(records):
            group = {index: acks[index] for index in indexes}
            accepted = _write_acks(db, group, now, to_announce, wait=wait)
            refused -= accepted
            written_by_any_try.update(accepted)
        unwritten = [records[i] for i in sorted(refused) if not was_committed_by_earlier_try(i)]
        _announce_and_commit(db, to_announce, now)
        return unwritten

    return retrier.commit(write) if records else []


def _storable(record: ClaimedDelivery, verdict: Verdict) -> Verdict:
    """Encode a verdict's result, and mask the payload's secrets in its error or reason.

    A worker's send has done both, but a project that acks by hand has not. That project gets the
    secrets (the payload's encrypted fields) decrypted, and may quote them in an error, which is
    stored as plain text. A result that cannot be stored makes the verdict `Dead`.
    """
    if isinstance(verdict, Success):
        if verdict.result is None or isinstance(verdict, EncodedSuccess):
            return verdict
        try:
            return EncodedSuccess.of(verdict.result, conversion_of(record.channel))
        except (InvalidPayload, PayloadTooLarge) as error:
            verdict = Dead(error)
    if not isinstance(verdict, Retry | Dead | Suppressed):
        return verdict
    secrets, codecs = OpenedSecrets(), conversion_of(record.channel).codecs
    # A channel has codecs only if its payload or result is typed.
    if codecs and codecs.payload.has_secrets:
        secrets.add(record.payload)
    return outcomes.mask_secrets(verdict, secrets)


def _change_for(
    record: ClaimedDelivery, verdict: Verdict, now: datetime, backoff: _Backoff
) -> _Change:
    """Return the values to store for a verdict."""
    if isinstance(verdict, Success):
        fields_set = verdict.fields_set if isinstance(verdict, EncodedSuccess) else None
        return _Change(DeliveryStatus.SUCCESS, None, fields_set) if fields_set else _PLAIN_SUCCESS
    match verdict:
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


def _write_acks(
    db: Database,
    acks: dict[int, _Ack],
    now: datetime,
    to_announce: dict[int, object],
    *,
    wait: bool,
) -> set[int]:
    """Lock and update the rows of one credential. Return the keys of the acks that were written.

    `to_announce` gets the verdict's error, by primary key, for each row whose end must be
    announced: to its `reply_to` actor, or to the log, the metrics or a signal receiver.
    """
    locked = DeliveryStore(db).lock_claimed([ack.record for ack in acks.values()], wait=wait)
    has_observers = cache(outcomes.has_observers)
    accepted: set[int] = set()
    records_by_change: dict[_Change, list[ClaimedDelivery]] = defaultdict(list)
    results: dict[int, str] = {}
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
        if isinstance(verdict, EncodedSuccess):
            results[record.id] = verdict.result
        if not change.retry_at and (row.owes_report or has_observers(change.status)):
            to_announce[record.id] = getattr(verdict, "error", None)
    for change, records in records_by_change.items():
        # SQLite locks no rows, so only the UPDATE's own test of the credential is certain.
        if _write_change(db, records, change, results, now) != len(records):
            raise lost(records[0])
    return accepted


def _announce_and_commit(db: Database, causes: Mapping[int, object], now: datetime) -> None:
    """Announce the ends of these rows, as the transaction's last step. Reports share an INSERT."""
    outer_buffer, buffer = db.buffer, Buffer(db)
    db.buffer = outer_buffer or buffer
    try:
        for row in read_ended(db, [*causes]):
            outcomes.announce(db, row, now, causes[row.pk])
    finally:
        db.buffer = outer_buffer
    if inserts := buffer.last_statements():
        db.execute_last(*inserts)


def _write_change(
    db: Database, records: Records, change: _Change, results: Mapping[int, str], now: datetime
) -> int:
    """Apply one change to locked rows, and return how many rows were updated."""
    store, error, failures = DeliveryStore(db), change.error, change.failures
    if change.retry_at is None:
        return store.finish(
            records, change.status, error, results, failures, now, change.result_fields_set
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


def indexes_by_credential(records: Sequence[ClaimedDelivery]) -> list[list[int]]:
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
