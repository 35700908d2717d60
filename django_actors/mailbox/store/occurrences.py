"""Reads the stored *occurrences* of reminders: messages that have a name in the column `reminder`.

A *reminder* is an operation that an actor has scheduled for itself, under a name. It has no table
of its own: each time that it is to run is stored as one scheduled message, which is an occurrence.
`mailbox.reminders` sets, moves and cancels reminders.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from django_actors.db import Database
from django_actors.db.fields import read_time
from django_actors.db.statements import as_uuid
from django_actors.db.tables import MESSAGE
from django_actors.identifiers import Address
from django_actors.mailbox.store.rows import ONE_ACTOR


class Occurrence(NamedTuple):
    """A stored occurrence. Its JSON columns are text."""

    id: int
    request_id: UUID
    status: str
    schedule: str | None
    #: These three are None unless they were asked for.
    operation: str | None
    arguments: str | None
    fields_set: str | None


class Timing(NamedTuple):
    """What the next occurrence of a repeating reminder needs from the row of the last one."""

    was_due: datetime
    set_at: datetime
    #: False if the reminder never had a `reply_to` actor, or if that actor has been destroyed.
    has_reply_to: bool


def named(db: Database, address: Address, name: str, *, with_content: bool) -> list[Occurrence]:
    """Return the occurrences of one of the actor's reminders."""
    content = "operation, arguments, fields_set" if with_content else "NULL, NULL, NULL"
    rows = db.rows(
        f"SELECT id, request_id, status, schedule, {content} "
        f"FROM {db.by_index(MESSAGE, 'actors_message_reminder')} "
        f"WHERE {ONE_ACTOR} AND reminder = %s",
        [*address, name],
    )
    return [Occurrence(id_, as_uuid(request_id), *rest) for id_, request_id, *rest in rows]


def timings(db: Database, ids: Sequence[int]) -> dict[int, Timing]:
    """Return the timings of those of the unfinished messages that still have a reminder's name."""
    among, params = db.id_in(ids)
    # `due_at` is cleared when a message joins its mailbox. `queued_at` still has that time.
    rows = db.rows(
        f"SELECT id, reminder, queued_at, created_at, reply_id FROM {MESSAGE}{db.BY_PRIMARY_KEY} "
        f"WHERE {among}",
        params,
    )
    return {
        id_: Timing(read_time(was_due), read_time(set_at), reply_id is not None)
        for id_, name, was_due, set_at, reply_id in rows
        if name is not None
    }
