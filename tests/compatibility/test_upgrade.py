"""An upgraded database is as good as a new one, also to a real worker."""

import re
from contextlib import ExitStack

import pytest
from django.core.management import call_command
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_actors.models.key_hash import KeyHash
from tests.actors.connections import PATIENCE, in_background
from tests.compatibility import expected, releases, scratch, worker
from tests.databases.test_aborts import sql
from tests.harness.children import Spawner
from tests.harness.concurrency import eventually

pytestmark = pytest.mark.databases(*releases.DATABASES)

TABLES = "instance", "message", "delivery"


def migrate(*target, **options):
    call_command("migrate", "django_actors", *target, verbosity=0, skip_checks=True, **options)


def tables():
    look, found = connection.introspection, {}
    with connection.cursor() as cursor:
        for table in look.table_names():
            columns = look.get_table_description(cursor, table)
            # MariaDB takes the display size from a row.
            found[table, "columns"] = {c.name: c._replace(display_size=0) for c in columns}
            found[table, "constraints"] = look.get_constraints(cursor, table)
    return found


def test_the_tables_are_those_of_a_new_installation(recording):
    """They differ if a released migration, or a field that it imports, has been changed."""
    with recording.upgraded():
        upgraded = tables()
    with scratch.database():
        migrate()
        assert tables() == upgraded


@pytest.mark.parametrize(("before", "step"), [("0002", "0003"), ("0004", "0005"), ("0005", "0006")])
def test_a_step_that_is_not_atomic_can_be_run_again(recording, before, step):
    with recording.upgraded():
        upgraded, hashes = tables(), KeyHash.objects.count()
        migrate(before, fake=True)
        migrate(step)
        assert (tables(), KeyHash.objects.count()) == (upgraded, hashes)


def test_no_table_of_the_release_is_copied(recording):
    """Django does that on SQLite, for many changes."""
    with recording.as_left():
        released = connection.introspection.table_names()
        with CaptureQueriesContext(connection) as queries:
            migrate()
    dropped = re.findall(r'DROP TABLE "(\w+)"', " ".join(query["sql"] for query in queries))
    assert set(dropped).isdisjoint(released)


@pytest.mark.databases("postgres")
@pytest.mark.parametrize("held", TABLES)
@pytest.mark.parametrize("recording", releases.names()[:1], indirect=True)
def test_it_deadlocks_with_no_transaction_whichever_table_that_began_with(recording, held):
    """From the first release, so that every later migration runs."""
    with recording.as_left(), ExitStack() as stack:
        with transaction.atomic():
            sql(f"LOCK django_actors_{held} IN ROW EXCLUSIVE MODE")
            migration = stack.enter_context(in_background(migrate))
            eventually(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"), PATIENCE)
            for table in TABLES:
                sql(f"LOCK django_actors_{table} IN ROW EXCLUSIVE MODE NOWAIT")
        migration.result(PATIENCE)


@pytest.mark.processes
def test_a_worker_recovers_from_the_releases_crashes_and_finishes_its_work(recording):
    with recording.upgraded() as url, Spawner(url, quick=True) as spawn:
        child = worker.start_supervised(
            spawn, expected.NEXT_MORNING, "--burst", "--channel=bulletin"
        )
        assert child.wait() == 0, child.report()
        assert expected.lines() == expected.LINES
        assert expected.deliveries() == expected.DELIVERIES
