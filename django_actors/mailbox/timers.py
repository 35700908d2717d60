"""Wakes the messages whose due time has come.

A scheduled message joins the end of its mailbox. A failed message, which has stayed in its mailbox,
becomes visible to the polls of workers again. Waking locks only the message and not its actor, so a
busy actor cannot delay it.
"""

from collections import defaultdict
from functools import partial

from django.db.models import Q, QuerySet

from django_actors.db import Database
from django_actors.identifiers import Address
from django_actors.mailbox.store.messages import MessageStore
from django_actors.models import Message
from django_actors.records import MessageStatus
from django_actors.timing import clock

PAGE_SIZE = 200
_MAX_SKIPPED_ACTORS = 200


def wake_due(db: Database) -> int:
    """Wake one page of due messages, and return how many were woken.

    If a whole page is locked by other transactions, its actors are skipped and the next page is
    tried.
    """
    retrier, not_skipped = db.retrier(), Q()
    while len(not_skipped) < _MAX_SKIPPED_ACTORS:
        page = db.retrying(partial(_due_page, db, Message.objects.on(db).filter(not_skipped)))
        if not page:
            break
        if woken := retrier.run(partial(_wake, db, page, retrier.remaining)):
            return woken
        for address in set(page.values()):
            not_skipped &= ~Q(**address._asdict())
    return 0


def wake_actor(db: Database, address: Address, wait: float) -> None:
    """Wake one actor's due messages. `wait` limits the wait for SQLite's write lock, in seconds."""
    _wake(db, _due_page(db, Message.objects.of(db, address)), wait)


def _due_page(db: Database, messages: QuerySet[Message]) -> dict[int, Address]:
    """Return the actor of each of the earliest due messages, by message id.

    Nothing is due just after a jump of the database's clock, which may yet be corrected.
    """
    now = clock.due_cutoff(clock.now(db))
    if not clock.is_settled(db):
        return {}
    due = messages.filter(due_at__lte=now).order_by("due_at", "id")
    rows = due.values_list("pk", "actor_type", "actor_id")[:PAGE_SIZE]
    return {id_: Address(*address) for id_, *address in rows}


def _wake(db: Database, page: dict[int, Address], wait: float) -> int:
    """Wake those of the page's messages that can be locked, and return how many."""
    if not page:
        return 0
    with db.transaction(wait):
        # The due time is tested again under the lock: the actor may have rescheduled one of its
        # reminders, which are scheduled messages, since the page was read.
        store = MessageStore(db)
        statuses = store.lock_due(list(page), clock.due_cutoff(clock.now(db)))
        scheduled: dict[Address, list[int]] = defaultdict(list)
        failed, locked_elsewhere = [], set()
        for id_, address in page.items():
            if id_ not in statuses:
                # Another worker may be waking this message. The actor's messages that are due
                # later must not join the mailbox before it.
                locked_elsewhere.add(address)
            elif statuses[id_] == MessageStatus.PENDING:
                failed.append(id_)
            elif address not in locked_elsewhere:
                scheduled[address].append(id_)
        for address, joining in scheduled.items():
            store.append_to_mailbox(address, joining)
        store.make_ready(failed)
        return len(failed) + sum(map(len, scheduled.values()))
