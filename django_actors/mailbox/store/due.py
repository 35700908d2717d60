"""The statements that find the messages whose due time has come, and that wake them.

To *wake* a message is to put it in its actor's mailbox, where the polls of workers can see it.
`mailbox.timers` decides which messages to wake.

Every read here returns messages in *due order*: by due time, and then by id. A *due group* is the
messages of one actor type and one priority that have a due time. The index
`actors_message_due_group` holds each due group in due order.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from django_actors.db import Database, ranges
from django_actors.db.fields import read_time
from django_actors.db.ranges import Range
from django_actors.db.statements import Statement, adapt, by_id_cases
from django_actors.db.tables import MESSAGE
from django_actors.identifiers import MAX_PRIORITY, Address
from django_actors.mailbox.store import pending, polls
from django_actors.mailbox.store.rows import ONE_ACTOR
from django_actors.records import MessageStatus

#: The columns that let the polls of workers see a message.
READY = {"ready": polls.OWN_RANK, "due_at": None}
_COLUMNS = "due_at, id, actor_type, actor_id"
_GROUP_INDEX = "actors_message_due_group"


class DueMessage(NamedTuple):
    """A message with a due time. These tuples sort in due order."""

    due_at: datetime
    id: int
    address: Address


class DueGroup(NamedTuple):
    #: None is the priority 0 as release 0.2 stored it, which the index keeps apart from 0.
    priority: int | None
    actor_type: str


def earliest(
    db: Database, now: datetime, limit: int, skipped: Iterable[Address] = ()
) -> list[DueMessage]:
    """Return the first due messages of all actors, apart from the `skipped` actors."""
    due = Range(db.by_index(MESSAGE, "actors_message_due"), "due_at, id", "due_at <= %s", (now,))
    for address in skipped:
        due = due.narrowed(f"NOT ({ONE_ACTOR})", *address)
    return _read(db, due.select_in_index_order(db, _COLUMNS, limit))


def of_actors(
    db: Database, actor_type: str, actor_ids: Sequence[str], now: datetime, limit: int
) -> list[DueMessage]:
    """Return the first due messages of each of some actors, who share the `limit` equally."""
    among, params = db.in_clause(actor_ids)
    # PostgreSQL cannot use an index for a column that is inside an expression. So the CASE and the
    # `||` keep it off the indexes in which any number of other actors' messages may come first.
    # MySQL is told which index to use, and needs the bare `actor_type` to seek in it.
    due_at = "CASE WHEN due_at <= %s THEN due_at END"
    of_type = "(actor_type || '')" if _has_partial_indexes(db) else "actor_type"
    order = f"{due_at}, id"
    if len(actor_ids) > 1:
        # Each actor's first message comes before any actor's second, and so on.
        order = f"ROW_NUMBER() OVER (PARTITION BY actor_id ORDER BY {order})"
    sql = (
        f"SELECT {_COLUMNS} FROM {db.by_index(MESSAGE, 'actors_message_due_actor')} "
        f"WHERE actor_id {among} AND {of_type} = %s AND due_at IS NOT NULL "
        f"AND {due_at} IS NOT NULL ORDER BY {order} LIMIT {limit:d}"
    )
    return sorted(_read(db, (sql, [*params, actor_type, adapt(now), adapt(now)])))


def of_group(db: Database, group: DueGroup, now: datetime, limit: int) -> list[DueMessage]:
    """Return the first due messages of one due group."""
    # In the WHERE clause, a test of the due time could read past all that is not yet due.
    first = _read(db, _group_range(db, group).select_in_index_order(db, _COLUMNS, limit))
    return [message for message in first if message.due_at <= now]


def groups_with_due_messages(
    db: Database, actor_types: Collection[str], now: datetime
) -> list[DueGroup]:
    """Return those due groups of these actor types in which a message is due."""
    groups = [DueGroup(priority, name) for priority in _priorities(db) for name in actor_types]
    first = {group: _group_range(db, group).select("due_at") for group in groups}
    due_times = ranges.values(db, first)
    return [group for group, due_at in due_times.items() if due_at and read_time(due_at) <= now]


def _priorities(db: Database) -> Iterator[int | None]:
    """Yield each priority that the index of due groups may have, with one statement for each."""
    yield None
    # MySQL has no partial indexes, and would read every finished message to test the due time.
    in_index = "due_at IS NOT NULL AND " if _has_partial_indexes(db) else ""
    table, priority = db.by_index(MESSAGE, _GROUP_INDEX), -MAX_PRIORITY - 1
    while True:
        higher = Range(table, "priority", f"{in_index}priority > %s", (priority,))
        if not (rows := db.rows(*higher.select_in_index_order(db, "priority", 1))):
            return
        yield (priority := rows[0][0])


def _group_range(db: Database, group: DueGroup) -> Range:
    table, name = db.by_index(MESSAGE, _GROUP_INDEX), group.actor_type
    priority = "priority IS NULL" if group.priority is None else f"priority = {group.priority:d}"
    where = f"due_at IS NOT NULL AND {priority} AND actor_type"
    if not _has_partial_indexes(db):
        return Range(table, "due_at, id", f"{where} = %s", (name,))
    # With BETWEEN for `=`, no other index gives this order. PostgreSQL could otherwise choose the
    # index of all due times, and read past the other groups.
    order = "priority, actor_type, due_at, id"
    return Range(table, order, f"{where} BETWEEN %s AND %s", (name, name))


def _has_partial_indexes(db: Database) -> bool:
    return bool(db.connection.features.supports_partial_indexes)


def _read(db: Database, statement: Statement) -> list[DueMessage]:
    return [
        DueMessage(read_time(due_at), id_, Address(actor_type, actor_id))
        for due_at, id_, actor_type, actor_id in db.rows(*statement)
    ]


def lock(db: Database, ids: Sequence[int], now: datetime) -> dict[int, str]:
    """Lock those of the messages that are free and still due. Return their statuses by id."""
    # The CASE keeps the planner on the primary key.
    is_due = "CASE WHEN due_at <= %s THEN 1 END = 1", [adapt(now)]
    return dict(db.lock(MESSAGE, ids, "id, status", is_due, wait=False))


def append_to_mailboxes(db: Database, ids_by_actor: Mapping[Address, Sequence[int]]) -> None:
    """Put each actor's stored messages at the end of its mailbox, in the given order."""
    mailboxes = list(ids_by_actor.values())
    last_keys = _last_sort_keys(db, [ids[0] for ids in mailboxes])
    positions = [
        (id_, position)
        for ids in mailboxes
        for position, id_ in enumerate(ids, start=last_keys[ids[0]] + 1)
    ]
    for start in range(0, len(positions), db.max_ids_per_statement):
        part = dict(positions[start : start + db.max_ids_per_statement])
        columns = {"status": MessageStatus.PENDING.value, "position": by_id_cases(part), **READY}
        db.update(MESSAGE, list(part), columns)


def _last_sort_keys(db: Database, ids: Sequence[int]) -> dict[int, int]:
    """For each message, return the highest sort key in its actor's mailbox, or 0 if that is empty.

    A mailbox runs in the order of its messages' *sort keys*. A message with the position `BY_ID`
    has a key that follows from its id. A *late* message, which joined after it was sent, has its
    key as its position. So the last message of each kind is read. `store/pending.py` says more.
    """
    mailbox = (
        f"{db.by_index(f'{MESSAGE} m', 'actors_message_mailbox')} "
        "WHERE m.actor_type = joining.actor_type AND m.actor_id = joining.actor_id"
    )
    last = "ORDER BY m.actor_type DESC, m.actor_id DESC, m.position DESC, m.id DESC LIMIT 1"
    # In such a subquery, MySQL cannot seek to a range of positions. It need not: it sorts NULL
    # first, so the actor's last index entry is a late message if there is any.
    is_late = f" AND m.position > {pending.BY_ID}" if db.seeks_by_outer_row else ""
    found = {}
    for start in range(0, len(ids), db.max_ids_per_statement):
        among, params = db.id_in(ids[start : start + db.max_ids_per_statement])
        rows = db.rows(
            f"SELECT id, (SELECT m.id FROM {mailbox} AND m.position = {pending.BY_ID} {last}), "
            f"(SELECT m.position FROM {mailbox}{is_late} {last}) "
            f"FROM {MESSAGE} joining WHERE {among}",
            params,
        )
        for id_, last_id, last_position in rows:
            found[id_] = max(pending.sort_key(last_id or 0, pending.BY_ID), last_position or 0)
    return found
