"""What must have come of the shipper's parcels. Each check yields its violations."""

from collections import Counter, defaultdict
from itertools import pairwise
from math import inf
from typing import NamedTuple

from django_actors.models import Delivery
from tests.chaos import journal, parcels, rules


class Send(NamedTuple):
    """The part of a send during which its claim was surely live."""

    began: float
    ended: float
    name: str
    is_retried: bool


class Shipments:
    def __init__(self):
        shipper = list(journal.read(rules.SHIPPER))
        numbers = sorted({record["shipment"] for record in shipper if record["event"] == "began"})
        self.planned = [parcel for number in numbers for parcel in parcels.plan(number)]
        self.cancelled_at = {r["parcel"]: r["time"] for r in reversed(shipper) if "parcel" in r}
        rows = Delivery.objects.filter(channel=parcels.CHANNEL)
        columns = "recipient", "status", "claim_count", "result"
        self.rows = list(rows.values_list(*columns, named=True))
        self.row = {row.recipient: row for row in self.rows}
        records = list(journal.read(rules.PARCELS))
        self.starts = [record for record in records if record["event"] == "began"]
        ends = {(r["parcel"], r["claim"]): r["time"] for r in records if r["event"] == "ended"}
        sends = (self._send(start, ends) for start in self.starts)
        # A worker that was frozen past its claim may go on with the send at any time.
        self.sends = sorted(send for send in sends if send.began < send.ended)

    def _send(self, start, ends):
        name, claim = start["parcel"], start["claim"]
        # A killed worker's claim is live until it expires, and the last one until it is acked.
        ended = ends.get((name, claim), start["expires"])
        if name not in self.row or claim != self.row[name].claim_count:
            ended = min(ended, start["expires"])
        return Send(start["time"], ended, name, start["is_retried"])


def each_order_key_goes_in_order(evidence):
    shipments = evidence.shipments
    yield from _each_ended_as_planned(shipments)
    places = {name: (key, place) for place, (name, key, _) in enumerate(shipments.planned)}
    by_key = defaultdict(list)
    for send in shipments.sends:
        if send.name in places:
            by_key[places[send.name][0]].append(send)
    for sends in by_key.values():
        for first, second in pairwise(sends):
            if second.began < first.ended:
                yield f"Parcel {second.name} began under the live claim of {first.name}."
        # The dead let the next go, so one that an operator brings back is late by design.
        for first, second in pairwise(send for send in sends if not send.is_retried):
            if places[second.name] < places[first.name]:
                yield f"Parcel {first.name} went before {second.name} had ended."
    yield from _none_passed_the_blocked(shipments, places, by_key)


def _none_passed_the_blocked(shipments, places, by_key):
    passed = Counter()
    for name, key in (parcel[:2] for parcel in shipments.planned if parcel[2] == "blocks"):
        # What was ahead of the last of these on its key is ahead of this one too.
        sends = by_key[key]
        while passed[key] < len(sends) and places[sends[passed[key]].name] <= places[name]:
            passed[key] += 1
        for send in sends[passed[key] : passed[key] + 1]:
            if send.began < shipments.cancelled_at.get(name, inf):
                yield f"Parcel {send.name} went while {name} still waited."


def _each_ended_as_planned(shipments):
    rows = Counter(row.recipient for row in shipments.rows)
    starts = Counter(start["parcel"] for start in shipments.starts)
    endings = {"blocks": ["suppressed"], "is cancelled": ["suppressed", "success", "dead"]}
    for name, _, trouble in shipments.planned:
        if rows[name] != 1:
            yield f"Parcel {name} has {rows[name]} rows."
        elif (status := shipments.row[name].status) not in endings.get(trouble, ["success"]):
            yield f"Parcel {name} ({trouble or 'no trouble'}) is {status}."
        elif status != "dead" and bool(starts[name]) != (status == "success"):
            yield f"Parcel {name} is {status}, and was sent {starts[name]} times."


def live_claims_keep_to_the_cap(evidence):
    live = []
    for send in evidence.shipments.sends:
        live = [*(other for other in live if other.ended > send.began), send]
        if len(live) > rules.SLOTS:
            yield f"Parcels {', '.join(other.name for other in live)} were in flight together."


def no_slot_leaks(evidence):
    for name in parcels.SITTERS:
        row = evidence.shipments.row.get(name)
        if not (row and row.result):
            yield f"At rest, {name} did not see {rules.SLOTS} sends in flight together."


PROPERTIES = [each_order_key_goes_in_order, live_claims_keep_to_the_cap, no_slot_leaks]
