"""After `migrate`, the rows that failures, erasures and time left behind keep their effect."""

from datetime import timedelta

import pytest
from django.core.management import call_command
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

from django_actors import SYSTEM, outbox
from django_actors.exceptions import MessagePruned
from django_actors.models import Delivery, Instance, Message, Schedule
from django_actors.registry.schedules import declarations
from django_actors.testing import drain, fake_channel
from tests.compatibility import expected, office, releases
from tests.compatibility.actors import RECORDED_AT, Logbook
from tests.compatibility.office import Clerk, Visitor

pytestmark = [pytest.mark.databases(*releases.DATABASES), pytest.mark.usefixtures("stored")]


@pytest.fixture(scope="module", params=releases.names()[1:])
def recording(request, django_db_blocker):
    with django_db_blocker.unblock():
        yield releases.Recording(request.param, request.config.getoption("database"), "rare")


@pytest.fixture(autouse=True)
def _the_office():
    with office.configured():
        yield
    declarations.clear()


def sent_on(channel):
    with fake_channel(channel) as sent:
        drain()
    return [each.payload for each in sent]


def test_an_idle_actor_expires_counting_from_its_last_operation(clock):
    def exists_after(days):
        clock.move_to(RECORDED_AT + timedelta(days=days))
        call_command("actors_prune", "--older-than=1d")
        return Visitor.ref("regular").exists()

    assert Instance.objects.get(actor_id="regular").seen_at is not None
    assert [exists_after(19), exists_after(21)] == [True, False]


def test_a_live_actors_revision_goes_on_counting():
    Visitor.ref("regular").visit()
    assert Instance.objects.get(actor_id="regular").revision == 3


def test_a_schedule_goes_on_from_its_last_run(clock):
    def runs_by(hours, seconds=0):
        clock.move_to(RECORDED_AT + timedelta(hours=hours, seconds=seconds))
        drain()
        return len(expected.lines()["scheduled"])

    assert Schedule.objects.get(name="every").last_run_at == RECORDED_AT - timedelta(hours=2)
    office.declare_schedules()
    assert [runs_by(4, -1), runs_by(4)] == [1, 2]


def test_a_lost_connection_has_cost_no_attempt():
    assert Message.objects.get(actor_id="conflicted").conflicts == 1
    drain(raise_errors=True)
    assert Clerk.ref("conflicted").snapshot().lines == ["reconnected"]
    assert Message.objects.get(actor_id="conflicted").attempts == 1


@pytest.mark.parametrize(("is_cancelled", "lines"), [(False, ["reminded"]), (True, [])])
def test_a_dead_reminder_can_be_retried_until_it_is_cancelled(is_cancelled, lines):
    clerk = Clerk.ref("dead reminder")
    dead = Message.objects.get(actor_id="dead reminder", status="dead")
    if is_cancelled:
        clerk.drop_plan()
    clerk.find_by(request_id=dead.request_id, authorization_context=SYSTEM).retry()
    drain()
    assert clerk.snapshot().lines == lines


def test_a_key_that_a_purged_actor_sent_does_not_run_again():
    with pytest.raises(MessagePruned):
        Logbook.ref("remembering").note.using(idempotency_key="private")("private")


def test_erased_reports_arrive_with_only_their_status():
    drain(raise_errors=True)
    lines = expected.lines()
    assert lines["told of a message"] == ["completed: None"]
    assert lines["told of a delivery"] == ["None suppressed: It was erased before it was sent."]


def test_a_messages_report_has_its_bound_arguments():
    drain(raise_errors=True)
    assert Clerk.ref("asking").snapshot().lines == ["weather: completed"]


def test_snoozed_and_delayed_deliveries_wait_and_an_interrupted_one_is_not_sent_again(clock):
    def sent_by(hours):
        clock.move_to(RECORDED_AT + timedelta(hours=hours))
        return sent_on("courier")

    assert [sent_by(0.5), sent_by(1), sent_by(2)] == [[], ["snoozed"], ["delayed"]]
    deliveries = expected.deliveries()
    assert deliveries["snoozed"][:2] == ("success", 1)
    assert deliveries["interrupted"][0] == "dead"


@pytest.mark.parametrize(
    ("key", "status"),
    [("delayed", "suppressed"), ("given back", "suppressed"), ("snoozed", "dead")],
)
def test_a_cancel_knows_whether_the_channel_ever_had_the_delivery(held, key, status):
    assert outbox.cancel(held[f"delivery {key}"]) is True
    assert expected.deliveries()[key][0] == status


def test_a_dead_digest_is_retried_whole(held):
    call_command("actors_retry", held["delivery dead digest 2"])
    drain()
    both = ["dead digest 1", "dead digest 2"]
    assert [expected.deliveries()[key] for key in both] == [("success", 1, both)] * 2


def test_a_channels_rate_remembers_its_last_start():
    def claimed_after(minutes):
        now = RECORDED_AT + timedelta(minutes=minutes)
        claims = Delivery.objects.claim(node_id="today", channels=["ferry"], now=now)
        return [each.payload for each in claims]

    assert [claimed_after(5), claimed_after(61)] == [[], ["over the rate"]]


def test_an_order_group_that_lost_its_head_goes_on_in_order():
    assert sent_on("conveyor") == [2, 3]


def test_a_webhook_is_sent_when_its_channel_is_resumed():
    assert sent_on("webhook") == []
    call_command("actors_resume", "webhook")
    assert sent_on("webhook") == [{"type": "order.paid", "data": {"order": 7}}]


def test_a_message_and_a_delivery_continue_their_senders_trace(held):
    exporter = InMemorySpanExporter()
    with office.tracing() as provider:
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        drain()
    runs = [span for span in exporter.get_finished_spans() if span.kind is SpanKind.CONSUMER]
    assert [f"{span.context.trace_id:032x}" for span in runs].count(held["trace"]) == 2
