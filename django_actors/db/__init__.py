"""The only package that knows PostgreSQL from MySQL from SQLite."""

from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from django_actors.db.database import Database
from django_actors.db.mysql import MySQL
from django_actors.db.postgresql import PostgreSQL
from django_actors.db.retry import Busy, Retrier
from django_actors.db.sqlite import SQLite
from django_actors.routing import require_served, write_alias

__all__ = ["Busy", "Database", "Retrier", "database", "write_alias"]

_VENDORS: dict[str, type[Database]] = {"postgresql": PostgreSQL, "mysql": MySQL, "sqlite": SQLite}
#: What Django keeps on a connection and does not document, and the library reads or sets.
_BOOKKEEPING = (
    *("connection", "autocommit", "in_atomic_block", "commit_on_exit", "needs_rollback"),
    *("savepoint_ids", "savepoint_state", "run_on_commit", "execute_wrappers"),
    *("closed_in_transaction", "errors_occurred"),
)


def database(alias: str | None = None) -> Database:
    """This thread's connection to the database that holds the library's tables.

    Only the ways in ask for it. Whatever they call is handed it.
    """
    connection = connections[require_served(alias or write_alias())]
    found: Database | None = vars(connection).get("actors_database")
    if found is None:
        if connection.vendor not in _VENDORS:
            raise ImproperlyConfigured(
                f"django-actors runs on PostgreSQL, MySQL, MariaDB and SQLite, but the database "
                f"{connection.alias!r} is {connection.display_name}."
            )
        if missing := [name for name in _BOOKKEEPING if name not in vars(connection)]:
            raise ImproperlyConfigured(
                f"The connection {connection.alias!r} has no attribute {missing[0]!r}, without "
                "which turns cannot be kept apart. Use a Django that django-actors supports."
            )
        found = vars(connection)["actors_database"] = _VENDORS[connection.vendor](connection)
    return found
