"""Which of the limits that this process declares for a channel hold its due deliveries back."""

from collections import Counter
from collections.abc import Iterator

from django_actors.db import Database
from django_actors.deliveries.limits import sends_in_flight
from django_actors.deliveries.store import positions
from django_actors.models.gate import Gate
from django_actors.operating.status.figures import Count
from django_actors.operating.status.reasons import MOST_NAMED, AtCap, AtKeyRate, AtRate, Reason
from django_actors.registry.channels import limits_of
from django_actors.timing.rates import Rate, nanoseconds


def limits_reached(
    db: Database, channel: str, ready: Counter[str], *, is_sample: bool = False
) -> Iterator[Reason]:
    """`ready` counts, by fairness key, the sends that are due and first for their order key."""
    limits = limits_of(channel)
    if not (ready and any(limits)):
        return
    now = db.now()
    if limits.max_in_flight:
        in_flight, _live = sends_in_flight(db, channel, now)
        if in_flight >= limits.max_in_flight:
            yield AtCap(channel, limits.max_in_flight, in_flight)

    shares = {key: positions.of(0, key) for key in ready} if limits.rate_per_key else {}
    gates = Gate.objects.on(db).filter(
        channel=channel, share__in=[Gate.WHOLE_CHANNEL, *shares.values()]
    )
    last_starts = dict(gates.values_list("share", "last_start"))

    def is_used_up(rate: Rate, share: int, sends: int) -> bool:
        # A rate that lets starts lapse is not what they wait for, however many wait.
        last, moment = last_starts.get(share, 0), nanoseconds(now)
        keeps_pace = rate.next_start(last, moment) == last + rate.interval
        return keeps_pace and sends > rate.starts_due(last, moment)

    if limits.rate and is_used_up(limits.rate, Gate.WHOLE_CHANNEL, ready.total()):
        yield AtRate(channel, str(limits.rate))
    if rate := limits.rate_per_key:
        keys = [key for key, sends in ready.most_common() if is_used_up(rate, shares[key], sends)]
        if keys:
            count = Count(len(keys), is_sample)
            yield AtKeyRate(channel, str(rate), count, tuple(keys[:MOST_NAMED]))
