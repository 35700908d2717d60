import pytest


@pytest.fixture(autouse=True)
def quick_polls(actors_settings):
    actors_settings(POLL_INTERVAL=0.04)
