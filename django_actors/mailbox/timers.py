"""Due times: a scheduled message joins its mailbox, and a failed one becomes ready again.

Neither takes the actor's lock, so no actor is too busy for it.
"""

from collections import defaultdict
from functools import partial

from django.db.models import Q, QuerySet

from django_actors.db import Database
from django_actors.db.statements import adapt
from django_actors.db.tables import MESSAGE
from django_actors.identifiers import Address
from django_actors.mailbox.store.messages import MessageStore
from django_actors.models import Message
from django_actors.records import MessageStatus
from django_actors.timing import clock

PAGE = 200
_MOST_SKIPPED = 200


def wake_due(db: Database) -> int:
    """Wake one page of what is due, passing over locked rows. Gives how many it woke."""
    retrier, skipped = db.retrier(), Q()
    while len(skipped) < _MOST_SKIPPED:
        page = db.retrying(partial(_due, db, Message.objects.on(db).filter(skipped)))
        if not page:
            break
        if woken := retrier.run(partial(_wake, db, page, retrier.remaining)):
            return woken
        for address in set(page.values()):
            skipped &= ~Q(**address._asdict())
    return 0


def wake_actor(db: Database, address: Address, wait: float) -> None:
    _wake(db, _due(db, Message.objects.of(db, address)), wait)


def _due(db: Database, messages: QuerySet[Message]) -> dict[int, Address]:
    now = clock.for_waking(clock.now(db))
    if not clock.is_settled(db):
        return {}
    due = messages.filter(due_at__lte=now).order_by("due_at", "id")
    rows = due.values_list("pk", "actor_type", "actor_id")[:PAGE]
    return {id_: Address(*address) for id_, *address in rows}


def _wake(db: Database, page: dict[int, Address], wait: float) -> int:
    if not page:
        return 0
    with db.transaction(wait):
        # Asked again under the locks: a turn may have moved or cancelled one since.
        is_due = "due_at <= %s", [adapt(clock.for_waking(clock.now(db)))]
        locked = db.lock(MESSAGE, list(page), "id, status", is_due, wait=False)
        statuses: dict[int, str] = dict(locked)
        scheduled: dict[Address, list[int]] = defaultdict(list)
        failed, elsewhere = [], set()
        for id_, address in page.items():
            if id_ not in statuses:
                # Another worker may be waking it, and those due after it must not overtake.
                elsewhere.add(address)
            elif statuses[id_] == MessageStatus.PENDING:
                failed.append(id_)
            elif address not in elsewhere:
                scheduled[address].append(id_)
        mailboxes = MessageStore(db)
        for address, joining in scheduled.items():
            mailboxes.join(address, joining)
        mailboxes.make_ready(failed)
        return len(failed) + sum(map(len, scheduled.values()))
