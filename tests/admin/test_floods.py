"""A flood on one channel, actor type or task function hides no other's work."""

import io
import json
from functools import partial
from uuid import uuid4

import pytest
from django.core.management import call_command
from django.utils import timezone
from django.utils.html import strip_tags

from django_actors.admin import overview
from django_actors.models import Delivery, Message
from django_actors.operating import search
from django_actors.testing import drain
from tests.admin.scenes import dead, dead_delivery, listed, url, words
from tests.databases.reading import copy_row, rows_read

pytestmark = pytest.mark.django_db

QUEUE = "task:default"


def copy(row, count, **columns):
    """Store copies of a message or a delivery. Copies of a finished row finish now."""
    model, public_id = type(row), "request_id" if isinstance(row, Message) else "delivery_id"
    values = model.objects.filter(pk=row.pk).values().get() | {"id": None} | columns
    values["finished_at"] = values["finished_at"] and timezone.now()
    model.objects.bulk_create(model(**values | {public_id: uuid4()}) for _ in range(count))


def task_row(result):
    return Delivery.objects.get(delivery_id=result.id)


def task_figures(client, function):
    """Return the overview's pending, in flight, succeeded and dead for one function."""
    rows = client.get(url("overview")).context["tasks"]
    [cells] = [row["cells"] for row in rows if row["task"].function == function]
    return " ".join(map(strip_tags, cells))


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(overview, "MAX_COUNTED", 5)
    monkeypatch.setattr(search, "MAX_EXAMINED", 5)


def test_three_dead_tasks_are_still_three_after_1100_dead_deliveries(admin_client, tasks):
    for _ in range(3):
        tasks.add.enqueue(1, "x")
    drain()
    copy(dead_delivery(), 1_099)
    page = words(admin_client.get(url("overview")))
    assert f"{QUEUE} 0 - 0 0 3 0" in page
    assert task_figures(admin_client, "tests.tasks.actors.add") == "0 0 0 3"
    assert "echo 0 - 0 0 1,000+ 0" in page
    assert "Dead deliveries: 1,003+" in page
    assert " 0+" not in page


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize(
    ("die", "model", "column", "table"),
    [
        (dead, "message", "actor_type", "actor_types"),
        (dead_delivery, "delivery", "channel", "channels"),
    ],
)
def test_each_names_dead_work_is_counted_and_listed(admin_client, die, model, column, table):
    row, sizes = die(), {"a": 3, "b": 4, "c": 9, "d": 1, "e": 5, "f": 2, "g": 9}
    for name, size in sizes.items():
        copy(row, size, **{column: name})
    queues = [each["queue"] for each in admin_client.get(url("overview")).context[table]]
    counted = {queue.name: str(queue.dead) for queue in queues if queue.name in sizes}
    assert counted == {name: "5+" if size >= 5 else str(size) for name, size in sizes.items()}
    for name, size in sizes.items():
        assert len(listed(admin_client, model, status="dead", **{column: name})) == size


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize(
    ("status", "figures"), [("pending", "2 0 0 0"), ("success", "0 0 2 0"), ("dead", "0 0 0 2")]
)
def test_a_function_is_counted_in_the_middle_of_anothers_flood(
    admin_client, tasks, status, figures
):
    result = tasks.add.enqueue(1, "x") if status == "dead" else tasks.add.enqueue(1)
    if status != "pending":
        drain()
    row, quiet = task_row(result), "tests.tasks.actors.quiet"
    copy(row, 8), copy(row, 2, recipient=quiet), copy(row, 8)
    assert task_figures(admin_client, quiet) == figures
    assert len(listed(admin_client, "delivery", channel=QUEUE, recipient=quiet, status=status)) == 2


@pytest.mark.usefixtures("small_limits")
def test_a_functions_dead_tasks_are_found_under_its_own_later_successes(admin_client, tasks):
    failed, done = tasks.add.enqueue(1, "x"), tasks.add.enqueue(1)
    drain()
    copy(task_row(done), 8), copy(dead_delivery(), 8)
    row = task_row(failed)
    assert task_figures(admin_client, row.recipient) == "0 0 5+ 1"
    query = {"channel": QUEUE, "recipient": row.recipient, "status": "dead"}
    assert listed(admin_client, "delivery", **query) == [row]


def test_the_dead_total_leaves_out_what_the_hook_hides(admin_client, actors_settings):
    copy(dead_delivery(), 2, channel="hidden")
    assert "Dead deliveries: 3" in words(admin_client.get(url("overview")))
    actors_settings(AUTHORIZE_ADMINISTRATION=lambda asked: "hidden" not in asked.arguments.values())
    assert "Dead deliveries: 1" in words(admin_client.get(url("overview")))


def test_the_command_counts_each_channel_too(tasks, monkeypatch):
    monkeypatch.setattr("django_actors.operating.status.COUNT_CAP", 5)
    tasks.add.enqueue(1, "x"), drain()
    copy(dead_delivery(), 8)
    call_command("actors_status", "--json", stdout=(output := io.StringIO()))
    channels = json.loads(output.getvalue())["channels"]
    found = {each["name"]: (each["dead"], each["capped"]) for each in channels}
    assert (found[QUEUE], found["echo"]) == ((1, []), (5, ["dead"]))


@pytest.mark.databases("postgres")
@pytest.mark.usefixtures("small_limits")
def test_counting_and_searching_read_only_a_little_of_a_flood(admin_client, tasks):
    tasks.add.enqueue(1, "x"), tasks.add.enqueue(1), dead(), dead_delivery(order_key="k")
    unique = "gen_random_uuid()"
    copy_row(Message, 5_000, request_id=unique), copy_row(Delivery, 5_000, delivery_id=unique)
    for address in (
        url("overview"),
        url("message", status="dead", actor_type="Cart"),
        url("delivery", q="another order key"),
    ):
        assert rows_read(partial(admin_client.get, address)) < 500, address
