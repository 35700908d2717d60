"""Decides when a Django connection can be closed, for threads that outlive a request or a job."""

from typing import Any
from weakref import WeakSet

from django.conf import settings
from django.db import connections, reset_queries
from django.db.backends.signals import connection_created
from django.dispatch import receiver


@receiver(connection_created)
def _track_iterators(connection: Any, **kwargs: Any) -> None:
    """Make a connection remember the cursors that `QuerySet.iterator()` is reading.

    Django keeps no such list, and `is_in_use` needs one.
    """
    if "actors_iterators" in vars(connection):
        return
    chunked_cursor = connection.chunked_cursor
    cursors = connection.actors_iterators = WeakSet[Any]()

    def tracked_chunked_cursor() -> Any:
        cursors.add(cursor := chunked_cursor())
        return cursor

    connection.chunked_cursor = tracked_chunked_cursor


def is_in_use(connection: Any) -> bool:
    """Whether closing the connection would break a transaction or a `QuerySet.iterator()`."""
    if connection.connection is None:
        return False
    return not connection.get_autocommit() or bool(vars(connection).get("actors_iterators"))


def clean_up_connections() -> None:
    """Do between jobs what Django does between requests, but ignore `CONN_MAX_AGE`.

    A pooled connection goes back to its pool, a broken one is closed, and a healthy one is kept.
    """
    if settings.DEBUG:
        reset_queries()
    for connection in connections.all(initialized_only=True):
        if connection.settings_dict["OPTIONS"].get("pool"):
            connection.close()
        elif connection.errors_occurred and connection.connection is not None:
            if connection.is_usable():
                connection.errors_occurred = False
            else:
                connection.close()


def reset_connections() -> None:
    """Make this thread's connections sound again, after a send that may have done anything."""
    clean_up_connections()
