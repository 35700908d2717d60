"""A mailbox's order, and keeping it in the workers' sight. The instance must be locked.

A mailbox with anything in it always has a message that is ready or has a due time.
"""

from __future__ import annotations

from collections.abc import Sequence

from django_actors.db import Database, statements
from django_actors.db.rows import BY_ID, INSTANCE, MESSAGE, NO_MARK, STRIDE, InstanceRow, MessageRow
from django_actors.identifiers import Address
from django_actors.models import Message
from django_actors.records import MessageStatus

PARK_CHUNK = 1000


def join(db: Database, address: Address, ids: Sequence[int]) -> None:
    """Put stored messages at the end of the mailbox, in this order."""
    mail = Message.objects.of(address).order_by("-position", "-id").values_list("position", "id")
    last = [
        position or id_ * STRIDE
        for part in (mail.filter(position=BY_ID), mail.filter(position__gt=BY_ID))
        for position, id_ in part[:1]
    ]
    for position, id_ in enumerate(ids, start=max(last, default=0) + 1):
        columns = {"status": MessageStatus.PENDING.value, "ready": 1, "due_at": None}
        db.update(MESSAGE, [id_], {**columns, "position": position})


def park(db: Database, head: MessageRow) -> int:
    """Hide some of the mail behind a blocked message from polls, which it would only slow."""
    ready = Message.objects.of(head.address).filter(ready=1).values_list("pk", flat=True)
    return db.update(MESSAGE, list(ready[:PARK_CHUNK]), {"ready": None})


def unpark(db: Database, head: MessageRow) -> None:
    if head.id is not None and not head.ready and head.due_at is None:
        db.update(MESSAGE, [head.id], {"ready": 1})


def mend(db: Database, address: Address, instance: InstanceRow) -> None:
    """Call after taking messages out from anywhere but the front."""
    if mail := statements.read_mailbox(db, address, 1):
        unpark(db, mail[0])
    elif instance.started_by:
        # No worker will come for an empty mailbox, and callers keep off a marked one.
        db.update(INSTANCE, [instance.id], NO_MARK)
