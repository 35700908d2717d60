"""Carried context and traces: all the work that one of the bank's messages causes names its key.

Work that was sent under no key must find none, whatever its thread ran before.
"""

import hashlib
from contextlib import contextmanager
from contextvars import ContextVar

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased

from django_actors import carriers
from tests.chaos import journal

#: Every trace travels. As on a busy site, only one in this many is recorded.
RECORD_EVERY = 16
_JOURNAL = "strays"

_sender = ContextVar("sender")
carrier = carriers.variable(_sender)

trace.set_tracer_provider(TracerProvider(ParentBased(ALWAYS_OFF)))
metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))


def _trace_id(key):
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=16).digest())


@contextmanager
def sending_as(key):
    """As a request would, which brings its own trace."""
    id_, token = _trace_id(key), _sender.set(key)
    flags = trace.TraceFlags(id_ % RECORD_EVERY == 0)
    try:
        with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(id_, 1, True, flags))):
            yield
    finally:
        _sender.reset(token)


def expect(key, work):
    """Journals what is amiss, so that a rollback cannot hide it."""
    if (found := _sender.get(None)) != key:
        journal.write(_JOURNAL, "value", work=work, key=key, found=found)
    if key and (found := trace.get_current_span().get_span_context().trace_id) != _trace_id(key):
        journal.write(_JOURNAL, "trace", work=work, key=key, found=f"{found:x}")


def _strays(event):
    for record in journal.read(_JOURNAL):
        if record["event"] == event:
            yield "The {work} sent under {key} found the {event} {found}.".format(**record)


def work_finds_what_its_sender_carried(evidence):
    return _strays("value")


def work_stays_in_its_trace(evidence):
    return _strays("trace")


PROPERTIES = [work_finds_what_its_sender_carried, work_stays_in_its_trace]
