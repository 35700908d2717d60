"""Actors that record the order in which they run."""

import io
import time
from datetime import timedelta

import time_machine
from django.core.management import call_command
from django.utils import timezone

from django_actors import Actor, MessageReport, operation

ran = []


class Chore(Actor):
    actor_type = "order.Chore"

    @operation
    def do(self, label: str = "", seconds: float = 0) -> None:
        ran.append(label or self.actor_id)
        time.sleep(seconds)

    @operation(priority=7)
    def urgent(self) -> None:
        ran.append(self.actor_id)

    @operation
    def plan(self) -> None:
        self.remind(self.urgent, every="1h")()

    @operation
    def stumble(self) -> None:
        if self.current_message.attempt == 1:
            raise ValueError

    @operation
    def heard(self, report: MessageReport) -> None:
        ran.append("report")


class Errand(Chore):
    actor_type = "order.Errand"


def burst(*arguments, threads=1, **options):
    output = io.StringIO()
    call_command("actors_worker", "--burst", *arguments, threads=threads, stdout=output, **options)


def send(actor_id, priority=None, kind=Chore, **arguments):
    return kind.ref(actor_id).do.using(priority=priority).enqueue(**arguments)


def hours_later(hours):
    return time_machine.travel(timezone.now() + timedelta(hours=hours))
