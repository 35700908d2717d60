"""Whether the tables are what this code expects."""

from django.db.migrations.executor import MigrationExecutor

from django_actors.db import Database


def unapplied_migrations(db: Database) -> list[str]:
    executor = MigrationExecutor(db.connection)
    targets = executor.loader.graph.leaf_nodes("django_actors")
    return [migration.name for migration, _ in executor.migration_plan(targets)]
