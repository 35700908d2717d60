"""What the journals say, and what the database holds once the run is at rest."""

import multiprocessing
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from statistics import median

from django.db import connections

from django_actors.models import Delivery, Message
from tests.chaos import errands, journal, probes, rules
from tests.chaos.actors import Account
from tests.chaos.caller import described
from tests.chaos.models import Entry, Note
from tests.chaos.shipments import Shipments


@dataclass(slots=True)
class Request:
    """One message that a caller meant to send."""

    caller: str
    account: str
    operation: str
    arguments: dict
    began_at: float
    acknowledged_at: float | None = None
    #: Everything that its caller was told about it.
    told: list = field(default_factory=list)
    #: What `find_by` says now.
    found: dict = field(default_factory=dict)

    @property
    def key(self):
        return self.arguments["key"]

    @property
    def completed(self):
        return self.found.get("status") == "completed"


class Evidence:
    def __init__(self):
        self.requests = {}
        self.counts = Counter()
        for name in rules.CALLERS:
            self._read_caller(name)
        self._look_up()
        self.payments = {
            key: request
            for key, request in self.requests.items()
            if request.operation == "pay" and request.completed
        }
        self.sends, self.acks = defaultdict(list), defaultdict(list)
        for record in journal.read(rules.RECEIVER):
            (self.sends if record["event"] == "sent" else self.acks)[record["delivery_id"]] += [
                record
            ]
        self.states = {name: Account.ref(name).snapshot() for name in rules.ACCOUNTS}
        self.entries = list(Entry.objects.values_list(named=True))
        columns = "delivery_id", "payload", "status", "attempts", "claim_count", "result", "error"
        receipts = Delivery.objects.filter(channel="chaos.receipt")
        self.deliveries = list(receipts.values_list(*columns, named=True))
        self.errands = errands.read()
        self.shipments = Shipments()
        self.waits = probes.waits()
        stops = (record["time"] for record in journal.read("faults") if record["event"] == "stop")
        self.stopped_at = datetime.fromtimestamp(next(stops, time.time()), UTC)
        self.last_minute = int(self.stopped_at.timestamp() // 60)

    def _read_caller(self, name):
        for record in journal.read(name):
            self.counts[record["event"]] += 1
            for account, operation, arguments in record.get("messages", ()):
                request = Request(name, account, operation, arguments, record["at"])
                self.requests[request.key] = request
                self.counts[record["how"]] += 1
            for key, answer in record.get("answers", {}).items():
                request = self.requests[key]
                request.told.append(answer)
                request.acknowledged_at = request.acknowledged_at or record["at"]

    def _look_up(self):
        requests = list(self.requests.values())
        connections.close_all()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            answers = pool.starmap(_find, [(r.account, r.key) for r in requests])
        for request, found in zip(requests, answers, strict=True):
            request.found = found

    def figures(self):
        sends = [send for sends in self.sends.values() for send in sends if send["token"]]
        requests = self.requests.values()
        waits = [seconds for seconds in self.waits.values() if seconds is not None] or [0]
        return {
            "messages from callers": len(requests),
            "  of which calls": self.counts["call"] + self.counts["atomic call"],
            "  of which calls in a transaction": self.counts["atomic call"],
            "  of which rejected": sum(r.found.get("status") == "rejected" for r in requests),
            "the bank's messages in all": Message.objects.filter(
                actor_type=Account.actor_type
            ).count(),
            "deliveries": len(self.deliveries),
            "ORM rows": len(self.entries),
            "resends when unsure": self.counts["unsure"],
            "resends after an answer": self.counts["repeat"],
            "repeated sends of a delivery": len(sends) - len({s["delivery_id"] for s in sends}),
            "errands": len(self.errands),
            "parcels": len(self.shipments.planned),
            "their sends": len(self.shipments.starts),
            "the schedule's occurrences": Note.objects.filter(kind="occurrence").count(),
            "probes": len(self.waits),
            "a probe's median wait, in ms": round(1000 * median(waits)),
            "its longest, in ms": round(1000 * max(waits)),
        }


def _find(account, key):
    row = Message.objects.find_by(reference=Account.ref(account), idempotency_key=key)
    if row is None:
        return {}
    return {
        "request_id": str(row.request_id),
        "arguments": row.arguments,
        **described(row.outcome()),
    }
