"""A migration that waits for a table, as it must beside a backup, blocks no other work."""

from contextlib import ExitStack

import pytest
from django.core.management import call_command
from django.db import OperationalError, connection, migrations, models
from django.db.migrations.loader import MigrationLoader

from tests.actors.connections import PATIENCE, elsewhere, in_background, uncommitted
from tests.compatibility import scratch
from tests.databases.test_aborts import sql
from tests.harness.concurrency import eventually

pytestmark = [
    pytest.mark.usefixtures("transactional_db"),
    pytest.mark.databases("postgres", "mariadb", "mysql"),
]


def migrate(*target):
    call_command("migrate", "django_actors", *target, verbosity=0, skip_checks=True)


def read(table):
    """In a transaction, this takes the lock that `pg_dump` and `mysqldump` hold."""
    return sql(f"SELECT COUNT(*) FROM django_actors_{table}")[0][0]


def columns(table):
    with connection.cursor() as cursor:
        found = connection.introspection.get_table_description(cursor, f"django_actors_{table}")
    return {column.name for column in found}


def lock_time_out():
    return sql(
        "SELECT @@lock_wait_timeout" if connection.vendor == "mysql" else "SHOW lock_timeout"
    )


def await_a_waiting_migration():
    waiting = {
        "mysql": "SELECT 1 FROM information_schema.processlist WHERE state LIKE '%metadata lock'",
        "postgresql": "SELECT 1 FROM pg_locks WHERE NOT granted",
    }
    eventually(lambda: sql(waiting[connection.vendor]), PATIENCE)


def migrate_beside_a_backup(target, *, held, used):
    with ExitStack() as stack:
        with uncommitted(lambda: read(held)):
            migration = stack.enter_context(in_background(lambda: migrate(target)))
            await_a_waiting_migration()
            assert [read(table) for table in used] == [0] * len(used)
            assert not migration.done()
        migration.result(PATIENCE)


@pytest.fixture(autouse=True)
def _first_release(transactional_db):
    with scratch.database():
        migrate("0001")
        yield


@pytest.fixture
def later_migration(monkeypatch):
    """Adds an ordinary atomic migration that changes two tables."""
    load_disk = MigrationLoader.load_disk

    def load(loader):
        load_disk(loader)
        found = loader.disk_migrations
        for key in [key for key in found if key[0] == "django_actors" and key[1] > "0002"]:
            del found[key]
        found["django_actors", "later"] = later = migrations.Migration("later", "django_actors")
        later.dependencies = [("django_actors", "0001_initial")]
        later.operations = [
            migrations.AddField(table, "later", models.IntegerField(null=True, db_index=True))
            for table in ("instance", "message")
        ]

    monkeypatch.setattr(MigrationLoader, "load_disk", load)


def test_a_released_migration_lets_work_through_and_finishes_after_the_backup(caplog):
    migrate_beside_a_backup("0003", held="delivery", used=["delivery"])
    assert "sender" in columns("delivery")
    assert "0003_columns_and_indexes is waiting for a table" in caplog.text


def test_any_later_migration_does_too_and_keeps_no_other_table_locked(later_migration):
    migrate_beside_a_backup("later", held="message", used=["message", "instance"])
    assert "later" in columns("instance") & columns("message")


def test_going_backwards_does_too(later_migration):
    migrate("later")
    migrate_beside_a_backup("0001", held="instance", used=["message", "instance"])
    assert "later" not in columns("instance") | columns("message")


def test_the_projects_own_lock_time_out_ends_the_retries(later_migration):
    def migrate_with_a_limit():
        sql(f"SET {'lock_wait_timeout' if connection.vendor == 'mysql' else 'lock_timeout'} = 1")
        before = lock_time_out()
        try:
            migrate("later")
        finally:
            assert lock_time_out() == before

    with uncommitted(lambda: read("instance")), pytest.raises(OperationalError, match="timeout"):
        elsewhere(migrate_with_a_limit)
    elsewhere(migrate_with_a_limit)
    assert "later" in columns("instance")
