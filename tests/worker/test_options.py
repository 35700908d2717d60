"""What `actors_worker` takes on, and when it refuses to start."""

import io
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from django_actors import outbox
from django_actors.models import Delivery, Message
from tests.testapp.actors import Cart, Journal
from tests.worker.actors import Probe

pytestmark = pytest.mark.django_db(transaction=True)


def burst(*arguments):
    call_command("actors_worker", "--burst", *arguments, stdout=io.StringIO())


def statuses():
    return dict(Delivery.objects.values_list("channel", "status"))


def test_a_worker_runs_a_turn_then_claims_and_acks_its_delivery_then_runs_the_report(worker):
    sent = Journal.ref("j").post.enqueue("a")
    assert worker("--burst").wait() == 0
    assert sent.outcome().status == "completed"
    delivery = Delivery.objects.get()
    assert (delivery.status, delivery.result, delivery.attempts) == ("success", {"entry": "a"}, 1)
    assert (delivery.claimed_by, delivery.claimed_at, delivery.claim_expires_at) == (None,) * 3
    assert Journal.ref("j").snapshot().entries == ["delivery success"]


def test_a_burst_finishes_all_that_is_due_and_all_that_follows_from_it():
    for number in range(120):
        Journal.ref(number % 60).post.enqueue("a")
    burst()
    assert list(Message.objects.values_list("status", flat=True)) == ["completed"] * 240
    assert list(Delivery.objects.values_list("status", flat=True)) == ["success"] * 120


def test_a_burst_does_not_wait_for_what_is_not_due(actors_settings):
    actors_settings(RETRY_BACKOFF=300)
    later = Cart.ref("c").add.using(run_after=timedelta(hours=1)).enqueue("tea")
    failing = Journal.ref("j").fail.enqueue("a")
    behind = Journal.ref("j").write.enqueue("b")
    now = Cart.ref("c").add.enqueue("tea")
    outbox.enqueue("echo", run_after=timedelta(hours=1))
    burst()
    outcomes = [sent.outcome() for sent in [later, failing, behind, now]]
    assert [(outcome.status, outcome.attempts) for outcome in outcomes] == [
        ("scheduled", 0),
        ("pending", 1),
        ("pending", 0),
        ("completed", 1),
    ]
    assert statuses() == {"echo": "pending"}


@pytest.mark.parametrize("column", ["actor_type", "operation"])
def test_a_burst_ends_though_a_message_has_no_code_here(column):
    Cart.ref("old").add.enqueue("tea")
    Message.objects.update(**{column: "retired"})
    sent = Cart.ref("c").add.enqueue("tea")
    burst()
    assert sent.outcome().status == "completed"
    assert Message.objects.values_list("status", "attempts").get(actor_id="old") == ("pending", 0)


@pytest.mark.parametrize(
    ("arguments", "message", "sent"),
    [
        ([], "completed", {"echo", "worker.plain"}),
        (["--only", "messages"], "completed", set()),
        (["--only", "Deliveries"], "pending", {"echo", "worker.plain"}),
        (["--channel", "echo"], "completed", {"echo"}),
        (["--only=deliveries", "--channel=worker.plain"], "pending", {"worker.plain"}),
        (["--channel=echo", "--channel=worker.plain"], "completed", {"echo", "worker.plain"}),
    ],
)
def test_only_and_channel_narrow_the_work(arguments, message, sent):
    reference = Cart.ref("c").add.enqueue("tea")
    for channel in ["echo", "worker.plain"]:
        outbox.enqueue(channel)
    burst(*arguments)
    assert reference.outcome().status == message
    assert statuses() == {
        channel: "success" if channel in sent else "pending" for channel in ["echo", "worker.plain"]
    }


@pytest.mark.databases("postgres", "mariadb", "mysql")
def test_three_threads_run_three_actors_at_once():
    sent = [Probe.ref(number).meet.enqueue() for number in range(3)]
    burst("--threads=3")
    assert len({message.outcome().result for message in sent} - {None}) == 3


def test_one_thread_runs_every_actor():
    sent = [Probe.ref(number).thread.enqueue() for number in range(20)]
    burst("--threads=1")
    [thread] = {message.outcome().result for message in sent}
    assert thread is not None


def test_a_worker_prunes_by_itself():
    Cart.ref("old").add("tea")
    Message.objects.update(finished_at=timezone.now() - timedelta(days=31))
    Cart.ref("new").add("tea")
    burst()
    assert Message.objects.get().actor_id == "new"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--threads=0"], "--threads"),
        (["--threads=100000"], "--threads"),
        (["--threads=many"], "--threads"),
        (["--only=mail"], "--only"),
        (["--channel=ehco"], "ehco"),
        (["--channel="], "channel"),
        (["--only=messages", "--channel=echo"], "--channel"),
    ],
)
def test_a_bad_option_is_refused_by_name(arguments, named):
    with pytest.raises(CommandError, match=named):
        burst(*arguments)


def test_a_worker_started_on_an_empty_database_says_to_migrate(worker, tmp_path):
    empty = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "db"), "OPTIONS": {}}
    child = worker(database=empty)
    assert child.wait() == 1
    assert "manage.py migrate" in child.output
    assert "Traceback" not in child.output


@pytest.mark.django_db
def test_a_worker_started_with_a_migration_outstanding_says_to_migrate():
    MigrationRecorder(connection).migration_qs.filter(app="django_actors").delete()
    with pytest.raises(CommandError, match="migrate"):
        burst()
