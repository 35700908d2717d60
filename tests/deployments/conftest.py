import pytest

from tests.faults.conftest import gate, workers
from tests.faults.workers import PATIENCE

__all__ = ["gate", "workers"]


@pytest.fixture
def play(spawn):
    """`play(*parts, database={}, settings={})` runs those parts of the scenario in a child."""

    def run(*parts, database=None, settings=None):
        child = spawn.python(
            "import sys; from tests.deployments.scenario import main; main(sys.argv[1:])",
            *parts,
            actors={"POLL_INTERVAL": 0.05},
            database=database,
            settings={
                "INSTALLED_APPS": [
                    "django.contrib.auth",
                    "django.contrib.contenttypes",
                    "django_actors",
                    "tests.testapp",
                    "tests.deployments",
                ],
                "MIDDLEWARE": [],
                "ROOT_URLCONF": "tests.deployments.site",
                **(settings or {}),
            },
        )
        assert child.wait(2 * PATIENCE) == 0
        assert "The scenario passed." in child.output
        assert "Warning" not in child.output

    return run
