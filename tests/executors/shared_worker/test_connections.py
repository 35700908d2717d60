"""Every send starts with a sound connection, whatever an earlier send did to it."""

from uuid import uuid4

import pytest

from tests.executors import actors, tasks
from tests.executors.workers import ended, on, result_of
from tests.testapp.models import Note

pytestmark = pytest.mark.parametrize(
    "how", ["autocommit off", "open atomic block", "closed by the driver", "read-only session"]
)


@pytest.fixture
def text():
    return uuid4().hex


def take_steps(**steps):
    return actors.asynchronous.enqueue(payload=[list(step) for step in steps.items()])


@pytest.mark.parametrize("queue", ["one-child", "one-thread"])
def test_the_next_tasks_write_is_stored(text, queue, how):
    spoiling = on(queue, tasks.spoil_connection).enqueue(how)
    writing = on(queue, tasks.write).enqueue(text)
    assert [ended(each).status for each in (spoiling, writing)] == ["success", "success"]
    assert Note.objects.filter(text=text).exists()


def test_the_next_async_sends_write_is_stored_though_the_channel_is_never_idle(probe, text, how):
    take_steps(note=probe, wait=probe)
    probe.wait_for("start")
    assert result_of(take_steps(spoil=how))
    assert result_of(take_steps(write=text))
    assert Note.objects.filter(text=text).exists()


def test_an_async_sends_write_is_stored_while_the_send_that_spoiled_still_runs(probe, text, how):
    take_steps(spoil=how, note=probe, wait=probe)
    probe.wait_for("start")
    assert result_of(take_steps(write=text))
    assert Note.objects.filter(text=text).exists()
