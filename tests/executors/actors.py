"""The channels and actors that every process of a worker imports. The tasks are in `tasks.py`."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from decimal import Decimal

from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection, transaction
from pydantic import BaseModel, SecretStr, field_serializer

from django_actors import Actor, carriers, current_database, operation, outbox
from django_actors.outbox import ClaimedDelivery, DeliveryReport
from tests.executors.probes import Probe, has_flag
from tests.testapp.models import Note

#: The beginning of the name of each channel here.
PREFIX = "executors."

while has_flag("slow-project"):
    time.sleep(0.02)
if has_flag("broken-project"):
    raise RuntimeError("The project is half deployed.")
if getattr(settings, "TEST_SPANS_FILE", None):
    from tests.executors.tracing import export_spans

    export_spans(settings.TEST_SPANS_FILE)
if idle_seconds := getattr(settings, "TEST_CHILD_IDLE_SECONDS", None):
    from unittest import mock

    mock.patch("django_actors.worker.process_state._EXECUTOR_IDLE_SECONDS", idle_seconds).start()

tenant = ContextVar("tenant", default=None)
tenant_carrier = carriers.variable(tenant, isolates=True)

warm_executor = ThreadPoolExecutor(1)
warm_executor.submit(int).result()


class LoopBoundClient:
    """Like `httpx.AsyncClient`, it works only on the event loop that first used it."""

    loop = None

    async def get(self):
        self.loop = self.loop or asyncio.get_running_loop()
        answer = self.loop.create_future()
        self.loop.call_soon(answer.set_result, os.getpid())
        return await answer


client = LoopBoundClient()


def spoil_connection(how):
    """Leave the connection in a state in which the next write would be lost or refused."""
    if how == "autocommit off":
        transaction.set_autocommit(False)
    elif how == "open atomic block":
        transaction.atomic().__enter__()
    elif how == "closed by the driver":
        connection.ensure_connection()
        connection.connection.close()
    else:
        statements = {
            "postgresql": "SET default_transaction_read_only = on",
            "mysql": "SET SESSION TRANSACTION READ ONLY",
            "sqlite": "PRAGMA query_only = ON",
        }
        with connection.cursor() as cursor:
            cursor.execute(statements[connection.vendor])


def block(probe):
    """Run until the gate opens, whatever is raised meanwhile."""
    probe = Probe(probe)
    probe.note("start")
    while not probe.is_open:
        try:
            probe.wait_at_gate()
        except BaseException as error:
            probe.note(type(error).__name__)
    probe.note("end")


@outbox.channel("executors.plain", concurrency=2, timeout=0.3, backoff=0)
def plain(delivery):
    if delivery.payload:
        block(delivery.payload)
    return os.getpid()


@outbox.channel("executors.one-slot", concurrency=1)
def one_slot(delivery):
    return os.getpid()


@outbox.channel("executors.crashing", timeout=None)
def crashing(delivery):
    """Crash, or with a probe wait at its gate."""
    if delivery.payload == "once":
        # A cancelled send is not run again, which saves the test a child process.
        outbox.cancel(delivery.delivery_id, interrupt=True)
    if delivery.payload in ("once", "always"):
        os.kill(os.getpid(), signal.SIGKILL)
    block(delivery.payload)
    return os.getpid()


@outbox.channel("executors.async", max_attempts=1, timeout=None)
async def asynchronous(delivery):
    """Take each step that the payload lists as a name and an argument."""
    steps = {
        "spoil": sync_to_async(spoil_connection),
        "write": lambda text: Note.objects.acreate(text=text),
        "note": sync_to_async(lambda probe: Probe(probe).note("start"), thread_sensitive=False),
        "wait": lambda probe: Probe(probe).await_at_gate(),
    }
    for name, argument in delivery.payload:
        await steps[name](argument)
    return await client.get()


@outbox.channel("executors.ordered-async", timeout=1, max_in_flight=1, max_attempts=2, backoff=0)
async def ordered_async(delivery):
    probe, how = delivery.payload
    if how == "to_thread":
        await asyncio.to_thread(block, probe)
    else:
        await sync_to_async(block)(probe)


@outbox.channel("executors.crowded", concurrency=128)
def crowded(delivery):
    time.sleep(0 if Probe(delivery.payload).is_open else 0.5 + delivery.id % 100 / 100)


@crowded.digest
def crowded_digest(digest):
    return len(digest.deliveries)


@outbox.channel("executors.large")
def large(delivery):
    if delivery.payload:
        block(delivery.recipient)


class Receipt(BaseModel):
    """A result whose encoding raises, or waits at a probe's gate."""

    text: str

    @field_serializer("text")
    def serialize(self, text):
        if text == "raise":
            raise LookupError("The receipt cannot be written.")
        if text:
            block(text)
        return text


@outbox.channel("executors.encoding")
def encoding(delivery: ClaimedDelivery[str]) -> Receipt:
    return Receipt(text=delivery.payload)


class Payment(BaseModel):
    amount: Decimal
    card: SecretStr


class Confirmation(BaseModel):
    doubled: Decimal
    token: SecretStr
    pid: int


@outbox.channel("executors.pay", executor="process", concurrency=1, max_attempts=1)
def pay(delivery: ClaimedDelivery[Payment]) -> Confirmation:
    amount, card = delivery.payload.amount, delivery.payload.card.get_secret_value()
    if delivery.recipient == "raise":
        raise ValueError(f"{card} was declined")
    if delivery.recipient == "dead":
        return outbox.Dead(f"{card} was declined")
    if delivery.recipient == "suppressed":
        return outbox.Suppressed(f"{card} was declined")
    return Confirmation(doubled=amount * 2, token=SecretStr(card[::-1]), pid=os.getpid())


@pay.digest
def pay_together(digest):
    total = sum(each.payload.amount for each in digest.deliveries)
    return Confirmation(doubled=total * 2, token=SecretStr("together"), pid=os.getpid())


class Cashier(Actor):
    actor_type = "executors.Cashier"

    @operation
    def ping(self) -> str:
        return current_database()

    @operation
    def paid(self, report: DeliveryReport[Payment, Confirmation]) -> None:
        Note.objects.create(text=f"{self.actor_id} {report.result.doubled!r} {tenant.get()}")

    @operation
    def crash_once(self, probe: str) -> int:
        Probe(probe).note("start")
        if len(Probe(probe).events) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return warm_executor.submit(os.getpid).result()
