"""Actors and channels that many tests share, and that spawned workers know too."""

import time
from decimal import Decimal

from django_actors import Actor, MessageReport, operation, outbox, query
from django_actors.exceptions import NonRetryableError, Rejected
from tests.testapp.models import Note


class Cart(Actor):
    items: dict[str, int] = {}
    total: Decimal = Decimal(0)

    @operation
    def add(self, sku: str, quantity: int = 1) -> int:
        if quantity < 1:
            raise Rejected("bad_quantity", "Quantity must be positive.", details={"got": quantity})
        self.items[sku] = self.items.get(sku, 0) + quantity
        return self.items[sku]

    @operation
    def charge(self, price: Decimal) -> Decimal:
        self.total += price
        return self.total

    @query
    def count(self) -> int:
        return sum(self.items.values())


class Journal(Actor):
    """Shows which turns committed, and in what order."""

    entries: list[str] = []

    @operation
    def write(self, entry: str, seconds: float = 0) -> int:
        if seconds:
            time.sleep(seconds)
        self.entries.append(entry)
        return len(self.entries)

    @operation
    def fail(self, entry: str, times: int = 1_000) -> int:
        """Writes state and a row, and then raises on its first `times` attempts."""
        self.entries.append(entry)
        Note.objects.create(text=entry)
        if self.current_message.attempt <= times:
            raise ValueError(f"cannot write {entry}")
        return len(self.entries)

    @operation
    def give_up(self) -> None:
        raise NonRetryableError("never")

    @operation
    def post(self, entry: str) -> None:
        outbox.enqueue("echo", payload={"entry": entry}, reply_to=self.posted)

    @operation
    def posted(self, report: outbox.DeliveryReport) -> None:
        self.entries.append(f"delivery {report.status}")

    @operation
    def heard(self, report: MessageReport) -> None:
        self.entries.append(f"message {report.outcome.status}")

    @query
    def read(self) -> list[str]:
        return self.entries


@outbox.channel("echo")
def echo(delivery):
    return delivery.payload


@echo.digest
def echo_digest(digest):
    return len(digest.deliveries)
