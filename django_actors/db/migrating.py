"""Tools for the library's migrations, which must work on tables that are large and in use.

The previous release's web processes go on writing during `migrate`. So a migration that changes an
existing table is not atomic: each step commits by itself, holds its locks briefly, and can be run
again after an interruption. Django's own operations do not allow that, and the ones here do.

Migrations import from this module, so its path and its names must stay as they are.
`db.migration_locks` separately limits how long each schema change waits for its table.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from django.db import OperationalError, connections, migrations, transaction
from django.db.migrations.operations.base import Operation
from django.db.models import QuerySet

#: The most rows that one transaction of a data migration changes.
_ROWS_PER_BATCH = 200
#: The most rows that one statement reads while it searches for rows to change.
_ROWS_PER_SEARCH = 5000
#: On SQLite, a data migration pauses after this many seconds of work, so that others can write.
_SQLITE_WORK_SECONDS = 0.25
#: The length of that pause. A waiting writer asks for SQLite's lock at least every 0.1 seconds.
_SQLITE_PAUSE_SECONDS = 0.11


class AddFieldOnce(migrations.AddField):
    """Add a column, unless an interrupted run of the migration has added the column already."""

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
    """Build an index without blocking writes to its table, where the database can.

    PostgreSQL needs CONCURRENTLY for that, MySQL does so by default, and SQLite cannot.
    """

    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        connection, model = editor.connection, after.apps.get_model(app_label, self.model_name)
        if not self.allow_migrate_model(connection.alias, model):
            return
        online = connection.vendor == "postgresql" and not connection.in_atomic_block
        options = {"concurrently": True} if online else {}
        with connection.cursor() as cursor:
            present = connection.introspection.get_constraints(cursor, model._meta.db_table)
        if self.index.name in present and not editor.collect_sql:
            # An interrupted run created the index, and may have left it incomplete.
            editor.remove_index(model, self.index, **options)
        editor.add_index(model, self.index, **options)


class SetDefaultInPlace(migrations.AlterField):
    """Change a column's `db_default`, and nothing else about the column, without a table copy.

    PostgreSQL and MySQL have a statement for that. SQLite has none, so Django would copy the whole
    table while every other writer waits. This operation edits the table's stored definition
    instead, as https://www.sqlite.org/lang_altertable.html#otheralter describes for defaults.
    """

    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        connection = editor.connection
        old, new = (state.apps.get_model(app_label, self.model_name) for state in (before, after))
        if connection.vendor != "sqlite" or not self.allow_migrate_model(connection.alias, new):
            super().database_forwards(app_label, editor, before, after)
            return
        old_sql, new_sql = self._column_sql(editor, old), self._column_sql(editor, new)
        if editor.collect_sql:
            editor.collected_sql.append(f"-- In sqlite_master, {old_sql} becomes {new_sql}")
            return
        with transaction.atomic(using=connection.alias):
            if not _edit_sqlite_table(connection, new._meta.db_table, old_sql, new_sql):
                super().database_forwards(app_label, editor, before, after)

    def _column_sql(self, editor: Any, model: Any) -> str:
        """Return the column's definition, as Django writes it in CREATE TABLE and ADD COLUMN."""
        field = model._meta.get_field(self.name)
        definition, _params = editor.column_sql(model, field)
        return f"{editor.quote_name(field.column)} {definition}"


class CompressQuickly(Operation):
    """Have PostgreSQL compress a column's future values with LZ4. No stored row changes.

    PostgreSQL compresses any value of about 2 kB or more, and its default method is several times
    slower. Nothing is done on a server that was built without LZ4, or that has Citus, which accepts
    only some forms of ALTER TABLE.
    """

    def __init__(self, model_name: str, name: str) -> None:
        self.model_name, self.name = model_name, name

    def describe(self) -> str:
        return f"Compress field {self.name} on {self.model_name} with LZ4"

    def state_forwards(self, app_label: str, state: Any) -> None:
        """The model stays as it is."""

    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        self._set_method(editor, after.apps.get_model(app_label, self.model_name), "lz4")

    def database_backwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        self._set_method(editor, after.apps.get_model(app_label, self.model_name), "default")

    def _set_method(self, editor: Any, model: Any, method: str) -> None:
        connection = editor.connection
        if connection.vendor != "postgresql" or not self.allow_migrate_model(
            connection.alias, model
        ):
            return
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT 1 FROM pg_settings WHERE name = 'default_toast_compression' "
                "AND 'lz4' = ANY(enumvals) "
                "AND NOT EXISTS (SELECT 1 FROM pg_extension WHERE extname = 'citus')"
            )
            is_possible = cursor.fetchone()
        if is_possible:
            table, column = map(editor.quote_name, (model._meta.db_table, self.name))
            editor.execute(f"ALTER TABLE {table} ALTER COLUMN {column} SET COMPRESSION {method}")


def _edit_sqlite_table(connection: Any, table: str, old_sql: str, new_sql: str) -> bool:
    """Replace a part of a table's stored CREATE TABLE statement, and return whether that worked.

    The edit fails if the statement has neither text, or if SQLite runs in its "defensive" mode.
    """
    with connection.cursor() as cursor:
        cursor.execute("PRAGMA writable_schema = ON")
        try:
            cursor.execute(
                "UPDATE sqlite_master SET sql = replace(sql, %s, %s) "
                "WHERE type = 'table' AND name = %s AND (instr(sql, %s) OR instr(sql, %s))",
                [old_sql, new_sql, table, old_sql, new_sql],
            )
            if not cursor.rowcount:
                return False
            # A new version number makes every open connection read the definitions again.
            (version,) = cursor.execute("PRAGMA schema_version").fetchone()
            cursor.execute(f"PRAGMA schema_version = {version + 1:d}")
            return True
        except OperationalError as error:
            if "may not be modified" in str(error):
                return False
            raise
        finally:
            cursor.execute("PRAGMA writable_schema = RESET")


def id_batches(rows: QuerySet[Any]) -> Iterator[list[int]]:
    """Yield the primary keys of `rows` in ascending order, in short lists.

    The table is searched one range of keys at a time, so no statement takes long even if few rows
    match. The search ends at the highest key that the table had at the start.
    """
    table: QuerySet[Any] = QuerySet(rows.model, using=rows.db)
    every_id = table.order_by("pk").values_list("pk", flat=True)
    matching_ids = rows.order_by("pk").values_list("pk", flat=True)
    searched_to, highest = 0, every_id.last() or 0
    is_sqlite, paused_at = connections[rows.db].vendor == "sqlite", time.monotonic()
    while searched_to < highest:
        range_end = every_id.filter(pk__gt=searched_to)[_ROWS_PER_SEARCH - 1 : _ROWS_PER_SEARCH]
        search_to = min([highest, *range_end])
        ids = list(matching_ids.filter(pk__gt=searched_to, pk__lte=search_to))
        for start in range(0, len(ids), _ROWS_PER_BATCH):
            yield ids[start : start + _ROWS_PER_BATCH]
            if is_sqlite and time.monotonic() - paused_at > _SQLITE_WORK_SECONDS:
                time.sleep(_SQLITE_PAUSE_SECONDS)
                paused_at = time.monotonic()
        searched_to = search_to


def update_batch(rows: QuerySet[Any], ids: Sequence[int], **values: Any) -> None:
    """Update the `rows` that have these primary keys, without holding up other transactions.

    One UPDATE that waited for a locked row would keep the rest of the batch locked meanwhile, and
    could deadlock. So the free rows are updated together, and then each locked row by itself.
    """
    if not connections[rows.db].features.has_select_for_update_skip_locked:
        rows.filter(pk__in=ids).update(**values)
        return
    with transaction.atomic(using=rows.db):
        batch = rows.filter(pk__in=ids).select_for_update(skip_locked=True)
        free_ids = set(batch.values_list("pk", flat=True))
        rows.filter(pk__in=free_ids).update(**values)
    for id_ in ids:
        if id_ not in free_ids:
            rows.filter(pk=id_).update(**values)
