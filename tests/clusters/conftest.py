"""These start clusters of their own, so they run only when a path names them."""

import os
from contextlib import contextmanager

import pytest
from django.core.management import call_command
from django.db import connection, connections

from tests.faults.conftest import gate, workers  # noqa: F401
from tests.harness import databases, environment
from tests.harness.matrix import REQUIRE_ALL
from tests.harness.redirection import redirected
from tests.harness.server import Unavailable
from tests.testapp.models import Note


@contextmanager
def connected_to(url):
    """This process's connections go there. What the library has learnt of a server is dropped."""
    known = vars(connections["default"])
    known.pop("actors_database", None)
    try:
        with redirected(**environment.database(url)):
            yield
    finally:
        known.pop("actors_database", None)


@contextmanager
def _started(name, blocker, url_of):
    try:
        databases.require(name)
    except Unavailable as reason:
        (pytest.fail if os.environ.get(REQUIRE_ALL) else pytest.skip)(str(reason))
    with databases.CLUSTERS[name]() as cluster:
        with blocker.unblock(), connected_to(url_of(cluster)):
            call_command("migrate", "django_actors", verbosity=0)
            with connection.schema_editor() as editor:
                editor.create_model(Note)
        yield cluster


@pytest.fixture(scope="module")
def _pair(django_db_setup, django_db_blocker):
    with _started("standby", django_db_blocker, lambda pair: pair.url) as pair:
        yield pair


@pytest.fixture(scope="module")
def _galera(django_db_setup, django_db_blocker):
    with _started("galera", django_db_blocker, lambda galera: galera.nodes[0].url) as galera:
        yield galera


@pytest.fixture
def pair(_pair, transactional_db):
    """Its tables are not emptied between tests."""
    _pair.standby.start()
    _pair.await_standby()
    with connected_to(_pair.url):
        yield _pair


@pytest.fixture
def galera(_galera, transactional_db):
    """This process is on the first node. The tables are not emptied between tests."""
    with connected_to(_galera.nodes[0].url):
        yield _galera


@pytest.fixture
def name(request):
    """An id that no other test uses."""
    return request.node.name
