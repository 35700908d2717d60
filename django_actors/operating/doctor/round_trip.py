"""Send, run, claim and ack for real, in a transaction that is then rolled back.

Signals, log records and wake-ups all wait for a commit, so none is sent.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from django_actors.codec import dumps
from django_actors.conf import settings
from django_actors.db import Database, database
from django_actors.db.inspection import Problem
from django_actors.db.rows import DELIVERY, MessageRow
from django_actors.identifiers import Address, new_uuid
from django_actors.models import Delivery, Instance, Message
from django_actors.records import DeliveryStatus, Success
from django_actors.registry import ActorType, Operation, actor_types
from django_actors.services.ack import ack_many
from django_actors.services.call import call
from django_actors.services.enqueue import enqueue
from django_actors.timing import clock
from django_actors.timing.backoff import Deadline

# An accent, a character outside the BMP and a trailing space: what a database may not keep.
_TEXT = "\u00e1\U0001f3ad "


class _Probe:
    """Not an `Actor`, since defining one would register it for good."""

    state_version = max_attempts = 1
    max_mailbox_length = None
    heard: str

    def hear(self, text: str) -> str:
        self.heard += text
        return self.heard


def round_trip() -> Iterator[Problem]:
    db = database()

    def attempt() -> list[str]:
        wrong = [*_messages(db, name), *_delivery(db, name)]
        db.connection.set_rollback(True)
        return wrong

    with _probe_type() as name:
        wrong = db.in_own_transaction(attempt)
    for text in wrong:
        yield Problem(
            text,
            "Use UTF-8 for the database and its connection (utf8mb4 on MySQL), and remove any "
            "trigger or rule that changes the django_actors tables.",
            unsound=True,
        )


@contextmanager
def _probe_type() -> Iterator[str]:
    name = f"doctor-{new_uuid().hex}"
    hear = Operation(name, "hear", _Probe.hear, is_query=False, internal=False)
    actor_types[name] = ActorType(_Probe, name, {"heard": ""}, {"hear": hear})  # type: ignore[arg-type]
    try:
        yield name
    finally:
        del actor_types[name]


def _messages(db: Database, name: str) -> Iterator[str]:
    """The call has to run the enqueued message first."""
    address, deadline = Address(name, _TEXT), Deadline(settings.CALL_TIMEOUT)
    arguments = dumps({"text": _TEXT})
    enqueue(db, MessageRow(new_uuid(), address, "hear", arguments, _TEXT), deadline)
    call(db, MessageRow(new_uuid(), address, "hear", arguments, is_call=True), deadline)
    stored = Message.objects.of(address).order_by("pk").values_list("actor_id", "status", "result")
    if list(stored) != [(_TEXT, "completed", _TEXT), (_TEXT, "completed", _TEXT * 2)]:
        yield f"Two messages were run, but came back as {list(stored)!r}."
    states = list(Instance.objects.filter(actor_type=name).values_list("state", flat=True))
    if states != [{"heard": _TEXT * 2}]:
        yield f"An actor's state was stored, but came back as {states!r}."


def _delivery(db: Database, name: str) -> Iterator[str]:
    now, id_ = clock.now(), new_uuid()
    columns = {"delivery_id": id_, "channel": name, "recipient": _TEXT, "digested": False}
    waiting = {"status": DeliveryStatus.PENDING.value, "created_at": now, "next_attempt_at": now}
    db.insert(DELIVERY, {**columns, **waiting, "payload": dumps(_TEXT)})
    claimed = Delivery.objects.claim(node_id=name, channels=[name])
    ack_many((record, Success(record.payload)) for record in claimed)
    sent = Delivery.objects.filter(delivery_id=id_)
    if (stored := list(sent.values_list("status", "result"))) != [("success", _TEXT)]:
        yield f"A delivery was claimed and acked, but came back as {stored!r}."
