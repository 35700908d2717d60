"""Statements on the instance table, which has one row for each actor.

The lock on that row makes the actor's operations run one at a time. No statement here waits for the
lock: each uses SKIP LOCKED, and `mailbox.wait_lock` does the waiting. An actor that has no row yet
is locked by inserting an empty row.

A *start marker* is the columns `started_by`, `started_at` and `started_turns`, which a worker
commits before it runs the actor, so that a crash leaves a trace. `started_turns` is the most
messages that the worker may run in its next transaction. See `mailbox.start_markers`.
"""

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any

from django_actors.db import Busy, Database
from django_actors.db.fields import read_time
from django_actors.db.statements import SQL, Columns, Preparable, Rows, Statement, by_id_cases
from django_actors.db.tables import HASH_OF_KEY, INSTANCE, MESSAGE
from django_actors.identifiers import Address
from django_actors.mailbox.store import pending
from django_actors.mailbox.store.dialects import INSTANCE_KEY, dialect
from django_actors.mailbox.store.rows import ONE_ACTOR, InstanceRow
from django_actors.timing import clock

#: Column values that remove a start marker.
NO_MARKER = {"started_by": None, "started_at": None, "started_turns": None}
#: A column value by which live queries, which poll the row, notice a change.
NEXT_REVISION = {"revision": SQL("revision + 1")}
SELECT_REMEMBERED_KEYS = f"SELECT remembered_keys FROM {INSTANCE} WHERE {ONE_ACTOR}"
#: The columns that a turn sets to a text of its own.
_TEXT_COLUMNS = "state", "fields_set", "remembered_keys", "tenant"
#: The first fields of an `InstanceRow`.
_COLUMNS = "i.id, i.state, i.state_version, i.remembered_keys, i.started_by, i.fields_set, i.tenant"


class LockIf(enum.Enum):
    """What must be true of an actor for a statement to lock its row."""

    FREE = "no other transaction has the lock"
    UNMARKED = "it is free, and has no start marker"
    IDLE = "it is free, has no start marker, and has no pending message"


# Locking one actor


@contextmanager
def lock(db: Database, address: Address, wait: float, condition: LockIf) -> Iterator[InstanceRow]:
    """Open a transaction that has locked the actor's row, or raise `Busy`.

    `wait` applies only to SQLite, and limits the wait for its write lock, in seconds.
    """
    with db.transaction(wait, lock_statement(db, address, condition)) as [rows]:
        instance = locked_or_created(db, address, condition, rows)
        if instance is None:
            raise Busy(f"{address} stayed locked by other work.")
        yield instance


def lock_statement(
    db: Database, address: Address, condition: LockIf, key: str | None = None
) -> Statement:
    """Build the SELECT that locks an actor, and returns the fields of an `InstanceRow`.

    With `key`, the same statement looks up that idempotency key, which saves a round trip.
    """
    sql = dialect(db)
    if condition is LockIf.FREE:
        where = ONE_ACTOR
    elif condition is LockIf.UNMARKED:
        where = sql.one_actor_if("started_by IS NULL")
    else:
        where = sql.one_actor_if(f"started_by IS NULL AND NOT ({sql.HAS_PENDING})")
    columns, params = f"{_COLUMNS}, {sql.HAS_PENDING}, {sql.HAS_WAITERS}", [*address]
    if key is not None:
        message, key_params = message_id_statement(db, address, key)
        columns = f"{columns}, ({message}) IS NULL AND ({HASH_OF_KEY}) IS NULL"
        params = [*key_params, address.key_digest(key).hex, *address]
    return Preparable(f"SELECT {columns} FROM {INSTANCE} i WHERE {where} {db.SKIP_LOCKED}"), params


def locked_or_created(
    db: Database, address: Address, condition: LockIf, rows: Rows
) -> InstanceRow | None:
    """Return the row that `lock_statement` found or, if the actor does not exist, insert it.

    `rows` is that statement's result. Return None if the actor exists but could not be locked.
    """
    if rows:
        return InstanceRow(*rows[0])
    has_pending = bool(db.rows(pending.SELECT_FIRST_ID, address))
    if has_pending and condition is LockIf.IDLE:
        return None
    id_ = dialect(db).create_instances(db, [address], clock.now(db)).get(address)
    return None if id_ is None else InstanceRow(id_, has_pending=has_pending, created=True)


def try_lock(db: Database, address: Address, condition: LockIf) -> InstanceRow | None:
    """Lock an existing actor in the open transaction. Return None if that is not possible now."""
    rows = db.rows(*lock_statement(db, address, condition))
    return InstanceRow(*rows[0]) if rows else None


def lock_existing_statements(db: Database, addresses: Sequence[Address]) -> list[Statement]:
    """Build the SELECTs with which a worker locks the actors that it has marked. See `by_actor`."""
    return _lock_statements(db, addresses, _COLUMNS)


def by_actor(results: Iterable[Rows]) -> dict[Address, InstanceRow]:
    """Return the rows that `lock_existing_statements` have locked."""
    return {Address(row[0], row[1]): InstanceRow(*row[2:]) for row in chain(*results)}


def _lock_statements(db: Database, addresses: Sequence[Address], columns: str) -> list[Statement]:
    sql, source = dialect(db), db.by_index(f"{INSTANCE} i", INSTANCE_KEY)
    return [
        sql.select_for(group, columns, source, db.SKIP_LOCKED) for group in sql.groups(addresses)
    ]


def extend_lock_to_cluster(db: Database, id_: int) -> None:
    """Make a row's lock hold on the other nodes of a Galera cluster, which notice only writes."""
    db.touch_locked_rows(INSTANCE, [id_])


# The wait lock, in which the callers of a busy actor queue


def take_wait_lock(
    db: Database, address: Address, seconds: float, condition: LockIf
) -> AbstractContextManager[list[Rows]]:
    """Queue for the actor's wait lock, and then run `lock_statement` in the same round trip."""
    return dialect(db).wait_lock(db, address, seconds, lock_statement(db, address, condition))


def has_waiters(db: Database, address: Address) -> bool:
    sql = dialect(db)
    return bool(db.rows(f"SELECT {sql.HAS_WAITERS} FROM {sql.GIVEN_ACTOR}", address)[0][0])


# Reading and saving


def read(db: Database, address: Address) -> InstanceRow:
    """Read the actor's committed row without a lock. An actor with no row gets an empty one."""
    [(id_, state, version, fields_set, tenant, first_message)] = db.rows(
        "SELECT i.id, i.state, i.state_version, i.fields_set, i.tenant, "
        f"({pending.SELECT_FIRST_ID}) "
        f"FROM (SELECT 1) one LEFT JOIN {INSTANCE} i ON i.actor_type = %s AND i.actor_id = %s",
        [*address, *address],
    )
    row = InstanceRow(id_ or 0, state, version or 0, fields_set=fields_set, tenant=tenant)
    row.has_pending = bool(first_message)
    return row


def message_id_statement(db: Database, address: Address, key: str) -> Statement:
    """Build the SELECT for the id of the actor's message that has this idempotency key."""
    actor_type, actor_id = address
    return db.select_id_statement(
        MESSAGE, {"idempotency_key": key, "actor_type": actor_type, "actor_id": actor_id}
    )


def read_key(db: Database, address: Address, key: str) -> tuple[int | None, int | None, str]:
    """Return the three traces that an idempotency key can leave.

    They are the id of its message, the id of the hash that a deleted message leaves of its key, and
    the actor's JSON list of its latest keys. They must be read in one statement. With separate
    reads, a message with the key could commit in between, and the key would be listed but seem to
    have no message, as if that were deleted.
    """
    message, params = message_id_statement(db, address, key)
    [(message_id, hash_id, remembered)] = db.rows(
        Preparable(f"SELECT ({message}), ({HASH_OF_KEY}), ({SELECT_REMEMBERED_KEYS})"),
        [*params, address.key_digest(key).hex, *address],
    )
    return message_id, hash_id, remembered or "[]"


def update_statements(db: Database, columns_by_id: Mapping[int, Columns]) -> list[Statement]:
    """Build the UPDATEs that set each row's columns. Rows that differ only in text share one."""
    alike = defaultdict(list)
    for id_, columns in columns_by_id.items():
        # Rows are alike if they set the same columns, to the same values unless those are text.
        same = tuple((name, name in _TEXT_COLUMNS or value) for name, value in columns.items())
        alike[same].append(id_)
    statements: list[Statement] = []
    for ids in alike.values():
        columns = dict(columns_by_id[ids[0]])
        for name in _TEXT_COLUMNS if len(ids) > 1 else ():
            if name in columns:
                columns[name] = db.text_by_id({id_: columns_by_id[id_][name] for id_ in ids})
        sql, params = db.update_statement(INSTANCE, ids, columns)
        statements.append((Preparable(sql), params))
    return statements


def delete(db: Database, ids: Sequence[int]) -> None:
    db.delete(INSTANCE, ids)


def lock_unused(db: Database, ids: Sequence[int]) -> list[int]:
    """Lock those of the rows that are free. Return the ids with no waiter and no start marker."""
    among, params = db.id_in(ids)
    rows = db.rows(
        f"SELECT id, started_by, {dialect(db).HAS_WAITERS} FROM {INSTANCE} i{db.BY_PRIMARY_KEY} "
        f"WHERE {among} {db.SKIP_LOCKED}",
        params,
    )
    return [id_ for id_, worker, is_awaited in rows if not (worker or is_awaited)]


# Start markers


@contextmanager
def lock_for_marking(
    db: Database, addresses: Sequence[Address], wait: float
) -> Iterator[dict[Address, InstanceRow]]:
    """Open a transaction that has locked each of the actors that is free. State is not read.

    The commit does not wait for the disk. A start marker has to survive the crash of a worker, but
    need not survive the crash of the database server.
    """
    sql = dialect(db)
    columns = (
        f"id, started_by, started_turns, {sql.HAS_WAITERS}, started_at, {db.NOW}, "
        f"{db.byte_length('state')}, {sql.A_PENDING_MESSAGE}"
    )
    statements = _lock_statements(db, addresses, columns)
    with db.transaction(wait, *db.without_waiting_for_disk(), *statements) as results:
        locked = _rows_for_marking(results)
        missing = [address for address in addresses if address not in locked]
        if created := missing and sql.create_instances(db, missing, clock.now(db)):
            # The mailboxes are read only now, because until now another process could empty them.
            new_rows = db.execute_together(*_lock_statements(db, list(created), columns))
            locked |= _rows_for_marking(new_rows, created=True)
        yield locked


def _rows_for_marking(
    results: Iterable[Rows], *, created: bool = False
) -> dict[Address, InstanceRow]:
    rows = {}
    for type_, actor_id, id_, worker, turns, is_awaited, since, now, size, first in chain(*results):
        row = rows[Address(type_, actor_id)] = InstanceRow(id_, created=created)
        row.has_waiters, row.state_bytes = is_awaited, size or 0
        if worker:
            row.started_by, row.started_turns = worker, turns
            row.marker_age = _marker_age(since, now)
        if first:
            operation, _, isolated_by = first.partition(" ")
            row.next_operation, row.next_isolated_by = operation, isolated_by or None
    return rows


def marker_columns(db: Database, worker: str, turns: int | SQL) -> Columns:
    """Return the column values of a new start marker."""
    return {"started_by": worker, "started_at": SQL(db.NOW), "started_turns": turns}


def mark_and_commit(db: Database, turns_by_id: Mapping[int, int], worker: str) -> None:
    """Put a start marker on each locked row, as the last statement of the transaction."""
    if not turns_by_id:
        return
    # Most rows get the same number, so the CASE lists only the exceptions.
    most = max(turns_by_id.values())
    fewer = {id_: turns for id_, turns in turns_by_id.items() if turns != most}
    turns = SQL(f"COALESCE({by_id_cases(fewer).text}, {most:d})") if fewer else most
    columns = marker_columns(db, worker, turns)
    sql, params = db.update_statement(INSTANCE, sorted(turns_by_id), columns)
    db.execute_last((sql if fewer else Preparable(sql), params))


def renew_markers(db: Database, ids: Sequence[int]) -> None:
    """Give the start markers of locked rows the present time."""
    db.update(INSTANCE, ids, {"started_at": SQL(db.NOW)})


def clear_markers(db: Database, ids: Sequence[int]) -> None:
    db.update(INSTANCE, ids, NO_MARKER)


def marked_by(db: Database, address: Address) -> str | None:
    """Return the name of the worker whose start marker is on the actor, if there is one."""
    rows = db.rows(f"SELECT started_by FROM {INSTANCE} WHERE {ONE_ACTOR}", address)
    return rows[0][0] if rows else None


def marker_age(db: Database, address: Address) -> float | None:
    """Return the start marker's age in seconds: 0 with no marker, and None with no actor."""
    rows = db.rows(f"SELECT started_at, {db.NOW} FROM {INSTANCE} WHERE {ONE_ACTOR}", address)
    return _marker_age(*rows[0]) if rows else None


def _marker_age(started_at: Any, now: Any) -> float:
    return (read_time(now) - read_time(started_at)).total_seconds() if started_at else 0
