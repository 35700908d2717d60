"""Variants of the app, for workers that must run more code at their start.

A supervisor's child processes repeat its command line and its settings, so `INSTALLED_APPS` is
the way to reach all of them.
"""

from importlib import import_module

from django.apps import AppConfig
from django.db.backends.signals import connection_created


class WithChannels(AppConfig):
    name = "benchmarks.app"
    default = False

    def ready(self):
        import_module("benchmarks.app.channels")


class WithInterfaces(AppConfig):
    name = "benchmarks.app"
    default = False

    def ready(self):
        import_module("benchmarks.app.interfaces")


class WithTracing(AppConfig):
    """Prints each statement that SQLite receives, in the form of PostgreSQL's log."""

    name = "benchmarks.app"
    default = False

    def ready(self):
        connection_created.connect(_trace)


def _trace(connection, **kwargs):
    connection.connection.set_trace_callback(lambda sql: print("LOG:  statement:", sql))
