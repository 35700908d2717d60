"""Due times: a scheduled message joins its mailbox, and a failed one becomes ready again."""

from collections import defaultdict
from functools import partial

from django.db.models import Q, QuerySet

from django_actors.db import Database, instances
from django_actors.db.rows import INSTANCE
from django_actors.identifiers import Address
from django_actors.models import Message
from django_actors.models.mailboxes import Mailboxes
from django_actors.records import MessageStatus
from django_actors.timing import clock

PAGE = 200
_MOST_SKIPPED = 200


def wake_due(db: Database) -> int:
    """Wake one page of what is due, passing over locked actors. Gives how many it woke."""
    tries, skipped = db.tries(), Q()
    while len(skipped) < _MOST_SKIPPED:
        page = db.retrying(partial(_due, Message.objects.on(db).filter(skipped)))
        if not page:
            break
        if woken := tries.run(partial(_wake_free, db, page, tries.remaining)):
            return woken
        for address in set(page.values()):
            skipped &= ~Q(**address._asdict())
    return 0


def wake_actor(db: Database, address: Address, wait: float) -> None:
    _wake_free(db, _due(Message.objects.of(db, address)), wait)


def _due(messages: QuerySet[Message]) -> dict[int, Address]:
    due = messages.filter(due_at__lte=clock.now()).order_by("due_at", "id")
    rows = due.values_list("pk", "actor_type", "actor_id")[:PAGE]
    return {id_: Address(*address) for id_, *address in rows}


def _wake_free(db: Database, page: dict[int, Address], wait: float) -> int:
    with instances.holding_free(db, list(dict.fromkeys(page.values())), wait) as locked:
        # Read again under the locks: a turn may have moved or cancelled one since.
        ids = [id_ for id_, address in page.items() if address in locked]
        rows = Message.objects.on(db).filter(pk__in=ids).values_list("pk", "status", "due_at")
        now, mailboxes = clock.now(), Mailboxes(db)
        due = {id_: status for id_, status, at in rows if at and clock.utc(at) <= now}
        scheduled: dict[Address, list[int]] = defaultdict(list)
        for id_ in ids:
            if due.get(id_) == MessageStatus.SCHEDULED:
                scheduled[page[id_]].append(id_)
        for address, joining in scheduled.items():
            mailboxes.join(address, joining)
        mailboxes.make_ready([id_ for id_ in due if due[id_] == MessageStatus.PENDING])
        db.delete(INSTANCE, [i.id for a, i in locked.items() if i.created and a not in scheduled])
        return len(due)
