"""Whether actors or messages have changed, asked of thousands in one statement."""

from collections.abc import Collection
from itertools import groupby
from operator import attrgetter
from uuid import UUID

from django_actors.db.database import Database
from django_actors.db.statements import as_uuid
from django_actors.db.tables import ACTOR, INSTANCE, MESSAGE
from django_actors.identifiers import Address
from django_actors.mailbox.store import standby
from django_actors.mailbox.store.rows import InstanceRow

#: It only tells "the same" from "not the same". None stands for no row.
Version = object

# A process whose class has no live query yet, during a deploy, changes only the time.
_OF_ACTOR = "id, updated_at, revision"


def read_actor(db: Database, address: Address, *, vouched: bool) -> tuple[InstanceRow, Version]:
    """The committed row, or an empty one, with no lock. If `vouched`, no failover can undo it."""
    asking = db.HAS_STANDBY if vouched else ""
    columns = f"state, state_version, fields_set, tenant, {_OF_ACTOR}, {asking or 'NULL'}"
    [(state, number, tree, tenant, *version, has_standby)] = db.rows(
        f"SELECT {columns} FROM (SELECT 1) one LEFT JOIN {INSTANCE} ON {ACTOR}", address
    )
    exists = version[0] is not None
    if has_standby:
        standby.await_version(db, address, (*version,) if exists else None)
    if not exists:
        return InstanceRow(0), None
    return InstanceRow(version[0], state, number, fields_set=tree, tenant=tenant), (*version,)


def of_actors(db: Database, addresses: Collection[Address]) -> dict[object, Version]:
    parts, params = [], []
    for actor_type, same_type in groupby(sorted(addresses), attrgetter("actor_type")):
        one_of, ids = db.one_of([address.actor_id for address in same_type])
        source = f"{INSTANCE} WHERE actor_type = %s AND actor_id {one_of}"
        parts.append(f"SELECT actor_type, actor_id, {_OF_ACTOR} FROM {source}")
        params += [actor_type, *ids]
    rows = db.rows(" UNION ALL ".join(parts), params) if parts else ()
    return {Address(*row[:2]): tuple(row[2:]) for row in rows}


def of_messages(db: Database, request_ids: Collection[UUID]) -> dict[object, Version]:
    """A message's version is its status."""
    ids = ", ".join(f"'{request_id.hex}'" for request_id in request_ids)
    sql = f"SELECT request_id, status FROM {MESSAGE} WHERE request_id IN ({ids})"
    return {as_uuid(request_id): status for request_id, status in (db.rows(sql) if ids else ())}
