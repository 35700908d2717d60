"""Order keys, rates, priority, fairness keys and async sends, each under a backlog."""

import random
import time
from bisect import bisect_left
from itertools import count as numbers_from

from django.db import transaction

from benchmarks import processes, stamps, tables
from benchmarks.app.channels import RATES, TOGETHER
from benchmarks.catalogue import CHANNELS_SETTINGS
from benchmarks.figures import Figure
from benchmarks.parts.workers import team
from benchmarks.stage import expect, wait_for_starts, wait_until
from django_actors import bulk, outbox
from django_actors.deliveries.store import positions
from django_actors.models import Delivery

#: How many deliveries are timed as they pass a backlog.
PROBES = 10
#: The lowest ratio of two rates that counts as no slowdown.
NOT_SLOWED = 0.9
_TABLE = [Delivery._meta.db_table]


def _send_all(fill, count, workers, channel="nothing"):
    """Enqueue `count` deliveries, wait until all are sent, and return each one's start time."""
    stamps.clear()
    sent = Delivery.objects.filter(channel=channel, status="success", attempts=1)
    wanted = sent.count() + count
    with transaction.atomic():
        fill(count, channel)
    wait_for_starts(range(count), workers)
    wait_until(lambda: sent.count() == wanted, workers, pause=0.05)
    return [stamps.started(n) for n in range(count)]


def _mean_rate(starts):
    return (len(starts) - 1) / (max(starts) - min(starts))


def stuck_key(stage):
    """Measure how much a long backlog behind one order key slows the rest of its channel."""
    behind, keys = stage.sized(100_000, least=1000), stage.sized(100, least=5)
    plain, ordered = stage.sized(10_000, least=500), keys * 20
    beside = f"beside a stuck order key with {behind:,} behind it"
    fresh, settled, other_keys = figures = [
        Figure(f"{work}, {beside}", "x", items=items, at_least=NOT_SLOWED)
        for work, items in [
            ("deliveries with no key, at once", plain),
            ("deliveries with no key, later", plain),
            (f"deliveries on {keys} other order keys, later", ordered),
        ]
    ]

    def fill_ordered(count, channel):
        with bulk():
            for n in range(count):
                outbox.enqueue(channel, payload={"n": n}, order_key=n % keys)

    def plain_rate(channel):
        return _mean_rate(_send_all(tables.fill_deliveries, plain, workers, channel))

    def ordered_rate(channel):
        starts = _send_all(fill_ordered, ordered, workers, channel)
        expect(
            "Out of order", [n for n in range(keys, ordered) if starts[n] < starts[n - keys]], []
        )
        return _mean_rate(starts)

    def against_twin(rate):
        """Return the rates of the stuck channel and of a twin channel that has no stuck key.

        The machine's speed drifts by more than the effect, so the two channels take turns.
        """
        first, stuck, again, last = map(rate, ["twin", "nothing", "nothing", "twin"])
        return (stuck + again) / 2, (first + last) / 2

    pending = Delivery.objects.filter(status="pending", channel="nothing", digested=False)
    for _ in range(stage.repeats):
        with team(stage, settings=CHANNELS_SETTINGS) as workers:
            # A warm-up, in which workers connect their threads and enlarge their claims.
            for channel in "nothing", "twin":
                _send_all(tables.fill_deliveries, plain // 5, workers, channel)
            tables.analyze(_TABLE)
            before = plain_rate("twin")
            outbox.enqueue("nothing", payload={"n": 0}, order_key="stuck", run_after="1d")
            tables.fill_deliveries(behind, order_key="stuck")
            at_once = plain_rate("nothing")
            new = pending.filter(track__gte=positions.FIRST_NEW)
            wait_until(lambda rows=new: not rows.exists(), workers, pause=0.2)
            tables.analyze(_TABLE, vacuum=True)
            stuck, twin = against_twin(plain_rate)
            fresh.add_ratio(at_once, (before + twin) / 2)
            settled.add_ratio(stuck, twin)
            other_keys.add_ratio(*against_twin(ordered_rate))
        expect("Held back", pending.filter(claim_count=0).count(), behind + 1)
    return figures


def rates(stage):
    """Measure how closely workers keep to a channel's rate while it has a backlog."""
    seconds, figures = stage.sized(4, least=2), []
    with team(stage, settings=CHANNELS_SETTINGS) as workers:
        for channel, rate in RATES.items():
            count, at = rate * seconds, f'at `"{rate}/s"`'
            busiest = Figure(f"the busiest second {at}", "starts", items=count, at_most=rate * 1.1)
            mean = Figure(
                f"a backlog's mean rate {at}", "a second", items=count, at_least=rate * 0.9
            )
            for _ in range(stage.repeats):
                starts = sorted(_send_all(tables.fill_deliveries, count, workers, channel))
                in_a_second = (bisect_left(starts, t + 1) - n for n, t in enumerate(starts))
                busiest.values.append(max(in_a_second))
                mean.values.append(_mean_rate(starts))
            figures += busiest, mean
    return figures


def passing(stage):
    """Measure how long a higher priority, or another fairness key, waits behind a backlog."""
    backlog = stage.sized(50_000, least=10_000)
    keys = stage.sized(5000, least=100)
    return [*_passing(stage, backlog, 1), *_passing(stage, backlog, keys)]


def _passing(stage, backlog, keys):
    behind = f"behind {keys:,} fairness key{'s' * (keys > 1)}"
    higher, other = (
        Figure(f"longest wait of {who}, {behind}", "ms", items=backlog, at_most=1000)
        for who in ("a higher priority", "another fairness key")
    )
    pending = Delivery.objects.filter(channel="slow", status="pending")
    tenants, probes = numbers_from(), numbers_from(1)

    def probe(**options):
        time.sleep(random.uniform(0.02, 0.08))
        n, began = next(probes), time.monotonic()
        outbox.enqueue("slow", payload={"n": n}, **options)
        return n, began

    with team(stage, settings=CHANNELS_SETTINGS) as workers:
        for repeat in range(stage.repeats):
            with bulk():
                for _ in range(backlog - pending.count()):
                    outbox.enqueue("slow", payload={"n": 0}, fairness_key=next(tenants) % keys)
            tables.analyze(_TABLE)
            wait_for_starts([0], workers)
            for figure, sent in [
                (higher, dict(probe(priority=1, fairness_key=0) for _ in range(PROBES))),
                (other, dict(probe(fairness_key=f"new {repeat} {n}") for n in range(PROBES))),
            ]:
                wait_for_starts(sent, workers)
                figure.values.append(1000 * max(stamps.started(n) - sent[n] for n in sent))
            expect("A backlog is left", pending.exists(), True)
    return higher, other


def async_memory(stage):
    """Measure a worker's memory while many async sends wait at the same time."""
    count = stage.sized(TOGETHER, least=100)
    figure = Figure("a worker's memory, async sends waiting", "MB", items=count, at_most=200)
    for _ in range(stage.repeats):
        tables.empty(tables.OURS)
        tables.fill_deliveries(count, "waiting")
        with stage.command("actors_worker", settings=CHANNELS_SETTINGS) as worker:
            wait_for_starts(range(count), [worker])
            sizes = []
            for _ in range(20):
                sizes.append(processes.resident_bytes(worker))
                time.sleep(0.05)
            waiting = Delivery.objects.filter(status="in_flight", claim_count=1)
            expect("Waiting together", waiting.count(), count)
        figure.values.append(max(sizes) / 1e6)
    return [figure]
