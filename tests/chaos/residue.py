"""Searching the library's tables, and the children's logs, for a text."""

from django.apps import apps
from django.db import connection

from tests.chaos import journal


def in_tables(text):
    """The place and the whole value of each column that holds it."""
    for model in apps.get_app_config("django_actors").get_models():
        table, fields = model._meta.db_table, model._meta.concrete_fields
        names = [field.column for field in fields if _holds_text(field)]
        columns = [connection.ops.quote_name(name) for name in names]
        where = " OR ".join(f"{column} LIKE %s" for column in columns) or "1 = 0"
        with connection.cursor() as cursor:
            sql = f"SELECT {', '.join(['id', *columns])} FROM {table} WHERE {where}"
            cursor.execute(sql, [f"%{text}%"] * len(columns))
            for id_, *values in cursor.fetchall():
                for name, value in zip(names, values, strict=True):
                    if text in str(value):
                        yield f"{table}.{name}, in row {id_},", str(value)


def _holds_text(field):
    return any(kind in field.db_type(connection).lower() for kind in ("char", "text"))


def in_logs(text):
    return [log.name for log in journal.folder().glob("*.log") if text.encode() in log.read_bytes()]
