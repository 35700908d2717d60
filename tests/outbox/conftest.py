from datetime import timedelta

import pytest
from django.utils import timezone

from tests.outbox.lanes import Lane


@pytest.fixture(params=["claim", "claim_digest"])
def lane(request):
    return Lane(request.param)


@pytest.fixture
def t0():
    """A moment at which all that the test enqueues is due. It has microseconds to lose."""
    return (timezone.now() + timedelta(minutes=5)).replace(microsecond=123_457)
