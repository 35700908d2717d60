"""The chaos run's load for shared commits, and its checks.

A worker runs the quick turns of many actors in one transaction, which is a *shared commit*. The
other actors in it are a turn's *companions*. The bank has too few actors for that, and too much
SQL. So a producer sends *waves*: transactions that give each of many actors one or two messages.
A message lists what its turn *does*: send a message or a delivery, and then perhaps fail once or
reject. Some turns that have a companion also set a reminder, or write an ORM row.

The bank's workers run these actors too, but their slow turns leave few actors queued together. So
most of the shared commits are made by the *quick worker*, which runs nothing else.
`shared_commit_faults.py` kills and freezes that worker.

A wave depends only on the seed and its number, so the checks know what was sent. Each turn's result
names its transaction, so they also know which turns shared a commit.
"""

import logging
import random
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from django.conf import settings
from django.db import connection

from django_actors import Actor, bulk, operation, outbox
from django_actors.exceptions import Rejected
from django_actors.models import Delivery, Message
from tests.chaos import config, coordination, journal, scenarios
from tests.chaos.bank import extend_checksum
from tests.chaos.models import EnqueuedBatch, Note

ACTOR_IDS = [f"q{number}" for number in range(150)]
ACTORS_PER_WAVE = 60
#: The chance that a turn does each of these.
CHANCES = {"send": 0.3, "deliver": 0.15, "fail": 0.1, "reject": 0.06}
#: The share of the messages that go to each operation. After a turn that was slow or ran SQL, an
#: operation shares no commit for a while. So reminders, which are slow on a busy machine, and
#: writes each have an operation of their own.
_OPERATIONS = {"act": 0.6, "act_or_remind": 0.2, "act_or_write": 0.2}
#: A worker process shares no commit until it has timed some turns. So even a short run sends this
#: many waves, and sends them quickly.
_FIRST_WAVES = 3
_SECONDS_BETWEEN_WAVES = 2
_SECONDS_BETWEEN_QUICK_WAVES = 0.4
#: No wave is sent while this many messages are ready, since long mailboxes share no commit.
_MOST_PENDING = 20
FAILURE_TEXT = "This quick turn fails once."


@dataclass
class Transaction:
    """The turns of `QuickActor` that one thread has started in one transaction."""

    #: Django's outermost atomic block, which is a new object in each transaction.
    block: object = None
    name: str = field(default_factory=lambda: f"{random.getrandbits(48):x}")
    actor_ids: set = field(default_factory=set)
    request_ids: list = field(default_factory=list)
    keys: list = field(default_factory=list)

    @property
    def is_shared(self):
        return len(self.actor_ids) > 1


_thread = threading.local()
#: The keys for which `act_or_write` writes a row in this process.
_keys_that_write = set()


def current_transaction():
    """Return the `Transaction` that this thread has open. It runs no SQL."""
    block = next(iter(connection.atomic_blocks), None)
    if not hasattr(_thread, "transaction") or _thread.transaction.block is not block:
        _thread.transaction = Transaction(block)
    return _thread.transaction


def receiver_of(actor_id):
    """Return the id of the actor to which this actor sends its messages."""
    return ACTOR_IDS[ACTOR_IDS.index(actor_id) - 1]


class QuickActor(Actor):
    """A count and a checksum of the actor's turns. Each `key` names a message of the producer."""

    actor_type = config.QUICK_TYPE

    quick_turns: int = 0
    checksum: int = 0

    @operation
    def act(self, key: str, does: list[str]) -> dict:
        return self._act(key, does)

    @operation
    def act_or_remind(self, key: str, does: list[str]) -> dict:
        """Like `act`, but also set a reminder if the turn has a companion."""
        return self._act(key, does, "remind" if self._has_companion() else None)

    @operation
    def act_or_write(self, key: str, does: list[str]) -> dict:
        """Like `act`, but also write a row if the turn had a companion when it first started."""
        if self._has_companion():
            _keys_that_write.add(key)
            journal.write(config.QUICK_PRODUCER, "began to write", key=key)
        return self._act(key, does, "write" if key in _keys_that_write else None)

    @operation(internal=True)
    def hear(self, key: str) -> dict:
        return self._count_turn("hear", key)

    @operation(internal=True)
    def reminded(self, key: str) -> dict:
        return self._count_turn("reminded", key)

    def _has_companion(self):
        """Return whether another actor has already started a turn in this transaction."""
        return bool(current_transaction().actor_ids - {self.actor_id})

    def _act(self, key, does, also=None):
        result = self._count_turn("act", key) | {"also": also}
        if "send" in does:
            QuickActor.ref(receiver_of(self.actor_id)).hear.enqueue(key)
        if "deliver" in does:
            outbox.enqueue(config.QUICK_CHANNEL, recipient=key)
        if also == "remind":
            self.remind(self.reminded, name=key, after=config.DELAY)(key)
        if also == "write":
            Note.objects.create(kind="quick", key=key, at=0)
        if self._has_companion() and settings.CHAOS_WORKER == config.QUICK_WORKER:
            coordination.pause_point(coordination.IN_SHARED_COMMIT)
        # The failures come last, so that there is a change of each kind to undo.
        if "fail" in does and self.current_message.attempt == 1:
            journal.write(config.QUICK_PRODUCER, "failed", transaction=result["transaction"])
            raise RuntimeError(FAILURE_TEXT)
        if "reject" in does:
            raise Rejected("planned", "This quick turn rejects.", details=result)
        return result

    def _count_turn(self, kind, key):
        """Apply a turn to the state, and return the turn's result."""
        transaction = current_transaction()
        transaction.actor_ids.add(self.actor_id)
        transaction.request_ids.append(self.current_message.request_id)
        transaction.keys.append(key)
        self.quick_turns += 1
        self.checksum = extend_checksum(self.checksum, kind, key)
        return {"key": key, "turn": self.quick_turns, "transaction": transaction.name}


@outbox.channel(config.QUICK_CHANNEL, concurrency=1)
def send_nothing(delivery):
    pass


def _is_worth_logging(record):
    """Leave out the planned failures. Their tracebacks take so long that turns count as slow."""
    return not (record.exc_info and str(record.exc_info[1]) == FAILURE_TEXT)


logging.getLogger("django_actors").addFilter(_is_worth_logging)


# The producer


class Planned(NamedTuple):
    key: str
    actor_id: str
    operation: str
    does: list[str]


def plan_wave(seed, number):
    """Return each `Planned` message of a wave, in the order of their enqueues."""
    rng, wave = random.Random(f"{seed} wave {number}"), []
    actor_ids = rng.sample(ACTOR_IDS, ACTORS_PER_WAVE)
    for actor_id in actor_ids + actor_ids[: ACTORS_PER_WAVE // 4]:
        does = [action for action, chance in CHANCES.items() if rng.random() < chance]
        [name] = rng.choices(list(_OPERATIONS), _OPERATIONS.values())
        wave.append(Planned(f"w{number}.{len(wave)}", actor_id, name, does))
    return wave


def run(seed):
    """Send waves until the run winds down. No kill or freeze is aimed at this process."""
    for number in count():
        if number >= _FIRST_WAVES and not _wait_for_next_wave():
            return
        journal.write(config.QUICK_PRODUCER, "wave", seed=seed, number=number)
        scenarios.repeat_until_done(_enqueue_wave, seed, number)
        time.sleep(_SECONDS_BETWEEN_QUICK_WAVES)


def _wait_for_next_wave():
    """Wait until a wave is due, or a fault needs one. Return False if the run winds down."""
    due_at = time.monotonic() + _SECONDS_BETWEEN_WAVES
    pending = Message.objects.filter(actor_type=config.QUICK_TYPE, ready__isnull=False)
    while not coordination.is_winding_down():
        is_due = time.monotonic() >= due_at and coordination.is_side_load_time()
        is_wanted = is_due or coordination.is_armed(coordination.IN_SHARED_COMMIT)
        if is_wanted and scenarios.repeat_until_done(pending.count)[0] < _MOST_PENDING:
            return True
        time.sleep(0.1)
    return False


def _enqueue_wave(seed, number):
    with bulk():
        _, is_new = EnqueuedBatch.objects.get_or_create(name=f"wave {number}")
        for planned in plan_wave(seed, number) if is_new else ():
            handle = getattr(QuickActor.ref(planned.actor_id), planned.operation)
            handle.enqueue(planned.key, planned.does)


# The checks


class Stored(NamedTuple):
    """A stored message of a `QuickActor`."""

    actor_id: str
    #: "act" for all of the producer's operations, and otherwise the operation's name.
    kind: str
    key: str
    status: str
    attempts: int
    #: What its last turn returned or rejected with. It is empty if there was no such turn.
    result: dict

    @classmethod
    def of(cls, row):
        outcome, kind = row.outcome(), "act" if row.operation in _OPERATIONS else row.operation
        result = outcome.rejection.details if outcome.rejection else outcome.result
        return cls(row.actor_id, kind, row.arguments["key"], row.status, row.attempts, result or {})


class SharedCommitEvidence:
    def __init__(self):
        waves = journal.read(config.QUICK_PRODUCER, "wave")
        #: Each `Planned` message by its key, in the order of the enqueues.
        self.planned = {p.key: p for wave in waves for p in plan_wave(wave["seed"], wave["number"])}
        self.to_complete = [each for each in self.planned.values() if "reject" not in each.does]
        rows = Message.objects.filter(actor_type=config.QUICK_TYPE).iterator()
        self.stored = [Stored.of(row) for row in rows]
        #: Each actor's completed messages, in the order of their turns.
        self.turns = defaultdict(list)
        actors = defaultdict(set)
        for message in sorted(self.stored, key=lambda each: each.result.get("turn", 0)):
            if message.result:
                actors[message.result["transaction"]].add(message.actor_id)
            if message.status == "completed":
                self.turns[message.actor_id].append(message)
        #: The number of actors in each shared commit, by the name of its transaction.
        self.shared = {name: len(ids) for name, ids in actors.items() if len(ids) > 1}

    def figures(self):
        failures = journal.read(config.QUICK_PRODUCER, "failed")
        writes = journal.read(config.QUICK_PRODUCER, "began to write")
        return {
            "quick messages": len(self.stored),
            "  of which in shared commits": sum(
                message.result.get("transaction") in self.shared for message in self.stored
            ),
            "shared commits": len(self.shared),
            "the most actors in one": max(self.shared.values(), default=0),
            "failed turns in shared commits": sum(
                f["transaction"] in self.shared for f in failures
            ),
            "reminders set in shared commits": sum(m.kind == "reminded" for m in self.stored),
            "turns stopped for their SQL": sum(1 for _ in writes),
        }


def some_commits_were_shared(evidence):
    if not evidence.shared_commits.shared:
        yield "No two actors shared a commit, so the run has not tested that."


def quick_turns_commit_once_and_in_order(evidence):
    """Check each actor's state and results, and the order of each sender's messages."""
    found, expected = evidence.shared_commits, defaultdict(list)
    for planned in found.to_complete:
        expected[planned.actor_id, "act"].append(planned.key)
        if "send" in planned.does:
            expected[receiver_of(planned.actor_id), "hear"].append(planned.key)
    for actor_id in ACTOR_IDS:
        turns, state, checksum = found.turns[actor_id], QuickActor.ref(actor_id).snapshot(), 0
        for message in turns:
            checksum = extend_checksum(checksum, message.kind, message.key)
        numbers = [message.result.get("turn") for message in turns]
        if numbers != list(range(1, state.quick_turns + 1)) or checksum != state.checksum:
            yield f"{actor_id}'s state was not made by its {len(turns)} completed messages."
        for kind in "act", "hear":
            ran = [message.key for message in turns if message.kind == kind]
            if ran != expected[actor_id, kind]:
                yield f"{actor_id} ran {kind} for {ran}, not {expected[actor_id, kind]}."
    for message in found.stored:
        if message.result.get("key") != message.key:
            yield f"{message} does not have a result of its own."


def a_turn_sends_only_if_it_commits(evidence):
    """Check that each completed turn has left what it made once, and any other turn nothing."""
    found = evidence.shared_commits
    expected = Counter((action, p.key) for p in found.to_complete for action in p.does)
    completed = (message for turns in found.turns.values() for message in turns)
    expected.update((message.result.get("also"), message.key) for message in completed)
    deliveries = Delivery.objects.filter(channel=config.QUICK_CHANNEL)
    keys_by_action = {
        "send": [message.key for message in found.stored if message.kind == "hear"],
        "remind": [message.key for message in found.stored if message.kind == "reminded"],
        "deliver": deliveries.values_list("recipient", flat=True),
        "write": Note.objects.filter(kind="quick").values_list("key", flat=True),
    }
    seen = Counter((action, key) for action, keys in keys_by_action.items() for key in keys)
    for action, key in expected.keys() | seen.keys():
        if action in keys_by_action and (times := seen[action, key]) != expected[action, key]:
            yield f'The "{action}" of {key} is there {times} times, not {expected[action, key]}.'


def companions_spend_no_attempts(evidence):
    """Check that only a message's own failure has cost it an attempt, whatever was killed."""
    found = evidence.shared_commits
    for message in found.stored:
        fails = message.kind == "act" and "fail" in found.planned[message.key].does
        if message.attempts != 1 + fails:
            yield f"{message} should count {1 + fails} attempts."


CHECKS = [
    some_commits_were_shared,
    quick_turns_commit_once_and_in_order,
    a_turn_sends_only_if_it_commits,
    companions_spend_no_attempts,
]
