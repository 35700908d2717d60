"""The code on the pages about moving from Celery and about failing tasks, in a new project."""

import pytest

from tests.docs.pages import Block, blocks
from tests.docs.reader import Reader
from tests.harness.workspace import PROJECT_ROOT
from tests.tasks.framework import PACKAGE

pytestmark = [pytest.mark.databases("sqlite"), pytest.mark.timeout(240)]

HALF_A_DAY = """\
>>> import time_machine
>>> from django_actors.models import Delivery
>>> from django_actors.testing import drain
>>> with time_machine.travel("2100-01-01 07:00Z") as clock:
...     ran = drain()
...     before = Delivery.objects.count()
...     clock.shift(12 * 3600 + 1)
...     ran = drain()
>>> sorted(row.recipient for row in Delivery.objects.order_by("pk")[before:])
['shop.tasks.make_invoice', 'shop.tasks.sync_stock']
"""


def task_blocks(page):
    """With the import that the manual gives a reader on Django 5.2."""
    return [
        block._replace(text=block.text.replace("from django.tasks ", f"from {PACKAGE} "))
        for block in blocks(page)
    ]


@pytest.fixture
def reader(tmp_path):
    reader = Reader(tmp_path / "project")
    reader.env["PYTHONPATH"] = str(PROJECT_ROOT)
    reader.follow([b for b in blocks("docs/tutorial.md") if b.section == "Start a project"])
    return reader


def test_a_task_that_crashes_is_logged_as_the_page_on_failures_shows(reader):
    setting = 'TASKS = {"default": {"BACKEND": "django_actors.tasks.Backend"}}'
    set_up = Block("", "python", f"# mysite/settings.py, at the end\n{setting}\n", "")
    reader.follow([set_up, *task_blocks("docs/how-to/task-failures.md")])


def test_the_celery_page_works_and_its_schedules_run(reader):
    reader.follow([*task_blocks("docs/how-to/celery.md"), Block("", "pycon", HALF_A_DAY, "")])
    reader.run("python manage.py actors_worker --channel task:partner --only deliveries --burst")
