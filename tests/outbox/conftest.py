from datetime import timedelta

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


@pytest.fixture
def worker(spawn):
    def start(*arguments, **actors):
        return spawn(
            "actors_worker",
            *arguments,
            actors={"POLL_INTERVAL": 0.05, **actors},
            settings={"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.outbox"]},
        )

    return start
