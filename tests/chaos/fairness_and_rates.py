"""The chaos run's scenarios and checks for the priorities, fairness keys and rates of deliveries.

`feature_scenarios.py` runs the scenarios. Each channel journals the start of every send, in a
journal with the channel's name, and the checks read the order and the times of those starts.
"""

import asyncio
import math
import os
import time
from collections import Counter, defaultdict
from typing import NamedTuple

from pydantic import BaseModel

from django_actors import bulk, outbox
from django_actors.models import Delivery
from tests.chaos import carried_context, config, coordination, journal
from tests.chaos.models import EnqueuedBatch


def _wait_until_empty(channel):
    while Delivery.objects.filter(channel=channel, next_attempt_at__isnull=False).exists():
        time.sleep(0.2)


# Priorities and fairness keys, on a channel that sends one delivery at a time


class Planned(NamedTuple):
    priority: int
    fairness_key: str


#: The deliveries of one batch, in the order of their enqueues. The least urgent comes first and the
#: most urgent last, and the small key's only delivery stands behind all of the big key's.
BATCH = [Planned(-1, ""), *[Planned(0, "big")] * 9, Planned(0, "small"), Planned(1, "")]
#: The most deliveries of the big key that one worker process may send before the small key's. Each
#: has its own round robin over the keys, and a claim that is rolled back may use up a key's turn.
_MOST_AHEAD = 2


@outbox.channel(config.FAIRNESS_CHANNEL, concurrency=1, max_in_flight=1)
def send_from_batch(delivery):
    journal.write(
        config.FAIRNESS_CHANNEL,
        "began",
        batch=delivery.recipient,
        index=delivery.payload,
        claim=delivery.claim_count,
        worker=os.getpid(),
    )


def enqueue_mixed_batch(key):
    # A claim that has begun to read may miss the urgent end of a batch that commits meanwhile.
    _wait_until_empty(config.FAIRNESS_CHANNEL)
    with bulk():
        _, is_new = EnqueuedBatch.objects.get_or_create(name=f"mixed {key}")
        if is_new:
            for index, planned in enumerate(BATCH):
                send_from_batch.enqueue(recipient=key, payload=index, **planned._asdict())
            coordination.pause_point(coordination.IN_TURN)


def _first_starts():
    """Return the first start of each delivery, by batch and index in `BATCH`, in sending order."""
    batches = defaultdict(dict)
    for start in journal.read(config.FAIRNESS_CHANNEL):
        batches[start["batch"]].setdefault(start["index"], start)
    return batches


def a_batch_is_stored_once_and_whole(evidence):
    stored = Delivery.objects.filter(channel=config.FAIRNESS_CHANNEL)
    rows, starts = Counter(stored.values_list("recipient", flat=True)), _first_starts()
    for key in evidence.keys_of_feature_scenario(enqueue_mixed_batch):
        if not rows[key] == len(starts[key]) == len(BATCH):
            yield f"{key} has {rows[key]} rows, and {len(starts[key])} of {len(BATCH)} were sent."


def the_urgent_go_first(evidence):
    for key, starts in _first_starts().items():
        priorities = [BATCH[index].priority for index in starts]
        if priorities != sorted(priorities, reverse=True):
            yield f"{key} went out with its priorities in the order {priorities}."


def fairness_keys_take_turns(evidence):
    for key, starts in _first_starts().items():
        big_sends = Counter()
        for index, start in starts.items():
            # A delivery whose first claim was lost starts when that claim expires, out of turn.
            if start["claim"] > 1:
                continue
            if BATCH[index].fairness_key == "big":
                big_sends[start["worker"]] += 1
            most = max(big_sends.values(), default=0)
            if BATCH[index].fairness_key == "small" and most > _MOST_AHEAD:
                yield f"{key}: one worker sent {most} of the big key's before the small key's one."


# Rates, on a channel that is also async and has a typed payload

RATE_CHANNEL = "chaos.rate"
#: The starts allowed in a second, for the whole channel and for each fairness key.
RATE, RATE_PER_KEY = 10, 5
#: The fairness keys of the deliveries that are enqueued together. They exceed both rates.
BURST = [*["busy"] * 8, *"abcdefg"]


class RatePayload(BaseModel):
    sender: str


@outbox.channel(RATE_CHANNEL, rate=f"{RATE}/s", rate_per_key=f"{RATE_PER_KEY}/s")
async def send_at_rate(delivery: outbox.ClaimedDelivery[RatePayload]) -> None:
    # The rate counted this start at some moment between the claim and now. A fault can put those
    # two times far apart, so the check gets both.
    between = delivery.claimed_at.timestamp(), time.time()
    journal.write(RATE_CHANNEL, "began", key=delivery.fairness_key, between=between)
    await asyncio.sleep(0.02)
    carried_context.expect_sender(delivery.payload.sender, "async send")


def exceed_the_rates(key):
    _wait_until_empty(RATE_CHANNEL)
    with bulk():
        for number, fairness_key in enumerate(BURST):
            with carried_context.sending_as(sender := f"{key}.{number}"):
                send_at_rate.enqueue(payload=RatePayload(sender=sender), fairness_key=fairness_key)


def starts_keep_to_the_rates(evidence):
    """Check that no second holds over 10% more starts than a rate, as the manual promises."""
    times = defaultdict(list)
    for start in journal.read(RATE_CHANNEL):
        times["The channel", RATE].append(start["between"])
        times[f"The key {start['key']}", RATE_PER_KEY].append(start["between"])
    if not times:
        yield "Nothing was sent."
    for (what, rate), starts in times.items():
        most = rate + math.ceil(rate / 10)
        starts.sort()
        for index, (first_claimed, _) in enumerate(starts[:-most]):
            last_began = max(began for _, began in starts[index : index + most + 1])
            if last_began - first_claimed < 1:
                yield f"{what} had {most + 1} starts in {last_began - first_claimed:.2f} s."


CHECKS = [
    a_batch_is_stored_once_and_whole,
    the_urgent_go_first,
    fairness_keys_take_turns,
    starts_keep_to_the_rates,
]
