"""Bring stored state to its actor's `state_version`, beside live traffic.

Each actor commits under its own lock, so a run that is stopped simply has less to do next time.
"""

from collections.abc import Iterator
from typing import NamedTuple

from django.db.models import QuerySet

from django_actors.db import Database, instances
from django_actors.db.rows import INSTANCE, InstanceRow
from django_actors.identifiers import Address
from django_actors.models import Instance
from django_actors.records import ErrorInfo
from django_actors.registry import ActorType
from django_actors.services.messages.lifecycle import with_actor
from django_actors.services.messages.state import State

BATCH = 500


class Migrated(NamedTuple):
    address: Address
    error: ErrorInfo | None


def behind(db: Database, kind: ActorType) -> QuerySet[Instance]:
    # Version 0 is a row that has no state yet.
    versions = (1, kind.cls.state_version - 1)
    return Instance.objects.on(db).filter(actor_type=kind.name, state_version__range=versions)


def migrate(db: Database, kind: ActorType, *, dry_run: bool) -> Iterator[Migrated]:
    for address in _addresses(db, kind):
        error = None
        try:
            if dry_run:
                _try_out(db, kind, address)
            else:
                with_actor(db.tries(), address, lambda instance: _save(db, kind, instance))
        except Exception as failure:
            if db.is_lost_connection(failure):
                raise
            error = ErrorInfo.of(failure)
        yield Migrated(address, error)
        db.rest()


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


def _try_out(db: Database, kind: ActorType, address: Address) -> None:
    def run() -> None:
        # In a transaction that is rolled back, in case a migration writes.
        _migrated(kind, instances.read(db, address))
        db.roll_back()

    db.tries().commit(run)
