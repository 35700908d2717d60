"""Tells live queries that an actor's state has changed, which saves them waiting for a poll.

A *live query* sends a new result to its watchers after each change. `live.hub` polls for changes,
and so notices them even if this notification is lost.
"""

import threading

from django_actors.db import Database
from django_actors.db.execution_context import AfterCommit, ExecutionContext
from django_actors.db.tables import INSTANCE

#: By database alias: the event that wakes this process's poller of live queries, if it has one.
wake_events: dict[str, threading.Event] = {}


def announce_change(db: Database) -> None:
    """Wake the live queries of every process, once the transaction commits."""
    if event := wake_events.get(db.alias):
        db.connection.on_commit(AfterCommit(ExecutionContext.current(), event.set))
    db.notify(INSTANCE)
