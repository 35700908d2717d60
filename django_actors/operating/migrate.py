"""Bring stored state to its actor's `state_version`, beside live traffic.

Each actor commits under its own lock, so a run that is stopped simply has less to do next time.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from django.db.models import QuerySet

from django_actors.db import Database
from django_actors.db.tables import INSTANCE
from django_actors.identifiers import Address
from django_actors.mailbox.lifecycle import with_actor
from django_actors.mailbox.state import State
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.models import Instance
from django_actors.records import ErrorInfo
from django_actors.registry import ActorType

BATCH = 500
#: How many states one statement reads. Each may be as large as `MAX_STATE_BYTES`.
STATES_AT_ONCE = 50


class Migrated(NamedTuple):
    address: Address
    error: ErrorInfo | None


def behind(db: Database, kind: ActorType) -> QuerySet[Instance]:
    # Version 0 is a row that has no state yet.
    versions = (1, kind.cls.state_version - 1)
    return Instance.objects.on(db).filter(actor_type=kind.name, state_version__range=versions)


def migrate(db: Database, kind: ActorType) -> Iterator[Migrated]:
    for address in _addresses(db, kind):
        yield _outcome(
            db, address, partial(with_actor, db.retrier(), address, partial(_save, db, kind))
        )
        db.yield_write_lock()


def try_migrating(db: Database, kind: ActorType) -> Iterator[Migrated]:
    """Migrate each state that is behind, and save nothing."""
    for address, instance in _stored(db, kind, 1, kind.cls.state_version - 1):
        yield _outcome(db, address, partial(_try_out, db, kind, instance))


def unloadable(db: Database, kind: ActorType) -> Iterator[Migrated]:
    """Yield each actor whose state is at the class's version, and yet fails to load."""
    for address, instance in _stored(db, kind, kind.cls.state_version, kind.cls.state_version):
        if (outcome := _outcome(db, address, State(kind, instance).load)).error:
            yield outcome


def _outcome(db: Database, address: Address, work: Callable[[], object]) -> Migrated:
    try:
        work()
    except Exception as failure:
        if db.is_lost_connection(failure):
            raise
        return Migrated(address, ErrorInfo.of(failure))
    return Migrated(address, None)


def _stored(
    db: Database, kind: ActorType, oldest: int, newest: int
) -> Iterator[tuple[Address, InstanceRow]]:
    """Yield the states whose version is in a range, with no lock.

    Every release has these columns, so this works before the library's own migrations are applied.
    """
    sql = (
        f"SELECT actor_id, id, state, state_version FROM {INSTANCE} WHERE actor_type = %s "
        "AND state_version BETWEEN %s AND %s AND actor_id > %s "
        f"ORDER BY actor_id {db.first_rows(STATES_AT_ONCE)}"
    )
    last = ""
    while page := db.retrying(partial(db.rows, sql, [kind.name, oldest, newest, last])):
        for actor_id, *columns in page:
            yield Address(kind.name, actor_id), InstanceRow(*columns)
        last = page[-1][0]
        db.yield_write_lock()


def _addresses(db: Database, kind: ActorType) -> Iterator[Address]:
    ids, last = behind(db, kind).order_by("actor_id").values_list("actor_id", flat=True), ""
    while batch := db.retrying(lambda: list(ids.filter(actor_id__gt=last)[:BATCH])):  # noqa: B023
        yield from (Address(kind.name, actor_id) for actor_id in batch)
        last = batch[-1]


def _migrated(kind: ActorType, instance: InstanceRow) -> State | None:
    """None if a turn or a destroy got there first."""
    if instance.state is None or instance.state_version >= kind.cls.state_version:
        return None
    state = State(kind, instance)
    state.store(state.encode(state.load()))
    return state


def _save(db: Database, kind: ActorType, instance: InstanceRow) -> None:
    if state := _migrated(kind, instance):
        db.update(INSTANCE, [instance.id], state.columns)
    else:
        db.roll_back()


def _try_out(db: Database, kind: ActorType, instance: InstanceRow) -> None:
    def run() -> None:
        # In a transaction that is rolled back, in case a migration writes.
        _migrated(kind, instance)
        db.roll_back()

    db.retrier().commit(run)
