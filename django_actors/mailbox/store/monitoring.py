"""The queries with which operators count and list messages. They lock and change nothing.

`operating.status` counts with these queries, and `operating.search` lists with them. Each query
reads the start of an index range (see `db.ranges`), so its cost does not grow with the table.

A *status filter* is a named set of messages, such as "dead" or "backlog". `status_filter` is the
only definition of each. So a count on the admin's overview, and the list that the count links to,
always mean the same rows.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from datetime import datetime

from django.db.models import Func, QuerySet, TextField, Value
from django.db.models.expressions import RawSQL
from django.db.models.functions import StrIndex

from django_actors.db import ranges
from django_actors.db.database import Database
from django_actors.db.inspection import inspector
from django_actors.db.ranges import FilteredRange, Range, Tally
from django_actors.db.tables import INSTANCE, MESSAGE
from django_actors.models import Message

_UNFINISHED = "pending", "scheduled"
#: The statuses of the filter "done": the operation returned, or raised `Rejected`.
_DONE = "completed", "rejected"
_FINISHED = *_DONE, "dead", "cancelled"
#: The index of dead messages is partial, so a query must spell out this condition to use it.
_IS_DEAD = "status = 'dead'"


def status_filter(
    db: Database,
    name: str | None,
    now: datetime,
    actor_type: str | None,
    all_types: Sequence[str] = (),
    period: tuple[datetime, datetime] | None = None,
) -> list[FilteredRange]:
    """Return the index ranges that hold a status filter's messages, in the order of a list.

    `name` is a stored status, or one of the names below. An unknown name matches nothing.

        backlog      due, and not finished
        not_due      scheduled for a later time
        retrying     pending after a failed attempt
        unfinished   pending or scheduled
        done         completed or rejected

    Without an `actor_type`, the first four filters cover `all_types`, and the other filters cover
    every type. With a `period`, only messages that finished in the period match, and `name` may be
    None for any status.
    """
    if period:
        in_period = finished_between(name, *period)
        finished = [replace(rows, order="finished_at DESC") for rows in in_period]
    elif name == "done":
        finished = [_finished(status) for status in _DONE]
    elif name == "dead" and actor_type:
        # Only dead messages have an index by actor type and time of finishing.
        where = f"{_IS_DEAD} AND actor_type = %s"
        return [FilteredRange(Range(MESSAGE, "finished_at DESC, id DESC", where, (actor_type,)))]
    elif name in _FINISHED:
        # Left to choose, MariaDB may read the index of dead messages by type, and sort all of them.
        source = db.by_index(MESSAGE, "actors_message_status")
        finished = [replace(_finished(name), table=source, order="finished_at DESC, id DESC")]
    elif name in _UNFINISHED:
        return [FilteredRange(_unfinished(name, actor_type))]
    else:
        types = [actor_type] if actor_type else all_types
        return [rows for each in types for rows in _waiting_filters(each, now).get(name, ())]
    return [FilteredRange(rows).requiring("actor_type", actor_type) for rows in finished]


def _waiting_filters(actor_type: str, now: datetime) -> dict[str | None, list[FilteredRange]]:
    """Return the status filters that divide one actor type's unfinished messages, by name."""
    pending, scheduled = _unfinished("pending", actor_type), _unfinished("scheduled", actor_type)
    # A message that has come due keeps the status "scheduled" until it is moved to its mailbox.
    come_due = scheduled.narrowed("queued_at <= %s", now)
    return {
        "backlog": [FilteredRange(pending), FilteredRange(come_due)],
        "not_due": [FilteredRange(scheduled.narrowed("queued_at > %s", now))],
        "retrying": [FilteredRange(pending, "error IS NOT NULL")],
        "unfinished": [FilteredRange(pending), FilteredRange(scheduled)],
    }


def _unfinished(status: str, actor_type: str | None) -> Range:
    """Return the messages with an unfinished status, by actor type and then oldest first."""
    # The index is partial: it leaves out the rows whose `queued_at` is NULL.
    if actor_type is None:
        where = "status = %s AND queued_at IS NOT NULL"
        return Range(MESSAGE, "actor_type, queued_at", where, (status,))
    where = "status = %s AND actor_type = %s AND queued_at IS NOT NULL"
    return Range(MESSAGE, "queued_at", where, (status, actor_type))


def _finished(status: str) -> Range:
    """Return the messages with a finished status, the last to finish first."""
    return Range(MESSAGE, "finished_at DESC", "status = %s AND finished_at IS NOT NULL", (status,))


def finished_between(name: str | None, start: datetime, end: datetime) -> list[Range]:
    """Return the messages that finished from `start` until just before `end`, oldest first.

    `name` is a stored status, "done", or None for any status. There is one range for each status.
    """
    statuses = _DONE if name == "done" else [name] if name else _FINISHED
    where = "status = %s AND finished_at >= %s AND finished_at < %s"
    return [Range(MESSAGE, "finished_at", where, (status, start, end)) for status in statuses]


def dead_since(start: datetime) -> Range:
    return _finished("dead").narrowed("finished_at >= %s", start)


def count_dead_by_actor_type(db: Database, cap: int) -> dict[str, int]:
    """Count each actor type's dead messages, up to `cap` for each type."""
    source = db.by_index(MESSAGE, "actors_message_dead")
    return ranges.count_each_name(db, Range(source, "actor_type", _IS_DEAD), cap)


def tally_unfinished_operations(
    db: Database, actor_types: Iterable[str], limit: int
) -> dict[tuple[str, str], dict[str, Tally]]:
    """Count by operation the oldest `limit` messages of each actor type and unfinished status."""
    queries = {
        (actor_type, status): _unfinished(status, actor_type).select("operation, id", limit)
        for actor_type in actor_types
        for status in _UNFINISHED
    }
    return ranges.tallies(db, queries, "operation")


def types_with_unfinished_messages(db: Database, known: Collection[str]) -> list[str]:
    """Return the `known` actor types, and any other type that has unfinished messages."""
    by_type = [replace(_unfinished(status, None), order="actor_type") for status in _UNFINISHED]
    return ranges.stored_names(db, by_type, known)


def types_with_instances(db: Database, known: Collection[str]) -> list[str]:
    """Return the `known` actor types, and any other type that has stored instances."""
    return ranges.stored_names(db, [Range(INSTANCE, "actor_type", "1 = 1")], known)


def latest_messages(
    db: Database, actor_types: Sequence[str], actor_id: str, *, in_mailbox: bool
) -> QuerySet[Message]:
    """Return the messages to an actor id that are in a mailbox, or that are not, newest first.

    `position` is NULL for a message outside a mailbox. The two kinds need separate queries, because
    databases disagree on where NULL sorts in the index.
    """
    rows = Message.objects.on(db).filter(
        actor_type__in=actor_types, actor_id=actor_id, position__isnull=not in_mailbox
    )
    # MariaDB sorts every row if ORDER BY names a column that WHERE fixes to one value. PostgreSQL
    # sorts every row if ORDER BY leaves out a column that is tested with IS NULL.
    order = ["-actor_type"] if len(actor_types) > 1 else []
    if in_mailbox or not inspector(db).treats_is_null_as_equality:
        order.append("-position")
    return rows.order_by(*order, "-id")


def position_in_remembered_keys(text: str) -> Func:
    """Return an ORM expression for where a text starts in `Instance.remembered_keys`, or 0.

    That column lists an actor's latest idempotency keys. An operator's search uses it to find a key
    whose message has been deleted.
    """
    # The column is named in SQL so that it is read as the text that it stores, and not as JSON.
    return StrIndex(RawSQL("remembered_keys", (), output_field=TextField()), Value(text))
