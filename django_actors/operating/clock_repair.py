"""Move stored times back, after a database clock that was ahead has been corrected.

Work that was given a due time while the clock was, say, a month ahead would otherwise wait for a
month. The worker's maintenance thread calls `repair` regularly. A time is moved only if the right
time can be worked out:

- A repeating reminder or a schedule is due at its next occurrence.
- A failed message that waits for longer than any backoff allows is due now.
- A delivery's wait, or a worker's claim on it, has a stored start. So it keeps its length, and
  counts from now.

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

from django_actors.codec import dumps, loads
from django_actors.conf import settings
from django_actors.db import Database, Retrier
from django_actors.db.sweeps import batched, lock_all, lock_free, read_all
from django_actors.deliveries.claim import waiting_channels
from django_actors.deliveries.store.maintenance import reschedule_delivery, shorten_claim
from django_actors.exceptions import ActorBusy
from django_actors.mailbox.store.maintenance import reschedule_reminder
from django_actors.mailbox.store.messages import MessageStore
from django_actors.models import Delivery, Message, Schedule, Worker
from django_actors.models.housekeeping import live_at
from django_actors.records import DeliveryStatus, MessageStatus, Origin
from django_actors.registry import actor_types
from django_actors.timing import clock, schedules
from django_actors.timing.schedules import Cron, Every

#: How many waiting rows one statement looks through.
SLICE = 50_000
#: How many rows one transaction repairs.
BATCH = 200
#: A turn works out a reminder's start at most this long before the reminder's `created_at`.
_SAME_TURN = timedelta(seconds=1)
#: How many seconds `repair` waits for a schedule's row lock. This delays the worker's heartbeat.
_SCHEDULE_LOCK_WAIT = 2.0

#: Takes a locked row and the present time. Repairs the row if needed, and returns True if it did.
Fix = Callable[[Database, Any, datetime], bool]


def repair(db: Database) -> Iterator[int]:
    """Check all waiting work once, in short steps. Yield how many rows each step repaired.

    A row that is locked is left for the next call.
    """
    now = clock.now(db)
    # Only a wrong clock can have recorded that something happened later than this.
    future = now + clock.LARGEST_SKEW
    yield from _repair_schedules(db, future)
    yield from _repair_messages(db, future)
    yield from _repair_pending_deliveries(db, future)
    yield from _repair_claims(db, now, future)
    yield from _fix_all(db, Worker.objects.on(db).filter(heartbeat_at__gt=future), _fix_heartbeat)


def _repair_schedules(db: Database, future: datetime) -> Iterator[int]:
    stamped_ahead = Q(created_at__gt=future) | Q(last_run_at__gt=future) | Q(declared_at__gt=future)
    schedule_rows = Schedule.objects.on(db).filter(stamped_ahead)
    # A starting worker locks its schedules' rows just when it first calls `repair`. Skipping locked
    # rows would thus put off their repair for minutes, so this waits for the locks.
    with suppress(ActorBusy):
        yield from _fix_all(db, schedule_rows, _fix_schedule, wait=_SCHEDULE_LOCK_WAIT)


def _repair_messages(db: Database, future: datetime) -> Iterator[int]:
    """Repair failed messages that wait too long for a retry, and repeating reminders."""
    # A message has a position only while it is pending, so `position` stands in for `status` here.
    # With a filter on `status`, the database might not use the index on `due_at`.
    backing_off = Q(position__isnull=False, due_at__gt=future + _longest_backoff())
    repeating = Q(position=None, schedule__isnull=False, created_at__gt=future)
    for messages in _slices(db, Message.objects.on(db), "due_at", future):
        yield from _fix_all(db, messages.filter(backing_off | repeating), _fix_message)


def _repair_pending_deliveries(db: Database, future: datetime) -> Iterator[int]:
    """Repair deliveries that were due at once, or that failed, while the clock was ahead."""
    undelayed = Q(created_at__gt=future, next_attempt_at=F("created_at"))
    misdated = undelayed | Q(attempted_at__gt=future)
    for channel in db.retrying(partial(waiting_channels, db)):
        for digested in False, True:
            # For `digested=True`, Django writes `WHERE digested`, which would not use the index.
            queue = Delivery.objects.on(db).filter(channel=channel, digested__in=[digested])
            pending = queue.filter(status=DeliveryStatus.PENDING)
            for deliveries in _slices(db, pending, "next_attempt_at", future):
                yield from _fix_all(db, deliveries.filter(misdated), _fix_delivery)


def _repair_claims(db: Database, now: datetime, future: datetime) -> Iterator[int]:
    """Repair claims that were made, or that a dead worker extended, while the clock was ahead."""
    # Every claimed row has a `next_attempt_at`. The filter lets the database use a partial index.
    claims = Delivery.objects.on(db).filter(
        status=DeliveryStatus.IN_FLIGHT, next_attempt_at__isnull=False
    )
    yield from _fix_all(db, claims.filter(claimed_at__gt=future), _fix_claim)
    dead_workers = Worker.objects.on(db).exclude(live_at(now)).values("name")
    overlong = claims.filter(
        claimed_by__in=dead_workers, claim_expires_at__gt=future + _claim_ttl()
    )
    yield from _fix_all(db, overlong, _fix_claim_of_dead_worker)


def _slices(
    db: Database, rows: QuerySet[Any], column: str, start: datetime
) -> Iterator[QuerySet[Any]]:
    """Split the rows whose indexed time `column` is after `start` into querysets of `SLICE` rows.

    Few of the rows need repair, so a LIMIT on the matches would not keep a statement short.
    """
    while True:
        later = rows.filter(**{f"{column}__gt": start})
        times = later.order_by(column).values_list(column, flat=True)
        if not (end := read_all(db, times[SLICE - 1 : SLICE])):
            yield later
            return
        start = clock.utc(end[0])
        yield later.filter(**{f"{column}__lte": start})


def _fix_all(
    db: Database, rows: QuerySet[Any], fix: Fix, *, wait: float | None = None
) -> Iterator[int]:
    """Lock and `fix` the rows in batches, and yield how many rows each batch repaired.

    Rows that are locked elsewhere are skipped. With `wait`, they are awaited for that many seconds,
    and then `ActorBusy` is raised.
    """

    def fix_batch(retrier: Retrier, ids: Sequence[int]) -> int:
        if wait:
            lock_all(retrier, rows.model, ids)
        still_wrong = rows.filter(pk__in=lock_free(db, rows.model, ids)).order_by("pk")
        now = clock.now(db)
        return sum(1 for row in still_wrong if fix(db, row, now))

    ids = sorted(read_all(db, rows.order_by().values_list("pk", flat=True)))
    if not ids:
        # The search was a step too, after which the worker may have a heartbeat to write.
        yield 0
    for batch in batched(ids, BATCH):
        retrier = db.retrier(wait)
        yield retrier.commit(partial(fix_batch, retrier, batch))


def _longest_backoff() -> timedelta:
    """Return the longest time that a failed message of any known operation waits for a retry."""
    operations = (
        operation
        for actor_type in actor_types.values()
        for operation in actor_type.operations.values()
    )
    backoffs = (operation.options.backoff or 0 for operation in operations)
    return timedelta(seconds=max([settings.MAX_RETRY_BACKOFF, *backoffs]))


def _claim_ttl() -> timedelta:
    return timedelta(seconds=settings.CLAIM_TTL)


def _timing(stored: str, now: datetime) -> Every | Cron | None:
    """Parse a stored interval or cron rule. Return None if this host lacks its time zone."""
    timing = schedules.from_stored(stored)
    try:
        timing.next_after(now)
    except LookupError:
        return None
    return timing


def _fix_schedule(db: Database, row: Schedule, now: datetime) -> bool:
    """Set a schedule's future timestamps to now, and make it due at its next occurrence."""
    if (timing := _timing(dumps(row.timing), now)) is None:
        return False
    columns: dict[str, Any] = {}
    for name in "created_at", "last_run_at", "declared_at":
        if (stamp := getattr(row, name)) and clock.utc(stamp) > now:
            columns[name] = now
    if "created_at" in columns and isinstance(timing, Every):
        # An interval counts from the schedule's creation, so its start is wrong too.
        timing = Every(timing.interval, now + timing.interval)
        columns["timing"] = loads(timing.stored())
    due_at = timing.next_after(now)
    if due_at and "last_run_at" in columns and "created_at" not in columns:
        # The schedule ran early, while the clock was ahead. Count that run as the next occurrence,
        # and skip to the occurrence after it, so that the work is not done twice.
        due_at = timing.next_after(due_at)
    if due_at and row.next_run_at:
        columns["next_run_at"] = min(due_at, clock.utc(row.next_run_at))
    return bool(columns and Schedule.objects.on(db).filter(pk=row.pk).update(**columns))


def _fix_message(db: Database, row: Message, now: datetime) -> bool:
    """Reschedule a reminder, or let a failed message be retried now."""
    if row.status == MessageStatus.SCHEDULED:
        return _fix_reminder(db, row, now)
    if row.actor_type not in actor_types:
        # Without the actor's class, this process cannot know how long its operations back off.
        return False
    MessageStore(db).make_ready([row.pk])
    return True


def _fix_reminder(db: Database, row: Message, now: datetime) -> bool:
    """Make a repeating reminder due at its next occurrence, if that is earlier than stored.

    Each occurrence is a message, whose `sent_by` names the turn that created it. That turn is the
    previous occurrence, unless this is the first.
    """
    if (timing := _timing(dumps(row.schedule), now)) is None:
        return False
    occurrences = Message.objects.on(db).filter(origin=Origin.REMINDER, operation=row.operation)
    previous = occurrences.filter(request_id=row.sent_by).first() if row.sent_by else None
    since = now
    if previous and previous.schedule == row.schedule and clock.utc(previous.created_at) <= now:
        # The previous occurrence was created while the clock was right. The wrong clock may have
        # run it early, and it must not run a second time, so skip past its due time.
        since = max(now, timing.next_after(clock.utc(previous.created_at)) or now)
    elif isinstance(timing, Every) and timing.start > now:
        timing = _with_corrected_start(timing, row, now)
    due_at = timing.next_after(since)
    if due_at is None or due_at >= clock.utc(row.due_at):
        return False
    reschedule_reminder(db, row.pk, due_at, timing.stored(), now)
    return True


def _with_corrected_start(timing: Every, row: Message, now: datetime) -> Every:
    """Return the interval with an earlier start, if its future start came from the wrong clock.

    A start that the project may have chosen with `at=` stays.
    """
    interval, start = timing.interval, timing.start
    if clock.utc(row.due_at) > start:
        # The series has already run, so it goes on from now, in the same phase.
        return timing.begun_by(now)
    if timedelta(0) <= clock.utc(row.created_at) + interval - start < _SAME_TURN:
        # The start is the default, one interval after the reminder was set.
        return Every(interval, now + interval)
    return timing


def _fix_delivery(db: Database, row: Delivery, now: datetime) -> bool:
    """Restart a delivery's wait from now, with the same length."""
    wait = clock.utc(row.next_attempt_at) - clock.utc(row.attempted_at or row.created_at)
    due_at = min(now + max(wait, timedelta(0)), clock.utc(row.next_attempt_at))
    reschedule_delivery(db, row, due_at, now)
    return True


def _fix_claim(db: Database, row: Delivery, now: datetime) -> bool:
    """Restart a claim that is dated in the future from now, with the same length."""
    claimed_at = clock.utc(row.claimed_at)
    until = now + (clock.utc(row.claim_expires_at) - claimed_at)
    # Only the expiry moves, because the claim's holder must present the same `claimed_at` to ack.
    # A repaired claim is thus one that expires before `claimed_at`. Its `until` is in the past, so
    # it is not repaired twice.
    needs_repair = now < until < claimed_at
    if needs_repair:
        shorten_claim(db, row.pk, until)
    return needs_repair


def _fix_claim_of_dead_worker(db: Database, row: Delivery, now: datetime) -> bool:
    """Let a claim expire after the usual time. Its worker is no longer there to extend it."""
    shorten_claim(db, row.pk, now + _claim_ttl())
    return True


def _fix_heartbeat(db: Database, row: Worker, now: datetime) -> bool:
    """Delete a worker's row. If the worker is alive, it registers again at its next heartbeat."""
    return bool(db.delete(Worker._meta.db_table, [row.pk]))
