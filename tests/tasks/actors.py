import asyncio
import os
import signal
from pathlib import Path

from django.utils import translation

from django_actors import Actor, MessageReport, operation, outbox, query
from django_actors.exceptions import NonRetryableError, Rejected
from tests.tasks.framework import task

ran = []


@task
def add(a, b=0):
    return a + b


@task
def echo(value):
    ran.append(value)
    return value


@task
async def halve(number):
    await asyncio.sleep(0)
    return number / 2


@task
def fail(for_good=False):
    raise NonRetryableError("never") if for_good else LookupError("not yet")


@task
def give_a_set():
    return {1}


@task
def language():
    return translation.get_language()


@task(takes_context=True)
def succeed_on(context, attempt):
    if context.attempt < attempt:
        raise LookupError(context.attempt)
    mine = context.task_result
    return [context.attempt, mine.id, mine.status, mine.task.priority, mine.task.queue_name]


@task(takes_context=True)
def crash_once(context, marker):
    if not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return context.attempt


def not_a_task(*args):
    ran.append("not a task")


class Clerk(Actor):
    actor_type = "tasks.Clerk"

    notes: list[str] = []

    @operation(internal=True)
    def note(self, text: str = "tick") -> str:
        self.notes.append(text)
        return text

    @operation
    def delegate(self, text: str, regret: bool = False) -> None:
        echo.enqueue(text)
        if regret:
            raise Rejected("regret", "No.")

    @operation
    def task_ended(self, report: outbox.DeliveryReport) -> None:
        self.notes.append(f"{report.status} {report.result}")

    @operation
    def order_ended(self, report: outbox.DeliveryReport, order: int) -> None:
        self.notes.append(f"order {order}: {report.result}")

    @operation
    def message_ended(self, report: MessageReport) -> None:
        self.notes.append(f"heard {report.outcome.result}")

    @query
    def sneak(self) -> None:
        echo.enqueue("from a query")


class Narrow(Actor):
    actor_type = "tasks.Narrow"
    max_mailbox_length = 1

    count: int = 0

    @operation
    def tick(self) -> None:
        self.count += 1
