"""An actor whose messages end however a test asks, and the ways to prune them."""

import io
from contextlib import suppress
from decimal import Decimal

from django.core.management import call_command

from django_actors import Actor, operation, query
from django_actors.exceptions import MessageFailed, NonRetryableError, Rejected
from django_actors.models import Instance
from django_actors.testing import drain

ENDINGS = ["completed", "rejected", "dead"]

#: One entry for each time that `Till.pay` started, committed or not.
starts = []


class Till(Actor):
    actor_type = "lookup.Till"

    payments: int = 0

    @operation
    def pay(self, owner: str = "ada", ending: str = "completed", memo: str = "") -> int:
        starts.append(self.current_message.request_id)
        self.payments += 1
        if ending == "rejected":
            raise Rejected("declined", "The card was declined.", details={"owner": owner})
        if ending == "dead":
            raise NonRetryableError("The till is jammed.")
        return self.payments

    @operation
    def refund(self, owner: str = "ada", ending: str = "completed", memo: str = "") -> None:
        self.payments -= 1

    @operation
    def weigh(self, price: Decimal, tags: set[str], sizes: dict[str, float]) -> Decimal:
        self.payments += 1
        return price

    @query
    def balance(self, owner: str = "ada") -> int:
        return self.payments


def finish(till, key, how="call", **arguments):
    """Bring one payment to its end, whichever that is."""
    pay = till.pay.using(idempotency_key=key)
    if how == "enqueue":
        pay.enqueue(**arguments)
        drain()
    else:
        with suppress(Rejected, MessageFailed):
            pay(**arguments)


def prune():
    call_command("actors_prune", "--older-than=0s", "--include-dead", stdout=io.StringIO())


def remembered(till):
    return Instance.objects.get(actor_type=till.actor_type, actor_id=till.actor_id).remembered_keys


def remembered_keys(till):
    return [entry["key"] for entry in remembered(till)]
