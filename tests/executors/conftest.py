from functools import partial

import pytest

from django_actors.registry import channels
from tests.executors import actors, workers
from tests.executors.probes import PATIENCE, Probe

# Other folders' tests run the system checks with no encryption key, and drain every channel.
_CHANNELS = {name: channels.pop(name) for name in list(channels) if name.startswith(actors.PREFIX)}


def pytest_itemcollected(item):
    """Give each test more than the suite's usual time, since it may wait for several processes."""
    item.add_marker(pytest.mark.timeout(4 * PATIENCE))


@pytest.fixture(autouse=True)
def _declared(settings, actors_settings):
    before = dict(channels)
    channels.update(_CHANNELS)
    settings.TASKS = workers.TASKS
    actors_settings(**workers.ACTORS)
    yield
    channels.clear()
    channels.update(before)


@pytest.fixture
def probes(tmp_path):
    """`probes(name)` gives a new `Probe`. Its gate opens when the test ends."""
    made = []

    def make(name):
        made.append(Probe(tmp_path / name))
        return made[-1]

    yield make
    for probe in made:
        probe.open_gate()


@pytest.fixture
def probe(probes):
    return probes("probe")


@pytest.fixture
def start_worker(spawn, tmp_path):
    return partial(workers.Worker, spawn, tmp_path)
