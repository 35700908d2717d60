"""Actors for the tests of time and lifecycle. Spawned processes know them too."""

from datetime import datetime
from decimal import Decimal
from typing import Any

from django.utils import timezone

from django_actors import Actor, MessageReport, operation, outbox, query
from django_actors.exceptions import NonRetryableError, Rejected
from django_actors.testing import drain
from tests.testapp.models import Note

#: What `Alarm.run` does, by name, so that a test can write a turn's code in place.
scripts = {}
#: Labels on which `Alarm.ring` raises, and what.
faults = {}


class Alarm(Actor):
    actor_type = "LifecycleAlarm"
    max_attempts = 2

    rung: list[str] = []
    times: list[datetime] = []
    paid: Decimal = Decimal(0)

    @operation
    def run(self, script: str) -> Any:
        return scripts[script](self)

    @operation
    def ring(self, label: str = "ring") -> None:
        if label in faults:
            raise faults[label]
        self.rung.append(label)
        self.times.append(timezone.now())

    @operation
    def pay(self, amount: Decimal) -> None:
        self.paid += amount

    @operation(internal=True)
    def secret(self) -> None:
        self.rung.append("secret")

    @operation
    def note(self) -> None:
        """The unique text makes a second run fail where it would be seen."""
        Note.objects.create(text=f"{self.actor_id} {len(self.rung)}")
        self.rung.append("note")

    @operation
    def heard(self, report: MessageReport) -> None:
        self.rung.append(f"message {report.outcome.status}")

    @operation
    def posted(self, report: outbox.DeliveryReport) -> None:
        self.rung.append(f"delivery {report.status}")

    @query
    def peek(self, script: str) -> Any:
        return scripts[script](self)


class NarrowAlarm(Alarm):
    actor_type = "LifecycleNarrowAlarm"
    max_mailbox_length = 1


class Profile(Actor):
    """Version 1 had `name`. Version 2 split it. Version 3 made `credit` a Decimal, from cents."""

    actor_type = "LifecycleProfile"
    state_version = 3

    first: str = ""
    last: str = ""
    credit: Decimal = Decimal(0)

    @classmethod
    def migrate_state(cls, version, state):
        if hook := scripts.get("migrating"):
            hook(state)
        if version == 1:
            state["first"], state["last"] = state.pop("name").split()
        else:
            state["credit"] = str(Decimal(state.pop("cents")) / 100)
        return state

    @operation
    def add(self, amount: Decimal) -> Decimal:
        self.credit += amount
        return self.credit

    @operation
    def refuse(self) -> None:
        raise Rejected("no", "No.")

    @operation
    def run(self, script: str) -> Any:
        return scripts[script](self)

    @query
    def full_name(self) -> str:
        return f"{self.first} {self.last}"


def script(function):
    """A name for `run` or `peek` to call `function(self)` by."""
    name = f"script {len(scripts)}"
    scripts[name] = function
    return name


def turn(actor, function):
    """Run `function(self)` as a turn of the actor, now."""
    return actor.run(script(function))


def dead_message(actor, label="ring", **options):
    """A `ring` that has died, and would succeed if it ran again."""
    faults[label] = NonRetryableError("out of order")
    message = actor.ring.using(**options).enqueue(label)
    drain()
    del faults[label]
    assert message.outcome().status == "dead"
    return message
