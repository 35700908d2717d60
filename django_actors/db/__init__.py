"""The only package that knows PostgreSQL from MySQL from SQLite."""

from __future__ import annotations

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router

from django_actors.db.database import Busy, Database
from django_actors.db.mysql import MySQL
from django_actors.db.postgresql import PostgreSQL
from django_actors.db.sqlite import SQLite

__all__ = ["Busy", "Database", "database", "write_alias"]

_VENDORS: dict[str, type[Database]] = {"postgresql": PostgreSQL, "mysql": MySQL, "sqlite": SQLite}


def write_alias() -> str:
    return router.db_for_write(apps.all_models["django_actors"]["message"])


def database() -> Database:
    """This thread's connection to the database that holds the library's tables."""
    connection = connections[write_alias()]
    found: Database | None = vars(connection).get("actors_database")
    if found is None:
        if connection.vendor not in _VENDORS:
            raise ImproperlyConfigured(
                f"django-actors runs on PostgreSQL, MySQL, MariaDB and SQLite, but the database "
                f"{connection.alias!r} is {connection.display_name}."
            )
        found = vars(connection)["actors_database"] = _VENDORS[connection.vendor](connection)
    return found
