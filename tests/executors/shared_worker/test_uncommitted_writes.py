"""A task whose writes are rolled back after it has returned is not recorded as a success."""

from uuid import uuid4

import pytest

from tests.executors import tasks
from tests.executors.workers import ended, on
from tests.testapp.models import Note

pytestmark = pytest.mark.parametrize("queue", ["one-child", "one-thread"])


def run(queue, how):
    text = uuid4().hex
    row = ended(on(queue, tasks.write_around).enqueue(text, how))
    notes = Note.objects.filter(text__startswith=text).order_by("pk")
    return row, [note.text.split()[1] for note in notes]


@pytest.mark.parametrize("how", ["autocommit off", "atomic", "raw", "atomic, comment"])
def test_a_task_that_returns_without_committing_its_writes_fails(queue, how):
    row, notes = run(queue, how)
    assert (row.status, notes) == ("dead", ["before"])
    assert row.error.startswith("TransactionManagementError: The code returned without committing")


@pytest.mark.parametrize(
    ("how", "stored"),
    [("commit", ["before", "inside"]), ("atomic, read", ["before"]), ("raw, read", ["before"])],
)
def test_a_task_that_loses_no_write_succeeds(queue, how, stored):
    row, notes = run(queue, how)
    assert (row.status, notes) == ("success", stored)
