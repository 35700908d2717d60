"""A second project, which uses what 0.1 lacks. Stored rows use these names, so only add to it."""

import base64
import contextlib
from contextvars import ContextVar
from decimal import Decimal
from functools import partial

from django.conf import settings
from django.test import override_settings
from pydantic import BaseModel, SecretStr

from django_actors import Actor, carriers, operation, outbox, schedule
from tests.compatibility.actors import Logbook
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


@task
def divide(number, by):
    return number / by


def declare_schedules():
    schedule(Logbook.ref("scheduled").note, name="every", every="6h")("every")
    schedule(divide, name="cron", cron="0 6 * * *", timezone="Europe/Berlin")(9, by=3)


@contextlib.contextmanager
def configured():
    actors = {
        "CARRY": [carriers.variable(tenant, isolates=True)],
        "ENCRYPTION_KEYS": [base64.urlsafe_b64encode(b"only for tests".ljust(32)).decode()],
    }
    with override_settings(
        DJANGO_ACTORS=settings.DJANGO_ACTORS | actors, TASKS={"default": ours()}
    ):
        yield


@contextlib.contextmanager
def serving(name):
    token = tenant.set(name)
    try:
        yield
    finally:
        tenant.reset(token)
