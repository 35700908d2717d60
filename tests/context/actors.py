"""An actor and a channel that record the carried values under which they run."""

import json
import os
import signal
from contextvars import ContextVar
from pathlib import Path

from django.db import transaction
from django.utils import timezone, translation

from django_actors import Actor, MessageReport, carriers, operation, outbox, query
from django_actors.exceptions import NonRetryableError, Rejected

tenant = ContextVar("tenant")
note = ContextVar("note")
tenant_carrier = carriers.variable(tenant, isolates=True)
note_carrier = carriers.variable(note)

CARRY = [
    "tests.context.actors.tenant_carrier",
    "tests.context.actors.note_carrier",
    "django_actors.carriers.language",
    "django_actors.carriers.time_zone",
]
#: What sends and callbacks of this process have found.
found = []


def carried_values():
    zone = timezone.get_current_timezone_name()
    return [tenant.get(None), note.get(None), translation.get_language(), zone]


def leave_traces():
    tenant.set("leaked")
    translation.activate("ja")
    timezone.activate("Asia/Tokyo")


def die_once(path):
    if not Path(path).exists():
        Path(path).touch()
        os.kill(os.getpid(), signal.SIGKILL)


class Recorder(Actor):
    actor_type = "context.Recorder"
    actor_shared = True

    seen: dict[str, list] = {}

    @operation
    def look(self, label: str = "turn", failures: int = 0) -> list:
        if self.current_message.attempt <= failures:
            leave_traces()
            raise ValueError("a secret value")
        self.seen[label] = carried_values()
        return carried_values()

    @query
    def peek(self) -> list:
        return carried_values()

    @operation
    def litter(self) -> None:
        leave_traces()

    @operation
    def refuse(self) -> None:
        raise Rejected("no", "No.")

    @operation
    def call_back(self) -> None:
        transaction.on_commit(lambda: found.append(carried_values()))

    @operation
    def set_off(self, crash: str = "") -> None:
        if crash:
            die_once(f"{crash}/turn")
        self.look(failures=1)
        self.remind(self.look, after=0)("reminder")
        self.ref("other").look.using(reply_to=self.answered).enqueue()
        payload = {"failures": 1, "crash": crash}
        outbox.enqueue("context.look", payload=payload, reply_to=self.delivered)

    @operation
    def post(self, digest_key: str | None = None) -> None:
        outbox.enqueue("context.look", payload={}, digest_key=digest_key, reply_to=self.delivered)

    @operation
    def repeat(self) -> None:
        self.remind(self.look, every=3600)("repeated")

    @operation
    def answered(self, report: MessageReport) -> None:
        self.seen["message"], self.seen["its report"] = (
            report.outcome.result or [],
            carried_values(),
        )

    @operation
    def delivered(self, report: outbox.DeliveryReport) -> None:
        self.seen["delivery"], self.seen["delivery report"] = report.result or [], carried_values()


@outbox.channel("context.look", backoff=0.001, max_attempts=2, concurrency=1)
def look(delivery):
    payload, seen = delivery.payload or {}, carried_values()
    found.append(seen)
    leave_traces()
    if payload.get("crash"):
        die_once(f"{payload['crash']}/send")
    if payload.get("fatal"):
        raise NonRetryableError("a secret value")
    if delivery.attempts < payload.get("failures", 0):
        raise ValueError("a secret value")
    return seen


@look.digest
def look_at_digest(digest):
    found.append(
        [*carried_values(), json.dumps(sorted(d.payload.get("n", 0) for d in digest.deliveries))]
    )
    return found[-1]
