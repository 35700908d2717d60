"""A mailbox's order, and reading it.

A mailbox runs in id order, and most messages have the position `BY_ID`, which says just that. One
that joins late (it was scheduled, or dead) has a position between two ids, which are `_STRIDE`
apart. The index lists those latecomers last, so each reading has two parts.
"""

from functools import cached_property
from operator import itemgetter
from typing import Any

from django_actors.carried import NOTHING, Carried
from django_actors.conf import settings
from django_actors.db.database import Database
from django_actors.db.fields import read_time
from django_actors.db.statements import Preparable, Rows, Statement, as_uuid
from django_actors.db.tables import ACTOR, MESSAGE
from django_actors.identifiers import Address
from django_actors.mailbox.store.rows import MessageRow
from django_actors.records import ReplyTo

BY_ID = 0
_STRIDE = 1 << 20
#: Longer arguments are read one at a time, so that a page of messages stays small.
_INLINE_BYTES = 16 * 1024


def _select(columns: str, positions: str, limit: int, direction: str = "") -> str:
    return (
        f"SELECT {columns} FROM {MESSAGE} WHERE {ACTOR} AND position {positions} "
        f"ORDER BY position{direction}, id{direction} LIMIT {limit:d}"
    )


def place(row: tuple[Any, ...]) -> int:
    """What a mailbox is sorted by, from a row that starts with id and position."""
    id_, position = row[:2]
    return int(position or id_ * _STRIDE)


#: Gives a row if there is any mail.
FIRST = _select("id", f">= {BY_ID}", 1)


def has_at_least(db: Database, address: Address, count: int, before: int | None = None) -> bool:
    """With `before`, it counts about those that are ahead of that place."""
    older = "" if before is None else f" AND id <= {before // _STRIDE:d}"
    return bool(db.rows(f"{_select('id', f'>= {BY_ID}{older}', 1)} OFFSET {count - 1:d}", address))


def next_position(db: Database, address: Address) -> int:
    """Behind all that is in the mailbox, and ahead of whatever is sent later."""
    parts = f"= {BY_ID}", f"> {BY_ID}"
    last = db.together(*((_select("id, position", part, 1, " DESC"), address) for part in parts))
    return max((place(row) for rows in last for row in rows), default=0) + 1


def front(db: Database, address: Address, limit: int) -> list[MessageRow]:
    """The first messages, in the order in which they run."""
    return in_order(db, address, db.rows(*reading(db, address, limit)), limit)


def reading(db: Database, address: Address, limit: int, start: int = BY_ID) -> Statement:
    """The first step of `front`, for sending with a lock. `in_order` is the second."""
    columns = (
        "id, position, request_id, operation, "
        f"CASE WHEN {db.BYTE_LENGTH}(arguments) <= {_INLINE_BYTES} THEN arguments END, "
        "idempotency_key, max_attempts, reply_type, reply_id, reply_operation, reply_arguments, "
        "due_at, reminder, schedule, ready, attempts, conflicts, crashes, priority, fields_set, "
        f"carried, isolated_by, trace, {'queued_at' if settings.TELEMETRY else 'NULL'}, "
        "erased_arguments"
    )
    return Preparable(_select(columns, f">= {start}", limit)), address


def in_order(db: Database, address: Address, rows: Rows, limit: int) -> list[MessageRow]:
    if len(rows) == limit:
        latecomers = db.rows(*reading(db, address, limit, BY_ID + 1))
        rows = [*(row for row in rows if row[1] == BY_ID), *latecomers]
    routed_to = sorted(zip(map(place, rows), rows, strict=True), key=itemgetter(0))
    return [_message(db, address, at, row) for at, row in routed_to[:limit]]


def _message(db: Database, address: Address, at: int, row: tuple[Any, ...]) -> MessageRow:
    id_, _, request_id, operation, arguments, key, max_attempts, *reply_to, due_at = row[:12]
    reminder, schedule, ready, attempts, conflicts, crashes, priority, fields_set = row[12:20]
    carried, queued_at = row[20:23], row[23]
    message = (MessageRow if arguments else _LongMessage)(
        as_uuid(request_id),
        address,
        operation,
        arguments,
        key,
        max_attempts,
        ReplyTo(*reply_to) if reply_to[0] else None,
        # Only a failure holds a message back. A parked one may have a due time just for polls.
        read_time(due_at) if due_at and (attempts or conflicts) else None,
        reminder,
        schedule,
        priority=priority or 0,
        fields_set=fields_set,
        carried=NOTHING if carried == NOTHING else Carried(*carried),
        queued_at=queued_at and read_time(queued_at),
        erased_arguments=row[24],
        id=id_,
        place=at,
        ready=ready is not None,
        attempts=attempts,
        conflicts=conflicts,
        crashes=crashes,
    )
    if isinstance(message, _LongMessage):
        message.defer_arguments(db)
    return message


class _LongMessage(MessageRow):
    """Reads its arguments on first use, as a model does a deferred field."""

    def defer_arguments(self, db: Database) -> None:
        self._db = db
        del self.arguments

    @cached_property
    def arguments(self) -> str:  # type: ignore[override]
        return str(self._db.rows(f"SELECT arguments FROM {MESSAGE} WHERE id = %s", [self.id])[0][0])
