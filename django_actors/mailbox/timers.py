"""Wakes the messages whose due time has come.

A scheduled message joins the end of its mailbox. A failed message, which has stayed in its mailbox,
becomes visible to the polls of workers again. Waking locks only the message and not its actor, so a
busy actor cannot delay it.

Messages are woken a page at a time. If more are due than fit in a page, the page goes to the
highest priorities first, and at one priority in equal shares to the actor types. In any case one
actor's messages join its mailbox in *due order*: by due time, and then by id.
"""

from collections import Counter, defaultdict
from datetime import datetime
from functools import partial

from django_actors.db import Database
from django_actors.identifiers import Address
from django_actors.mailbox.store import due
from django_actors.mailbox.store.due import DueGroup, DueMessage
from django_actors.mailbox.store.messages import MessageStore
from django_actors.records import MessageStatus
from django_actors.registry import actor_types
from django_actors.timing import clock

PAGE_SIZE = 500
#: Each actor type and priority gets this many places even in a full page, since other workers may
#: be waiting for just those messages.
_SMALLEST_SHARE = 10
_MAX_SKIPPED_ACTORS = 200


def wake_due(db: Database) -> int:
    """Wake one page of due messages, and return how many were woken.

    If a whole page is locked by other transactions, its actors are skipped and the next page is
    tried.
    """
    retrier, skipped = db.retrier(), set[Address]()
    while len(skipped) < _MAX_SKIPPED_ACTORS:
        page = db.retrying(partial(_next_page, db, skipped))
        if not page:
            break
        if woken := retrier.run(partial(_wake, db, page, retrier.remaining)):
            return woken
        skipped.update(message.address for message in page)
    return 0


def wake_actor(db: Database, address: Address, wait: float) -> None:
    """Wake one actor's due messages. `wait` limits the wait for SQLite's write lock, in seconds."""
    if now := _due_cutoff(db):
        _wake(db, due.of_actors(db, address.actor_type, [address.actor_id], now, PAGE_SIZE), wait)


def _due_cutoff(db: Database) -> datetime | None:
    """Return the time up to which messages are due.

    Nothing is due just after a jump of the database's clock, which may yet be corrected.
    """
    now = clock.due_cutoff(clock.now(db))
    return now if clock.is_settled(db) else None


def _next_page(db: Database, skipped: set[Address]) -> list[DueMessage]:
    """Return the messages to wake next, in due order."""
    if not (now := _due_cutoff(db)):
        return []
    page = due.earliest(db, now, PAGE_SIZE, skipped)
    if len(page) < PAGE_SIZE or skipped:
        return page
    names = {*actor_types, *(message.address.actor_type for message in page)}
    return _shared_page(db, due.groups_with_due_messages(db, names, now), now)


def _shared_page(db: Database, groups: list[DueGroup], now: datetime) -> list[DueMessage]:
    """Fill a page from the *due groups*, of which each is one actor type at one priority."""
    groups_by_priority = defaultdict(list)
    for group in groups:
        groups_by_priority[group.priority or 0].append(group)
    groups_of_type = Counter(group.actor_type for group in groups)
    page = set[DueMessage]()
    for _, equals in sorted(groups_by_priority.items(), reverse=True):
        share = max(_SMALLEST_SHARE, (PAGE_SIZE - len(page)) // len(equals))
        for group in equals:
            messages = due.of_group(db, group, now, share)
            if messages and groups_of_type[group.actor_type] > 1:
                # These actors may have earlier messages at another priority, which must join first.
                ids = list({message.address.actor_id for message in messages})
                messages = due.of_actors(db, group.actor_type, ids, messages[-1].due_at, share)
            page.update(messages)
    return sorted(page)


def _wake(db: Database, page: list[DueMessage], wait: float) -> int:
    """Wake those of the page's messages that can be locked, and return how many."""
    if not page:
        return 0
    with db.transaction(wait):
        # The due time is tested again under the lock: the actor may have rescheduled one of its
        # reminders, which are scheduled messages, since the page was read.
        statuses = due.lock(db, [message.id for message in page], clock.due_cutoff(clock.now(db)))
        scheduled: dict[Address, list[int]] = defaultdict(list)
        failed, locked_elsewhere = [], set()
        for _, id_, address in page:
            if id_ not in statuses:
                # Another worker may be waking this message. The actor's messages that are due
                # later must not join the mailbox before it.
                locked_elsewhere.add(address)
            elif statuses[id_] == MessageStatus.PENDING:
                failed.append(id_)
            elif address not in locked_elsewhere:
                scheduled[address].append(id_)
        due.append_to_mailboxes(db, scheduled)
        MessageStore(db).make_ready(failed)
        return len(failed) + sum(map(len, scheduled.values()))
