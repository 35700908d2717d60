"""A second project, which uses what 0.1 lacks. Stored rows use these names, so only add to it."""

import base64
import contextlib
import os
from contextvars import ContextVar
from decimal import Decimal
from functools import partial
from unittest import mock

from django.conf import settings
from django.db import connection
from django.test import override_settings
from opentelemetry.sdk.trace import TracerProvider
from pydantic import BaseModel, SecretStr

from django_actors import Actor, MessageReport, carriers, operation, outbox, query, schedule
from tests.compatibility.actors import Logbook
from tests.compatibility.recording import TROUBLE
from tests.tasks.framework import ours, task

tenant = ContextVar("tenant")


class Form(BaseModel):
    amount: Decimal
    remark: str = ""
    pin: SecretStr | None = None


def read(form):
    """What a form holds, in words: the fields that were given, and the tenant."""
    given = form.model_dump(exclude_unset=True, exclude={"pin"})
    pin = form.pin and form.pin.get_secret_value()
    return f"{given} {pin} {tenant.get(None)}"


@outbox.channel("teller")
def teller(delivery: outbox.ClaimedDelivery[Form]) -> str:
    return read(delivery.payload)


@outbox.channel("conveyor")
def conveyor(delivery):
    return "sent"


@outbox.channel("turnstile", rate_per_key="1/h")
def turnstile(delivery):
    return "sent"


@outbox.channel("ferry", rate="1/h")
def ferry(delivery):
    return "sent"


class Desk(Actor):
    form: Form | None = None
    receipts: list[str] = []

    @operation
    def file(self, form: Form) -> str:
        self.form = form
        return read(form)

    @operation
    def pay(self, order: int) -> None:
        teller.enqueue(payload=self.form, reply_to=partial(self.paid, order=order))

    @operation
    def paid(self, report: outbox.DeliveryReport[Form, str], order: int) -> None:
        self.receipts.append(f"{order}: {report.result}")

    @operation
    def tell(self, book: str, text: str) -> None:
        Logbook.ref(book).note.using(idempotency_key=text).enqueue(text)


class Visitor(Actor):
    """An actor that can be watched, and that expires."""

    actor_expires_after = "30d"
    visits: int = 0

    @operation
    def visit(self) -> None:
        self.visits += 1

    @query(live=True)
    def count(self) -> int:
        return self.visits


class Clerk(Actor):
    """Its lines show which of its operations ran, and what reports told them."""

    lines: list[str] = []

    @operation
    def ask(self, book: str, text: str) -> None:
        reply_to = partial(self.answered, topic=text)
        Logbook.ref(book).note.using(reply_to=reply_to).enqueue(text)

    @operation
    def answered(self, report: MessageReport, topic: str) -> None:
        self.lines.append(f"{topic}: {report.outcome.status}")

    @operation
    def lose_connection(self) -> None:
        if TROUBLE in os.environ:
            connection.close()
            raise OSError("The connection is closed.")
        self.lines.append("reconnected")

    @operation
    def plan(self) -> None:
        self.remind(self.fail_once, name="plan", after=1)()

    @operation(max_attempts=1)
    def fail_once(self) -> None:
        if TROUBLE in os.environ:
            raise OSError("out of ink")
        self.lines.append("reminded")

    @operation
    def drop_plan(self) -> bool:
        return self.cancel_reminder("plan")


@task
def divide(number, by):
    return number / by


def declare_schedules():
    schedule(Logbook.ref("scheduled").note, name="every", every="6h")("every")
    schedule(divide, name="cron", cron="0 6 * * *", timezone="Europe/Berlin")(9, by=3)


def no_endpoint(delivery):
    """A webhook can be enqueued, and is never sent anywhere."""


@contextlib.contextmanager
def configured():
    actors = {
        "CARRY": [carriers.variable(tenant, isolates=True)],
        "ENCRYPTION_KEYS": [base64.urlsafe_b64encode(b"only for tests".ljust(32)).decode()],
        "WEBHOOK_ENDPOINT": f"{__name__}.no_endpoint",
    }
    with override_settings(
        DJANGO_ACTORS=settings.DJANGO_ACTORS | actors, TASKS={"default": ours()}
    ):
        yield


@contextlib.contextmanager
def tracing():
    """Turn telemetry on, and yield its tracer provider. The process's own provider is not set."""
    provider = TracerProvider(shutdown_on_exit=False)
    with (
        override_settings(DJANGO_ACTORS=settings.DJANGO_ACTORS | {"TELEMETRY": True}),
        mock.patch("opentelemetry.trace.get_tracer_provider", return_value=provider),
    ):
        yield provider


@contextlib.contextmanager
def serving(name):
    token = tenant.set(name)
    try:
        yield
    finally:
        tenant.reset(token)
