"""Sending this process's own queries through a proxy, or to another server."""

from contextlib import contextmanager

from django.db import connection


@contextmanager
def redirected(**entries):
    """Merge `entries` into DATABASES["default"] until the block ends."""
    before = dict(connection.settings_dict)
    connection.close()
    connection.settings_dict.update(entries)
    try:
        yield
    finally:
        connection.close()
        connection.settings_dict.update(before)
