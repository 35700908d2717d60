"""Searching the whole database for a text."""

from django.db import connection


def columns_holding(text):
    """As "table.column", over every table, the project's own too."""
    found = set()
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names(cursor):
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
            names = [f"{table.removeprefix('django_actors_')}.{c[0]}" for c in cursor.description]
            for row in cursor.fetchall():
                found.update(n for n, value in zip(names, row, strict=True) if text in str(value))
    return found
