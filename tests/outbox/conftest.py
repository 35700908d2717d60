from datetime import timedelta
from functools import partial

import pytest
from django.conf import settings
from django.utils import timezone

from django_actors import outbox
from django_actors.registry import channels
from tests.outbox.queues import QueueDriver


@pytest.fixture(params=["claim", "claim_digest"])
def queue(request):
    return QueueDriver(request.param)


@pytest.fixture
def t0():
    """A moment at which all that the test enqueues is due. It has microseconds to lose."""
    return (timezone.now() + timedelta(minutes=5)).replace(microsecond=123_457)


@pytest.fixture
def declare():
    """`declare(function, **options)` registers the channel "work" until the test ends."""
    before = dict(channels)

    def declare(function=lambda delivery: None, name="work", **options):
        return outbox.channel(name, **options)(function)

    yield declare
    channels.clear()
    channels.update(before)


def start_worker(start, *arguments, **actors):
    return start(
        *arguments,
        actors={"POLL_INTERVAL": 0.05, **actors},
        settings={"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.outbox"]},
    )


@pytest.fixture
def worker(spawn):
    """Starts a worker that is a single process."""
    return partial(start_worker, spawn.unsupervised_worker)


@pytest.fixture
def supervised_worker(spawn):
    return partial(start_worker, partial(spawn, "actors_worker"))
