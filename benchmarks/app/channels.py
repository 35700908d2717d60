"""Not in `actors.py`, or the workers of every other part would poll these channels too."""

import asyncio
import time

from benchmarks import stamps
from django_actors import outbox

#: channel: its starts a second.
RATES = {"trickle": 10, "torrent": 1000}
TOGETHER = 2000


@outbox.channel("trickle", rate=f"{RATES['trickle']}/s")
def trickle(delivery: outbox.ClaimedDelivery) -> None:
    stamps.mark(delivery.payload["n"])


@outbox.channel("torrent", rate=f"{RATES['torrent']}/s")
def torrent(delivery: outbox.ClaimedDelivery) -> None:
    stamps.mark(delivery.payload["n"])


@outbox.channel("twin")
def twin(delivery: outbox.ClaimedDelivery) -> None:
    stamps.mark(delivery.payload["n"])


@outbox.channel("slow")
def send_slowly(delivery: outbox.ClaimedDelivery) -> None:
    stamps.mark(delivery.payload["n"])
    time.sleep(0.01)


@outbox.channel("waiting", concurrency=TOGETHER)
async def wait(delivery: outbox.ClaimedDelivery) -> None:
    stamps.mark(delivery.payload["n"])
    await asyncio.sleep(200)
