"""A view that tells what its server's process holds. It counts from when it is imported."""

import threading
from weakref import WeakSet

import psutil
from django.db import connection
from django.db.backends.signals import connection_created
from django.dispatch import receiver
from django.http import HttpResponse

from django_actors.live.hub import hub_for

_lock, _known = threading.Lock(), WeakSet()
_counts = {"statements": 0, "most_connections": 0}


def _count_statement(execute, *arguments):
    with _lock:
        _counts["statements"] += 1
    return execute(*arguments)


def _open_in_django():
    return sum(each.connection is not None for each in _known)


@receiver(connection_created)
def _count_connection(connection, **kwargs):
    with _lock:
        if connection not in _known:
            _known.add(connection)
            connection.execute_wrappers.append(_count_statement)
        # Django does not know of the connection that listens, so that one is taken to be open.
        now = _open_in_django() + (connection.vendor == "postgresql")
        _counts["most_connections"] = max(_counts["most_connections"], now)


def _connections():
    if connection.vendor == "sqlite":
        with _lock:
            return _open_in_django()
    port = int(connection.settings_dict["PORT"])
    return sum(each.raddr[1:] == (port,) for each in psutil.Process().net_connections("tcp"))


_GAUGES = {
    "statements": lambda: _counts["statements"],
    "most_connections": lambda: _counts["most_connections"],
    "connections": _connections,
    "subscriptions": lambda: len(hub_for("default").subscriptions),
    # Other than the main one, and this request's.
    "other_threads": lambda: threading.active_count() - 2,
    "memory": lambda: psutil.Process().memory_info().rss,
}


def read(request, name):
    return HttpResponse(str(_GAUGES[name]()))
