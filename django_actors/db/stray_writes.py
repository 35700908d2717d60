"""Installs the checks of `writes.py` when the app is ready."""

from django.db import connections
from django.db.backends.signals import connection_created

from django_actors.db.writes import guard_connection


def install() -> None:
    """Guard every connection: those that are open, and each later one."""
    connection_created.connect(guard_connection)
    for connection in connections.all(initialized_only=True):
        guard_connection(connection)
