from datetime import UTC, datetime
from io import StringIO

import pytest
import time_machine
from django.conf import settings
from django.core.management import call_command

from tests.lifecycle import actors

START = datetime(2031, 1, 6, 12, tzinfo=UTC)
IN_CHILD = {"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.lifecycle"]}


@pytest.fixture(autouse=True)
def _forget_scripts():
    yield
    actors.scripts.clear()
    actors.faults.clear()


@pytest.fixture
def clock():
    """Time stands still at START, until `shift` or `move_to`."""
    with time_machine.travel(START, tick=False) as traveller:
        yield traveller


@pytest.fixture
def alarm():
    return actors.Alarm.ref("a")


class Commands:
    """Runs a management command here. `out` and `err` keep what it wrote, even if it failed."""

    def __call__(self, *arguments):
        out, err = StringIO(), StringIO()
        try:
            call_command(*map(str, arguments), stdout=out, stderr=err)
        finally:
            self.out, self.err = out.getvalue(), err.getvalue()
        return self.out


@pytest.fixture
def command():
    return Commands()
