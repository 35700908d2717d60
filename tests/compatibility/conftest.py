from datetime import timedelta

import pytest
import time_machine
from django.db import transaction

from django_actors import find_by
from tests.compatibility import releases
from tests.compatibility.actors import RECORDED_AT


@pytest.fixture(scope="module", params=releases.names())
def recording(request, django_db_blocker):
    """Each release in turn. Its tests bring their own database, and leave the suite's alone."""
    with django_db_blocker.unblock():
        yield releases.Recording(request.param, request.config.getoption("database"))


@pytest.fixture(autouse=True)
def _mail_stays_here(mailoutbox):
    pass


@pytest.fixture
def clock():
    """Five minutes after the recording: short claims have expired, and no retry is due yet."""
    with time_machine.travel(RECORDED_AT + timedelta(minutes=5), tick=False) as traveller:
        yield traveller


@pytest.fixture(scope="module")
def _upgraded_once(recording):
    with recording.upgraded():
        yield


@pytest.fixture
def stored(_upgraded_once, clock):
    """The release's database, migrated. What the test does to it is rolled back."""
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


@pytest.fixture
def held(recording):
    return recording.held


@pytest.fixture
def message(held):
    """Finds the message with this key by the request id that the release gave for it."""
    return lambda key: find_by(request_id=held[f"message {key}"], authorization_context=None)
