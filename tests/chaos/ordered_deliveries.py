"""The chaos run's load and checks for order keys and for `max_in_flight`.

The *producer* is a process that enqueues numbered batches of deliveries, on a few order keys
of one channel. Each batch has one delivery with each kind of *trouble*, such as failing once. The
producer is killed and frozen like the callers, and after a kill it repeats its last batch.

A *slot* is one of the `max_in_flight` sends that the channel may run at once. A delivery's name,
such as "12.3", is stored as its recipient. Times here are Unix timestamps, because the checks
compare them with the expiry times of claims.
"""

import io
import random
import time
from collections import Counter, defaultdict
from itertools import count, pairwise
from math import inf
from typing import NamedTuple

from django.core.management import call_command

from django_actors import bulk, outbox
from django_actors.models import Delivery
from tests.chaos import config, coordination, journal, overlaps, process_tree
from tests.chaos.models import EnqueuedBatch
from tests.chaos.scenarios import repeat_until_done

#: The name of the channel, and of the journal of its sends.
CHANNEL = config.ORDERED_CHANNEL
SLOTS = 3
#: There are more order keys than slots, so that `max_in_flight` has something to hold back.
ORDER_KEYS = [f"k{number}" for number in range(5)]
#: A delivery that "fails" or "snoozes" does so once. One that "dies" is put back by `actors_retry`.
#: One that "blocks" is due in a day, and holds up its order key until the producer cancels it. One
#: that "is cancelled" is due at once, so its cancel races with its send.
TROUBLES = ["fails", "snoozes", "dies", "blocks", "is cancelled", *[""] * 5]
#: The names of the last deliveries of the run. Each stays in its send until all of them are being
#: sent, which can only happen if no slot has leaked.
SLOT_TESTS = [f"slot-test{number}" for number in range(SLOTS)]

_SLOT_TEST_TIMEOUT = 10
_SEND_SECONDS = 0.03
_PAUSE_SECONDS = 0.15


class Planned(NamedTuple):
    name: str
    order_key: str
    trouble: str


def plan(batch):
    """Return the deliveries of the batch with this number, in the order of their enqueues."""
    troubles = random.Random(batch).sample(TROUBLES, len(TROUBLES))
    return [
        Planned(f"{batch}.{index}", ORDER_KEYS[index % len(ORDER_KEYS)], trouble)
        for index, trouble in enumerate(troubles)
    ]


def _retried_flag(name):
    """Return the file that exists once the producer is about to retry this dead delivery."""
    return journal.folder() / f"retried.{name}"


@outbox.channel(CHANNEL, backoff=0.1, concurrency=SLOTS, max_in_flight=SLOTS)
def send_ordered(delivery):
    name, trouble = delivery.recipient, delivery.payload
    is_retried = _retried_flag(name).exists()

    def write(event, **fields):
        claim = delivery.claim_count
        journal.write(CHANNEL, event, delivery=name, claim=claim, time=time.time(), **fields)

    expires, member = delivery.claim_expires_at.timestamp(), process_tree.this_process()
    with overlaps.watching(delivery):
        write("began", expires=expires, is_retried=is_retried, member=member)
        coordination.pause_point(coordination.IN_CAPPED_SEND)
        time.sleep(_SEND_SECONDS)
        result = _wait_for_other_slot_tests(name) if name in SLOT_TESTS else None
        write("ended")
    if trouble == "fails" and not delivery.attempts:
        return outbox.Retry("This delivery fails once.")
    if trouble == "snoozes" and delivery.claim_count == 1:
        return outbox.Snooze(0.1)
    if trouble == "dies" and not is_retried:
        return outbox.Dead("This delivery needs an operator.")
    return result


def _wait_for_other_slot_tests(name):
    """Return whether all of the `SLOT_TESTS` came to be in their sends together."""
    flag, give_up = journal.folder() / f"in-slot.{name}", time.monotonic() + _SLOT_TEST_TIMEOUT
    flag.touch()
    while len(list(journal.folder().glob("in-slot.*"))) < len(SLOT_TESTS):
        if time.monotonic() > give_up:
            flag.unlink()
            return False
        time.sleep(0.02)
    return True


def run():
    """Produce batches until the run winds down, and then enqueue the `SLOT_TESTS`."""
    records = journal.read_backwards(config.ORDERED_PRODUCER)
    last_begun = next((record["batch"] for record in records if record["event"] == "began"), 0)
    for batch in count(last_begun):
        journal.write(config.ORDERED_PRODUCER, "began", batch=batch)
        repeat_until_done(_produce, batch)
        coordination.wait_for_side_load_time()
        if coordination.is_winding_down():
            break
    for name in SLOT_TESTS:
        repeat_until_done(send_ordered.enqueue, recipient=name, idempotency_key=name, priority=1)


def _produce(batch):
    """Enqueue the batch, cancel two of its deliveries, and retry the delivery that dies."""
    with bulk():
        _, is_new = EnqueuedBatch.objects.get_or_create(name=f"ordered {batch}")
        for name, order_key, trouble in plan(batch) if is_new else ():
            send_ordered.enqueue(
                recipient=name,
                payload=trouble,
                order_key=order_key,
                # `bulk()` stores a delivery with a key at once, and buffers one without. Batches
                # alternate, to cover both ways.
                idempotency_key=name if batch % 2 else None,
                run_after="1d" if trouble == "blocks" else None,
            )
    coordination.pause_point(coordination.COMMITTED)
    names = {planned.trouble: planned.name for planned in plan(batch)}
    for name in names["is cancelled"], names["blocks"]:
        time.sleep(random.uniform(0, 2 * _PAUSE_SECONDS))
        journal.write(config.ORDERED_PRODUCER, "cancelling", delivery=name, time=time.time())
        outbox.cancel(_row(name).delivery_id)
    while _row(names["dies"]).status in ("pending", "in_flight"):
        time.sleep(_PAUSE_SECONDS)
    _retried_flag(names["dies"]).touch()
    call_command("actors_retry", channel=CHANNEL, recipient=names["dies"], stdout=io.StringIO())


def _row(name):
    return Delivery.objects.get(channel=CHANNEL, recipient=name)


# The checks


class LiveSend(NamedTuple):
    """The part of one send during which its claim had certainly not expired."""

    began: float
    ended: float
    name: str
    is_retried: bool


class OrderedEvidence:
    """What the producer planned, the sends that the workers journalled, and the stored rows."""

    def __init__(self, process_endings):
        #: When each worker process was last seen alive, by its tree and its id.
        self._seen_at = {(e.member.tree, e.member.pid): e.seen_at for e in process_endings}
        begun = {record["batch"] for record in journal.read(config.ORDERED_PRODUCER, "began")}
        self.planned = [planned for batch in sorted(begun) for planned in plan(batch)]
        #: When the producer first set out to cancel a delivery, by name.
        self.cancelled_at = {}
        for record in journal.read(config.ORDERED_PRODUCER, "cancelling"):
            self.cancelled_at.setdefault(record["delivery"], record["time"])
        columns = "recipient", "status", "claim_count", "result"
        self.rows = list(Delivery.objects.filter(channel=CHANNEL).values_list(*columns, named=True))
        self.row_by_name = {row.recipient: row for row in self.rows}
        self.starts = list(journal.read(CHANNEL, "began"))
        ends = {(r["delivery"], r["claim"]): r["time"] for r in journal.read(CHANNEL, "ended")}
        sends = (self._live_part(start, ends) for start in self.starts)
        # A worker that was frozen until its claim expired may begin its send at any later time.
        # Such a send has no live part, and the library promises nothing about it.
        self.live_sends = sorted(send for send in sends if send.began < send.ended)

    def _live_part(self, start, ends):
        name, claim = start["delivery"], start["claim"]
        member = process_tree.Member(*start["member"])
        # A killed worker's send has no recorded end. Its claim is live until it expires, or until
        # its worker process has died, since a supervisor then frees the claim at once.
        seen_at = self._seen_at.get((member.tree, member.worker_process), inf)
        ended = ends.get((name, claim), min(start["expires"], seen_at))
        # A delivery's last claim was never taken over, so only earlier claims end at their expiry.
        if name not in self.row_by_name or claim != self.row_by_name[name].claim_count:
            ended = min(ended, start["expires"])
        return LiveSend(start["time"], ended, name, start["is_retried"])


def each_order_key_goes_in_order(evidence):
    """Check that the deliveries of each order key were sent one at a time, in enqueue order."""
    ordered = evidence.ordered_deliveries
    yield from _each_ended_as_planned(ordered)
    order_keys = {planned.name: planned.order_key for planned in ordered.planned}
    places = {planned.name: place for place, planned in enumerate(ordered.planned)}
    sends_by_key = defaultdict(list)
    for send in ordered.live_sends:
        if send.name in order_keys:
            sends_by_key[order_keys[send.name]].append(send)
    for sends in sends_by_key.values():
        for first, second in pairwise(sends):
            if second.began < first.ended:
                yield f"Delivery {second.name} began under the live claim of {first.name}."
        # A dead delivery lets the next go, so one that an operator retries is late by design.
        for first, second in pairwise(send for send in sends if not send.is_retried):
            if places[second.name] < places[first.name]:
                yield f"Delivery {first.name} went before {second.name} had ended."
    yield from _none_passed_a_blocker(ordered, places, sends_by_key)


def _none_passed_a_blocker(ordered, places, sends_by_key):
    """Check that the first send behind each delivery that "blocks" came after that one's cancel."""
    # For each key, the number of sends that are known to be ahead of its latest blocker. They are
    # ahead of its later blockers too, so the search goes on from there.
    ahead = Counter()
    for name, key, trouble in ordered.planned:
        if trouble != "blocks":
            continue
        sends = sends_by_key[key]
        while ahead[key] < len(sends) and places[sends[ahead[key]].name] <= places[name]:
            ahead[key] += 1
        if ahead[key] < len(sends):
            first_behind = sends[ahead[key]]
            if first_behind.began < ordered.cancelled_at.get(name, inf):
                yield f"Delivery {first_behind.name} went while {name} still waited."


def _each_ended_as_planned(ordered):
    rows = Counter(row.recipient for row in ordered.rows)
    starts = Counter(start["delivery"] for start in ordered.starts)
    endings = {"blocks": ["suppressed"], "is cancelled": ["suppressed", "success", "dead"]}
    for name, _, trouble in ordered.planned:
        if rows[name] != 1:
            yield f"Delivery {name} has {rows[name]} rows."
        elif (status := ordered.row_by_name[name].status) not in endings.get(trouble, ["success"]):
            yield f"Delivery {name} ({trouble or 'no trouble'}) is {status}."
        elif status != "dead" and bool(starts[name]) != (status == "success"):
            yield f"Delivery {name} is {status}, and was sent {starts[name]} times."


def live_claims_keep_to_the_cap(evidence):
    """Check that no more than `max_in_flight` sends ever ran under unexpired claims."""
    running = []
    for send in evidence.ordered_deliveries.live_sends:
        running = [*(other for other in running if other.ended > send.began), send]
        if len(running) > SLOTS:
            names = ", ".join(other.name for other in running)
            yield f"Deliveries {names} were in flight together."


def no_slot_leaks(evidence):
    for name in SLOT_TESTS:
        row = evidence.ordered_deliveries.row_by_name.get(name)
        if not (row and row.result):
            yield f"After the faults, {name} did not see {SLOTS} sends in flight together."


CHECKS = [each_order_key_goes_in_order, live_claims_keep_to_the_cap, no_slot_leaks]
