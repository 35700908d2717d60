"""Keep a live query from showing state that a PostgreSQL failover could still undo.

A commit can be visible on the primary before a synchronous standby has the commit. So a reader
waits for the standby before it sends a result. Each wait writes a logical message to the
write-ahead log, which change-capture tools have to read, so a process waits only once for each
version of an actor, however many streams read that version.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from django_actors.db.database import Database
from django_actors.db.tables import INSTANCE
from django_actors.identifiers import Address

_MOST_ACTORS = 20_000
#: Readers on several threads may be at different versions of one actor.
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
class _Wait:
    """The wait for one version of one actor. Other readers of that version wait for the lock."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    is_over: bool = False


class _Waits:
    """A bounded cache of waits: for the latest versions of the most recently read actors."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._actors: OrderedDict[Hashable, dict[Hashable, _Wait]] = OrderedDict()

    def of(self, actor: Hashable, version: Hashable) -> _Wait:
        with self._lock:
            versions = self._actors.setdefault(actor, {})
            self._actors.move_to_end(actor)
            wait = versions.setdefault(version, _Wait())
            if len(versions) > _VERSIONS_EACH:
                del versions[next(iter(versions))]
            if len(self._actors) > _MOST_ACTORS:
                self._actors.popitem(last=False)
            return wait


_waits = _Waits()
if hasattr(os, "register_at_fork"):
    # A child would inherit locks that no thread of its own releases.
    os.register_at_fork(after_in_child=_waits.clear)


def await_version(db: Database, address: Address, version: Hashable) -> None:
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
