"""Store a message for later. It touches no instance row, so it never waits for a turn."""

from __future__ import annotations

from typing import Any
from uuid import UUID

from django_actors.db import Busy, Database
from django_actors.db.rows import BY_ID, MESSAGE, MessageRow
from django_actors.exceptions import MailboxFull
from django_actors.models import Message
from django_actors.registry import actor_types
from django_actors.services.keys import find_original, is_remembered
from django_actors.timing import clock
from django_actors.timing.backoff import Deadline
from django_actors.turn import current_turn


def enqueue(db: Database, message: MessageRow, deadline: Deadline, *, again: bool = False) -> UUID:
    """Give the request id that stands for the message: its own, or the one its key already has.

    `again` says that an earlier try may have committed unheard.
    """

    def attempt() -> UUID:
        nonlocal again
        repeated, again = again, True
        keyed = message.idempotency_key is not None
        scope = db.transaction if keyed and not db.in_transaction else db.writing
        with scope(deadline.remaining):
            if repeated and is_stored(message):
                return message.request_id
            if original := find_original(message):
                return original.request_id
            require_room(message)
            return _insert(db, message, may_collide=keyed or repeated)

    return db.retrying(attempt, deadline)


def _insert(db: Database, message: MessageRow, *, may_collide: bool) -> UUID:
    columns = message.columns(clock.now())
    if not may_collide:
        db.execute(*db.inserting(MESSAGE, columns))
    elif earlier := _insert_once(db, message, columns):
        return earlier
    if message.due_at is None:
        db.hint(MESSAGE)
    return message.request_id


def _insert_once(db: Database, message: MessageRow, columns: dict[str, Any]) -> UUID | None:
    """Gives the request id of the message that got there first, if one did."""
    id_ = db.insert(MESSAGE, columns, unique=True)
    if id_ is None:
        if is_stored(message):
            return message.request_id
        if original := find_original(message):
            return original.request_id
        # It was not the duplicate that we expected, so let the database name what it was.
        id_ = db.insert(MESSAGE, columns)
    if id_ and is_remembered(db, message):
        # Since the key was read, another sender has run it and its row has been pruned.
        db.delete(MESSAGE, [id_])
        find_original(message)
        raise Busy(f"The key's history on {message.address} kept changing.")
    return None


def is_stored(message: MessageRow) -> bool:
    return Message.objects.filter(request_id=message.request_id).exists()


def require_room(message: MessageRow) -> None:
    limit = actor_types[message.address.actor_type].cls.max_mailbox_length
    if limit is None:
        return
    mail = Message.objects.of(message.address).filter(position__gte=BY_ID)
    turn = current_turn()
    last = limit + (turn.ended_before if turn and turn.address == message.address else 0)
    if mail.order_by("position", "id").values_list("pk")[last - 1 : last]:
        raise MailboxFull(
            f"{message.address} has {limit:,} messages waiting, which is its max_mailbox_length. "
            "Nothing was stored."
        )
