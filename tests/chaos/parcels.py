"""Deliveries with order keys, on a channel with a cap, and the shipper who sends and tends them.

Each shipment has a parcel with each kind of trouble. The shipper is killed too, and then does its
last shipment again. Times here are the wall clock's, since they are compared with claims'.
"""

import io
import random
import time
from itertools import count

from django.core.management import CommandError, call_command
from django.db import Error, connection

from django_actors import bulk, outbox
from django_actors.exceptions import ActorBusy
from django_actors.models import Delivery
from tests.chaos import journal, rules, shifts, traps
from tests.chaos.models import Shipment

CHANNEL = "chaos.parcel"
#: More than the channel has slots.
KEYS = [f"k{number}" for number in range(5)]
TROUBLES = ["fails", "snoozes", "dies", "blocks", "is cancelled", *[""] * 5]
#: At rest, one of these goes to each slot and waits there for the others.
SITTERS = [f"sitter{number}" for number in range(rules.SLOTS)]
_SITS_FOR = 10
_SEND_TAKES = 0.03
_BETWEEN = 0.15


def plan(shipment):
    """The name, order key and trouble of each parcel, in the order in which they are enqueued."""
    troubles = random.Random(shipment).sample(TROUBLES, len(TROUBLES))
    return [(f"{shipment}.{n}", KEYS[n % len(KEYS)], trouble) for n, trouble in enumerate(troubles)]


def _mended(name):
    return journal.folder() / f"mended.{name}"


@outbox.channel(CHANNEL, backoff=0.1, concurrency=rules.SLOTS, max_in_flight=rules.SLOTS)
def send_parcel(delivery):
    name, trouble = delivery.recipient, delivery.payload
    is_retried = _mended(name).exists()

    def write(event, **fields):
        claim = delivery.claim_count
        journal.write(rules.PARCELS, event, parcel=name, claim=claim, time=time.time(), **fields)

    write("began", expires=delivery.claim_expires_at.timestamp(), is_retried=is_retried)
    traps.reach(traps.IN_A_SLOT)
    time.sleep(_SEND_TAKES)
    result = _meet_the_other_sitters(name) if name in SITTERS else None
    write("ended")
    if trouble == "fails" and not delivery.attempts:
        return outbox.Retry("This parcel fails once.")
    if trouble == "snoozes" and delivery.claim_count == 1:
        return outbox.Snooze(0.1)
    if trouble == "dies" and not is_retried:
        return outbox.Dead("This parcel needs an operator.")
    return result


def _meet_the_other_sitters(name):
    seat, give_up = journal.folder() / f"seat.{name}", time.monotonic() + _SITS_FOR
    seat.touch()
    while len(list(journal.folder().glob("seat.*"))) < len(SITTERS):
        if time.monotonic() > give_up:
            seat.unlink()
            return False
        time.sleep(0.02)
    return True


def run():
    begun = (r["shipment"] for r in journal.read_backwards(rules.SHIPPER) if r["event"] == "began")
    for shipment in count(next(begun, 0)):
        journal.write(rules.SHIPPER, "began", shipment=shipment)
        _until_sure(_ship, shipment)
        shifts.wait()
        if journal.is_resting():
            break
    for name in SITTERS:
        _until_sure(send_parcel.enqueue, recipient=name, idempotency_key=name, priority=1)


def _until_sure(function, *args, **kwargs):
    while True:
        try:
            return function(*args, **kwargs)
        except (Error, ActorBusy, CommandError):
            connection.close()
            time.sleep(0.1)


def _ship(shipment):
    # Half are buffered, and the others are stored at once, as an enqueue with a key is.
    with bulk():
        if Shipment.objects.get_or_create(number=shipment)[1]:
            for name, key, trouble in plan(shipment):
                send_parcel.enqueue(
                    recipient=name,
                    payload=trouble,
                    order_key=key,
                    idempotency_key=name if shipment % 2 else None,
                    run_after="1d" if trouble == "blocks" else None,
                )
    traps.reach(traps.COMMITTED)
    names = {trouble: name for name, _, trouble in plan(shipment)}
    for trouble in "is cancelled", "blocks":
        time.sleep(random.uniform(0, 2 * _BETWEEN))
        journal.write(rules.SHIPPER, "cancelling", parcel=names[trouble], time=time.time())
        outbox.cancel(_row(names[trouble]).delivery_id)
    while _row(names["dies"]).status in ("pending", "in_flight"):
        time.sleep(_BETWEEN)
    _mended(names["dies"]).touch()
    call_command("actors_retry", channel=CHANNEL, recipient=names["dies"], stdout=io.StringIO())


def _row(name):
    return Delivery.objects.get(channel=CHANNEL, recipient=name)
