"""Tells live queries that an actor's state has changed, which saves them waiting for a poll."""

import threading

from django_actors.db import Database
from django_actors.db.execution_context import AfterCommit, ExecutionContext
from django_actors.db.tables import INSTANCE

#: By database alias: the event that wakes this process's poller of live queries, if it has one.
wake_events: dict[str, threading.Event] = {}


def announce_change(db: Database) -> None:
    """Wake the live queries of every process, once the transaction commits."""
    if event := wake_events.get(db.alias):
        db.connection.on_commit(AfterCommit(ExecutionContext.present(), event.set))
    db.notify(INSTANCE)
