"""Whether a connection is in the middle of something that closing it would break."""

from typing import Any
from weakref import WeakSet

from django.conf import settings
from django.db import connections, reset_queries
from django.db.backends.signals import connection_created
from django.dispatch import receiver


@receiver(connection_created)
def _count_iterators(connection: Any, **kwargs: Any) -> None:
    """Django keeps no list of the cursors that `QuerySet.iterator()` is reading."""
    if "actors_iterators" in vars(connection):
        return
    chunked_cursor = connection.chunked_cursor
    cursors = connection.actors_iterators = WeakSet[Any]()

    def counted() -> Any:
        cursors.add(cursor := chunked_cursor())
        return cursor

    connection.chunked_cursor = counted


def is_in_use(connection: Any) -> bool:
    if connection.connection is None:
        return False
    return not connection.get_autocommit() or bool(vars(connection).get("actors_iterators"))


def close_old_connections() -> None:
    """Between jobs, do what Django does between requests, but keep healthy connections."""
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
