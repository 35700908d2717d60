"""The statements that every message passes through.

They are SQL text because compiling them through the ORM would cost several times the whole call.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any

from django_actors.db.database import Busy, Database, Rows, Statement, as_uuid, id_list
from django_actors.db.fields import read_time, stored_time
from django_actors.db.rows import BY_ID, INSTANCE, MESSAGE, InstanceRow, MessageRow
from django_actors.identifiers import Address
from django_actors.records import ReplyTo
from django_actors.timing import clock

_ACTOR = "actor_type = %s AND actor_id = %s"
_COLUMNS = "i.id, i.state, i.state_version, i.remembered_keys, i.started_by"
_FIRST_MAIL = (
    f"SELECT id FROM {MESSAGE} WHERE {_ACTOR} AND position >= 0 ORDER BY position, id LIMIT 1"
)
#: Longer arguments are read one at a time, so that a page of messages stays small.
_INLINE_BYTES = 16 * 1024


def lock_instance(db: Database, address: Address, *, unless_started: bool = False) -> InstanceRow:
    """Lock the actor's row, creating it if need be. Raises `Busy` rather than wait."""
    where = db.UNMARKED if unless_started else _ACTOR
    lock = f"SELECT {_COLUMNS}, {db.ANY_MAIL} FROM {INSTANCE} i WHERE {where} {db.SKIP_LOCKED}"
    if rows := db.together(*db.opening(), (lock, address))[-1]:
        return InstanceRow(*rows[0])
    if created := db.create_instances([address], clock.now()):
        return InstanceRow(created[address], has_mail=has_mail(db, address), created=True)
    raise Busy(f"{address} stayed locked by other work.")


def lock_with_mail(db: Database, address: Address, limit: int) -> InstanceRow | None:
    """For a worker: the row if it is free, and its first messages."""
    *_, locked, first = db.together(
        *db.opening(),
        (f"SELECT {_COLUMNS} FROM {INSTANCE} i WHERE {_ACTOR} {db.SKIP_LOCKED}", address),
        _reading(db, address, BY_ID, limit),
    )
    if not locked:
        return None
    instance = InstanceRow(*locked[0])
    instance.mail = _in_order(db, address, first, limit)
    return instance


def has_mail(db: Database, address: Address) -> bool:
    return bool(db.rows(_FIRST_MAIL, address))


def started_by(db: Database, address: Address) -> str | None:
    rows = db.rows(f"SELECT started_by FROM {INSTANCE} WHERE {_ACTOR}", address)
    return rows[0][0] if rows else None


def read_instance(db: Database, address: Address) -> InstanceRow:
    """The committed row, or an empty one, with no lock."""
    [(id_, state, version, mail)] = db.rows(
        f"SELECT i.id, i.state, i.state_version, ({_FIRST_MAIL}) "
        f"FROM (SELECT 1) one LEFT JOIN {INSTANCE} i ON i.actor_type = %s AND i.actor_id = %s",
        [*address, *address],
    )
    return InstanceRow(id_ or 0, state, version or 0, has_mail=mail is not None)


def read_key(db: Database, address: Address, key: str) -> tuple[int | None, str]:
    """The id of the key's message, and the actor's remembered keys.

    One statement sees one moment. Two could straddle a call's commit, and take it for pruned.
    """
    [(id_, remembered)] = db.rows(
        f"SELECT (SELECT id FROM {MESSAGE} WHERE {_ACTOR} AND idempotency_key = %s), "
        f"(SELECT remembered_keys FROM {INSTANCE} WHERE {_ACTOR})",
        [*address, key, *address],
    )
    return id_, remembered or "[]"


def read_mailbox(db: Database, address: Address, limit: int) -> list[MessageRow]:
    """The first messages in order. The instance must be locked."""
    return _in_order(db, address, db.rows(*_reading(db, address, BY_ID, limit)), limit)


def _in_order(db: Database, address: Address, first: Rows, limit: int) -> list[MessageRow]:
    messages = [_message(address, row) for row in first]
    if len(messages) == limit:
        # The index lists latecomers last, whatever their place, so a full page may lack some.
        messages = [message for message in messages if message.position == BY_ID]
        late = db.rows(*_reading(db, address, BY_ID + 1, limit))
        messages += [_message(address, row) for row in late]
    return sorted(messages, key=attrgetter("order"))[:limit]


def _reading(db: Database, address: Address, position: int, limit: int) -> Statement:
    return (
        (
            "SELECT id, request_id, operation, "
            f"CASE WHEN {db.BYTE_LENGTH}(arguments) <= {_INLINE_BYTES} THEN arguments ELSE '' END, "
            "idempotency_key, max_attempts, reply_type, reply_id, reply_operation, due_at, "
            f"reminder, schedule, position, ready, attempts, conflicts, crashes FROM {MESSAGE} "
            f"WHERE {_ACTOR} AND position >= {position} ORDER BY position, id LIMIT {limit:d}"
        ),
        address,
    )


def _message(address: Address, row: tuple[Any, ...]) -> MessageRow:
    id_, request_id, operation, arguments, key, max_attempts, *reply_to, due_at = row[:10]
    reminder, schedule, position, ready, attempts, conflicts, crashes = row[10:]
    return MessageRow(
        as_uuid(request_id),
        address,
        operation,
        arguments,
        key,
        max_attempts,
        ReplyTo(*reply_to) if reply_to[0] else None,
        read_time(due_at) if due_at else None,
        reminder,
        schedule,
        id=id_,
        position=position,
        ready=bool(ready),
        attempts=attempts,
        conflicts=conflicts,
        crashes=crashes,
    )


def arguments_of(db: Database, message: MessageRow) -> str:
    if not message.arguments:
        sql = f"SELECT arguments FROM {MESSAGE} WHERE id = %s"
        [(message.arguments,)] = db.rows(sql, [message.id])
    return message.arguments


def completing(db: Database, results: Mapping[int, str | None], now: datetime) -> Statement:
    """Stores the results of many turns at once."""
    given = {id_: result for id_, result in results.items() if result is not None}
    cases = " ".join(f"WHEN {id_:d} THEN %s" for id_ in given)
    result = f"CASE id {cases} END" if given else "NULL"
    return (
        (
            f"UPDATE {MESSAGE}{db.BY_PRIMARY_KEY} SET result = {result}, "
            "status = 'completed', attempts = attempts + 1, finished_at = %s, error = NULL, "
            "position = NULL, ready = NULL, due_at = NULL, crashes = NULL, reminder = NULL, "
            "queued_at = NULL "
            f"WHERE id IN ({id_list([*results])})"
        ),
        [*given.values(), stored_time(now)],
    )


def lock_instances(db: Database, addresses: Sequence[Address]) -> dict[Address, InstanceRow]:
    """Lock those that are free, creating them if need be. Their state is not read."""
    by_type: dict[str, list[str]] = {}
    for actor_type, actor_id in addresses:
        by_type.setdefault(actor_type, []).append(actor_id)
    locked = {}
    for actor_type, actor_ids in by_type.items():
        sql = (
            f"SELECT actor_id, id, started_by, started_at, {db.NOW} FROM {INSTANCE} "
            f"WHERE actor_type = %s AND actor_id IN ({', '.join(['%s'] * len(actor_ids))}) "
            f"{db.SKIP_LOCKED}"
        )
        rows = db.together(*db.opening(), (sql, [actor_type, *actor_ids]))[-1]
        for actor_id, id_, started_by, started_at, now in rows:
            instance = locked[Address(actor_type, actor_id)] = InstanceRow(id_)
            if started_by:
                instance.started_by = started_by
                instance.mark_age = (read_time(now) - read_time(started_at)).total_seconds()
    if missing := [address for address in addresses if address not in locked]:
        for address, id_ in db.create_instances(missing, clock.now()).items():
            locked[address] = InstanceRow(id_, created=True)
    return locked


def mark_started(db: Database, instance_ids: Sequence[int], worker: str) -> set[int]:
    """Mark these locked instances, and give the ids of those that have mail."""
    if not instance_ids:
        return set()
    these = f"WHERE id IN ({id_list(instance_ids)})"
    _, mail = db.together(
        (f"UPDATE {INSTANCE} SET started_by = %s, started_at = {db.NOW} {these}", [worker]),
        (f"SELECT id, {db.ANY_MAIL} FROM {INSTANCE} i {these}", ()),
    )
    return {id_ for id_, has_any in mail if has_any}
