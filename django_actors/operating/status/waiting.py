"""Explain why a channel's deliveries are waiting, for the admin and for `actors_status`.

Each reason is a record, whose `str()` is a sentence for an operator. Only the first rows of each
channel are read, so a reason that applies only to later rows is missed. No reason is ever guessed.

An *order group* is the unfinished deliveries of one channel and order key. Only its *head*, the
first delivery, may be sent. The rest are *blocked*, which the texts for operators call "held".
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_actors.db import Database, ranges
from django_actors.db.fields import read_time
from django_actors.deliveries.store import monitoring, order_groups, positions
from django_actors.deliveries.store.queues import UNFINISHED, Due
from django_actors.deliveries.store.rate_limits import sends_in_flight
from django_actors.deliveries.store.transitions import CANNOT_RUN
from django_actors.models import Delivery
from django_actors.models.deliveries import Gate
from django_actors.operating.status.figures import (
    COUNT_CAP,
    SAMPLE_SIZE,
    ChannelFigures,
    Count,
    from_now,
    task_function,
)
from django_actors.registry.channels import limits_of
from django_actors.timing import clock
from django_actors.timing.rates import Rate, nanoseconds

#: The most fairness keys, heads of order groups or task functions that one reason names.
MAX_NAMED = 5


@dataclass(frozen=True, slots=True)
class Reason:
    """The base class of the reasons why a channel's deliveries are waiting."""

    channel: str
    #: The kind of reason, by which a script that reads `actors_status --json` can tell them apart.
    reason: str = field(init=False)


@dataclass(frozen=True, slots=True)
class Paused(Reason):
    """An operator has paused the channel."""

    reason: str = field(default="paused", init=False)
    since: datetime

    def __str__(self) -> str:
        return _("It was paused %(when)s.") % {"when": from_now(self.since)}


@dataclass(frozen=True, slots=True)
class AtMaxInFlight(Reason):
    """The channel has as many sends in flight as its `max_in_flight` allows."""

    reason: str = field(default="max_in_flight", init=False)
    limit: int
    in_flight: int

    def __str__(self) -> str:
        words = _("The cap is reached: %(in_flight)s of %(limit)s in flight.")
        return words % {"in_flight": f"{self.in_flight:,}", "limit": f"{self.limit:,}"}


@dataclass(frozen=True, slots=True)
class AtRate(Reason):
    """The channel is sending as fast as its `rate` allows."""

    reason: str = field(default="rate", init=False)
    limit: str

    def __str__(self) -> str:
        return _("The rate of %(limit)s is used up.") % {"limit": self.limit}


@dataclass(frozen=True, slots=True)
class AtKeyRate(Reason):
    """Some fairness keys are sending as fast as the channel's `rate_per_key` allows."""

    reason: str = field(default="rate_per_key", init=False)
    limit: str
    count: Count
    fairness_keys: tuple[str, ...]

    def __str__(self) -> str:
        keys = [*map(repr, self.fairness_keys)]
        if self.count.value > len(keys):
            keys.append(_("%(count)s in all") % {"count": self.count})
        words = _("The rate of %(limit)s for each fairness key is used up by %(keys)s.")
        return words % {"limit": self.limit, "keys": ", ".join(keys)}


@dataclass(frozen=True, slots=True)
class Head:
    """The first delivery of an order group. `held` counts the deliveries blocked behind it."""

    delivery_id: UUID
    order_key: str
    status: str
    attempts: int
    held: Count
    #: The function, if the delivery is a task.
    function: str | None


@dataclass(frozen=True, slots=True)
class HeldInOrder(Reason):
    """Deliveries are blocked in their order groups. `heads` names the largest groups."""

    reason: str = field(default="order_key", init=False)
    count: Count
    heads: tuple[Head, ...]

    def __str__(self) -> str:
        words = _("%(count)s held behind an earlier delivery with the same order key.")
        return words % {"count": self.count}


@dataclass(frozen=True, slots=True)
class BetweenAttempts(Reason):
    """Deliveries are not due, because an attempt failed or the channel snoozed them."""

    reason: str = field(default="retry_or_snooze", init=False)
    count: Count
    first_due_at: datetime

    def __str__(self) -> str:
        words = _("%(count)s put off by a failure or a snooze. The first is due %(when)s.")
        return words % {"count": self.count, "when": from_now(self.first_due_at)}


@dataclass(frozen=True, slots=True)
class Cause:
    """Why workers could not run one function's tasks, or the deliveries of another channel."""

    #: None if the channel is not a task queue.
    function: str | None
    count: Count
    #: One of the deliveries, and the cause that a worker stored for that delivery.
    delivery_id: UUID
    cause: str

    def __str__(self) -> str:
        return f"{self.function}: {self.cause}" if self.function else self.cause


@dataclass(frozen=True, slots=True)
class CannotRun(Reason):
    """Workers gave deliveries back, as they could not load the code or start a child process."""

    reason: str = field(default="cannot_run", init=False)
    count: Count
    #: The causes for the functions that have the most such tasks.
    causes: tuple[Cause, ...]

    def __str__(self) -> str:
        words = ngettext(
            "%(count)s waiting for a worker that can run it.",
            "%(count)s waiting for a worker that can run them.",
            self.count.value,
        )
        return words % {"count": self.count}


def waiting_reasons(
    db: Database, queues: Sequence[ChannelFigures], cap: int = COUNT_CAP
) -> tuple[Reason, ...]:
    """Return the reasons why the deliveries of these channels are waiting, sorted by channel."""
    now = clock.now(db)
    waiting = [queue for queue in queues if queue.backlog or queue.scheduled]
    reasons: list[Reason] = [Paused(q.name, q.paused_at) for q in waiting if q.paused_at]
    for queue in waiting:
        if queue.backlog and any(limits_of(queue.name)):
            sendable, is_sample = monitoring.count_sendable_by_fairness_key(
                db, queue.name, now, SAMPLE_SIZE
            )
            reasons += limits_reached(db, queue.name, sendable, is_sample=is_sample)
    reasons += cannot_run(db, waiting, cap)
    reasons += held_in_order(db, [queue.name for queue in waiting], cap)
    reasons += _between_attempts(db, [queue for queue in waiting if queue.scheduled], now, cap)
    return tuple(sorted(reasons, key=lambda reason: reason.channel))


def limits_reached(
    db: Database, channel: str, sendable: Counter[str], *, is_sample: bool = False
) -> Iterator[Reason]:
    """Yield a reason for each limit of the channel that is holding back due deliveries.

    Only the limits that this process declares are known. `sendable` counts, by fairness key, the
    sends that are due and not blocked. `is_sample` says that the channel may have more such sends.
    """
    limits = limits_of(channel)
    if not (sendable and any(limits)):
        return
    now = db.now()
    if limits.max_in_flight:
        in_flight, _with_live_claim = sends_in_flight(db, channel, now)
        if in_flight >= limits.max_in_flight:
            yield AtMaxInFlight(channel, limits.max_in_flight, in_flight)

    # A rate-limit row (`Gate`) stores when the latest send was due to start. Its `share` is either
    # the hash of a fairness key, or `WHOLE_CHANNEL`.
    hashes = (
        {key: positions.hash_fairness_key(key) for key in sendable} if limits.rate_per_key else {}
    )
    rate_limit_rows = Gate.objects.on(db).filter(
        channel=channel, share__in=[Gate.WHOLE_CHANNEL, *hashes.values()]
    )
    last_starts = dict(rate_limit_rows.values_list("share", "last_start"))

    def is_used_up(rate: Rate, share: int, sends: int) -> bool:
        last_start, moment = last_starts.get(share, 0), nanoseconds(now)
        # If workers start fewer sends than the rate allows, the rate is not the cause of the wait,
        # however many sends are waiting.
        keeps_pace = rate.next_start(last_start, moment) == last_start + rate.interval
        return keeps_pace and sends > rate.starts_due(last_start, moment)

    if limits.rate and is_used_up(limits.rate, Gate.WHOLE_CHANNEL, sendable.total()):
        yield AtRate(channel, str(limits.rate))
    if rate := limits.rate_per_key:
        keys = [key for key, n in sendable.most_common() if is_used_up(rate, hashes[key], n)]
        if keys:
            count = Count(len(keys), capped=is_sample)
            yield AtKeyRate(channel, str(rate), count, tuple(keys[:MAX_NAMED]))


def cannot_run(
    db: Database, queues: Sequence[ChannelFigures], cap: int = COUNT_CAP
) -> Iterator[CannotRun]:
    """Yield a reason for each channel with deliveries that wait for a worker that can run them."""
    for queue in queues:
        if queue.cannot_run:
            yield CannotRun(queue.name, queue.cannot_run, tuple(_causes(db, queue, cap)))


def _causes(db: Database, queue: ChannelFigures, cap: int) -> Iterator[Cause]:
    found = monitoring.ids_by_recipient("cannot_run", Due(db, clock.now(db)), queue.name, cap)
    ids_by_function: dict[str | None, list[int]] = {}
    for recipient, ids in sorted(found.items()):
        ids_by_function.setdefault(task_function(queue.name, recipient), []).extend(ids)
    largest = sorted(ids_by_function.items(), key=lambda item: -len(item[1]))[:MAX_NAMED]
    rows = Delivery.objects.on(db).only("delivery_id", "status", "error")
    oldest = rows.in_bulk([min(ids) for _function, ids in largest])
    for function, ids in largest:
        # The row may have been deleted, or have run, since its id was read.
        if (row := oldest.get(min(ids))) and (cause := cannot_run_cause(row)) is not None:
            # A stored cause may start with the function, which `Cause` names by itself.
            cause = cause.removeprefix(f"{function} ") if function else cause
            yield Cause(function, Count(len(ids), queue.cannot_run.capped), row.delivery_id, cause)


def cannot_run_cause(row: Delivery) -> str | None:
    """Return why the last worker to claim an unfinished delivery could not run it, or None."""
    if row.status in UNFINISHED and row.error and row.error.startswith(CANNOT_RUN):
        return str(row.error).removeprefix(CANNOT_RUN)
    return None


def held_in_order(db: Database, channels: Sequence[str], cap: int) -> Iterator[HeldInOrder]:
    """Yield a reason for each channel that has blocked deliveries."""
    # The groups are sorted, so that groups of equal size are named in the same order each time.
    blocked = {
        channel: Counter(dict(sorted(sizes.items())))
        for channel, sizes in monitoring.count_blocked_by_order_group(db, channels, cap).items()
        if sizes
    }
    largest = {channel: dict(sizes.most_common(MAX_NAMED)) for channel, sizes in blocked.items()}
    heads = order_group_heads(db, [group for groups in largest.values() for group in groups])
    for channel, sizes in blocked.items():
        capped, named = sizes.total() >= cap, []
        for group in largest[channel]:
            if row := heads.get(group):
                # The column `track` is a pending delivery's queue position.
                if row.track == positions.BLOCKED:
                    # The head is stored as blocked, but it waits for no other delivery. If no claim
                    # will ever unblock it, `actors_doctor` reports that.
                    sizes[group] -= 1
                behind = Count(sizes[group], capped)
                function = task_function(channel, row.recipient)
                named.append(
                    Head(row.delivery_id, row.order_key, row.status, row.attempts, behind, function)
                )
        if sizes.total():
            yield HeldInOrder(channel, Count(sizes.total(), capped), tuple(named))


def order_group_heads(db: Database, groups: Collection[int]) -> dict[int, Delivery]:
    """Return the delivery that will be sent first in each order group, by the group's number."""
    fronts = order_groups.fronts(db, groups)
    columns = "delivery_id", "channel", "recipient", "order_key", "status", "attempts", "track"
    ids = [id_ for front in fronts.values() for id_ in front if id_]
    rows = Delivery.objects.on(db).only(*columns).in_bulk(ids)
    heads = {}
    for group, front in fronts.items():
        stored_head, next_in_group = map(rows.get, front)
        # A retried delivery is older than the stored head. The next claim makes the retried
        # delivery the head, unless the stored head is in flight or a claim has blocked it already.
        if (
            stored_head
            and next_in_group
            and stored_head.status == "pending"
            and next_in_group.pk < stored_head.pk
            and next_in_group.track != positions.BLOCKED
        ):
            heads[group] = next_in_group
        elif head := stored_head or next_in_group:
            heads[group] = head
    return heads


def _between_attempts(
    db: Database, queues: Sequence[ChannelFigures], now: datetime, cap: int
) -> Iterator[BetweenAttempts]:
    """Yield a reason for each channel with deliveries that a failure or a snooze has put off."""
    queries = {}
    for queue in queues:
        put_off = monitoring.status_filter("put_off", Due(db, now), queue.name)
        queries[queue.name, "count"] = [each.count(cap) for each in put_off]
        queries[queue.name, "due"] = [each.minimum("next_attempt_at", cap) for each in put_off]
    found = ranges.value_lists(db, queries)
    for queue in queues:
        if count := sum(found[queue.name, "count"]):
            first_due_at = min(read_time(stored) for stored in found[queue.name, "due"] if stored)
            yield BetweenAttempts(queue.name, Count(count, queue.scheduled.capped), first_due_at)
