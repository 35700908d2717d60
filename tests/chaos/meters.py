"""Rates: bursts that are too big for them, on an async, typed channel."""

import asyncio
import math
import time
from collections import defaultdict

from pydantic import BaseModel

from django_actors import bulk, outbox
from django_actors.models import Delivery
from tests.chaos import journal, senders

CHANNEL = "chaos.meter"
RATE, RATE_PER_KEY = 10, 5
#: The fairness keys of a burst. Without either rate, it would pass that rate.
BURST = [*["busy"] * 8, *"abcdefg"]


class Reading(BaseModel):
    sender: str


@outbox.channel(CHANNEL, rate=f"{RATE}/s", rate_per_key=f"{RATE_PER_KEY}/s")
async def send(delivery: outbox.ClaimedDelivery[Reading]) -> None:
    # The rate counted it at some moment between these, which a fault can pull far apart.
    between = delivery.claimed_at.timestamp(), time.time()
    journal.write(CHANNEL, "began", key=delivery.fairness_key, between=between)
    await asyncio.sleep(0.02)
    senders.expect(delivery.payload.sender, "async send")


def burst(_, key):
    while Delivery.objects.filter(channel=CHANNEL, next_attempt_at__isnull=False).exists():
        time.sleep(0.2)
    with bulk():
        for number, tenant in enumerate(BURST):
            with senders.sending_as(sender := f"{key}.{number}"):
                send.enqueue(payload=Reading(sender=sender), fairness_key=tenant)


def starts_keep_to_the_rates(evidence):
    times = defaultdict(list)
    for start in journal.read(CHANNEL):
        times["The channel", RATE].append(start["between"])
        times[f"The key {start['key']}", RATE_PER_KEY].append(start["between"])
    if not times:
        yield "Nothing was sent."
    for (what, rate), starts in times.items():
        most = rate + math.ceil(rate / 10)
        starts.sort()
        for index, (first, _) in enumerate(starts[:-most]):
            last = max(began for _, began in starts[index : index + most + 1])
            if last - first < 1:
                yield f"{what} had {most + 1} starts in {last - first:.2f} s."
