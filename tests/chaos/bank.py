"""The chaos run's main load: account actors, and the callers that move money between them.

A payment uses most of the library in one turn. It changes state, writes an ORM row, sends a message
to the payee, and enqueues a delivery (the *receipt*), and it asks for a report on both. Nothing
here guards against a repeat: that is left to the library. `checks.py` judges the result.

A *caller* is a process that sends its messages in *steps*. A step is one call, one call in a
transaction, one enqueue, or one transaction of enqueues. Each message has its own idempotency key.
The caller journals a step, sends it until there is an answer, and then journals the answer.
"""

import os
import random
import time
import zlib
from collections import deque
from contextlib import nullcontext, suppress

from django.db import Error, connection, transaction
from django.dispatch import receiver

from django_actors import Actor, MessageReport, operation, outbox, query
from django_actors.exceptions import ActorBusy, CallTimeout, MessageFailed, Rejected
from django_actors.signals import delivery_finished
from tests.chaos import carried_context, config, coordination, journal, overlaps
from tests.chaos.models import Entry

#: The journal of every delivery's ack, and of each send of a receipt.
RECEIPTS = "receipts"

#: The seconds that a call waits for its result.
CALL_TIMEOUT = 0.25
#: The same for a call in a transaction. Such a call cannot be left for a worker, so it needs time
#: to run the account's pending messages first.
ATOMIC_CALL_TIMEOUT = 2
#: The most seconds that a caller waits for the workers, once it is `--lead` steps ahead of them.
WAIT_FOR_WORKERS = 5
#: One step in this many is sent again although it was answered, as by a double click.
REPEAT_EVERY = 20
#: One message in this many has a higher priority, which must not change its place in its mailbox.
URGENT_EVERY = 10
#: Only this account gets such messages. Priority is strict, so several urgent accounts could
#: rightly keep the probes off every worker thread.
URGENT_ACCOUNT = config.ACCOUNTS[0]


def extend_checksum(checksum, kind, key):
    """Return the checksum of an account's turns, in order, after one more turn."""
    return zlib.crc32(f"{kind} {key}".encode(), checksum)


class Account(Actor):
    """A balance, with a count and a checksum of the turns that made it.

    Each `key` is the idempotency key of the caller's message that caused the turn.
    """

    actor_type = config.ACCOUNT_TYPE

    balance: int = config.OPENING_BALANCE
    turns: int = 0
    checksum: int = 0

    @operation
    def adjust(self, key: str, amount: int) -> int:
        """Apply one half of a transfer, whose two halves a caller enqueues in one transaction.

        This operation runs no SQL, so it covers the turns that get no savepoint.
        """
        return self._count_turn("adjust", key, amount)

    @operation
    def pay(self, key: str, to: str, amount: int, trouble: str) -> int:
        """Pay another account. A `trouble` of "turn" or "send" makes that fail the first time."""
        turn = self._count_turn("pay", key, -amount)
        self._write_entry("pay", key)
        Account.ref(to).receive.using(reply_to=self.credited).enqueue(key, amount)
        payload = {"key": key, "trouble": trouble}
        outbox.enqueue(config.RECEIPT_CHANNEL, payload=payload, reply_to=self.receipted)
        coordination.pause_point(coordination.IN_TURN)
        # The failures come last, so that there is a change of each kind to roll back.
        if trouble == "turn" and self.current_message.attempt == 1:
            raise RuntimeError("This payment fails once.")
        if self.balance < 0:
            raise Rejected("no_funds", "The balance is too low.", details=turn)
        return turn

    @operation(internal=True)
    def receive(self, key: str, amount: int) -> str:
        self._count_turn("receive", key, amount)
        self._write_entry("receive", key)
        return key

    @operation
    def credited(self, report: MessageReport) -> None:
        """Record the report on the payee's `receive`."""
        self._count_turn("credited", report.outcome.result, 0)
        self._write_entry("credited", report.outcome.result)

    @operation
    def receipted(self, report: outbox.DeliveryReport) -> None:
        """Record the report on the payment's receipt."""
        key = report.payload["key"]
        self._count_turn("report", key, 0)
        self._write_entry("report", key, f"{report.delivery_id} {report.status} {report.result}")

    @query(live=True)
    def progress(self) -> tuple[int, int]:
        return self.turns, self.checksum

    def _count_turn(self, kind, key, amount):
        """Apply a turn to the state, and return the turn's number."""
        carried_context.expect_sender(key, kind)
        self.balance += amount
        self.turns += 1
        self.checksum = extend_checksum(self.checksum, kind, key)
        return self.turns

    def _write_entry(self, kind, key, note=""):
        Entry.objects.create(account=self.actor_id, turn=self.turns, kind=kind, key=key, note=note)


@outbox.channel(config.RECEIPT_CHANNEL, backoff=0.05, concurrency=config.RECEIPT_CONCURRENCY)
def send_receipt(delivery):
    """Journal the send. An accepted send returns a random token, which shows which was acked."""
    carried_context.expect_sender(delivery.payload["key"], "send")
    is_refused = delivery.payload["trouble"] == "send" and delivery.attempts == 0
    token = None if is_refused else os.urandom(8).hex()
    with overlaps.watching(delivery):
        journal.write(
            RECEIPTS,
            "sent",
            delivery_id=str(delivery.delivery_id),
            key=delivery.payload["key"],
            claim=delivery.claim_count,
            token=token,
        )
        coordination.pause_point(coordination.SENT)
    return token or outbox.Retry("This receipt fails once.")


@receiver(delivery_finished)
def journal_ack(delivery_id, result, **kwargs):
    journal.write(RECEIPTS, "acked", delivery_id=str(delivery_id), token=result)


def plan_step(seed, caller, first, most_messages, batch):
    """Return a random step, whose messages are numbered from `first`.

    Each message is a list of the account, the operation and the arguments. `batch` is the largest
    size of a transaction of enqueues.
    """
    rng = random.Random(f"{seed} {caller} {first}")
    how = rng.choices(["call", "atomic call", "enqueue", "transaction"], [3, 1, 1, 5])[0]
    size = min(most_messages, rng.randint(10, batch) if how == "transaction" else 1)
    messages = []

    def add(account, operation, **arguments):
        key = f"{caller}-{first + len(messages)}"
        messages.append([account, operation, {"key": key, **arguments}])

    while len(messages) < size:
        # Half of the traffic is among four accounts, so that processes contend for them.
        source, to = rng.sample(rng.choice([config.ACCOUNTS, config.ACCOUNTS[:4]]), 2)
        amount = rng.randint(1, 100)
        if size - len(messages) > 1 and rng.random() < 0.85:
            add(source, "adjust", amount=-amount)
            add(to, "adjust", amount=amount)
        else:
            trouble = rng.choices(["", "turn", "send", "funds"], [85, 4, 4, 7])[0]
            if trouble == "funds":
                amount += 10**9
            add(source, "pay", to=to, amount=amount, trouble=trouble)
    return {"first": first, "how": how, "messages": messages}


def status_and_turn(outcome):
    """Return a message's outcome in the form that the callers' journals use."""
    turn = outcome.rejection.details if outcome.rejection else outcome.result
    return {"status": str(outcome.status), "turn": turn}


class Caller:
    """A process that sends `quota` messages, no faster than the shared `progress` allows.

    Its journal has these events: "intent" (a step, before it is sent), "told" (the answers),
    "unsure" (the step may or may not have committed), "repeat" (an answered step is sent again),
    and "found" (the outcome that `find_by` gave later).
    """

    def __init__(self, name, options, quota, progress):
        self.name = name
        self.seed = options.seed
        self.batch = options.batch
        self.lead = options.lead
        self.quota = quota
        self.progress = progress
        #: The last message of each recent step, whose outcome has not been awaited.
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
                account, _, arguments = self.unfinished.popleft()
                self._await_outcome(account, arguments["key"])
        self.progress.report(self.name, sent)

    def _resume(self):
        """Finish any step that a kill interrupted, and return the number of messages sent."""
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
        """Send the step, again and again with the same keys, until every message has an answer."""
        send = self._call if step["how"] in ("call", "atomic call") else self._enqueue
        scope = transaction.atomic if step["how"] in ("transaction", "atomic call") else nullcontext
        while True:
            try:
                with scope():
                    answers = {}
                    for account, operation_name, arguments in step["messages"]:
                        with carried_context.sending_as(arguments["key"]):
                            answers[arguments["key"]] = send(account, operation_name, arguments)
            except (Error, ActorBusy) as error:
                journal.write(self.name, "unsure", why=repr(error))
                connection.close()
                time.sleep(0.1)
                if isinstance(error, ActorBusy) and step["how"] == "atomic call":
                    self._run_pending_messages(account=step["messages"][0][0])
            else:
                coordination.pause_point(coordination.COMMITTED)
                journal.write(self.name, "told", answers=answers)
                return

    def _run_pending_messages(self, account):
        """Empty the account's mailbox with a call outside any transaction.

        A call in a transaction also runs the pending messages first, but if it runs out of time,
        they are rolled back with it. So that call alone might never get through.
        """
        with suppress(Error, ActorBusy, CallTimeout):
            Account.ref(account).progress.using(timeout=ATOMIC_CALL_TIMEOUT)()

    def _handle(self, account, operation, key, **options):
        is_urgent = account == URGENT_ACCOUNT and zlib.crc32(key.encode()) % URGENT_EVERY == 0
        handle = getattr(Account.ref(account), operation)
        return handle.using(idempotency_key=key, priority=1 if is_urgent else 0, **options)

    def _enqueue(self, account, operation, arguments):
        reference = self._handle(account, operation, arguments["key"]).enqueue(**arguments)
        return {"request_id": str(reference.request_id)}

    def _call(self, account, operation, arguments):
        timeout = ATOMIC_CALL_TIMEOUT if connection.in_atomic_block else CALL_TIMEOUT
        call = self._handle(account, operation, arguments["key"], timeout=timeout, max_attempts=5)
        try:
            return {"status": "completed", "turn": call(**arguments)}
        except Rejected as rejected:
            return {"status": "rejected", "turn": rejected.details}
        except MessageFailed:
            return {"status": "dead", "turn": None}
        except CallTimeout as late:
            # A time-out promises that the message is stored, so the caller does not send it again.
            return {"request_id": str(late.reference.request_id)}

    def _await_outcome(self, account, key):
        """Wait up to `WAIT_FOR_WORKERS` for a message to finish, and journal its outcome."""
        give_up = time.monotonic() + WAIT_FOR_WORKERS
        while time.monotonic() < give_up:
            try:
                reference = Account.ref(account).find_by(idempotency_key=key)
                if reference is None:
                    journal.write(self.name, "found", answers={key: {"status": "missing"}})
                    return
                outcome = reference.outcome()
                if outcome.status != "pending":
                    journal.write(self.name, "found", answers={key: status_and_turn(outcome)})
                    return
                with suppress(CallTimeout, Rejected, MessageFailed):
                    reference.wait(timeout=CALL_TIMEOUT)
            except (Error, ActorBusy):
                connection.close()
                time.sleep(0.1)
