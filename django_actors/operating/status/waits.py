"""Why each channel's deliveries wait. A reason beyond the samples is missed, never guessed."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime

from django_actors.db import Database, ranges
from django_actors.db.fields import read_time
from django_actors.deliveries.store import blocked, order_groups, positions
from django_actors.deliveries.store.queues import DeliveryQueue, Due
from django_actors.models import Delivery
from django_actors.operating.status import stages
from django_actors.operating.status.figures import CAP, ChannelQueue, Count
from django_actors.operating.status.limits import limits_reached
from django_actors.operating.status.reasons import (
    MOST_NAMED,
    BetweenAttempts,
    Head,
    HeldInOrder,
    Paused,
    Reason,
)
from django_actors.registry.channels import limits_of
from django_actors.timing import clock

#: How many of a lane's first rows are searched for those that only a limit can hold back.
SAMPLE = 1_000


def waits(db: Database, queues: Sequence[ChannelQueue], cap: int = CAP) -> tuple[Reason, ...]:
    now = clock.now(db)
    waiting = [queue for queue in queues if queue.backlog or queue.scheduled]
    found: list[Reason] = [Paused(q.name, q.paused_at) for q in waiting if q.paused_at]
    for queue in waiting:
        if queue.backlog and any(limits_of(queue.name)):
            ready, is_sample = _ready(db, queue.name, now)
            found += limits_reached(db, queue.name, ready, is_sample=is_sample)
    found += held_in_order(db, [queue.name for queue in waiting], cap)
    found += _between_attempts(db, [queue for queue in waiting if queue.scheduled], now, cap)
    return tuple(sorted(found, key=lambda reason: reason.channel))


def heads(db: Database, numbers: Collection[int]) -> dict[int, Delivery]:
    """The delivery that goes first in each of these convoys."""
    fronts = order_groups.fronts(db, numbers)
    columns = "delivery_id", "channel", "order_key", "status", "attempts", "track"
    ids = [id_ for front in fronts.values() for id_ in front if id_]
    rows = Delivery.objects.on(db).only(*columns).in_bulk(ids)
    found = {}
    for number, front in fronts.items():
        leader, follower = map(rows.get, front)
        # As the next claim will sort them: a retried one goes ahead of a leader that is waiting.
        if leader and follower and leader.status == "pending" and follower.pk < leader.pk:
            leader = leader if follower.track == positions.HELD else None
        if head := leader or follower:
            found[number] = head
    return found


def _ready(db: Database, channel: str, now: datetime) -> tuple[Counter[str], bool]:
    """Held rows can fill the start of one index, and rows that are not due that of the other."""
    columns = "id, recipient, digest_key, fairness_key, track, next_attempt_at"
    pages = []
    for lane in DeliveryQueue(channel, False), DeliveryQueue(channel, True):
        pages.append(db.rows(*Due(db, now).due(lane, "pending").select(columns, SAMPLE)))
        pages.append(positions.page(db, lane, (positions.FIRST, positions.ASLEEP), columns, SAMPLE))
    sends = {
        (recipient, digest_key) if digest_key else id_: key
        for page in pages
        for id_, recipient, digest_key, key, track, due_at in page
        if track <= positions.ASLEEP and read_time(due_at) <= now
    }
    return Counter(sends.values()), any(len(page) == SAMPLE for page in pages)


def held_in_order(db: Database, channels: Sequence[str], cap: int) -> Iterator[HeldInOrder]:
    tallies = blocked.held(db, channels, cap)
    # Sorted, so that ties fall the same way each time.
    held = {name: Counter(dict(sorted(found.items()))) for name, found in tallies.items() if found}
    longest = {name: dict(found.most_common(MOST_NAMED)) for name, found in held.items()}
    rows = heads(db, [number for found in longest.values() for number in found])
    for name, found in held.items():
        capped, named = found.total() >= cap, []
        for number in longest[name]:
            if row := rows.get(number):
                # One that is held with none ahead of it is the doctor's to report.
                found[number] -= row.track == positions.HELD
                behind = Count(found[number], capped)
                named.append(Head(row.delivery_id, row.order_key, row.status, row.attempts, behind))
        if found.total():
            yield HeldInOrder(name, Count(found.total(), capped), tuple(named))


def _between_attempts(
    db: Database, queues: Sequence[ChannelQueue], now: datetime, cap: int
) -> Iterator[BetweenAttempts]:
    put_off = {q.name: stages.of_channel(q.name, Due(db, now))["put_off"] for q in queues}
    queries = {
        (name, stretch, aggregate): stretch.over_first(aggregate, "next_attempt_at", cap)
        for name, stretches in put_off.items()
        for stretch in stretches
        for aggregate in ("COUNT", "MIN")
    }
    found = ranges.values(db, queries)
    for queue in queues:
        name, stretches = queue.name, put_off[queue.name]
        if count := sum(found[name, each, "COUNT"] for each in stretches):
            firsts = filter(None, (found[name, each, "MIN"] for each in stretches))
            first = min(map(read_time, firsts))
            yield BetweenAttempts(name, Count(count, queue.scheduled.capped), first)
