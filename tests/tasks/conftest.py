from datetime import UTC, datetime

import pytest
import time_machine

from django_actors.registry.schedules import declarations
from tests.tasks.actors import ran
from tests.tasks.framework import ours


@pytest.fixture(autouse=True)
def _our_backend(settings):
    settings.TASKS = {"default": ours()}
    # Tests in other folders run these tasks too.
    ran.clear()
    yield
    ran.clear()
    declarations.clear()


@pytest.fixture
def clock():
    with time_machine.travel(datetime(2030, 1, 1, 12, tzinfo=UTC), tick=False) as traveller:
        yield traveller


@pytest.fixture
def child_settings(settings):
    apps = [*settings.INSTALLED_APPS, "tests.tasks"]
    return {"INSTALLED_APPS": apps, "TASKS": settings.TASKS}
