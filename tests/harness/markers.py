"""Searching the whole database for a text."""

from django.db import connection


def _cells():
    """As ("table.column", text), over every table, the project's own too."""
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names(cursor):
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
            names = [f"{table.removeprefix('django_actors_')}.{c[0]}" for c in cursor.description]
            for row in cursor.fetchall():
                yield from zip(names, map(str, row), strict=True)


def columns_holding(text):
    return {name for name, value in _cells() if text in value}


def all_stored():
    return "\n".join(value for _, value in _cells())
