"""Gather what the chaos run's checks need: the journals, and the database after the wind-down.

`__main__.py` builds one `Evidence` when every program has exited, and passes it to each check.
`bank.py` describes the records in the callers' journals.
"""

import multiprocessing
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from statistics import median
from sys import intern
from typing import NamedTuple

from django.db import connections

from django_actors.models import Delivery, Message
from tests.chaos import bank, config, journal, overlaps, probes, scenarios, stored_data, workers
from tests.chaos.bank import Account
from tests.chaos.fault_history import FaultHistory
from tests.chaos.message_scenarios import MessageScenarioEvidence
from tests.chaos.models import Entry, Note
from tests.chaos.ordered_deliveries import OrderedEvidence
from tests.chaos.shared_commits import SharedCommitEvidence
from tests.chaos.task_checks import TaskEvidence

#: The number of journal records that a helper process is given to look up at a time.
_RECORDS_PER_TASK = 20


@dataclass(slots=True)
class Request:
    """One message that a caller meant to send. There may be millions, so few fields are kept."""

    key: str
    caller: str
    account: str
    operation: str
    amount: int
    #: The payee, if the message is a payment.
    to: str | None
    #: When the caller journalled its intent, on the monotonic clock.
    began_at: float
    #: The status that `find_by` gives after the run, or None if it finds no message.
    status: str | None
    #: The number of the account's turn that ran the message, from the stored outcome.
    turn: int | None
    #: When the caller first had an answer, which promises that the message is stored.
    acknowledged_at: float | None = None

    @property
    def completed(self):
        return self.status == "completed"


class ReceiptSend(NamedTuple):
    """One send of a payment's receipt."""

    #: The delivery's `claim_count` at the time.
    claim: int
    #: The random token that the channel returned, or None if the channel refused the send.
    token: str | None


class KnownTurn(NamedTuple):
    number: int
    kind: str
    key: str


class Evidence:
    def __init__(self):
        #: Each `Request` by its key.
        self.requests = {}
        #: A sentence for each case where `find_by` differs from what a caller sent or was told.
        self.disagreements = []
        #: The callers' journal records by event, and their messages by kind of step.
        self.counts = Counter()
        # Looking up every message is the slow part, so two processes share it. They must not
        # inherit this process's connection.
        connections.close_all()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            for name in config.CALLERS:
                self._read_caller(name, pool.imap(_look_up, journal.read(name), _RECORDS_PER_TASK))
        #: The payments that completed, by key.
        self.payments = {
            key: request
            for key, request in self.requests.items()
            if request.operation == "pay" and request.completed
        }
        #: Each `ReceiptSend`, and the result of each ack, by delivery id.
        self.sends, self.acks = defaultdict(list), defaultdict(list)
        for record in journal.read(bank.RECEIPTS):
            id_ = record["delivery_id"]
            if record["event"] == "sent":
                self.sends[id_].append(ReceiptSend(record["claim"], record["token"]))
            else:
                self.acks[id_].append(record["token"])
        self.states = {name: Account.ref(name).snapshot() for name in config.ACCOUNTS}
        self.entries = list(Entry.objects.values_list(named=True).iterator())
        columns = "delivery_id", "payload", "status", "attempts", "claim_count", "result", "error"
        receipts = Delivery.objects.filter(channel=config.RECEIPT_CHANNEL)
        self.receipts = list(receipts.values_list(*columns, named=True).iterator())
        self.shared_commits = SharedCommitEvidence()
        self.message_scenarios = MessageScenarioEvidence()
        self.feature_scenarios = scenarios.read_runs(config.FEATURE_SCENARIOS)
        self.faults = FaultHistory.read()
        self.process_endings = workers.process_endings()
        self.ordered_deliveries = OrderedEvidence(self.process_endings)
        self.tasks = TaskEvidence()
        self.probe_waits = probes.waits()
        #: When the workers were told to stop, and when the last one had exited.
        self.stopped_at, self.exited_at = _time_of("stop"), _time_of("exited")

    def _read_caller(self, caller, looked_up):
        """Add a caller's requests, and compare each answer that it got with the stored message."""
        request_ids = {}
        for record, stored_messages in looked_up:
            self.counts[record["event"]] += 1
            for message, stored in zip(record.get("messages", ()), stored_messages, strict=True):
                request = self._add_request(caller, record["at"], *message, stored)
                request_ids[request.key] = stored.get("request_id")
                self.counts[record["how"]] += 1
            for key, answer in record.get("answers", {}).items():
                request = self.requests[key]
                request.acknowledged_at = request.acknowledged_at or record["at"]
                stored = {
                    "request_id": request_ids[key],
                    "status": request.status,
                    "turn": request.turn,
                }
                if not answer.items() <= stored.items():
                    self._add_disagreement(f"{key}: its caller was told {answer}", stored)
            if journal.is_status_line_due():
                journal.write_status_line(f"{len(self.requests):,} looked up")

    def _add_request(self, caller, began_at, account, operation, arguments, stored):
        key = arguments["key"]
        self.requests[key] = Request(
            key=key,
            caller=caller,
            account=intern(account),
            operation=intern(operation),
            amount=arguments["amount"],
            to=arguments.get("to"),
            began_at=began_at,
            status=intern(stored["status"]) if stored else None,
            turn=stored.get("turn"),
        )
        if stored and stored["arguments"] != arguments:
            self._add_disagreement(f"{key} was sent as {arguments}", stored)
        return self.requests[key]

    def _add_disagreement(self, text, stored):
        self.disagreements.append(f"{text}, and find_by gives {stored}.")

    def known_turns(self, account):
        """Return each turn that the account is known to have committed, in order.

        The callers' messages are known from their outcomes, and other turns from their `Entry`.
        """
        requests = (r for r in self.requests.values() if r.account == account and r.completed)
        entries = (e for e in self.entries if e.account == account and e.kind != "pay")
        turns = [KnownTurn(r.turn or 0, r.operation, r.key) for r in requests]
        turns += [KnownTurn(entry.turn, entry.kind, entry.key) for entry in entries]
        return sorted(turns)

    def checksums(self, account):
        """Return what the account's checksum should be at first, and after each known turn."""
        checksums = [0]
        for turn in self.known_turns(account):
            checksums.append(bank.extend_checksum(checksums[-1], turn.kind, turn.key))
        return checksums

    def keys_of_feature_scenario(self, function):
        """Return the key of each run of one of the scenarios in `feature_scenarios.py`."""
        return [run.key for run in self.feature_scenarios if run.name == function.__name__]

    def ending_of(self, pid, at):
        """Return the `ProcessEnding` of the worker process that had this id at a Unix time."""
        endings = [ending for ending in self.process_endings if ending.member.pid == pid]
        return min(endings, key=lambda ending: (ending.gone_at < at, abs(ending.gone_at - at)))

    def figures(self):
        """Return the figures for the report, by label."""
        accepted = [sum(1 for send in sends if send.token) for sends in self.sends.values()]
        requests = self.requests.values()
        waits = [seconds for seconds in self.probe_waits.values() if seconds is not None] or [0]
        bank_messages = Message.objects.filter(actor_type=Account.actor_type)
        return {
            "messages from callers": len(requests),
            "  of which calls": self.counts["call"] + self.counts["atomic call"],
            "  of which calls in a transaction": self.counts["atomic call"],
            "  of which rejected": sum(1 for r in requests if r.status == "rejected"),
            "the bank's messages in all": bank_messages.count(),
            "deliveries": len(self.receipts),
            "ORM rows": len(self.entries),
            "resends when unsure": self.counts["unsure"],
            "resends after an answer": self.counts["repeat"],
            "repeated sends of a delivery": sum(sends - 1 for sends in accepted if sends),
            **self.shared_commits.figures(),
            "message scenarios": len(self.message_scenarios.runs),
            "feature scenarios": len(self.feature_scenarios),
            "re-encryptions": sum(1 for _ in journal.read(stored_data.REENCRYPTIONS)),
            "live results": sum(1 for _ in journal.read(config.WATCHER)),
            "ordered deliveries": len(self.ordered_deliveries.planned),
            "their sends": len(self.ordered_deliveries.starts),
            "the schedule's occurrences": Note.objects.filter(kind="occurrence").count(),
            "bad tasks": len(self.tasks.keys("bad")),
            "quick tasks": len(self.tasks.keys("quick")),
            "long tasks": len(self.tasks.keys("long")),
            "innocent runs cut short": sum(1 for _ in self.tasks.cut_short()),
            "  of which by deploys": self.tasks.cut_short_by_deploys(self.faults),
            "overlaps of two runs": len(overlaps.seen()),
            "probes": len(self.probe_waits),
            "a probe's median wait, in ms": round(1000 * median(waits)),
            "its longest, in ms": round(1000 * max(waits)),
        }


def _time_of(event):
    """Return when `faults.py` journalled the event, or the present if the run stalled before."""
    times = (record["time"] for record in journal.read(journal.FAULTS, event))
    return datetime.fromtimestamp(next(times, time.time()), UTC)


def _look_up(record):
    """Return a caller's journal record, with what `find_by` gives for each of its messages."""
    messages = record.get("messages", ())
    return record, [_find(account, arguments["key"]) for account, _, arguments in messages]


def _find(account, key):
    row = Message.objects.find_by(reference=Account.ref(account), idempotency_key=key)
    if row is None:
        return {}
    return {
        "request_id": str(row.request_id),
        "arguments": row.arguments,
        **bank.status_and_turn(row.outcome()),
    }
