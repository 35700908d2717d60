import textwrap
from datetime import timedelta

import pytest
import time_machine
from django.conf import settings
from django.utils import timezone

from django_actors import outbox
from django_actors.models import Delivery, Instance, Message
from django_actors.testing import drain
from tests.clocks.actors import Timer
from tests.harness.concurrency import eventually

HOUR, DAY = 3600, 86_400
IN_CHILD = {"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.clocks"]}

_PREAMBLE = """
import sys
from django.core.management import call_command
from django_actors import outbox
from tests.clocks import wrong
from tests.clocks.actors import Timer
wrong.follow({file!r}, moves_sqlite={moves_sqlite}, settling={settling})
"""


def is_in(moment, seconds):
    """Whether the moment is this far from now, give or take what a slow test needs."""
    return abs((moment - timezone.now()).total_seconds() - seconds) < 120


def rings(name):
    return Timer.ref(name).snapshot().rings


def leave_work_to_keep():
    """Rows that retention, expiry or a due time would reach within 40 days."""
    with time_machine.travel(timezone.now() - timedelta(days=20)):
        Timer.ref("idle").ring()
    Message.objects.all().delete()
    Timer.ref("waiting").start(after=HOUR / 2)
    outbox.enqueue("clocks.plain", payload="sent")
    drain()
    outbox.enqueue("clocks.plain", payload="later", run_after="10m", expires_at="30m")


def assert_work_was_kept():
    assert Instance.objects.filter(actor_id="idle").exists()
    waiting = Message.objects.filter(actor_id="waiting").order_by("status")
    assert [message.status for message in waiting] == ["completed", "scheduled"]
    first = Delivery.objects.order_by("id")[:2]
    assert [(d.payload, d.status) for d in first] == [("sent", "success"), ("later", "pending")]


class Host:
    """Starts processes whose clock is wrong by the seconds last given to `set`."""

    def __init__(self, spawn, folder):
        self.spawn, self.file = spawn, folder / "ahead"
        #: Whether the clock is SQLite's too, as it is on a real machine.
        self.moves_sqlite = False
        self.settling = 10
        self.set(0)

    def set(self, seconds):
        self.file.with_name(f"ahead.{seconds}").unlink(missing_ok=True)
        new = self.file.with_name("new")
        new.write_text(str(seconds))
        new.replace(self.file)

    def jump(self, seconds):
        """Return once the running process has the new time."""
        self.set(seconds)
        eventually(self.file.with_name(f"ahead.{seconds}").exists)

    def start(self, code, **options):
        options["settings"] = IN_CHILD | options.get("settings", {})
        return self.spawn.python(self._preamble + textwrap.dedent(code), **options)

    def run(self, code, **options):
        child = self.start(code, **options)
        assert child.wait() == 0, child.report()
        return child.output

    def burst(self, **options):
        return self.run("call_command('actors_worker', '--burst')", **options)

    def worker(self, **options):
        return self.start("call_command('actors_worker')", **options)

    def supervised_worker(self):
        return self.spawn.worker_with_set_up(self._preamble, settings=IN_CHILD)

    @property
    def _preamble(self):
        return _PREAMBLE.format(**{**vars(self), "file": str(self.file)})


@pytest.fixture
def host(spawn, tmp_path):
    return Host(spawn, tmp_path)
