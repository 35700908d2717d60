"""An upgraded database is as good as a new one, also to a real worker."""

import pytest
from django.core.management import call_command
from django.db import connection

from tests.compatibility import expected, releases, scratch, worker
from tests.harness.children import Spawner

pytestmark = pytest.mark.databases(*releases.DATABASES)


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
        call_command("migrate", "django_actors", verbosity=0, skip_checks=True)
        assert tables() == upgraded


@pytest.mark.processes
def test_a_worker_recovers_from_the_releases_crashes_and_finishes_its_work(recording):
    with recording.upgraded() as url, Spawner(url, quick=True) as spawn:
        child = worker.start(spawn, expected.NEXT_MORNING, "--burst", "--channel=bulletin")
        assert child.wait() == 0, child.report()
        assert expected.lines() == expected.LINES
        assert expected.deliveries() == expected.DELIVERIES
