"""Move stored times back, after a database clock that was ahead has been corrected.

A time is moved only if the right time can be worked out:

- A repeating reminder or a schedule is due at its next occurrence.
- A failed message that waits for longer than any backoff allows is due now.
- A delivery's wait or claim has a stored start, so it keeps its length and counts from now.

A message or reminder that runs once keeps its due time, since the project may have chosen that very
moment. The times that retention counts from are never moved back: if the present clock were the
wrong one, that would delete rows early.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from django.db.models import F, Q, QuerySet

from django_actors.codec import dumps
from django_actors.conf import settings
from django_actors.db import Database, Retrier
from django_actors.db.sweeps import lock_all
from django_actors.deliveries.claim import waiting_channels
from django_actors.deliveries.store.changes import DeliveryStore
from django_actors.exceptions import ActorBusy
from django_actors.mailbox.store.messages import MessageStore
from django_actors.models import Delivery, Message, Schedule, Worker
from django_actors.models.workers import live_at
from django_actors.records import DeliveryStatus, MessageStatus, Origin
from django_actors.registry import actor_types
from django_actors.timing import clock, schedules
from django_actors.timing.schedules import Cron, Every

#: How many waiting rows one statement looks through, and how many one transaction repairs.
SLICE, BATCH = 50_000, 200
#: A reminder's start is worked out at most this long before its row is stamped.
_SAME_TURN = timedelta(seconds=1)
#: How many seconds a round waits for a schedule's row. The worker's heartbeat waits meanwhile.
_SCHEDULE_LOCK_WAIT = 2.0

#: Repairs one locked row, if it needs that, and says whether it did.
Fix = Callable[[Database, Any, datetime], bool]


def repair(db: Database) -> Iterator[int]:
    """Go through all waiting work once, in short steps. Each gives how many rows it repaired."""
    now = clock.now(db)
    future = now + clock.LARGEST_SKEW

    stamped_ahead = Q(created_at__gt=future) | Q(last_run_at__gt=future) | Q(declared_at__gt=future)
    schedule_rows = Schedule.objects.on(db).filter(stamped_ahead)
    # A worker that starts locks its schedules' rows just as its first round begins, so wait for
    # the locks. Only a row that stays locked is left for the next round.
    with suppress(ActorBusy):
        yield from _fix_all(db, schedule_rows, _fix_schedule, wait=_SCHEDULE_LOCK_WAIT)

    # A message has a position only while it is pending, so `position` stands in for `status` here.
    # With a filter on `status`, the database might not use the index on `due_at`.
    backing_off = Q(position__isnull=False, due_at__gt=future + _longest_backoff())
    repeating = Q(position=None, schedule__isnull=False, created_at__gt=future)
    for messages in _slices(db, Message.objects.on(db), "due_at", future):
        yield from _fix_all(db, messages.filter(backing_off | repeating), _fix_message)

    undelayed = Q(created_at__gt=future, next_attempt_at=F("created_at"))
    misdated = undelayed | Q(attempted_at__gt=future)
    for channel in db.retrying(partial(waiting_channels, db)):
        for digested in False, True:
            # With `=`, Django would leave out the comparison, and the index would not be used.
            queue = Delivery.objects.on(db).filter(channel=channel, digested__in=[digested])
            pending = queue.filter(status=DeliveryStatus.PENDING)
            for deliveries in _slices(db, pending, "next_attempt_at", future):
                yield from _fix_all(db, deliveries.filter(misdated), _fix_delivery)

    claims = Delivery.objects.on(db).filter(
        status=DeliveryStatus.IN_FLIGHT, next_attempt_at__isnull=False
    )
    yield from _fix_all(db, claims.filter(claimed_at__gt=future), _fix_claim)
    dead = Worker.objects.on(db).exclude(live_at(now)).values("name")
    overlong = claims.filter(claimed_by__in=dead, claim_expires_at__gt=future + _claim_ttl())
    yield from _fix_all(db, overlong, _fix_claim_of_dead_worker)
    yield from _fix_all(db, Worker.objects.on(db).filter(heartbeat_at__gt=future), _fix_heartbeat)


def _slices(
    db: Database, rows: QuerySet[Any], column: str, start: datetime
) -> Iterator[QuerySet[Any]]:
    """Split the rows whose indexed `column` is after `start`, so that no statement takes long."""
    while True:
        later = rows.filter(**{f"{column}__gt": start})
        times = later.order_by(column).values_list(column, flat=True)
        if not (end := db.retrying(partial(_listed, times[SLICE - 1 : SLICE]))):
            yield later
            return
        start = clock.utc(end[0])
        yield later.filter(**{f"{column}__lte": start})


def _listed(rows: QuerySet[Any, Any]) -> list[Any]:
    return list(rows.all())


def _fix_all(
    db: Database, rows: QuerySet[Any], fix: Fix, *, wait: float | None = None
) -> Iterator[int]:
    """Wait `wait` seconds for rows that are locked elsewhere, or leave them for the next round."""

    def fix_batch(retrier: Retrier, ids: Sequence[int]) -> int:
        if wait:
            lock_all(retrier, rows.model, ids)
        locked = db.lock(rows.model._meta.db_table, ids, "id", ("1 = 1", ()), wait=False)
        still_wrong = rows.filter(pk__in=[id_ for (id_,) in locked]).order_by("pk")
        now = clock.now(db)
        return sum(fix(db, row, now) for row in still_wrong)

    ids = sorted(db.retrying(partial(_listed, rows.order_by().values_list("pk", flat=True))))
    if not ids:
        yield 0
    for start in range(0, len(ids), BATCH):
        retrier = db.retrier(wait)
        yield retrier.commit(partial(fix_batch, retrier, ids[start : start + BATCH]))


def _longest_backoff() -> timedelta:
    operations = (each for kind in actor_types.values() for each in kind.operations.values())
    own = (operation.options.backoff or 0 for operation in operations)
    return timedelta(seconds=max([settings.MAX_RETRY_BACKOFF, *own]))


def _claim_ttl() -> timedelta:
    return timedelta(seconds=settings.CLAIM_TTL)


def _timing(stored: str, now: datetime) -> Every | Cron | None:
    """Return None for a time zone that only other hosts know."""
    timing = schedules.from_stored(stored)
    try:
        timing.next_after(now)
    except LookupError:
        return None
    return timing


def _fix_schedule(db: Database, row: Schedule, now: datetime) -> bool:
    if (timing := _timing(dumps(row.timing), now)) is None:
        return False
    stamps = {name: getattr(row, name) for name in ("created_at", "last_run_at", "declared_at")}
    columns: dict[str, Any] = {n: now for n, at in stamps.items() if at and clock.utc(at) > now}
    if "created_at" in columns and isinstance(timing, Every):
        timing = Every(timing.interval, now + timing.interval)
        columns["timing"] = timing.stored()
    due_at = timing.next_after(now)
    if due_at and "last_run_at" in columns and "created_at" not in columns:
        # The schedule ran early, while the clock was ahead. Count that run as the next occurrence,
        # and skip to the occurrence after it, so that the work is not done twice.
        due_at = timing.next_after(due_at)
    if due_at and row.next_run_at:
        columns["next_run_at"] = min(due_at, clock.utc(row.next_run_at))
    return bool(columns and db.update(Schedule._meta.db_table, [row.pk], columns))


def _fix_message(db: Database, row: Message, now: datetime) -> bool:
    if row.status == MessageStatus.SCHEDULED:
        return _fix_reminder(db, row, now)
    # Without the class, this process cannot know how long its operations back off.
    if row.actor_type in actor_types:
        MessageStore(db).make_ready([row.pk])
    return row.actor_type in actor_types


def _fix_reminder(db: Database, row: Message, now: datetime) -> bool:
    if (timing := _timing(dumps(row.schedule), now)) is None:
        return False
    occurrences = Message.objects.on(db).filter(origin=Origin.REMINDER, operation=row.operation)
    previous = occurrences.filter(request_id=row.sent_by).first() if row.sent_by else None
    since = now
    if previous and previous.schedule == row.schedule and clock.utc(previous.created_at) <= now:
        # The previous occurrence was set in time. If it ran early, it must not run again.
        since = max(now, timing.next_after(clock.utc(previous.created_at)) or now)
    elif isinstance(timing, Every) and timing.start > now:
        timing = _with_right_start(timing, row, now)
    due_at = timing.next_after(since)
    if due_at is None or due_at >= clock.utc(row.due_at):
        return False
    MessageStore(db).reschedule(row.pk, due_at, timing.stored(), now)
    return True


def _with_right_start(timing: Every, row: Message, now: datetime) -> Every:
    """Move a start that the wrong clock gave. A start that the project may have chosen stays."""
    interval, start = timing.interval, timing.start
    if clock.utc(row.due_at) > start:
        # The series has already run, so it goes on from now, in the same phase.
        return timing.begun_by(now)
    if timedelta(0) <= clock.utc(row.created_at) + interval - start < _SAME_TURN:
        return Every(interval, now + interval)
    return timing


def _fix_delivery(db: Database, row: Delivery, now: datetime) -> bool:
    """Restart a delivery's wait from now, with the same length."""
    wait = clock.utc(row.next_attempt_at) - clock.utc(row.attempted_at or row.created_at)
    due_at = min(now + max(wait, timedelta(0)), clock.utc(row.next_attempt_at))
    DeliveryStore(db).reschedule(row, due_at, now)
    return True


def _fix_claim(db: Database, row: Delivery, now: datetime) -> bool:
    """Restart a claim that is dated in the future from now, with the same length."""
    claimed_at = clock.utc(row.claimed_at)
    until = now + (clock.utc(row.claim_expires_at) - claimed_at)
    # Only the expiry moves, because the claim's holder must present the same `claimed_at` to ack.
    # A claim that was repaired before thus expires before `claimed_at`, and `until` is in the past.
    needs_repair = now < until < claimed_at
    if needs_repair:
        DeliveryStore(db).shorten_claim(row.pk, until)
    return needs_repair


def _fix_claim_of_dead_worker(db: Database, row: Delivery, now: datetime) -> bool:
    DeliveryStore(db).shorten_claim(row.pk, now + _claim_ttl())
    return True


def _fix_heartbeat(db: Database, row: Worker, now: datetime) -> bool:
    """A worker that is alive registers again at its next heartbeat."""
    return bool(db.delete(Worker._meta.db_table, [row.pk]))
