from contextlib import contextmanager

import pytest
from django.utils import timezone, translation

from tests.context.actors import CARRY, found, note, tenant

NOTHING = [None, None, "en-us", "UTC"]


@contextmanager
def sender(name, text=None, language="de", zone="Europe/Berlin"):
    """Set these values in the block, and yield them as `carried_values` would return them."""
    tokens = tenant.set(name), note.set(text)
    try:
        with translation.override(language), timezone.override(zone):
            yield [name, text, language, zone]
    finally:
        tenant.reset(tokens[0])
        note.reset(tokens[1])


@pytest.fixture(autouse=True)
def _apart_from_other_tests():
    found.clear()
    yield
    # A call runs in its caller's context, which here is that of every later test.
    tenant.set(None)
    translation.deactivate()
    timezone.deactivate()


@pytest.fixture
def carrying(actors_settings):
    actors_settings(CARRY=CARRY, RETRY_BACKOFF=0.001)


@pytest.fixture
def worker(spawn, settings):
    apps = {"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.context"]}

    def start(*arguments, **actors):
        quick = {"POLL_INTERVAL": 0.05, "RETRY_BACKOFF": 0.01, "CLAIM_TTL": 1}
        return spawn("actors_worker", *arguments, settings=apps, actors=quick | actors)

    return start
