"""Fixtures for a channel whose deliveries the test claims itself, and for tasks.

A `conftest.py` must import the fixtures.
"""

import pytest

from django_actors import outbox
from django_actors.models import Delivery
from django_actors.registry import channels
from django_actors.registry.channels import Channel
from django_actors.registry.schedules import declarations

NAME = "provider"


@pytest.fixture
def provider(monkeypatch):
    """Register the channel, and return a function that registers it again with options.

    The channel has no digest function.
    """

    def register(**options):
        channel = Channel(NAME, lambda delivery: None).with_options(**options)
        monkeypatch.setitem(channels, NAME, channel)
        return channel

    register()
    return register


@pytest.fixture
def tasks(settings):
    from tests.tasks import actors, framework

    settings.TASKS = {"default": framework.ours()}
    yield actors
    actors.ran.clear()
    declarations.clear()


def send(**options):
    return outbox.enqueue(NAME, payload={}, **options)


def claim(limit=10, **options):
    return Delivery.objects.claim(node_id="node-a", limit=limit, channels=[NAME], **options)
