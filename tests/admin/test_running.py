"""Progress, overrunning sends, tasks that no worker can run, and workers that are stopping."""

import pytest
from django.contrib.admin.models import LogEntry
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_actors import outbox
from django_actors.exceptions import ProcessDied
from django_actors.models import Delivery
from tests.admin.scenes import confirm, links, listed, page_of, url, words
from tests.operating import rows
from tests.operating.outbox import NAME, claim, send

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("provider")]

ADD = "tests.tasks.actors.add"
MARKUP = "<marquee>x</marquee>"


def row_of(task):
    return Delivery.objects.get(delivery_id=task.id)


def opened_by(client, status):
    """The rows of each list with this status filter that the overview links to."""
    found = [link for link in links(client.get(url("overview"))) if f"status={status}" in link]
    return [client.get(link).context["cl"].result_list for link in found]


def test_progress_is_shown_as_text_and_cut_short_like_a_payload(admin_client, staff):
    row = send()
    [claimed] = claim()
    assert "Progress" not in words(admin_client.get(page_of(row)))
    claimed.save_progress(0)
    assert "Progress0" in words(admin_client.get(page_of(row)))
    claimed.save_progress([MARKUP, "x" * 30_000])
    response = staff("view_delivery").get(page_of(row))
    assert MARKUP in words(response)
    assert MARKUP not in response.text
    assert "Only the first 20,000 characters" in words(response)
    assert staff("view_message").get(page_of(row)).status_code == 403


def test_lists_and_actions_do_not_load_progress(admin_client):
    row = send(recipient="ada")
    rows.overrun(row.delivery_id).save_progress(1)
    with CaptureQueriesContext(connection) as queries:
        words(admin_client.get(url("overview")))
        assert listed(admin_client, "delivery") == [row]
        words(admin_client.get(url("delivery/interrupt", id=row.pk)))
    assert not [query for query in queries if "progress" in query["sql"]]


def test_overrunning_sends_are_counted_and_listed_by_channel_and_function(admin_client, tasks):
    late, task = send(), tasks.add.enqueue(1)
    rows.overrun(late.delivery_id), rows.overrun(task.id)
    send(), tasks.echo.enqueue(1), Delivery.objects.claim(node_id="node")
    assert words(admin_client.get(url("overview"))).count("Overrunning: 1") == 3
    assert opened_by(admin_client, "overrunning") == [[late], [row_of(task)], [row_of(task)]]
    response = admin_client.get(url("delivery"))
    assert "?status=overrunning" in links(response)
    assert response.text.count("actors-overrunning") == 2
    assert listed(admin_client, "delivery", status="overrunning") == [late, row_of(task)]


@pytest.mark.parametrize(
    ("executor", "advice"),
    [("thread", "A thread cannot be stopped"), ("process", "Its child process is killed")],
)
def test_an_overrunning_send_has_advice_until_it_ends(admin_client, provider, executor, advice):
    provider(executor=executor)
    row = send()
    late = rows.overrun(row.delivery_id)
    page = words(admin_client.get(page_of(row)))
    assert "Overrunning It has passed its time-out" in page
    assert advice in page
    outbox.ack(late, outbox.Retry("late", after=0))
    claim()
    page = words(admin_client.get(page_of(row)))
    assert "In flight It has been claimed" in page
    assert advice not in page


def test_a_task_that_no_worker_can_run_shows_its_function_and_the_cause(admin_client, tasks):
    tasks.add.enqueue(0)
    task, other = tasks.add.enqueue(1), send()
    rows.give_back(task.id, MARKUP), rows.give_back(other.delivery_id, "no child process")
    overview, page = admin_client.get(url("overview")), admin_client.get(page_of(row_of(task)))
    assert f"1 waiting for a worker that can run it. 1 of {ADD}: {MARKUP}" in words(overview)
    assert f"{NAME} 1 waiting for a worker that can run it. no child process" in words(overview)
    assert opened_by(admin_client, "cannot_run") == [[other], [row_of(task)], [row_of(task)]]
    assert f"spends no attempt meanwhile: {MARKUP}" in words(page)
    assert "A worker will try again at" in words(page)
    assert "Last error" not in words(page)
    assert MARKUP not in overview.text + page.text


def test_a_failure_offers_a_traceback_only_if_it_has_frames(admin_client):
    row, died = send(), ProcessDied("It was killed by SIGSEGV.")
    outbox.ack(*claim(), outbox.Retry(died, after=0))
    page = words(admin_client.get(page_of(row)))
    assert "ProcessDied: It was killed by SIGSEGV." in page
    assert "Traceback" not in page
    with pytest.raises(ProcessDied):
        raise died
    outbox.ack(*claim(), outbox.Retry(died, after=0))
    assert "Traceback (most recent call last)" in words(admin_client.get(page_of(row)))


def test_the_overview_marks_a_stopping_worker_and_says_when_no_other_is_left(admin_client):
    rows.worker("old", stopping=True)
    assert "Every worker is stopping" in words(admin_client.get(url("overview")))
    rows.worker("new")
    page = words(admin_client.get(url("overview")))
    assert "Every worker is stopping" not in page
    assert "old Stopping" in page
    assert "new Stopping" not in page


def test_titles_notices_and_the_log_name_the_function_of_a_task(admin_client, tasks):
    row = row_of(tasks.add.enqueue(1))
    name = f"{ADD} {row.delivery_id}"
    asking = admin_client.get(url("delivery/cancel", id=row.pk))
    for page in (
        asking,
        admin_client.get(page_of(row)),
        admin_client.get(url(f"delivery/{row.pk}/history")),
    ):
        assert name in page.context["title"]
    assert f"A delivery matches: {name}" in words(
        admin_client.get(url("message", q=row.delivery_id))
    )
    assert f"Cancelled: {name}" in words(confirm(admin_client, asking))
    assert LogEntry.objects.get().object_repr.startswith(name)


def test_a_list_does_not_cut_the_name_off_a_long_function(admin_client, tasks):
    tasks.add.enqueue(1)
    function = f"{'package.' * 10}make_invoice"
    Delivery.objects.update(recipient=function)
    assert function in words(admin_client.get(url("delivery")))
