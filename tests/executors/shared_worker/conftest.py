"""One worker serves all the tests of this folder, since starting its processes takes seconds.

So the tables are emptied only after the last test, and each test looks at its own rows alone.
"""

import pytest

from django_actors.models import Delivery
from tests.executors.probes import PATIENCE
from tests.executors.workers import Worker
from tests.harness import citus, cleaning
from tests.harness.children import Spawner
from tests.harness.concurrency import eventually


@pytest.fixture(scope="package")
def transactional_db(django_db_setup, django_db_blocker, pytestconfig):
    """Replaces pytest-django's fixture, which would empty the tables under the running worker."""
    with django_db_blocker.unblock():
        yield
        cleaning.empty_tables(on_citus=citus.is_in_use(pytestconfig.getoption("database")))


@pytest.fixture(scope="package")
def spawn(transactional_db, forker):
    with Spawner(quick=True, forker=forker) as spawner:
        yield spawner


@pytest.fixture(scope="package")
def _running_worker(spawn, tmp_path_factory):
    return Worker(spawn, tmp_path_factory.mktemp("flags"))


@pytest.fixture(autouse=True)
def worker(_running_worker):
    """The worker. No test here may cost it its worker process, or leave it any work."""
    process, earlier_output = _running_worker.process, _running_worker.supervisor.output
    yield _running_worker
    # pytest shows this only for a test that failed.
    print(_running_worker.supervisor.output.removeprefix(earlier_output))  # noqa: T201

    def is_idle():
        Delivery.objects.filter(status="pending").delete()
        return not Delivery.objects.filter(status="in_flight").exists()

    eventually(is_idle, PATIENCE)
    assert _running_worker.supervisor.worker_processes() == [process]
