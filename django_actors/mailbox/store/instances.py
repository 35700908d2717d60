"""Locking, reading and marking actors.

Every message passes through these. They are SQL text, because compiling them through the ORM would
cost several times the whole call.
"""

import enum
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

from django_actors.db.database import Database
from django_actors.db.fields import read_time
from django_actors.db.retry import Busy
from django_actors.db.statements import SQL, Columns, Preparable, Rows, Statement, by_id_cases
from django_actors.db.tables import ACTOR, HASH_OF_KEY, INSTANCE
from django_actors.identifiers import Address
from django_actors.mailbox.store import pending
from django_actors.mailbox.store.rows import REMEMBERED, InstanceRow
from django_actors.timing import clock

NO_MARK = {"started_by": None, "started_at": None, "started_turns": None}

_COLUMNS = "i.id, i.state, i.state_version, i.remembered_keys, i.started_by, i.fields_set, i.tenant"


class Only(enum.Enum):
    """When an actor that nobody has locked may be taken."""

    FREE = "always"
    UNMARKED = "if no worker is about to run it, or died running it"
    IDLE = "if it has no mail either"


@contextmanager
def holding(db: Database, address: Address, wait: float, only: Only) -> Iterator[InstanceRow]:
    """A transaction that has the actor's row, created if need be. Raises `Busy` if it is taken."""
    with db.transaction(wait, locking(db, address, only)) as [rows]:
        if (instance := locked_or_created(db, address, only, rows)) is None:
            raise Busy(f"{address} stayed locked by other work.")
        yield instance


def locking(db: Database, address: Address, only: Only, key: str | None = None) -> Statement:
    unmarked = "started_by IS NULL"
    condition = f"{unmarked} AND NOT ({db.ANY_MAIL})" if only is Only.IDLE else unmarked
    source = f"{INSTANCE} i WHERE {ACTOR if only is Only.FREE else db.instance_if(condition)}"
    columns, params = f"{_COLUMNS}, {db.ANY_MAIL}, {db.AWAITED}", [*address]
    if key is not None:
        message, values = db.message_with(address, key)
        columns = f"{columns}, ({message}) IS NULL AND ({HASH_OF_KEY}) IS NULL"
        params = [*values, address.key_digest(key).hex, *address]
    return Preparable(f"SELECT {columns} FROM {source} {db.SKIP_LOCKED}"), params


def locked_or_created(db: Database, address: Address, only: Only, rows: Rows) -> InstanceRow | None:
    """The second step, with the rows that `locking` gave."""
    if rows:
        return InstanceRow(*rows[0])
    has_mail = bool(db.rows(pending.FIRST, address))
    if not (has_mail and only is Only.IDLE):
        for id_ in db.create_instances([address], clock.now(db)).values():
            return InstanceRow(id_, has_mail=has_mail, created=True)
    return None


def marked_for(db: Database, address: Address) -> float | None:
    """Seconds, which are 0 if the actor has no mark. None if it does not exist."""
    rows = db.rows(f"SELECT started_at, {db.NOW} FROM {INSTANCE} WHERE {ACTOR}", address)
    return _mark_age(*rows[0]) if rows else None


def _mark_age(started_at: Any, now: Any) -> float:
    return (read_time(now) - read_time(started_at)).total_seconds() if started_at else 0


def locking_existing(db: Database, address: Address) -> Statement:
    """Gives the fields of an `InstanceRow`, if the actor exists and is free."""
    return Preparable(
        f"SELECT {_COLUMNS} FROM {INSTANCE} i WHERE {ACTOR} {db.SKIP_LOCKED}"
    ), address


@contextmanager
def holding_free(
    db: Database, addresses: Sequence[Address], wait: float
) -> Iterator[dict[Address, InstanceRow]]:
    """A transaction that has those of the actors that are free. Their state is not read.

    It is for marks, which tell of a worker's crash. They need not outlive the server's.
    """
    locks = []
    for actor_type, same_type in groupby(sorted(addresses), attrgetter("actor_type")):
        ids = [address.actor_id for address in same_type]
        sql = (
            f"SELECT actor_type, actor_id, id, started_by, started_turns, {db.AWAITED}, "
            f"started_at, {db.NOW} FROM {INSTANCE} i "
            f"WHERE actor_type = %s AND actor_id IN ({', '.join(['%s'] * len(ids))})"
        )
        sql = f"{sql} {db.SKIP_LOCKED}"
        locks.append((Preparable(sql) if len(ids) == 1 else sql, [actor_type, *ids]))
    with db.transaction(wait, *db.without_waiting_for_disk(), *locks) as results:
        locked = {}
        for actor_type, actor_id, id_, worker, turns, awaited, since, now in chain(*results):
            age = _mark_age(since, now)
            locked[Address(actor_type, actor_id)] = InstanceRow(
                id_, started_by=worker, awaited=awaited, mark_age=age, started_turns=turns
            )
        if missing := [address for address in addresses if address not in locked]:
            for address, id_ in db.create_instances(missing, clock.now(db)).items():
                locked[address] = InstanceRow(id_, created=True)
        yield locked


def read(db: Database, address: Address) -> InstanceRow:
    """The committed row, or an empty one, with no lock."""
    [(id_, state, version, fields_set, tenant, first)] = db.rows(
        f"SELECT i.id, i.state, i.state_version, i.fields_set, i.tenant, ({pending.FIRST}) "
        f"FROM (SELECT 1) one LEFT JOIN {INSTANCE} i ON i.actor_type = %s AND i.actor_id = %s",
        [*address, *address],
    )
    return InstanceRow(
        id_ or 0, state, version or 0, fields_set=fields_set, tenant=tenant, has_mail=bool(first)
    )


def read_key(db: Database, address: Address, key: str) -> tuple[int | None, int | None, str]:
    """Return the ids of the key's message and of its hash, and the actor's remembered keys.

    One statement sees one moment. Two could straddle a call's commit, and take it for pruned.
    """
    message, values = db.message_with(address, key)
    [(message_id, hash_id, remembered)] = db.rows(
        Preparable(f"SELECT ({message}), ({HASH_OF_KEY}), ({REMEMBERED})"),
        [*values, address.key_digest(key).hex, *address],
    )
    return message_id, hash_id, remembered or "[]"


def saving(db: Database, id_: int, columns: Columns) -> Statement:
    sql, params = db.updating(INSTANCE, [id_], columns)
    return Preparable(sql), params


def marked_by(db: Database, address: Address) -> str | None:
    rows = db.rows(f"SELECT started_by FROM {INSTANCE} WHERE {ACTOR}", address)
    return rows[0][0] if rows else None


def marked(db: Database, worker: str, turns: int | SQL) -> Columns:
    return {"started_by": worker, "started_at": SQL(db.NOW), "started_turns": turns}


def mark(db: Database, turns: Mapping[int, int], worker: str) -> set[int]:
    """Mark these locked instances for so many turns each. Gives the ids of those that have mail."""
    if not turns:
        return set()
    _, rows = db.together(*_marking(db, turns, worker))
    return {id_ for id_, has_mail in rows if has_mail}


def _marking(db: Database, turns: Mapping[int, int], worker: str) -> list[Statement]:
    ids, most = sorted(turns), max(turns.values())
    with_mail = f"SELECT id, {db.ANY_MAIL} FROM {INSTANCE} i WHERE"
    if len(ids) == 1:
        return [
            saving(db, ids[0], marked(db, worker, most)),
            (Preparable(f"{with_mail} id = %s"), ids),
        ]
    fewer = {id_: n for id_, n in turns.items() if n != most}
    count = SQL(f"COALESCE({by_id_cases(fewer).text}, {most:d})") if fewer else most
    marking = db.updating(INSTANCE, ids, marked(db, worker, count))
    among, params = db.among(ids)
    return [marking, (f"{with_mail} {among}", params)]


def lock_unwanted(db: Database, ids: Sequence[int]) -> list[int]:
    """Lock the free ones, and give those that no caller waits for and no worker has marked."""
    among, params = db.among(ids)
    these = f"{INSTANCE} i{db.BY_PRIMARY_KEY} WHERE {among}"
    rows = db.rows(f"SELECT id, started_by, {db.AWAITED} FROM {these} {db.SKIP_LOCKED}", params)
    return [id_ for id_, worker, awaited in rows if not (worker or awaited)]


def unmark(db: Database, ids: Sequence[int]) -> None:
    db.update(INSTANCE, ids, NO_MARK)
