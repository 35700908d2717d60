"""Work that says which database it found itself on. Spawned processes know it too."""

import os
import signal
import time
from pathlib import Path
from typing import Any

import django_actors
from django_actors import Actor, MessageReport, current_database, operation, outbox, query
from tests.lifecycle.actors import scripts


class Tenant(Actor):
    actor_type = "several.Tenant"

    seen: list[str] = []

    @operation
    def run(self, script: str) -> Any:
        return scripts[script](self)

    @operation
    def note(self, what: str = "note") -> str:
        self.seen.append(f"{what} on {current_database()}")
        return self.seen[-1]

    @operation
    def start(self) -> None:
        Tenant.ref("neighbour").note.using(reply_to=self.answered).enqueue()
        outbox.enqueue("several.where", reply_to=self.posted)
        self.remind(self.note, after=0)("reminder")

    @operation
    def answered(self, report: MessageReport) -> None:
        self.seen.append(f"answered {report.outcome.result}")

    @operation
    def posted(self, report: outbox.DeliveryReport) -> None:
        self.seen.append(f"sent on {report.result}")

    @operation
    def crash_once(self, marker: str) -> str | None:
        if not Path(marker).exists():
            Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return current_database()

    @operation
    def wait_for(self, gate: str) -> None:
        Path(f"{gate}.reached").touch()
        while not Path(gate).exists():
            time.sleep(0.01)
        Tenant.ref("neighbour").note.enqueue()

    @query(live=True)
    def latest(self) -> list[str]:
        return self.seen[-1:]


def all_that_start_leads_to(alias):
    return {f"answered note on {alias}", f"sent on {alias}", f"reminder on {alias}"}


@outbox.channel("several.where")
def where(delivery):
    return current_database()


@outbox.channel("several.where-async")
async def where_async(delivery):
    return current_database()


@outbox.channel("several.relay", timeout=2, concurrency=1, backoff=0.1)
def relay(delivery):
    with django_actors.on_database(delivery.recipient):
        note = Tenant.ref("t").note.using(idempotency_key=delivery.delivery_id)
        note.enqueue("relayed")


@outbox.channel("several.located")
def located(delivery):
    return [current_database(), os.getpid()]
