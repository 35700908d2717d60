import sys
from datetime import timedelta

import pytest
import time_machine
from django.core import checks
from django.core.management import call_command
from django.http import HttpResponse
from django.urls import path
from django.utils import timezone
from opentelemetry import metrics, trace
from opentelemetry.instrumentation.django import DjangoInstrumentor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

from django_actors import outbox
from django_actors.exceptions import MessageFailed, Rejected
from django_actors.models import Delivery, Message
from django_actors.testing import drain
from tests.context.actors import Recorder

pytestmark = pytest.mark.django_db(transaction=True)

TYPE = "context.Recorder"
# The processor exports nothing until its process exits.
PRINT_SPANS_AT_EXIT = """
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    exporter = ConsoleSpanExporter(formatter=lambda s: f"span {s.context.trace_id} {s.name}\\n")
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
    trace.set_tracer_provider(provider)
"""


def post(request):
    Recorder.ref("a secret id").post.using(idempotency_key="k").enqueue()
    return HttpResponse()


urlpatterns = [path("post", post)]


class Recorded:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers = TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meters = MeterProvider([self.reader], shutdown_on_exit=False)

    def spans(self, start=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(start)]

    def points(self, name):
        [resource] = self.reader.get_metrics_data().resource_metrics
        found = [m for scope in resource.scope_metrics for m in scope.metrics if m.name == name]
        return [point for metric in found for point in metric.data.data_points]


@pytest.fixture
def recorded(actors_settings, monkeypatch):
    recorded = Recorded()
    # A process may set its providers only once.
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: recorded.tracers)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: recorded.meters)
    actors_settings(TELEMETRY=True)
    return recorded


@pytest.fixture
def instrumented(recorded, settings):
    settings.ROOT_URLCONF, settings.MIDDLEWARE = __name__, [*settings.MIDDLEWARE]
    DjangoInstrumentor().instrument(tracer_provider=recorded.tracers)
    yield
    DjangoInstrumentor().uninstrument()


def destination(point):
    return point.attributes["messaging.destination.name"]


@pytest.mark.usefixtures("instrumented")
def test_request_turn_delivery_and_report_are_one_trace(recorded, client):
    client.post("/post")
    client.post("/post")
    call_command("actors_worker", "--burst", verbosity=0)

    request, again = recorded.spans("POST")
    spans = [s for s in recorded.spans() if s.context.trace_id == request.context.trace_id]
    names = {span.context.span_id: span.name for span in spans}
    assert {(s.name, s.kind, names[s.parent.span_id]) for s in spans if s.parent} == {
        (f"send {TYPE}.post", SpanKind.PRODUCER, request.name),
        (f"process {TYPE}.post", SpanKind.CONSUMER, f"send {TYPE}.post"),
        ("send context.look", SpanKind.PRODUCER, f"process {TYPE}.post"),
        ("process context.look", SpanKind.CONSUMER, "send context.look"),
        (f"process {TYPE}.delivered", SpanKind.CONSUMER, "send context.look"),
    }
    assert again.context.trace_id != request.context.trace_id
    assert len(recorded.spans("process")) == 3


def test_a_supervised_worker_continues_the_trace_and_exports_it_before_it_exits(
    recorded, spawn, settings
):
    Recorder.ref("w").post.enqueue()
    apps = {"INSTALLED_APPS": [*settings.INSTALLED_APPS, "tests.context"]}
    worker = spawn.worker_with_set_up(
        PRINT_SPANS_AT_EXIT, "--burst", settings=apps, actors={"TELEMETRY": True}
    )

    assert worker.wait() == 0
    [send] = recorded.spans()
    assert {line for line in worker.output.splitlines() if line.startswith("span ")} == {
        f"span {send.context.trace_id} {name}"
        for name in (
            f"process {TYPE}.post",
            "send context.look",
            "process context.look",
            f"process {TYPE}.delivered",
        )
    }


def test_each_attempt_has_a_span_that_names_its_error_and_no_value(recorded, eventually):
    recorder = Recorder.ref("a secret id")
    with pytest.raises(MessageFailed):
        recorder.look("a secret label", failures=1)
    with pytest.raises(Rejected):
        recorder.refuse()
    outbox.enqueue("context.look", recipient="a secret", payload={"failures": 1, "a secret": 1})
    eventually(lambda: drain() and Delivery.objects.get().status == "success")

    assert [
        (s.attributes["django_actors.attempt"], s.attributes.get("error.type"), s.status.is_ok)
        for s in recorded.spans("process")
    ] == [(1, "ValueError", False), (1, None, True), (1, "ValueError", False), (2, None, True)]
    outcomes = recorded.points("django_actors.outcomes")
    assert {(destination(p), p.attributes["django_actors.outcome"], p.value) for p in outcomes} == {
        (f"{TYPE}.look", "dead", 1),
        (f"{TYPE}.refuse", "rejected", 1),
        ("context.look", "retry", 1),
        ("context.look", "success", 1),
    }
    assert sum(point.count for point in recorded.points("messaging.process.duration")) == 4
    everything = [*recorded.spans(), recorded.reader.get_metrics_data()]
    assert "secret" not in "".join(each.to_json() for each in everything)


def test_a_caller_that_runs_earlier_mail_keeps_it_out_of_its_own_trace(recorded):
    Recorder.ref("w").litter.enqueue()
    Recorder.ref("w").look()

    traces = {span.name: span.context.trace_id for span in recorded.spans()}
    assert traces[f"process {TYPE}.litter"] == traces[f"send {TYPE}.litter"]
    assert traces[f"process {TYPE}.look"] == traces[f"send {TYPE}.look"]
    assert len(set(traces.values())) == 2


def test_a_repeating_reminder_and_a_digest_start_new_traces_with_links(recorded):
    Recorder.ref("w").repeat()
    for _ in range(2):
        outbox.enqueue("context.look", payload={}, digest_key="d")
    with time_machine.travel(timezone.now() + timedelta(minutes=61)):
        drain()

    for name in f"{TYPE}.look", "context.look":
        [span] = recorded.spans(f"process {name}")
        sends = [send.context.span_id for send in recorded.spans(f"send {name}")]
        assert (span.parent, [link.context.span_id for link in span.links]) == (None, sends)


def test_spans_and_metrics_have_what_the_messaging_conventions_require(recorded):
    with pytest.raises(MessageFailed):
        Recorder.ref("w").look(failures=1)
    for _ in range(2):
        outbox.enqueue("context.look", payload={}, digest_key="d")
    drain()

    def totals(name, field):
        keys = "messaging.system", "messaging.operation.name", "error.type"
        points = recorded.points(f"messaging.{name}")
        return {(destination(p), *map(p.attributes.get, keys)): getattr(p, field) for p in points}

    turn, digest = (f"{TYPE}.look", "django_actors"), ("context.look", "django_actors")
    failed, sent = (*turn, "process", "ValueError"), (*digest, "process", None)
    assert totals("process.duration", "count") == {failed: 1, sent: 1}
    assert totals("client.consumed.messages", "value") == {failed: 1, sent: 2}
    sends = {(*turn, "send", None): 1, (*digest, "send", None): 2}
    assert totals("client.operation.duration", "count") == sends
    assert totals("client.sent.messages", "value") == sends
    sizes = [s.attributes.get("messaging.batch.message_count") for s in recorded.spans("process")]
    assert sizes == [None, 2]


def test_the_wait_runs_from_being_due_and_a_worker_reports_the_backlog(recorded):
    with time_machine.travel(timezone.now() - timedelta(seconds=100)):
        Recorder.ref("w").look.using(run_after=60).enqueue()
        outbox.enqueue("context.look", run_after=60)
    call_command("actors_worker", "--burst", verbosity=0)
    Recorder.ref("w").look.enqueue()
    for _ in range(2):
        outbox.enqueue("context.look")

    waits = recorded.points("django_actors.wait.duration")
    assert [(point.count, 40 <= point.sum < 100) for point in waits] == [(1, True)] * 2
    backlog = {destination(p): p.value for p in recorded.points("django_actors.backlog") if p.value}
    assert backlog == {TYPE: 1, "context.look": 2}


def test_when_it_is_off_nothing_is_recorded_or_stored(recorded, actors_settings):
    actors_settings(TELEMETRY=False)
    with recorded.tracers.get_tracer("test").start_as_current_span("request"):
        Recorder.ref("w").post()
    drain()

    assert [span.name for span in recorded.spans()] == ["request"]
    assert {row.trace for row in [*Message.objects.all(), *Delivery.objects.all()]} == {None}


def test_with_the_api_and_no_sdk_work_runs_as_usual(actors_settings):
    actors_settings(TELEMETRY=True)
    Recorder.ref("w").post()
    assert drain() == 2


def test_without_the_extra_a_check_names_it(actors_settings, monkeypatch):
    actors_settings(TELEMETRY=False)
    assert not [e for e in checks.run_checks(tags=["django_actors"]) if e.is_serious()]
    monkeypatch.setitem(sys.modules, "opentelemetry.trace", None)
    actors_settings(TELEMETRY=True)
    [error] = [e for e in checks.run_checks(tags=["django_actors"]) if e.is_serious()]
    assert "django-actors[otel]" in error.msg
