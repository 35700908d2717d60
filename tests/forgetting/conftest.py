import pytest
from django.conf import settings

from tests.forgetting.actors import Desk, Person, heard
from tests.lifecycle.conftest import _forget_scripts, clock, command  # noqa: F401
from tests.tasks.framework import ours


@pytest.fixture(autouse=True)
def _forget_reports():
    yield
    heard.clear()


@pytest.fixture(autouse=True)
def _our_backend(settings):
    settings.TASKS = {"default": ours()}


@pytest.fixture
def person():
    return Person.ref("p")


@pytest.fixture
def desk():
    return Desk.ref("d")


@pytest.fixture
def worker(spawn):
    def start(*arguments, **actors):
        return spawn.unsupervised_worker(
            *arguments,
            actors={"POLL_INTERVAL": 0.05, **actors},
            settings={"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.forgetting"]},
        )

    return start
