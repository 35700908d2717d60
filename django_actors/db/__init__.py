"""Connections, transactions and SQL helpers that work alike on PostgreSQL, MySQL and SQLite.

Start with `database()`, which returns a `Database`: a wrapper around the current thread's Django
connection. Its methods run statements (`statements.py`) and transactions (`database.py`). What
differs between databases is in a subclass (`postgresql/`, `mysql.py`, `sqlite.py`), so callers need
not ask which database they are on. The SQL for messages and deliveries is not here, but in
`mailbox/store/` and `deliveries/store/`.

The rest of the package:

- `round_trips.py` sends several statements at once, and `wrappers.py` shows each of them to
  Django's execute wrappers.
- `retry.py` repeats work after a deadlock or a lost connection.
- `aborts.py` makes sure that nobody carries on in a transaction that the server has rolled back.
- `buffer.py` collects new rows inside `bulk()` or a worker's turns, to insert many at a time.
- `turn_scope.py` gives a turn (one run of an actor's operation) its savepoint, and `writes.py`
  refuses writes that would not commit with the turn.
- `execution_context.py` sets the context variables and tenant schemas for a project's code.
- `connection_state.py` keeps a long-lived thread's connections sound, and `sessions.py` tells it
  when a project's SQL may have changed a session.
- `fields.py` has the model fields and indexes, and `time_expressions.py` makes a project's queries
  on the time fields come out right.
- `migrating.py` and `migration_locks.py` keep migrations from blocking other work.
- `ranges.py` and `sweeps.py` read and change large tables a part at a time.
- `listener.py` hears of new work on PostgreSQL, and `probes.py` notices it on the other databases.
- `inspection/` asks a live server about its settings and health.
"""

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
#: The undocumented attributes of a Django connection that the library reads or sets. A Django that
#: lacks one is refused, because a failed turn might then not be rolled back.
_REQUIRED_ATTRIBUTES = (
    *("connection", "autocommit", "in_atomic_block", "commit_on_exit", "needs_rollback"),
    *("savepoint_ids", "savepoint_state", "run_on_commit", "execute_wrappers"),
    *("closed_in_transaction", "errors_occurred"),
)


def database(alias: str | None = None) -> Database:
    """Return this thread's `Database` for the alias, by default the alias that routing chooses.

    Only entry points call this, such as a public function, a view or a worker's thread. They pass
    the result down, so that all of one piece of work stays on one connection.
    """
    connection = connections[require_served(alias or write_alias())]
    db: Database | None = vars(connection).get("actors_database")
    if db is None:
        if connection.vendor not in _VENDORS:
            raise ImproperlyConfigured(
                f"django-actors runs on PostgreSQL, MySQL, MariaDB and SQLite, but the database "
                f"{connection.alias!r} is {connection.display_name}."
            )
        if missing := [name for name in _REQUIRED_ATTRIBUTES if name not in vars(connection)]:
            raise ImproperlyConfigured(
                f"The connection {connection.alias!r} has no attribute {missing[0]!r}, without "
                "which turns cannot be kept apart. Use a Django that django-actors supports."
            )
        db = vars(connection)["actors_database"] = _VENDORS[connection.vendor](connection)
    return db
