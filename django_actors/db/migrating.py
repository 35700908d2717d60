"""Migration operations for tables that are large and in use."""

from typing import Any

from django.db import migrations


class AddFieldOnce(migrations.AddField):
    """It passes over a column that is there from a run that was cut short."""

    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        connection, model = editor.connection, after.apps.get_model(app_label, self.model_name)
        if self.allow_migrate_model(connection.alias, model) and not editor.collect_sql:
            with connection.cursor() as cursor:
                columns = connection.introspection.get_table_description(
                    cursor, model._meta.db_table
                )
            if any(column.name == self.name for column in columns):
                return
        super().database_forwards(app_label, editor, before, after)


class AddIndexOnline(migrations.AddIndex):
    """Writes go on meanwhile. MySQL sees to that itself, and SQLite has no way to."""

    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        connection, model = editor.connection, after.apps.get_model(app_label, self.model_name)
        if not self.allow_migrate_model(connection.alias, model):
            return
        online = connection.vendor == "postgresql" and not connection.in_atomic_block
        options = {"concurrently": True} if online else {}
        with connection.cursor() as cursor:
            present = connection.introspection.get_constraints(cursor, model._meta.db_table)
        if self.index.name in present and not editor.collect_sql:
            # From a run that was cut short, which may have left it incomplete.
            editor.remove_index(model, self.index, **options)
        editor.add_index(model, self.index, **options)
