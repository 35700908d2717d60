"""Send, run, claim and ack for real, in a transaction that is then rolled back.

Signals, log records and wake-ups all wait for a commit, so none is sent.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from django_actors.codec import dumps
from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.inspection import Problem
from django_actors.deliveries import enqueue as outbox
from django_actors.deliveries.ack import ack_many
from django_actors.deliveries.claim import Claim
from django_actors.identifiers import Address, new_uuid
from django_actors.mailbox.call import call
from django_actors.mailbox.enqueue import enqueue
from django_actors.mailbox.store import instances
from django_actors.mailbox.store.instances import Only
from django_actors.mailbox.store.rows import MessageRow
from django_actors.models import Delivery, Instance, Message
from django_actors.records import Success
from django_actors.registry import ActorType, Channel, Operation, actor_types
from django_actors.registry.options import Options

# An accent, a character outside the BMP and a trailing space: what a database may not keep.
_TEXT = "\u00e1\U0001f3ad "
_NAME = "django_actors.doctor"
_NOTHING = "SELECT 1", ()


class _Probe:
    """Not an `Actor`, since defining one would register it for good."""

    state_version = max_attempts = 1
    max_mailbox_length = None
    heard: str

    def hear(self, text: str) -> str:
        self.heard += text
        return self.heard

    def actor_before_save(self) -> None:
        pass


def round_trip(db: Database) -> Iterator[Problem]:
    address, retrier = Address(_NAME, f"{new_uuid().hex}{_TEXT}"), db.retrier()

    def attempt() -> list[str]:
        # A transaction's start and end travel with other statements, as in a call.
        with db.transaction(retrier.remaining, _NOTHING):
            db.end_with(_NOTHING)
        with instances.holding(db, address, retrier.remaining, Only.IDLE):
            wrong = [*_messages(db, address), *_delivery(db)]
            db.roll_back()
        return wrong

    with _probe_type():
        wrong = retrier.run(attempt)
    for text in wrong:
        yield Problem(
            text,
            "Use UTF-8 for the database and its connection (utf8mb4 on MySQL), and remove any "
            "trigger or rule that changes the django_actors tables.",
            unsound=True,
        )


@contextmanager
def _probe_type() -> Iterator[None]:
    hear = Operation(_NAME, "hear", _Probe.hear, is_query=False, options=Options())
    actor_types[_NAME] = ActorType(_Probe, _NAME, {"heard": ""}, {"hear": hear})  # type: ignore[arg-type]
    try:
        yield
    finally:
        del actor_types[_NAME]


def _messages(db: Database, address: Address) -> Iterator[str]:
    """The call has to run the enqueued message first."""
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


def _delivery(db: Database) -> Iterator[str]:
    delivery = outbox.enqueue(db, Channel(_NAME, str), recipient=_TEXT, payload=_TEXT)
    claimed = Claim(db, _NAME, 1, 60, [_NAME]).once()
    ack_many(db, [(record, Success(record.payload)) for record in claimed])
    sent = Delivery.objects.on(db).filter(pk=delivery.pk)
    if (stored := list(sent.values_list("status", "result"))) != [("success", _TEXT)]:
        yield f"A delivery was claimed and acked, but came back as {stored!r}."
