"""Reads an actor's mailbox: its pending messages, in the order in which they run.

A mailbox runs in the order of the messages' ids, so that an enqueue needs no lock and no counter.
A message that enters the mailbox when it is sent has the `position` 0 (`BY_ID`). A finished or
scheduled message has no position.

A *late* message has an old id, but joins the mailbox now: it was scheduled, or it was dead and is
retried. It must run after the messages that are there, and before any that are sent later. So ids
are multiplied by `_POSITIONS_PER_ID` for sorting, and a late message stores a position in the gap
after the mailbox's last message. `sort_key` returns the number for either kind.

The index is sorted by position and id, and so lists all late messages last. A read that fills its
page therefore needs a second statement for the late ones.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

from django_actors.carried import NOTHING, Carried
from django_actors.conf import settings
from django_actors.db import Database
from django_actors.db.fields import read_time
from django_actors.db.statements import Rows, Statement, as_uuid
from django_actors.db.tables import MESSAGE
from django_actors.identifiers import Address
from django_actors.mailbox.store.dialects import Page, dialect
from django_actors.mailbox.store.rows import ONE_ACTOR, MessageRow
from django_actors.records import ReplyTo

BY_ID = 0
_POSITIONS_PER_ID = 1 << 20
#: Longer arguments are read only when their message runs, so that a page of messages stays small.
_MAX_INLINE_BYTES = 16 * 1024
_MAILBOX = f"{MESSAGE} WHERE {ONE_ACTOR} AND position"
#: Returns a row if the actor has any pending message.
SELECT_FIRST_ID = f"SELECT id FROM {_MAILBOX} >= {BY_ID} ORDER BY position, id LIMIT 1"


def sort_key(id_: int, position: int | None) -> int:
    """Return the number by which a pending message is sorted in its mailbox."""
    return position or id_ * _POSITIONS_PER_ID


def next_position(db: Database, address: Address) -> int:
    """Return a sort key after that of every pending message, and before that of any future one."""
    last = "ORDER BY position DESC, id DESC LIMIT 1"
    results = db.execute_together(
        (f"SELECT id, position FROM {_MAILBOX} = {BY_ID} {last}", address),
        (f"SELECT id, position FROM {_MAILBOX} > {BY_ID} {last}", address),
    )
    return max((sort_key(*row) for rows in results for row in rows), default=0) + 1


def has_at_least(db: Database, address: Address, count: int, before: int | None = None) -> bool:
    """Return whether the mailbox has `count` messages or more.

    With the sort key `before`, only earlier messages count. That test goes by id, and so may also
    count a late message that comes afterwards.
    """
    earlier = "" if before is None else f" AND id <= {before // _POSITIONS_PER_ID:d}"
    sql = (
        f"SELECT id FROM {_MAILBOX} >= {BY_ID}{earlier} "
        f"ORDER BY position, id LIMIT 1 OFFSET {count - 1:d}"
    )
    return bool(db.rows(sql, address))


def first_messages(db: Database, address: Address, limit: int) -> list[MessageRow]:
    """Return up to `limit` messages from the front of the mailbox, in running order."""
    read = MailboxRead(db, [address], limit)
    return read.messages(db.execute_together(*read.statements))[address]


class MailboxRead:
    """Reads the mailboxes of some actors, and at most `limit` messages in all.

    Run `statements`, possibly together with others, and pass their rows to `messages`.
    """

    def __init__(self, db: Database, addresses: Sequence[Address], limit: int) -> None:
        self.db, self._is_one_actor = db, len(addresses) == 1
        #: The actors that each statement reads, with its share of the limit.
        self._pages = [
            (group, limit * len(group) // len(addresses)) for group in dialect(db).groups(addresses)
        ]
        self.statements = [_page_statement(db, *page) for page in self._pages]
        #: The actors whose mailbox had more messages than were left of the limit.
        self.too_long: set[Address] = set()

    def messages(self, results: Sequence[Rows]) -> dict[Address, list[MessageRow]]:
        """Return each actor's messages, in running order.

        A single actor gets the front of its mailbox. Of several actors, each gets its whole mailbox
        or, if the limit was reached first, is left out.
        """
        mailboxes = {}
        for (group, limit), rows in zip(self._pages, results, strict=True):
            is_full, by_actor = len(rows) == limit, defaultdict(list)
            # A row begins with the actor's type and id, and the message's id and position.
            if is_full and self._is_one_actor:
                late = self.db.rows(*_page_statement(self.db, group, limit, BY_ID + 1))
                rows, is_full = [*(row for row in rows if row[3] == BY_ID), *late], False  # noqa: PLW2901
            for row in rows:
                by_actor[row[:2]].append(row)
            if is_full:
                # The limit may have cut the last actor's rows short.
                self.too_long.add(Address(*by_actor.popitem()[0]))
            for address in group:
                if address in by_actor or not is_full:
                    messages = [_as_message(self.db, address, row) for row in by_actor[address]]
                    mailboxes[address] = sorted(messages, key=attrgetter("sort_key"))[:limit]
        return mailboxes


def lock_if_free(db: Database, ids: Sequence[int]) -> set[int]:
    """Lock those of the messages that no other transaction has locked, and return their ids."""
    if db.has_single_writer:
        return set(ids)
    return {id_ for (id_,) in db.lock(MESSAGE, ids, "id", ("1 = 1", ()), wait=False)}


def _page_statement(
    db: Database, group: Sequence[Address], limit: int, start: int = BY_ID
) -> Statement:
    """Build the SELECT for a page of the actors' mailboxes, from the position `start`."""
    columns = (
        "id, position, request_id, operation, "
        f"CASE WHEN {db.byte_length('arguments')} <= {_MAX_INLINE_BYTES} THEN arguments END, "
        "idempotency_key, max_attempts, reply_type, reply_id, reply_operation, reply_arguments, "
        "due_at, reminder, schedule, ready, attempts, conflicts, crashes, priority, fields_set, "
        f"carried, isolated_by, trace, {'queued_at' if settings.TELEMETRY else 'NULL'}, "
        "erased_arguments"
    )
    rest, page = f"AND position >= {start}", Page("position, id", limit)
    source = db.by_index(MESSAGE, "actors_message_mailbox")
    return dialect(db).select_for(group, columns, source, rest, page)


def _as_message(db: Database, address: Address, row: tuple[Any, ...]) -> MessageRow:
    id_, position, request_id, operation, arguments, idempotency_key, max_attempts = row[2:9]
    reply_to, carried = row[9:13], row[22:25]
    due_at, reminder, schedule, ready, attempts, conflicts, crashes, priority = row[13:21]
    fields_set, queued_at, erased_arguments = row[21], row[25], row[26]
    message = (MessageRow if arguments else _LongMessage)(
        as_uuid(request_id),
        address,
        operation,
        arguments,
        idempotency_key,
        max_attempts,
        ReplyTo(*reply_to) if reply_to[0] else None,
        # Only a message whose run has failed, or met a deadlock, must wait for its due time. Any
        # other pending message may run, even if `MessageStore.park` has given it a due time. That
        # time only tells idle workers when to look at the mailbox again.
        read_time(due_at) if due_at and (attempts or conflicts) else None,
        reminder,
        schedule,
        priority=priority or 0,
        fields_set=fields_set,
        # Most messages carry no context values, and share the one empty `Carried`.
        carried=NOTHING if carried == NOTHING else Carried(*carried),
        queued_at=queued_at and read_time(queued_at),
        erased_arguments=erased_arguments,
        id=id_,
        sort_key=sort_key(id_, position),
        ready=ready is not None,
        attempts=attempts,
        conflicts=conflicts,
        crashes=crashes,
    )
    if isinstance(message, _LongMessage):
        message.defer_arguments(db)
    return message


class _LongMessage(MessageRow):
    """A message that reads its arguments on first use, as a model reads a deferred field."""

    def defer_arguments(self, db: Database) -> None:
        self._db = db
        del self.arguments

    @cached_property
    def arguments(self) -> str:  # type: ignore[override]
        return str(self._db.rows(f"SELECT arguments FROM {MESSAGE} WHERE id = %s", [self.id])[0][0])
