"""An actor to purge, and the actors that it sends work to. Child processes import these too."""

import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from django_actors import Actor, MessageReport, operation, outbox, query
from django_actors.exceptions import NonRetryableError, Rejected
from tests.lifecycle.actors import scripts

#: The reports that reached a `Desk` in this process.
heard = []


class Letter(BaseModel):
    text: str


class Person(Actor):
    actor_type = "forgetting.Person"

    name: str = ""

    @operation
    def run(self, script: str) -> Any:
        return scripts[script](self)

    @operation
    def rename(self, name: str) -> str:
        self.name = name
        return name

    @operation
    def fail(self, why: str) -> None:
        raise NonRetryableError(why)

    @operation
    def refuse(self, why: str) -> None:
        raise Rejected("no", why, details={"why": why})

    @operation
    def posted(self, report: outbox.DeliveryReport) -> None:
        pass


class Desk(Actor):
    """It keeps nothing of what it is told."""

    actor_type = "forgetting.Desk"

    filed: int = 0

    @operation
    def run(self, script: str) -> Any:
        return scripts[script](self)

    @operation
    def file(self, text: str) -> str:
        self.filed += 1
        return text

    @operation
    def posted(self, report: outbox.DeliveryReport[Letter, Letter], about: str = "") -> None:
        if hook := scripts.get("hearing"):
            hook(report)
        heard.append(report)

    @operation
    def answered(self, report: MessageReport, about: str = "") -> None:
        heard.append(report)


class Session(Actor):
    actor_type = "forgetting.Session"
    actor_expires_after = "90d"

    uses: int = 0

    @operation
    def run(self, script: str) -> Any:
        return scripts[script](self)

    @operation
    def use(self) -> int:
        self.uses += 1
        return self.uses

    @operation
    def posted(self, report: outbox.DeliveryReport) -> None:
        pass

    @operation
    def answered(self, report: MessageReport) -> None:
        pass

    @query
    def count(self) -> int:
        return self.uses


@outbox.channel("forgetting.letters")
def letters(delivery: outbox.ClaimedDelivery[Letter]) -> Letter:
    if delivery.payload.text.startswith("bounce"):
        raise NonRetryableError(delivery.payload.text)
    return delivery.payload


@outbox.channel("forgetting.gated", concurrency=1)
def gated(delivery):
    """Leaves a file, and then lasts until there is one named as its `gate`, if it has any."""
    folder = Path(delivery.payload["folder"])
    (folder / f"start.{delivery.recipient}.{delivery.id}").touch()
    while (gate := delivery.payload.get("gate")) and not (folder / gate).exists():
        time.sleep(0.01)
