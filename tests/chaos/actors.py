"""The bank. Nothing here guards against a repeat: that is left to the library."""

import os

from django.dispatch import receiver

from django_actors import Actor, MessageReport, operation, outbox, query
from django_actors.exceptions import Rejected
from django_actors.signals import delivery_finished
from tests.chaos import journal, rules, senders, traps
from tests.chaos.models import Entry


class Account(Actor):
    actor_type = "chaos.Account"

    balance: int = rules.OPENING_BALANCE
    turns: int = 0
    trail: int = 0

    @operation
    def adjust(self, key: str, amount: int) -> int:
        """Half of a move that a caller enqueues whole. It runs no SQL, so has no savepoint."""
        return self._book("adjust", key, amount)

    @operation
    def pay(self, key: str, to: str, amount: int, trouble: str) -> int:
        turn = self._book("pay", key, -amount)
        self._write("pay", key)
        Account.ref(to).receive.using(reply_to=self.credited).enqueue(key, amount)
        payload = {"key": key, "trouble": trouble}
        outbox.enqueue("chaos.receipt", payload=payload, reply_to=self.receipted)
        traps.reach(traps.IN_TURN)
        # Last, so that there is something of each kind to roll back.
        if trouble == "turn" and self.current_message.attempt == 1:
            raise RuntimeError("This payment fails once.")
        if self.balance < 0:
            raise Rejected("no_funds", "The balance is too low.", details=turn)
        return turn

    @operation(internal=True)
    def receive(self, key: str, amount: int) -> str:
        self._book("receive", key, amount)
        self._write("receive", key)
        return key

    @operation
    def credited(self, report: MessageReport) -> None:
        self._book("credited", report.outcome.result, 0)
        self._write("credited", report.outcome.result)

    @operation
    def receipted(self, report: outbox.DeliveryReport) -> None:
        key = report.payload["key"]
        self._book("report", key, 0)
        self._write("report", key, f"{report.delivery_id} {report.status} {report.result}")

    @query(live=True)
    def progress(self) -> tuple[int, int]:
        return self.turns, self.trail

    def _book(self, kind, key, amount):
        senders.expect(key, kind)
        self.balance += amount
        self.turns += 1
        self.trail = rules.extend_trail(self.trail, kind, key)
        return self.turns

    def _write(self, kind, key, note=""):
        Entry.objects.create(account=self.actor_id, turn=self.turns, kind=kind, key=key, note=note)


@outbox.channel("chaos.receipt", backoff=0.05, concurrency=rules.SENDERS)
def send_receipt(delivery):
    senders.expect(delivery.payload["key"], "send")
    refuse = delivery.payload["trouble"] == "send" and delivery.attempts == 0
    token = None if refuse else os.urandom(8).hex()
    journal.write(
        rules.RECEIVER,
        "sent",
        delivery_id=str(delivery.delivery_id),
        key=delivery.payload["key"],
        claim=delivery.claim_count,
        token=token,
    )
    traps.reach(traps.SENT)
    return token or outbox.Retry("This receipt fails once.")


@receiver(delivery_finished)
def note_ack(delivery_id, result, **kwargs):
    journal.write(rules.RECEIVER, "acked", delivery_id=str(delivery_id), token=result)
