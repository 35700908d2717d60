"""Reads the *version* of actors and messages, by which live queries notice a change.

A *live query* sends its result to each watcher, such as an open page, after every change. A version
is a value that differs after each change. One statement reads the versions of thousands of rows.

On PostgreSQL, a commit can be visible on the primary before a synchronous standby has it. A live
query must not show state that a failover could still undo, so `read_actor` can wait for the
standby. Each wait writes to the write-ahead log, which change-capture tools have to read. So a
process waits only once for each version of an actor, however many watchers read that version.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from uuid import UUID

from django_actors.db.database import Database
from django_actors.db.statements import as_uuid
from django_actors.db.tables import INSTANCE, MESSAGE
from django_actors.identifiers import Address
from django_actors.mailbox.store.rows import ONE_ACTOR, InstanceRow

#: Versions can only be compared for equality. None stands for no row.
Version = object

# `revision` is increased only for a class with a live query. During a deploy, an older process may
# have the class without one, and its commits change only `updated_at`.
_VERSION_COLUMNS = "id, updated_at, revision"


def read_actor(db: Database, address: Address, *, replicated: bool) -> tuple[InstanceRow, Version]:
    """Return the actor's committed row, or an empty one, and its version. No lock is taken.

    With `replicated`, return only once no failover can undo that version.
    """
    # `HAS_STANDBY` is an SQL expression, and is empty on a database that cannot have a standby.
    standby_test = db.HAS_STANDBY if replicated else ""
    columns = (
        f"state, state_version, fields_set, tenant, {_VERSION_COLUMNS}, {standby_test or 'NULL'}"
    )
    [(state, state_version, fields_set, tenant, *version, has_standby)] = db.rows(
        f"SELECT {columns} FROM (SELECT 1) one LEFT JOIN {INSTANCE} ON {ONE_ACTOR}", address
    )
    exists, full_version = version[0] is not None, tuple(version)
    if has_standby:
        _wait_for_standby(db, address, full_version if exists else None)
    if not exists:
        return InstanceRow(0), None
    row = InstanceRow(version[0], state, state_version, fields_set=fields_set, tenant=tenant)
    return row, full_version


def of_actors(db: Database, addresses: Collection[Address]) -> dict[object, Version]:
    """Return the version of each of the actors that has a row, by address."""
    parts, params = [], []
    for actor_type, same_type in groupby(sorted(addresses), attrgetter("actor_type")):
        one_of, ids = db.in_clause([address.actor_id for address in same_type])
        source = f"{INSTANCE} WHERE actor_type = %s AND actor_id {one_of}"
        parts.append(f"SELECT actor_type, actor_id, {_VERSION_COLUMNS} FROM {source}")
        params += [actor_type, *ids]
    rows = db.rows(" UNION ALL ".join(parts), params) if parts else ()
    return {Address(*row[:2]): tuple(row[2:]) for row in rows}


def of_messages(db: Database, request_ids: Collection[UUID]) -> dict[object, Version]:
    """Return the version of each stored message, which is its status, by request id."""
    ids = ", ".join(f"'{request_id.hex}'" for request_id in request_ids)
    sql = f"SELECT request_id, status FROM {MESSAGE} WHERE request_id IN ({ids})"
    return {as_uuid(request_id): status for request_id, status in (db.rows(sql) if ids else ())}


#: For how many actors to remember which versions the standby has.
_MAX_ACTORS = 20_000
#: Several versions of an actor are kept, since two threads may have read different versions.
_VERSIONS_EACH = 4
# NULL if the role may not read the sequence.
_LAST_INSTANCE_ID = f"""
    SELECT CASE WHEN has_sequence_privilege(name, 'SELECT, USAGE') THEN COALESCE((
        SELECT last_value FROM pg_sequences
        WHERE quote_ident(schemaname) || '.' || quote_ident(sequencename) = name
    ), 0) END
    FROM pg_get_serial_sequence('{INSTANCE}', 'id') name
"""


@dataclass(slots=True)
class _StandbyWait:
    """The wait for one version of one actor. Other readers of that version wait for the lock."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    is_over: bool = False


class _StandbyWaits:
    """A bounded cache of waits: for the latest versions of the most recently read actors."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._actors: OrderedDict[Hashable, dict[Hashable, _StandbyWait]] = OrderedDict()

    def of(self, actor: Hashable, version: Hashable) -> _StandbyWait:
        with self._lock:
            versions = self._actors.setdefault(actor, {})
            self._actors.move_to_end(actor)
            wait = versions.setdefault(version, _StandbyWait())
            if len(versions) > _VERSIONS_EACH:
                del versions[next(iter(versions))]
            if len(self._actors) > _MAX_ACTORS:
                self._actors.popitem(last=False)
            return wait


_waits = _StandbyWaits()
if hasattr(os, "register_at_fork"):
    # A child would inherit locks that no thread of its own releases.
    os.register_at_fork(after_in_child=_waits.clear)


def _wait_for_standby(db: Database, address: Address, version: Hashable) -> None:
    """Return once no failover can undo this version of the actor. None stands for no actor."""
    if version is None:
        # The actor may have been created and destroyed since the last wait for its absence.
        # Creating an actor advances the id sequence, so the last id serves as the version.
        [(version,)] = db.rows(_LAST_INSTANCE_ID)
    if version is None or db.in_transaction:
        # Inside a transaction the wait happens at the commit, so the wait cannot be noted as over.
        db.await_standby()
        return
    wait = _waits.of((db.alias, address), version)
    with wait.lock:
        if not wait.is_over:
            db.await_standby()
            wait.is_over = True
