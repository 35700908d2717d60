"""The doctor's end-to-end check: run two messages and one delivery on the real database.

It finds a database that changes what the library stores, for example through its character set or
a trigger. Everything happens in a transaction that is then rolled back. Signals, log records and
notifications all wait for a commit, so none is sent.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from django_actors.codec import dumps
from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.inspection import Problem
from django_actors.db.statements import DO_NOTHING
from django_actors.deliveries import enqueue as outbox
from django_actors.deliveries.ack import ack_many
from django_actors.deliveries.claim import claim
from django_actors.deliveries.claim_request import ClaimRequest
from django_actors.deliveries.fairness import FairnessState
from django_actors.identifiers import Address, new_uuid
from django_actors.mailbox.call import call
from django_actors.mailbox.enqueue import enqueue
from django_actors.mailbox.store import instances
from django_actors.mailbox.store.instances import LockIf
from django_actors.mailbox.store.rows import MessageRow
from django_actors.models import Delivery, Instance, Message
from django_actors.records import Success
from django_actors.registry import ActorType, Channel, Operation, actor_types
from django_actors.registry.operations import OperationOptions

#: Text that a badly configured database changes: an accent, an emoji and a trailing space.
_TEXT = "\u00e1\U0001f3ad "
#: The name of the probe's actor type, of its channel, and of its claimer.
_NAME = "django_actors.doctor"


class _Probe:
    """The actor that the check calls. A real `Actor` subclass would stay registered for good."""

    state_version = max_attempts = 1
    max_mailbox_length = None
    heard: str

    def hear(self, text: str) -> str:
        self.heard += text
        return self.heard

    def actor_before_save(self) -> None:
        pass


def round_trip(db: Database) -> Iterator[Problem]:
    """Yield a problem for each value that does not read back as it was stored."""
    address, retrier = Address(_NAME, f"{new_uuid().hex}{_TEXT}"), db.retrier()

    def attempt() -> list[str]:
        # A call may send BEGIN and COMMIT in one round trip with other statements. The probe below
        # never commits, so that is tried here.
        with db.transaction(retrier.remaining, DO_NOTHING):
            db.execute_last(DO_NOTHING)
        with instances.lock(db, address, retrier.remaining, LockIf.IDLE):
            differences = [*_check_messages(db, address), *_check_delivery(db)]
            db.roll_back()
        return differences

    with _registered_probe():
        differences = retrier.run(attempt)
    for text in differences:
        yield Problem(
            text,
            "Use UTF-8 for the database and its connection (utf8mb4 on MySQL), and remove any "
            "trigger or rule that changes the django_actors tables.",
            unsound=True,
        )


@contextmanager
def _registered_probe() -> Iterator[None]:
    """Register the probe as an actor type while the block runs."""
    hear = Operation(_NAME, "hear", _Probe.hear, is_query=False, options=OperationOptions())
    actor_types[_NAME] = ActorType(_Probe, _NAME, {"heard": ""}, {"hear": hear})  # type: ignore[arg-type]
    try:
        yield
    finally:
        del actor_types[_NAME]


def _check_messages(db: Database, address: Address) -> Iterator[str]:
    """Enqueue one message, and make a call that has to run it first. Yield what differs."""
    timeout, id_ = settings.CALL_TIMEOUT, address.actor_id
    arguments = dumps({"text": _TEXT})
    enqueue(db, MessageRow(new_uuid(), address, "hear", arguments, _TEXT), timeout)
    call(db, MessageRow(new_uuid(), address, "hear", arguments, is_call=True), timeout)
    messages = Message.objects.of(db, address).order_by("pk")
    stored = messages.values_list("actor_id", "status", "result")
    if list(stored) != [(id_, "completed", _TEXT), (id_, "completed", _TEXT * 2)]:
        yield f"Two messages were run, but came back as {list(stored)!r}."
    instance = Instance.objects.on(db).filter(**address._asdict())
    states = list(instance.values_list("state", flat=True))
    if states != [{"heard": _TEXT * 2}]:
        yield f"An actor's state was stored, but came back as {states!r}."


def _check_delivery(db: Database) -> Iterator[str]:
    """Enqueue, claim and ack one delivery. Yield what differs."""
    delivery = outbox.enqueue(db, Channel(_NAME, str), recipient=_TEXT, payload=_TEXT)
    request = ClaimRequest(
        node_id=_NAME, limit=1, ttl=timedelta(minutes=1), channels=[_NAME], fairness=FairnessState()
    )
    claimed = claim(db, request).claimed
    ack_many(db, [(record, Success(record.payload)) for record in claimed])
    sent = Delivery.objects.on(db).filter(pk=delivery.pk)
    if (stored := list(sent.values_list("status", "result"))) != [("success", _TEXT)]:
        yield f"A delivery was claimed and acked, but came back as {stored!r}."
