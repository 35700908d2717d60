"""Asks a live database server about its settings, its health and the library's tables.

The system checks and `actors_doctor` use the answers to find what would break a guarantee.
`inspector.py` has the interface, and each database has a subclass.
"""

from django_actors.db import Database
from django_actors.db.inspection.inspector import Inspector, Problem
from django_actors.db.inspection.mysql import MySQLInspector
from django_actors.db.inspection.postgresql import PostgreSQLInspector
from django_actors.db.inspection.sqlite import SQLiteInspector

__all__ = ["Inspector", "Problem", "inspector"]

_VENDORS: dict[str, type[Inspector]] = {
    "postgresql": PostgreSQLInspector,
    "mysql": MySQLInspector,
    "sqlite": SQLiteInspector,
}


def inspector(db: Database) -> Inspector:
    """Return the `Inspector` for this database's vendor."""
    return _VENDORS[db.connection.vendor](db)
