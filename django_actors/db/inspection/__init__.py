"""What operators ask of a database: its counts, its settings and its health."""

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
    return _VENDORS[db.connection.vendor](db)
