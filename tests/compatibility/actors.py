"""The project whose work the releases stored. Stored rows use these names, so only add to it."""

import os
import signal
from datetime import UTC, datetime

from django_actors import Actor, MessageReport, operation, outbox, query
from django_actors.exceptions import Rejected
from tests.compatibility.recording import TROUBLE, WORKER_PID
from tests.compatibility.values import Things

#: The clock stands here while a release is recorded. Tests count from it, and never from today.
RECORDED_AT = datetime(2025, 1, 6, 12, tzinfo=UTC)


class Logbook(Actor):
    """Its lines show what ran, in which order and how often."""

    lines: list[str] = []

    @operation
    def note(self, text: str) -> int:
        self.lines.append(text)
        return len(self.lines)

    @operation
    def flaky(self, text: str) -> int:
        if TROUBLE in os.environ:
            raise OSError("out of ink")
        return self.note(text)

    @operation
    def fatal(self, text: str) -> int:
        if TROUBLE in os.environ:
            # The worker first, or it would outlive a child process that it had sent to run this.
            for pid in int(os.environ[WORKER_PID]), os.getpid():
                os.kill(pid, signal.SIGKILL)
        return self.note(text)

    @operation
    def refuse(self) -> None:
        raise Rejected("closed", "The book is closed.", {"until": 9})

    @operation
    def measure(self, text: str) -> int:
        return len(text)

    @query
    def count(self) -> int:
        return len(self.lines)

    @operation
    def forward(self, to: str, text: str) -> None:
        Logbook.ref(to).note.using(reply_to=self.heard).enqueue(text)

    @operation
    def post(self, text: str) -> None:
        outbox.enqueue("bulletin", recipient=text, payload=text, reply_to=self.delivered)

    @operation
    def heard(self, report: MessageReport) -> None:
        outcome = report.outcome
        detail = outcome.rejection.code if outcome.rejection else outcome.result
        self.note(f"{outcome.status}: {detail!r}")

    @operation
    def delivered(self, report: outbox.DeliveryReport) -> None:
        self.note(f"{report.payload} {report.status}: {report.error or report.result}")

    @operation
    def plan(self, name: str, when: dict[str, str]) -> None:
        self.remind(self.note, name=name, **when)(name)

    @operation
    def drop(self, name: str) -> bool:
        return self.cancel_reminder(name)


class Cabinet(Actor):
    state_version = 2
    things: Things | None = None

    @classmethod
    def migrate_state(cls, version, state):
        raise AssertionError(f"The state was stored at version 2, and read at {version}.")

    @operation
    def store(self, things: Things) -> Things:
        self.things = things
        return things


@outbox.channel("bulletin")
def bulletin(delivery):
    return "sent"


@bulletin.digest
def bulletin_digest(digest):
    return [delivery.payload for delivery in digest.deliveries]


@outbox.channel("courier")
def courier(delivery):
    return "sent"
