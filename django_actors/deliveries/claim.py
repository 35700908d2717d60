"""Claim due deliveries: the first of the three steps claim, `send` and `ack` (store the outcome).

A delivery is a row of the outbox, and its channel is the named function that sends it. A digest is
several deliveries that are sent in one call. A row's claim marks it as in flight, with the
claimer's name and an expiry, so that nobody else sends it meanwhile. A claim that expires with no
ack is "lost", and the row can be taken over. "A claim" also means one call of `claim`, which takes
many rows in one transaction:

1. Read what each queue holds. A queue is one channel's single deliveries, or its digests.
2. Prepare each queue: make rows ready (`ordering`, `delayed`), and work out the budget, which is
   how many sends the channel's limits still allow (`limits`). Limits and order keys need the
   channel lock, a row that only one claim at a time can lock.
3. Read candidates with no lock (`fairness`), lock them, and check them again. End the rows that
   must not be sent, and write the claim to the rest (`claim_rows`), as far as the claimer has
   memory for their payloads (`byte_budget`).
4. Store how much of its rates each channel has used.

Deliveries with one order key are sent one at a time, and only the first, the head, can be claimed.
A pending row's queue position is an indexed number that says whether the row is ready, delayed
(perhaps not due yet), blocked (behind a head) or new (its order key is not checked yet).

Workers, `testing.drain` and `Delivery.objects.claim()` (through `manual_claim`) all call `claim`.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache, partial
from typing import NamedTuple

from django_actors.db import Database, Retrier
from django_actors.deliveries import digests, ordering
from django_actors.deliveries.byte_budget import ByteBudget
from django_actors.deliveries.claim_request import ClaimRequest, ClaimResult
from django_actors.deliveries.claim_rows import (
    ClaimContext,
    end_unsendable,
    lock_claimable,
    write_claim,
)
from django_actors.deliveries.fairness import QueueSelector, next_candidates
from django_actors.deliveries.limits import Budget
from django_actors.deliveries.store import claims, positions, rate_limits
from django_actors.deliveries.store.claims import Candidate, DigestGroup
from django_actors.deliveries.store.locked_rows import read_in_full
from django_actors.deliveries.store.queues import UNFINISHED, DeliveryQueue, Due
from django_actors.exceptions import InvalidArguments, InvalidPayload
from django_actors.identifiers import new_uuid
from django_actors.models import Delivery
from django_actors.models.housekeeping import was_stopping
from django_actors.records import ClaimedDelivery
from django_actors.registry.channels import Limits, limits_of
from django_actors.timing import clock
from django_actors.timing.backoff import Deadline

#: A claim looks no further once it has ended this many rows, which keeps its transaction short.
ENOUGH_ENDED = 200
#: How many candidate rows a claim of digests reads at a time. Many may belong to one digest.
_DIGEST_CANDIDATES = 200
#: Seconds for which `claim_until_any` keeps trying while another claim holds a channel lock.
_CHANNEL_LOCK_WAIT = 1.0


class _PreparedQueue(NamedTuple):
    #: Finds the queue's candidates. None if the channel has limits and its lock was busy, so that
    #: nothing may be claimed.
    selector: QueueSelector | None
    has_more_ordering: bool
    was_lock_busy: bool


def claim(db: Database, request: ClaimRequest) -> ClaimResult:
    """Claim due deliveries in one transaction, which is repeated after a transient error."""
    retrier = db.retrier()
    result, selectors = retrier.run(lambda: _try_to_claim(retrier, request))
    delays = [seconds for selector in selectors for seconds in selector.retry_delays()]
    return result._replace(retry_after=min(delays, default=None))


def claim_until_any(db: Database, request: ClaimRequest) -> list[ClaimedDelivery]:
    """Repeat `claim` until it gets a delivery, or until nothing is left that could be claimed.

    One claim may spend its transaction on ending or ordering rows, or find the channel lock busy.
    A worker comes back later, but other callers take an empty list to mean that nothing is due.
    """
    deadline = Deadline(_CHANNEL_LOCK_WAIT)
    while True:
        result = claim(db, request)
        if result.claimed or not request.limit:
            return result.claimed
        made_progress = result.ended or result.has_more_ordering
        if not (made_progress or (result.was_lock_busy and deadline.pause(0.01))):
            return []


def _try_to_claim(
    retrier: Retrier, request: ClaimRequest
) -> tuple[ClaimResult, list[QueueSelector]]:
    """Begin the transaction and read what each queue holds, in one round trip. Then go on."""
    db = retrier.db
    # This is the process's estimate of the database's time, and decides which rows are due. The
    # expiry of claims goes by the exact time, which the summaries read from the database.
    now = request.now or clock.now(db)
    names = waiting_channels(db) if request.channels is None else sorted(request.channels)
    queues = [DeliveryQueue(name, request.digests) for name in names]
    if not queues:
        return ClaimResult([]), []
    points = {queue: request.fairness.resume_points(db.alias, queue) for queue in queues}
    skipping = {queue for queue in queues if points[queue].skips_expired_claims}
    due, began = Due(db, now, request.now), time.monotonic()
    reads = [claims.summary_statement(due, q, skips_expired=q in skipping) for q in queues]
    with db.transaction(retrier.remaining, *db.without_table_scans(), *reads) as rows:
        summaries = dict(zip(queues, map(claims.QueueSummary.of, rows[-len(reads) :]), strict=True))
        for queue, summary in summaries.items():
            if not (summary.has_expired_claims or queue in skipping):
                points[queue].note_no_expired_claims(began)
        retrier.wait_for_replica_if_in_doubt()
        return _claim_in_transaction(db, request, now, summaries)


def _claim_in_transaction(
    db: Database,
    request: ClaimRequest,
    now: datetime,
    summaries: Mapping[DeliveryQueue, claims.QueueSummary],
) -> tuple[ClaimResult, list[QueueSelector]]:
    """Run steps 2 to 4. Also return the selectors, which know when a rate allows more sends."""
    database_time = max(summary.read_at for summary in summaries.values())
    if not (request.now or clock.is_settled(db, database_time, now)):
        # The database's clock has just jumped, so due times and expiries cannot be trusted yet.
        return ClaimResult([]), []
    claimed_at = request.now or database_time
    due = Due(db, now, claimed_at)
    byte_budget = ByteBudget(request.max_bytes, request.min_sends)
    stopping = cache(partial(was_stopping, db))
    context = ClaimContext(db, due, request.node_id, claimed_at, request.ttl, byte_budget, stopping)

    prepared = [
        _prepare_queue(context, request, queue, summary)
        for queue, summary in summaries.items()
        if (summary.highest_position is not None or summary.has_expired_claims)
        and not summary.is_paused
    ]
    selectors = [each.selector for each in prepared if each.selector]

    claimed: list[ClaimedDelivery] = []
    if request.only_expired:
        ended = sum(_end_expired_digests(context, queue.channel) for queue in summaries)
    elif request.digests:
        claimed, ended = _claim_digests(context, request, selectors)
    else:
        claimed, ended = _claim_singles(context, request, selectors)

    for selector in selectors:
        if selector.budget:
            selector.budget.save()
    has_more_ordering = any(each.has_more_ordering for each in prepared)
    was_lock_busy = any(each.was_lock_busy for each in prepared)
    result = ClaimResult(
        claimed,
        ended,
        has_more_ordering,
        was_lock_busy,
        sizes=byte_budget.sizes,
        is_out_of_bytes=byte_budget.is_used_up,
    )
    return result, selectors


def _prepare_queue(
    context: ClaimContext, request: ClaimRequest, queue: DeliveryQueue, summary: claims.QueueSummary
) -> _PreparedQueue:
    """Make the queue's new and delayed rows ready, and work out the budget of its channel."""
    db, now = context.db, context.due.now
    limits = limits_of(queue.channel)
    if not request.obeys_rates:
        limits = Limits(max_in_flight=limits.max_in_flight)

    # Delayed, blocked and new rows sort after all ready rows, so the highest position shows
    # whether the queue has any. If it has none, no further statement is needed.
    highest = summary.highest_position
    if highest is None or positions.is_ready(highest):
        state, must_order = claims.OrderingSummary(False, False, highest), False
    else:
        state = claims.summarize_ordering(db, queue, now)
        # A pending promotion is a stored note that an order key may have been left with no head.
        must_order = positions.is_new(highest) or state.has_pending_promotions

    # Ordering and limits each need the channel lock. Without it, the ordering is left to the claim
    # that has the lock, and a channel with a limit yields nothing.
    # `limits` is a tuple, so `any(limits)` means that the channel has at least one limit.
    needs_lock, has_more, budget = must_order or any(limits), False, None
    lock = rate_limits.lock_channel(db, queue.channel) if needs_lock else None
    if lock is None and any(limits):
        return _PreparedQueue(None, has_more_ordering=False, was_lock_busy=True)
    if lock and must_order:
        # Other nodes of a Galera cluster notice only writes, and not locks. So the lock's row is
        # written here, as a `Budget` does when it is saved.
        rate_limits.touch_channel_lock(db, lock)
        if state.has_pending_promotions:
            ordering.carry_out_promotions(db, queue.channel)
        has_more = ordering.order_new_rows(db, queue, is_channel_idle=request.is_channel_idle)
        state = claims.summarize_ordering(db, queue, now)
    if lock and any(limits):
        budget = Budget(db, queue.channel, limits, lock, request.now or lock.locked_at)
    if state.has_due_delayed_rows:
        has_more |= request.fairness.delayed_searches[db.alias, queue].wake_due_rows(db, queue, now)
        state = claims.summarize_ordering(db, queue, now)

    highest_ready, has_expired = state.highest_ready_position, summary.has_expired_claims
    selector = QueueSelector(
        context.due, queue, request.fairness, budget, highest_ready, has_expired
    )
    return _PreparedQueue(selector, has_more, was_lock_busy=needs_lock and lock is None)


def _claim_singles(
    context: ClaimContext, request: ClaimRequest, selectors: Sequence[QueueSelector]
) -> tuple[list[ClaimedDelivery], int]:
    """Claim single deliveries. Return them, and the number of rows that were ended instead."""
    claimed: list[ClaimedDelivery] = []
    skipped_ids: list[int] = []
    ended = 0
    mean_sizes = request.fairness.mean_row_sizes
    source = context.db.alias, tuple(selector.queue for selector in selectors)
    while (wanted := request.limit - len(claimed)) and ended < ENOUGH_ENDED:
        count = context.bytes.rows_worth_locking(mean_sizes.get(source, 0), wanted)
        chosen = _choose(context, request, selectors, count, skipped_ids)
        locked = lock_claimable(context, [candidate.id for candidate, _ in chosen])
        if locked:
            mean_sizes[source] = sum(row.size for row in locked) // len(locked)
        sendable = {row.id: row for row in end_unsendable(context, locked)}
        ended += len(locked) - len(sendable)
        rows = []
        for candidate, selector in chosen:
            send = [sendable[candidate.id]] if candidate.id in sendable else []
            if not context.bytes.check(send):
                break
            selector.advance_past_key(candidate)
            if send and selector.admit(candidate):
                context.bytes.take(send)
                rows += send
            else:
                skipped_ids.append(candidate.id)
        claimed += write_claim(context, read_in_full(context.db, rows), digest_id=None)
        # Look again if some candidates fell through, since other rows may replace them. Also look
        # again if all that were asked for were taken: they may have been smaller than expected.
        if context.bytes.is_used_up or len(rows) == len(chosen) < count:
            break
    return claimed, ended


def _claim_digests(
    context: ClaimContext, request: ClaimRequest, selectors: Sequence[QueueSelector]
) -> tuple[list[ClaimedDelivery], int]:
    """Claim whole digests. Return their deliveries, and the number of rows that were ended instead.

    A digest takes its place in the order from the first of its rows to come up as a candidate.
    """
    claimed: list[ClaimedDelivery] = []
    skipped: dict[DigestGroup, list[int]] = {}
    wanted, ended = request.limit, 0
    while wanted and ended < ENOUGH_ENDED and not context.bytes.is_used_up:
        skipped_ids = [id_ for ids in skipped.values() for id_ in ids]
        # A group is the rows that could share a digest. At most `MAX_DIGEST_ROWS` of its ids are
        # read, so a group that large is excluded by its columns, and not only by those ids.
        large = [group for group, ids in skipped.items() if len(ids) > claims.MAX_DIGEST_ROWS]
        chosen = _choose(context, request, selectors, _DIGEST_CANDIDATES, skipped_ids, large)
        if not chosen:
            break
        seen = set()
        for candidate, selector in chosen:
            if not wanted or ended >= ENOUGH_ENDED:
                break
            if (group := DigestGroup.of(candidate)) in seen:
                continue
            seen.add(group)
            ids = claims.digest_ids(context.db, group)
            max_size = context.bytes.share_of_each(len(ids))
            locked = digests.lock_all_or_none(context.due, group, ids, max_size)
            sendable = end_unsendable(context, locked)
            ended += len(locked) - len(sendable)
            if not context.bytes.check(sendable):
                break
            selector.advance_past_key(candidate)
            rows = digests.rows_to_send(context.due, group, read_in_full(context.db, sendable))
            if rows and selector.admit(candidate):
                context.bytes.take(rows)
                claimed += write_claim(context, rows, group.digest_id or new_uuid())
                wanted -= 1
            else:
                skipped[group] = [candidate.id, *ids]
    return claimed, ended


def _end_expired_digests(context: ClaimContext, channel: str) -> int:
    """End a channel's digest rows that are past their `expires_at`, and return their number."""
    locked = lock_claimable(context, claims.expired_digest_ids(context.due, channel, ENOUGH_ENDED))
    return len(locked) - len(end_unsendable(context, locked))


def _choose(
    context: ClaimContext,
    request: ClaimRequest,
    selectors: Sequence[QueueSelector],
    count: int,
    skipped_ids: Iterable[int],
    skipped_groups: Iterable[DigestGroup] = (),
) -> list[tuple[Candidate, QueueSelector]]:
    """Return the next candidates, apart from the rows that this claim has tried and not got."""
    # A row that is due by the database's clock must be due by this host's clock too, since the
    # channel's function may compare its due time with `timezone.now()`. A test's `now` replaces
    # both.
    condition = claims.candidate_condition(
        context.due, skipped_ids, skipped_groups, waits_for_host_clock=not request.now
    )
    return next_candidates(selectors, count, condition)


def waiting_channels(db: Database) -> list[str]:
    """Return the names of all channels with unfinished deliveries, registered or not.

    Each query jumps to the next name in the index. A DISTINCT would read the whole backlog.
    """
    found: set[str] = set()
    for status in UNFINISHED:
        # Every unfinished row has a `next_attempt_at`. The test lets the partial index be used.
        waiting = Delivery.objects.on(db).filter(status=status, next_attempt_at__isnull=False)
        names, last = waiting.order_by("channel").values_list("channel", flat=True), ""
        while last := names.filter(channel__gt=last).first() or "":
            found.add(last)
    return sorted(found)


def claim_ttl(value: object) -> timedelta:
    """Validate the `ttl` argument of a claim or of `outbox.extend`."""
    ttl = clock.duration(value, "ttl")
    if not ttl:
        raise InvalidPayload("ttl must be more than zero.")
    return ttl


def given_time(now: object) -> datetime | None:
    """Validate the `now` argument with which a test replaces the clock, and convert it to UTC."""
    if now is not None and not isinstance(now, datetime):
        raise InvalidArguments(f"now is {type(now).__name__}, expected a datetime.")
    return None if now is None else clock.moment(now, "now")
