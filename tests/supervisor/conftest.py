import itertools
import sys

import pytest

from tests.harness.workspace import Workspace
from tests.supervisor.gate import Gate
from tests.supervisor.project import Project
from tests.tasks.framework import ours


@pytest.fixture
def worker_settings(settings):
    """Settings under which a worker knows `tests.supervisor.actors`, and starts quickly."""
    settings.TASKS = {"default": ours(["default"])}
    return {
        "INSTALLED_APPS": ["django_actors", "tests.supervisor"],
        "MIDDLEWARE": [],
        "ROOT_URLCONF": None,
        "TASKS": settings.TASKS,
    }


@pytest.fixture
def worker(spawn, worker_settings):
    """Starts `actors_worker` with these arguments, and returns the supervisor."""

    def start(*arguments, settings=None, **options):
        merged = worker_settings | (settings or {})
        return spawn("actors_worker", *arguments, settings=merged, **options)

    return start


@pytest.fixture
def new_gate(tmp_path):
    numbers = itertools.count()
    return lambda: Gate(tmp_path / f"gate-{next(numbers)}")


@pytest.fixture
def gate(new_gate):
    return new_gate()


@pytest.fixture
def project(spawn, forker, worker_settings):
    """A project in a folder of its own, which a test may start in any way, and may edit."""
    with Workspace("project", inside=forker.workspace) as workspace:
        yield (project := Project(workspace, spawn.url, worker_settings))
        # pytest shows this only for a test that failed.
        for child in project.children:
            sys.stdout.write(child.report())
