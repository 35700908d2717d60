"""A caller: journals a step, sends it until it has an answer, and journals the answer.

A step is one call, alone or in a transaction, one enqueue, or one transaction of enqueues.
"""

import random
import time
import zlib
from collections import deque
from contextlib import nullcontext, suppress

from django.db import Error, connection, transaction

from django_actors.exceptions import ActorBusy, CallTimeout, MessageFailed, Rejected
from tests.chaos import journal, rules, senders, traps
from tests.chaos.actors import Account

CALL_TIMEOUT = 0.25
#: A call in a transaction is not left for later, so it has to outlast the mail ahead of it.
ATOMIC_TIMEOUT = 2
#: A caller that is as far ahead as it may be waits this long for the workers, and then goes on.
PATIENCE = 5
#: One step in this many is sent again although it was answered, as by a double click.
REPEAT_EVERY = 20
#: One message in this many is urgent, which must not change its place in its mailbox.
URGENT_EVERY = 10
#: Only this one gets any. Priority is strict, so several could rightly keep probes off all threads.
URGENT_ACCOUNT = rules.ACCOUNTS[0]


def plan_step(seed, name, first, room, batch):
    """How to send, and what. Messages are numbered from `first`, and at most `room`."""
    rng = random.Random(f"{seed} {name} {first}")
    how = rng.choices(["call", "atomic call", "enqueue", "transaction"], [3, 1, 1, 5])[0]
    size = min(room, rng.randint(10, batch) if how == "transaction" else 1)
    messages = []

    def add(account, operation, **arguments):
        key = f"{name}-{first + len(messages)}"
        messages.append([account, operation, {"key": key, **arguments}])

    while len(messages) < size:
        # Half of the traffic is among four accounts, so that processes contend for them.
        source, to = rng.sample(rng.choice([rules.ACCOUNTS, rules.ACCOUNTS[:4]]), 2)
        amount = rng.randint(1, 100)
        if size - len(messages) > 1 and rng.random() < 0.85:
            add(source, "adjust", amount=-amount)
            add(to, "adjust", amount=amount)
        else:
            trouble = rng.choices(["", "turn", "send", "funds"], [85, 4, 4, 7])[0]
            amount += 10**9 * (trouble == "funds")
            add(source, "pay", to=to, amount=amount, trouble=trouble)
    return {"first": first, "how": how, "messages": messages}


def described(outcome):
    turn = outcome.rejection.details if outcome.rejection else outcome.result
    return {"status": str(outcome.status), "turn": turn}


class Caller:
    def __init__(self, name, options, quota, progress):
        self.name = name
        self.seed = options.seed
        self.batch = options.batch
        self.lead = options.lead
        self.quota = quota
        self.progress = progress
        self.unfinished = deque()

    def run(self):
        sent = self._resume()
        while sent < self.quota:
            self.progress.report(self.name, sent)
            while sent > self.progress.allowed * self.quota:
                time.sleep(0.01)
            step = plan_step(self.seed, self.name, sent, self.quota - sent, self.batch)
            journal.write(self.name, "intent", **step)
            self._send(step)
            if random.Random(f"{self.seed} {sent}").randrange(REPEAT_EVERY) == 0 or not sent:
                journal.write(self.name, "repeat")
                self._send(step)
            sent += len(step["messages"])
            self.unfinished.append(step["messages"][-1])
            if len(self.unfinished) > self.lead:
                self._follow(*self.unfinished.popleft())
        self.progress.report(self.name, sent)

    def _resume(self):
        answered = False
        for record in journal.read_backwards(self.name):
            answered |= record["event"] == "told"
            if record["event"] == "intent":
                if not answered:
                    journal.write(self.name, "unsure", why="killed")
                    self._send(record)
                return record["first"] + len(record["messages"])
        return 0

    def _send(self, step):
        send = self._call if step["how"] in ("call", "atomic call") else self._enqueue
        scope = transaction.atomic if step["how"] in ("transaction", "atomic call") else nullcontext
        while True:
            try:
                with scope():
                    answers = {}
                    for message in step["messages"]:
                        with senders.sending_as(key := message[2]["key"]):
                            answers[key] = send(*message)
            except (Error, ActorBusy) as error:
                journal.write(self.name, "unsure", why=repr(error))
                connection.close()
                time.sleep(0.1)
                if isinstance(error, ActorBusy) and step["how"] == "atomic call":
                    self._clear_the_way(step["messages"][0][0])
            else:
                traps.reach(traps.COMMITTED)
                journal.write(self.name, "told", answers=answers)
                return

    def _clear_the_way(self, account):
        """A transaction that gives up undoes the earlier mail that it ran. A call keeps it."""
        with suppress(Error, ActorBusy, CallTimeout):
            Account.ref(account).progress.using(timeout=ATOMIC_TIMEOUT)()

    def _handle(self, account, operation, key, **options):
        handle = getattr(Account.ref(account), operation)
        priority = int(account == URGENT_ACCOUNT and zlib.crc32(key.encode()) % URGENT_EVERY == 0)
        return handle.using(idempotency_key=key, priority=priority, **options)

    def _enqueue(self, account, operation, arguments):
        reference = self._handle(account, operation, arguments["key"]).enqueue(**arguments)
        return {"request_id": str(reference.request_id)}

    def _call(self, account, operation, arguments):
        timeout = ATOMIC_TIMEOUT if connection.in_atomic_block else CALL_TIMEOUT
        call = self._handle(account, operation, arguments["key"], timeout=timeout, max_attempts=5)
        try:
            return {"status": "completed", "turn": call(**arguments)}
        except Rejected as rejected:
            return {"status": "rejected", "turn": rejected.details}
        except MessageFailed:
            return {"status": "dead", "turn": None}
        except CallTimeout as late:
            # It promises that the message is stored, so the caller does not send it again.
            return {"request_id": str(late.reference.request_id)}

    def _follow(self, account, operation, arguments):
        key, give_up = arguments["key"], time.monotonic() + PATIENCE
        while time.monotonic() < give_up:
            try:
                reference = Account.ref(account).find_by(idempotency_key=key)
                if reference is None:
                    journal.write(self.name, "found", answers={key: {"status": "missing"}})
                    return
                outcome = reference.outcome()
                if outcome.status != "pending":
                    journal.write(self.name, "found", answers={key: described(outcome)})
                    return
                with suppress(CallTimeout, Rejected, MessageFailed):
                    reference.wait(timeout=CALL_TIMEOUT)
            except (Error, ActorBusy):
                connection.close()
                time.sleep(0.1)
