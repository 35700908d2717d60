"""Record spans and metrics with OpenTelemetry, following its conventions for messaging.

`telemetry/__init__.py` imports this module when `TELEMETRY` is on, and documents the methods. Only
OpenTelemetry's API is used; the project sets up the SDK and the exporters. A stored trace is the
`traceparent` header, followed by a space and the `tracestate` header if there is one.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from functools import lru_cache
from typing import Any
from uuid import UUID

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from django_actors.exceptions import Rejected
from django_actors.telemetry import BacklogReader, RecordFailure, Telemetry, Work
from django_actors.timing import clock

NAME = "django_actors"
#: A `tracestate` with more characters is not stored. W3C Trace Context asks that this many be
#: passed on, and an incoming request may bring far more.
LONGEST_TRACE_STATE = 512
#: Histogram bucket boundaries: those that the conventions advise, extended at both ends.
_CONVENTIONAL_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_BUCKET_SECONDS = (0.001, *_CONVENTIONAL_SECONDS, 30, 60, 300, 1800)
_W3C = TraceContextTextMapPropagator()


class _Instruments:
    """The library's histograms, counters and gauge, created on one meter."""

    def __init__(self, meter: metrics.Meter, owner: "OpenTelemetry") -> None:
        def histogram(name: str, text: str) -> metrics.Histogram:
            return meter.create_histogram(
                name, "s", text, explicit_bucket_boundaries_advisory=_BUCKET_SECONDS
            )

        def backlog(options: object) -> list[metrics.Observation]:
            return [metrics.Observation(count, _labels(work)) for work, count in owner.backlog()]

        def counter(name: str, text: str) -> metrics.Counter:
            return meter.create_counter(name, "{message}", text)

        self.send_time = histogram("messaging.client.operation.duration", "How long a send took.")
        self.sent = counter("messaging.client.sent.messages", "Sends, including failed ones.")
        self.consumed = counter("messaging.client.consumed.messages", "What attempts were given.")
        self.run_time = histogram("messaging.process.duration", "How long an attempt ran.")
        self.wait = histogram(f"{NAME}.wait.duration", "From being due to the first attempt.")
        self.outcomes = meter.create_counter(f"{NAME}.outcomes", "{outcome}", "What was committed.")
        meter.create_observable_gauge(f"{NAME}.backlog", [backlog], "{message}", "What is due.")


#: Both caches are keyed by the provider, so that they follow a provider that is replaced.
_instruments = lru_cache(maxsize=1)(
    lambda provider, owner: _Instruments(provider.get_meter(NAME), owner)
)
_tracer = lru_cache(maxsize=1)(lambda provider: provider.get_tracer(NAME))


class OpenTelemetry(Telemetry):
    """The `Telemetry` that records."""

    is_on = True

    def __init__(self) -> None:
        #: Until `report_backlog` is called, the gauge has no values.
        self.backlog: BacklogReader = tuple

    def _meters(self) -> _Instruments:
        return _instruments(metrics.get_meter_provider(), self)

    @contextmanager
    def sending(self, work: Work) -> Iterator[str | None]:
        labels, meters = _operation_labels("send", work), self._meters()
        with _operation(labels, SpanKind.PRODUCER, meters.send_time, meters.sent, 1):
            headers: dict[str, str] = {}
            _W3C.inject(headers)
            state = headers.get("tracestate", "")
            kept = state if len(state) <= LONGEST_TRACE_STATE else ""
            yield f"{headers['traceparent']} {kept}".strip() if headers else None

    @contextmanager
    def processing(
        self, work: Work, id_: UUID, attempt: int, trace: str | None, links: Sequence[str | None]
    ) -> Iterator[RecordFailure]:
        labels, meters = _operation_labels("process", work), self._meters()
        # A digest has a link for each of its deliveries.
        count = max(1, len(links))
        options = {"context": _context(trace), "links": _links(links)}
        with _operation(
            labels, SpanKind.CONSUMER, meters.run_time, meters.consumed, count, **options
        ) as (span, fail):
            span.set_attributes({"messaging.message.id": str(id_), f"{NAME}.attempt": attempt})
            if count > 1:
                span.set_attribute("messaging.batch.message_count", count)
            yield fail

    def waited(self, work: Work, since: datetime | None) -> None:
        seconds = (clock.now() - clock.utc(since)).total_seconds() if since else 0
        self._meters().wait.record(max(0, seconds), _labels(work))

    def committed(self, work: Work, status: str) -> None:
        outcome = "retry" if status == "pending" else str(status)
        self._meters().outcomes.add(1, {**_labels(work), f"{NAME}.outcome": outcome})

    def report_backlog(self, backlog: BacklogReader) -> None:
        self.backlog = backlog
        self._meters()

    def flush(self) -> None:
        # The API's default provider has no `force_flush`.
        getattr(trace.get_tracer_provider(), "force_flush", bool)()


def _labels(work: Work) -> dict[str, str]:
    """Return the attributes that say which channel, or actor type and operation, this is about."""
    names = ("channel",) if len(work) == 1 else ("actor_type", "operation")
    return {
        "messaging.system": NAME,
        "messaging.destination.name": ".".join(filter(None, work)),
        **{f"{NAME}.{name}": value for name, value in zip(names, work, strict=True) if value},
    }


def _operation_labels(step: str, work: Work) -> dict[str, str]:
    return _labels(work) | {"messaging.operation.name": step, "messaging.operation.type": step}


@contextmanager
def _operation(
    labels: dict[str, str],
    kind: SpanKind,
    duration: metrics.Histogram,
    messages: metrics.Counter,
    count: int,
    **options: Any,
) -> Iterator[tuple[Span, RecordFailure]]:
    """Record a span and its two metrics with the same attributes, including `error.type`."""
    began = time.perf_counter()
    with _span(labels, kind, **options) as span:

        def fail(error_type: str) -> None:
            labels["error.type"] = error_type
            _fail(span, error_type)

        try:
            with _recording_failures(fail):
                yield span, fail
        finally:
            duration.record(time.perf_counter() - began, labels)
            messages.add(count, labels)


def _span(labels: dict[str, str], kind: SpanKind, **options: Any) -> AbstractContextManager[Span]:
    tracer: trace.Tracer = _tracer(trace.get_tracer_provider())
    return tracer.start_as_current_span(
        f"{labels['messaging.operation.name']} {labels['messaging.destination.name']}",
        kind=kind,
        attributes=labels,
        record_exception=False,
        set_status_on_exception=False,
        **options,
    )


@contextmanager
def _recording_failures(fail: RecordFailure) -> Iterator[None]:
    """Record the class of an exception that leaves the block, but not its text.

    The text may quote a project's value. `Rejected` is an ordinary answer, and not a failure.
    """
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Rejected):
            fail(type(error).__qualname__)
        raise


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _context(stored: str | None) -> Context:
    """Return the OpenTelemetry context for a stored trace, or an empty context for None."""
    parent, _, state = (stored or "").partition(" ")
    return _W3C.extract({"traceparent": parent, "tracestate": state}, Context())


def _links(traces: Sequence[str | None]) -> list[Link]:
    spans = (trace.get_current_span(_context(stored)) for stored in filter(None, traces))
    return [Link(span.get_span_context()) for span in spans]
