"""Store a message for later. It touches no instance row, so it never waits for a turn."""

from __future__ import annotations

from uuid import UUID

from django_actors import clock
from django_actors.backoff import Deadline
from django_actors.db import Busy, Database
from django_actors.db.rows import BY_ID, MESSAGE, MessageRow
from django_actors.exceptions import MailboxFull
from django_actors.models import Message
from django_actors.registry import actor_types
from django_actors.services.keys import find_original


def enqueue(db: Database, message: MessageRow, deadline: Deadline, *, again: bool = False) -> UUID:
    """Give the request id that stands for the message: its own, or the one its key already has.

    `again` says that an earlier try may have committed unheard.
    """

    def attempt() -> UUID:
        nonlocal again
        repeated, again = again, True
        with db.writing(deadline.remaining):
            if repeated and is_stored(message):
                return message.request_id
            if original := find_original(message):
                return original.request_id
            require_room(message)
            unique = repeated or message.idempotency_key is not None
            if db.insert(MESSAGE, message.columns(clock.now()), unique=unique):
                if message.due_at is None:
                    db.hint()
                return message.request_id
            if original := find_original(message):
                return original.request_id
        raise Busy(f"The key's message on {message.address} could not be read back.")

    return db.retrying(attempt, deadline)


def is_stored(message: MessageRow) -> bool:
    return Message.objects.filter(request_id=message.request_id).exists()


def require_room(message: MessageRow) -> None:
    limit = actor_types[message.address.actor_type].cls.max_mailbox_length
    if limit is None:
        return
    mail = Message.objects.of(message.address).filter(position__gte=BY_ID)
    if mail.order_by("position", "id").values_list("pk")[limit - 1 : limit]:
        raise MailboxFull(
            f"{message.address} has {limit:,} messages waiting, which is its max_mailbox_length. "
            "Nothing was stored."
        )
