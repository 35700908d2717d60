"""Priorities and fairness keys: a batch in `bulk()`, on a channel that sends one at a time."""

import os
import time
from collections import Counter, defaultdict

from django_actors import bulk, outbox
from django_actors.models import Delivery
from tests.chaos import journal, traps
from tests.chaos.models import Batch

CHANNEL = "chaos.campaign"
#: The priority and fairness key of each, in the order of their enqueues.
PLAN = [(-1, ""), *[(0, "big")] * 7, (0, "small"), (1, "")]
#: Each worker has its own round of the keys. A claim that is rolled back may use up a key's turn.
_MOST_AHEAD = 2


@outbox.channel(CHANNEL, concurrency=1, max_in_flight=1)
def send(delivery):
    fields = {"batch": delivery.recipient, "place": delivery.payload, "by": os.getpid()}
    journal.write(CHANNEL, "began", claim=delivery.claim_count, **fields)


def campaign(_, key):
    # A claim that has begun to read may miss the urgent end of a batch that commits meanwhile.
    while Delivery.objects.filter(channel=CHANNEL, next_attempt_at__isnull=False).exists():
        time.sleep(0.2)
    with bulk():
        if Batch.objects.get_or_create(key=key)[1]:
            for place, (priority, tenant) in enumerate(PLAN):
                send.enqueue(recipient=key, payload=place, priority=priority, fairness_key=tenant)
            traps.reach(traps.IN_TURN)


def _batches():
    """The first start of each delivery, in order."""
    batches = defaultdict(dict)
    for start in journal.read(CHANNEL):
        batches[start["batch"]].setdefault(start["place"], start)
    return batches


def a_batch_is_stored_once_and_whole(evidence):
    rows = Counter(Delivery.objects.filter(channel=CHANNEL).values_list("recipient", flat=True))
    batches = _batches()
    for key in (errand.key for errand in evidence.chores if errand.kind == "campaign"):
        if not rows[key] == len(batches[key]) == len(PLAN):
            yield f"{key} has {rows[key]} rows, and {len(batches[key])} of {len(PLAN)} were sent."


def the_urgent_go_first(evidence):
    for key, starts in _batches().items():
        priorities = [PLAN[place][0] for place in starts]
        if priorities != sorted(priorities, reverse=True):
            yield f"{key} went out with its priorities in the order {priorities}."


def fairness_keys_take_turns(evidence):
    for key, starts in _batches().items():
        ahead = Counter()
        for place, start in starts.items():
            if start["claim"] > 1:
                continue
            ahead[start["by"]] += PLAN[place][1] == "big"
            if PLAN[place][1] == "small" and (most := max(ahead.values())) > _MOST_AHEAD:
                yield f"{key}: one worker sent {most} of the big key's before the small key's one."


PROPERTIES = [a_batch_is_stored_once_and_whole, the_urgent_go_first, fairness_keys_take_turns]
