"""Whether the common operations slow down as the tables grow, or behind a stuck mailbox."""

import random
import time
from statistics import median

import django_actors
from benchmarks import tables
from benchmarks.app.actors import Bother, Counter
from benchmarks.figures import Figure
from benchmarks.stage import PATIENCE, WrongResult, expect
from benchmarks.yardsticks import ROWS, open_accounts, update_account
from django_actors import outbox
from django_actors.db import database
from django_actors.deliveries.store.queues import DeliveryQueue, Due
from django_actors.mailbox import start_markers
from django_actors.mailbox.scheduler import ActorScheduler
from django_actors.mailbox.store import polls
from django_actors.models import Delivery, Message
from django_actors.registry import actor_types
from django_actors.timing import clock

LIMIT = 1.3
CLAIM = 10
ACTORS = 10_000


class Probes:
    """Each method makes one operation, checks it, and gives its seconds."""

    def __init__(self):
        self.stored = 0
        self.request_ids = []

    def store(self, total):
        """Add finished messages, each with a key, and as many finished deliveries."""
        numbers = range(self.stored, total)
        Counter.ref("pattern").touch()
        actor_id, key = tables.text("'a'", f"n % {ACTORS}"), tables.text("'k'", "n")
        tables.multiply(Message, "request_id", numbers, actor_id=actor_id, idempotency_key=key)
        outbox.enqueue("nothing", payload={"n": 0})
        [claimed] = Delivery.objects.claim(node_id="bench")
        outbox.ack(claimed, outbox.Success())
        tables.multiply(Delivery, "delivery_id", numbers)
        self.stored = total

    def yardstick(self):
        return _timed(lambda: update_account(random.randrange(ROWS)))[0]

    def call(self):
        counter = Counter.ref(f"a{random.randrange(ROWS)}")
        before = counter.snapshot().calls
        seconds, calls = _timed(counter.touch)
        expect("The call's result", calls, before + 1)
        return seconds

    def lookup_by_key(self):
        n = random.randrange(self.stored)
        counter = Counter.ref(f"a{n % ACTORS}")
        seconds, found = _timed(lambda: counter.find_by(idempotency_key=f"k{n}"))
        expect("Found by key", found is not None, True)
        self.request_ids.append(found.request_id)
        return seconds

    def lookup_by_request_id(self):
        request_id = self.request_ids.pop()
        seconds, found = _timed(lambda: django_actors.find_by(request_id=request_id))
        expect("Found by id", found and found.request_id, request_id)
        return seconds

    def claim_deliveries(self):
        tables.fill_deliveries(CLAIM)
        seconds, claimed = _timed(lambda: Delivery.objects.claim(node_id="bench", limit=CLAIM))
        expect("Claimed", len(claimed), CLAIM)
        outbox.ack_many([(record, outbox.Success()) for record in claimed])
        return seconds

    def claim_an_actor(self):
        db, counter = database(), Counter.ref(f"a{random.randrange(ROWS)}")
        counter.touch.enqueue()
        seconds, taken = _timed(
            lambda: start_markers.mark_actors(
                db, ActorScheduler(actor_types).next_actors(db, CLAIM), "bench"
            )
        )
        expect("Marked actors", len(taken.markers), 1)
        start_markers.unmark_actors(db, [counter.actor_address], "bench")
        counter.touch()
        return seconds

    def empty_poll(self):
        db, lanes = database(), [DeliveryQueue("nothing", False)]
        seconds, found = _timed(
            lambda: (
                polls.ready_and_next_due(db)[0],
                ActorScheduler(actor_types).next_actors(db, CLAIM),
                Due(db, clock.now()).queues_with_due_rows(lanes),
            )
        )
        expect("Work that the poll found", any(found), False)
        return seconds


NAMES = [
    "call",
    "lookup_by_key",
    "lookup_by_request_id",
    "claim_deliveries",
    "claim_an_actor",
    "empty_poll",
]


def _timed(function):
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def _costs(stage, probes):
    """For each probe and repeat, its median time as a multiple of the hand-written update's."""
    tables.analyze(tables.OURS, vacuum=True)
    if stage.name == "postgres":
        # Or the fill's writes would be flushed during the measurement.
        tables.sql("CHECKPOINT")
    costs = {name: [] for name in NAMES}
    open_accounts()
    # The yardstick takes its turn in every round, since a machine's speed drifts within seconds.
    steps = [getattr(probes, name) for name in ["yardstick", *NAMES]]
    for _ in range(stage.repeats):
        rounds = [[step() for step in steps] for _ in range(stage.sized(60, 5))]
        yardstick, *medians = map(median, zip(*rounds, strict=True))
        for name, seconds in zip(NAMES, medians, strict=True):
            costs[name].append(seconds / yardstick)
    return costs


def _get_stuck(stage, count):
    stuck = Bother.ref("stuck")
    stuck.fail.enqueue(0)
    stuck.fail.enqueue(0)
    tables.multiply(Message, "request_id", range(count))
    tables.analyze([Message._meta.db_table])
    # The failed message must not come due again while we measure.
    backoff = {"RETRY_BACKOFF": 86_400, "MAX_RETRY_BACKOFF": 86_400}
    with stage.command("actors_worker", "--burst", actors=backoff) as worker:
        if worker.wait(PATIENCE):
            raise WrongResult(worker.report())
    waiting = Message.objects.filter(actor_type="Bother", actor_id="stuck", status="pending")
    expect("Failed once", waiting.filter(attempts=1).count(), 1)
    expect("Stuck behind it", waiting.filter(attempts=0).count(), count)


def growth(stage):
    small = stage.sized(100_000, least=100)
    tables.empty(tables.OURS)
    probes = Probes()
    for n in range(ROWS):
        Counter.ref(f"a{n}").touch()
    probes.store(small)
    at_first = _costs(stage, probes)
    probes.store(10 * small)
    grown = _costs(stage, probes)
    _get_stuck(stage, small)
    stuck = _costs(stage, probes)
    tables.empty(tables.OURS)
    return [
        Figure(
            f"{name.replace('_', ' ')}, {change}",
            "x",
            at_most=LIMIT,
            values=[cost / median(before[name]) for cost in after[name]],
        )
        for change, before, after in [
            (f"from {small:,} to {10 * small:,} stored", at_first, grown),
            (f"with {small:,} stuck", grown, stuck),
        ]
        for name in NAMES
    ]
