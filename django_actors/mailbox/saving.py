"""Stores what a transaction's turns have done: the actors' states, and their messages' outcomes.

A *turn* is one run of an operation, and ends in an `Attempt`. A *batch* is the turns of one actor
that commit together, which `mailbox.batch` runs. A worker may save several actors' batches at once.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django_actors.db import Busy
from django_actors.mailbox import outcomes, remembered_keys, reminders
from django_actors.mailbox.batch import LockedActor
from django_actors.mailbox.change_notifications import announce_change
from django_actors.mailbox.store import instances
from django_actors.mailbox.store.messages import MessageStore
from django_actors.mailbox.store.rows import Attempt
from django_actors.records import MessageStatus
from django_actors.timing import clock


def save_batch(*actors: LockedActor) -> None:
    """Write the states of the transaction's actors, and the outcomes of their messages.

    Run no statement afterwards in the transaction: the COMMIT may be sent in the same round trip.
    """
    attempts = [attempt for actor in actors for attempt in actor.attempts]
    context = attempts[-1].context if attempts else None
    if context and context.schemas:
        # With django-tenants, deferred triggers run at the COMMIT and need their turn's schema.
        context.for_commit().run(_write, actors, attempts)
    else:
        _write(actors, attempts)


def save_or_roll_back(actor: LockedActor) -> None:
    """Save the batch or, if no turn has run, roll back.

    The rollback removes the empty row that was inserted to lock an actor which does not exist. In a
    caller's transaction it also releases the lock, where the database allows that.
    """
    if actor.attempts:
        save_batch(actor)
    else:
        actor.db.roll_back()


def _write(actors: Sequence[LockedActor], attempts: Sequence[Attempt]) -> None:
    db, savepoints = actors[0].db, actors[0].savepoints
    store, now = MessageStore(db), clock.now(db)
    reminders.schedule_next_occurrences(db, attempts, now)
    # A message whose sender's data was erased while it waited is deleted once it has run.
    finished = (attempt.message for attempt in attempts if attempt.finished)
    store.delete([message.id for message in finished if message.is_deleted_when_finished])
    columns = {actor.instance.id: _changed_columns(actor, now) for actor in actors}
    if any(map(_has_changed_for_watchers, actors)):
        announce_change(db)
    statements = [
        # The turns' savepoints are released only now, which saves a round trip for each turn.
        *savepoints.release_statements(),
        # In a worker, what the turns have enqueued is still in a buffer. `bulk()` writes its own.
        *(db.buffer.last_statements() if db.buffer and not db.buffer.is_bulk else ()),
        *instances.update_statements(db, columns),
    ]
    if attempts and not attempts[0].message.id:
        # A call's message has no row until now. It is always the only turn of its batch.
        [call] = attempts
        if not store.end_transaction_with_call(statements, call, now):
            raise Busy("The same key was enqueued while its call ran.")
    else:
        db.execute_last(*statements, *store.outcome_statements(attempts, now))
    outcomes.announce(db, attempts)


def _has_changed_for_watchers(actor: LockedActor) -> bool:
    """Return whether the class has a live query, whose watchers must hear of this batch."""
    return actor.state.kind.is_live and any(
        attempt.status is MessageStatus.COMPLETED for attempt in actor.attempts
    )


def _changed_columns(actor: LockedActor, now: datetime) -> dict[str, Any]:
    """Return the columns of the actor's row that the batch has changed."""
    instance = actor.instance
    columns: dict[str, Any] = {"updated_at": now}
    if _has_changed_for_watchers(actor):
        columns.update(instances.NEXT_REVISION)
    if actor.state.changed:
        columns.update(actor.state.columns)
    if instance.tenant:
        columns["tenant"] = instance.tenant
    # A worker commits a *start marker* on the row before it runs a batch. If the marker stays,
    # other workers conclude that it crashed, so this commit removes the marker. But while messages
    # are run alone, the worker goes straight on to another transaction, and needs the marker for
    # that.
    if instance.started_by and not actor.recovery.count_to_run_alone:
        columns.update(instances.NO_MARKER)
    # The row lists the actor's latest idempotency keys with their arguments, unless those are
    # erased.
    finished = (attempt.message for attempt in actor.attempts if attempt.finished)
    if keyed := [m for m in finished if m.idempotency_key and not m.erased_arguments]:
        columns["remembered_keys"] = remembered_keys.with_keys_of(instance.remembered_keys, keyed)
    columns.update(actor.more_columns)
    return columns
