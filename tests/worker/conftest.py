import pytest


@pytest.fixture
def with_probes(settings):
    """Settings under which a child knows `tests.worker.actors`."""
    return {"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.worker"]}


@pytest.fixture
def worker(spawn, with_probes):
    return lambda *arguments, **options: spawn(
        "actors_worker", *arguments, settings=with_probes, **options
    )
