"""Bring actors' stored state up to their class's `state_version`, for `manage.py actors_migrate`.

This has nothing to do with Django's schema migrations. A turn migrates its actor's state when it
loads the state, and this module does the same for actors that run no turn. Each actor is saved in
its own transaction, under its lock. So a run is safe beside live traffic, and can be stopped.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from django.db.models import QuerySet

from django_actors.db import Database
from django_actors.db.sweeps import queryset_pages, walk
from django_actors.identifiers import Address
from django_actors.mailbox.lifecycle import run_with_actor_locked
from django_actors.mailbox.state import State
from django_actors.mailbox.store import maintenance as mailbox_store
from django_actors.mailbox.store.rows import InstanceRow
from django_actors.models import Instance
from django_actors.records import ErrorInfo
from django_actors.registry import ActorType

#: How many actor ids one statement reads.
BATCH = 500
#: How many states one statement reads. Each may be as large as `MAX_STATE_BYTES`.
STATES_AT_ONCE = 50

_StoredState = tuple[Address, InstanceRow]


class StateResult(NamedTuple):
    """How migrating or loading one actor's state ended. `error` is None for a success."""

    address: Address
    error: ErrorInfo | None


def outdated_instances(db: Database, actor_type: ActorType) -> QuerySet[Instance]:
    """Return the actors of a type whose stored state has an older version than the class."""
    return Instance.objects.on(db).filter(
        actor_type=actor_type.name, state_version__range=_older_versions(actor_type)
    )


def migrate(db: Database, actor_type: ActorType) -> Iterator[StateResult]:
    """Migrate and save each state that has an older version, and yield each result."""

    def lock_and_save(address: Address) -> None:
        run_with_actor_locked(db.retrier(), address, partial(_migrate_and_save, db, actor_type))

    for page in queryset_pages(db, outdated_instances(db, actor_type), ["actor_id"], BATCH):
        for row in page:
            address = Address(actor_type.name, row.actor_id)
            yield _result_of(db, address, partial(lock_and_save, address))
            db.yield_write_lock()


def dry_run_migrations(db: Database, actor_type: ActorType) -> Iterator[StateResult]:
    """Like `migrate`, but lock no actor and save nothing."""

    def migrate_and_roll_back(instance: InstanceRow) -> None:
        _migrated_state(actor_type, instance)
        # The project's migration code may have written to the database.
        db.roll_back()

    def in_transaction(instance: InstanceRow) -> None:
        db.retrier().commit(partial(migrate_and_roll_back, instance))

    for address, instance in _stored_states(db, actor_type, _older_versions(actor_type)):
        yield _result_of(db, address, partial(in_transaction, instance))


def unloadable(db: Database, actor_type: ActorType) -> Iterator[StateResult]:
    """Yield each actor whose state has the class's version, and yet fails to load."""
    version = actor_type.cls.state_version
    for address, instance in _stored_states(db, actor_type, (version, version)):
        result = _result_of(db, address, State(actor_type, instance).load)
        if result.error:
            yield result


def _older_versions(actor_type: ActorType) -> tuple[int, int]:
    """Return the first and last version that needs migrating. Version 0 means "no state yet"."""
    return 1, actor_type.cls.state_version - 1


def _stored_states(
    db: Database, actor_type: ActorType, versions: tuple[int, int]
) -> Iterator[_StoredState]:
    """Yield the actors whose state has a version within `versions`, without locking them."""

    def read_page(last: _StoredState | None) -> list[_StoredState]:
        after_id = last[0].actor_id if last else ""
        return mailbox_store.read_states(db, actor_type.name, versions, after_id, STATES_AT_ONCE)

    for page in walk(db, read_page, STATES_AT_ONCE):
        yield from page


def _result_of(db: Database, address: Address, work: Callable[[], object]) -> StateResult:
    """Run `work`, and return its failure as a result. Only a lost connection stops the run."""
    try:
        work()
    except Exception as failure:
        if db.is_lost_connection(failure):
            raise
        return StateResult(address, ErrorInfo.of(failure))
    return StateResult(address, None)


def _migrate_and_save(db: Database, actor_type: ActorType, instance: InstanceRow) -> None:
    if state := _migrated_state(actor_type, instance):
        mailbox_store.rewrite_instance(db, instance.id, state.columns)
    else:
        # If the actor was destroyed, locking it has created an empty row, which must not stay.
        db.roll_back()


def _migrated_state(actor_type: ActorType, instance: InstanceRow) -> State | None:
    """Return the migrated state, or None if the actor has been migrated or destroyed meanwhile."""
    if instance.state is None or instance.state_version >= actor_type.cls.state_version:
        return None
    state = State(actor_type, instance)
    state.store(state.encode(state.load()))
    return state
