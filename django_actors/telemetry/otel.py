"""OpenTelemetry's API, by its conventions for messaging."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from functools import lru_cache, partial
from typing import Any
from uuid import UUID

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from django_actors.exceptions import Rejected
from django_actors.telemetry.silent import Backlog, Fail, Telemetry, Work
from django_actors.timing import clock

NAME = "django_actors"
#: What W3C's Trace Context asks everyone to pass on. A request may bring far more.
LONGEST_TRACE_STATE = 512
_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_W3C = TraceContextTextMapPropagator()


class _Instruments:
    def __init__(self, meter: metrics.Meter, owner: "OpenTelemetry") -> None:
        def histogram(name: str, text: str) -> metrics.Histogram:
            return meter.create_histogram(
                name, "s", text, explicit_bucket_boundaries_advisory=_SECONDS
            )

        def backlog(options: object) -> list[metrics.Observation]:
            return [metrics.Observation(count, _labels(work)) for work, count in owner.backlog()]

        self.run_time = histogram("messaging.process.duration", "How long an attempt ran.")
        self.wait = histogram(f"{NAME}.wait.duration", "From being due to the first attempt.")
        self.outcomes = meter.create_counter(f"{NAME}.outcomes", "{outcome}", "What was committed.")
        meter.create_observable_gauge(f"{NAME}.backlog", [backlog], "{message}", "What is due.")


_instruments = lru_cache(maxsize=1)(
    lambda provider, owner: _Instruments(provider.get_meter(NAME), owner)
)
_tracer = lru_cache(maxsize=1)(lambda provider: provider.get_tracer(NAME))


class OpenTelemetry(Telemetry):
    is_on = True

    def __init__(self) -> None:
        self.backlog: Backlog = tuple

    def _meters(self) -> _Instruments:
        return _instruments(metrics.get_meter_provider(), self)

    @contextmanager
    def sending(self, work: Work) -> Iterator[str | None]:
        with _span("send", work, SpanKind.PRODUCER) as span, _failures(partial(_fail, span)):
            headers: dict[str, str] = {}
            _W3C.inject(headers)
            state = headers.get("tracestate", "")
            kept = state if len(state) <= LONGEST_TRACE_STATE else ""
            yield f"{headers['traceparent']} {kept}".strip() if headers else None

    @contextmanager
    def processing(
        self, work: Work, id_: UUID, attempt: int, trace: str | None, links: Sequence[str | None]
    ) -> Iterator[Fail]:
        labels, began = _labels(work), time.perf_counter()
        options = {"context": _context(trace), "links": _links(links)}
        with _span("process", work, SpanKind.CONSUMER, **options) as span:
            span.set_attributes({"messaging.message.id": str(id_), f"{NAME}.attempt": attempt})

            def fail(kind: str) -> None:
                labels["error.type"] = kind
                _fail(span, kind)

            try:
                with _failures(fail):
                    yield fail
            finally:
                self._meters().run_time.record(time.perf_counter() - began, labels)

    def waited(self, work: Work, since: datetime | None) -> None:
        seconds = (clock.now() - clock.utc(since)).total_seconds() if since else 0
        self._meters().wait.record(max(0, seconds), _labels(work))

    def committed(self, work: Work, status: str) -> None:
        outcome = "retry" if status == "pending" else str(status)
        self._meters().outcomes.add(1, {**_labels(work), f"{NAME}.outcome": outcome})

    def watch(self, backlog: Backlog) -> None:
        self.backlog = backlog
        self._meters()

    def flush(self) -> None:
        # Not the metrics: a forked process has its parent's counts, and would report them again.
        getattr(trace.get_tracer_provider(), "force_flush", bool)()


def _labels(work: Work) -> dict[str, str]:
    names = ("channel",) if len(work) == 1 else ("actor_type", "operation")
    return {
        "messaging.system": NAME,
        "messaging.destination.name": ".".join(filter(None, work)),
        **{f"{NAME}.{name}": value for name, value in zip(names, work, strict=True) if value},
    }


def _span(step: str, work: Work, kind: SpanKind, **options: Any) -> AbstractContextManager[Span]:
    attributes = _labels(work) | {f"messaging.operation.{key}": step for key in ("type", "name")}
    tracer: trace.Tracer = _tracer(trace.get_tracer_provider())
    return tracer.start_as_current_span(
        f"{step} {attributes['messaging.destination.name']}",
        kind=kind,
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
        **options,
    )


@contextmanager
def _failures(fail: Fail) -> Iterator[None]:
    """It passes on the kind of an exception alone, since its text may quote a value."""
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
    parent, _, state = (stored or "").partition(" ")
    return _W3C.extract({"traceparent": parent, "tracestate": state}, Context())


def _links(traces: Sequence[str | None]) -> list[Link]:
    spans = (trace.get_current_span(_context(stored)) for stored in filter(None, traces))
    return [Link(span.get_span_context()) for span in spans]
