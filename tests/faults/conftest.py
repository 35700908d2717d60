import pytest
from django.db import connection

from tests.faults.actors import Gate
from tests.faults.workers import Workers
from tests.harness.proxy import Proxy


@pytest.fixture
def workers(spawn):
    return Workers(spawn)


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def proxy(transactional_db):
    with Proxy(connection.settings_dict["HOST"], connection.settings_dict["PORT"]) as proxy:
        yield proxy
