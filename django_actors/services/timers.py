"""Due times: a scheduled message joins its mailbox, and a failed one becomes ready again."""

from __future__ import annotations

from collections import defaultdict

from django.db.models import Q, QuerySet

from django_actors.db import Database, statements
from django_actors.db.rows import INSTANCE, MESSAGE
from django_actors.identifiers import Address
from django_actors.models import Message
from django_actors.services import mailbox
from django_actors.timing import clock

PAGE = 200
_MOST_SKIPPED = 200


def wake_due(db: Database) -> int:
    """Wake one page of what is due, passing over locked actors. Gives how many it woke."""
    skipped = Q()
    while len(skipped) < _MOST_SKIPPED:
        page = db.retrying(lambda: _due(Message.objects.filter(skipped)))  # noqa: B023
        if not page:
            break
        if woken := db.in_own_transaction(lambda: _wake_unlocked(db, page)):  # noqa: B023
            return woken
        for address in set(page.values()):
            skipped &= ~Q(**address._asdict())
    return 0


def wake_actor(db: Database, address: Address, wait: float) -> None:
    with db.transaction(wait):
        _wake_unlocked(db, _due(Message.objects.of(address)))


def _due(messages: QuerySet[Message]) -> dict[int, Address]:
    due = messages.filter(due_at__lte=clock.now()).order_by("due_at", "id")
    rows = due.values_list("pk", "actor_type", "actor_id")[:PAGE]
    return {id_: Address(*address) for id_, *address in rows}


def _wake_unlocked(db: Database, page: dict[int, Address]) -> int:
    locked = statements.lock_instances(db, list(dict.fromkeys(page.values())))
    # Read again under the locks: a turn may have moved or cancelled one since.
    ids = [id_ for id_, address in page.items() if address in locked]
    rows = Message.objects.filter(pk__in=ids).values_list("pk", "position", "due_at")
    now = clock.now()
    due = {id_: position for id_, position, at in rows if at and clock.utc(at) <= now}
    scheduled: dict[Address, list[int]] = defaultdict(list)
    for id_ in ids:
        if id_ in due and due[id_] is None:
            scheduled[page[id_]].append(id_)
    for address, joining in scheduled.items():
        mailbox.join(db, address, joining)
    retries = [id_ for id_, position in due.items() if position is not None]
    db.update(MESSAGE, retries, {"ready": 1, "due_at": None})
    db.delete(INSTANCE, [i.id for a, i in locked.items() if i.created and a not in scheduled])
    return len(due)
