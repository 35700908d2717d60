"""The chaos run's checks that a sender's context reaches all the work that it causes, and no other.

A caller sends each of the bank's messages with the message's key in a carried context variable, and
inside an OpenTelemetry trace whose id comes from that key. Every turn and send that follows from
the message must find both. Work that was sent with no key must find none, whatever its thread ran
before.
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

#: Every trace is passed on, but as on a busy site, only one in this many is sampled.
SAMPLE_EVERY = 16
_JOURNAL = "wrong-contexts"

_sender = ContextVar("sender")
#: The run lists this carrier in the setting `CARRY`.
carrier = carriers.variable(_sender)

trace.set_tracer_provider(TracerProvider(ParentBased(ALWAYS_OFF)))
metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))


def _trace_id(key):
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=16).digest())


@contextmanager
def sending_as(key):
    """Run the block with the key as its carried value, and in the key's trace, like a request."""
    trace_id, token = _trace_id(key), _sender.set(key)
    flags = trace.TraceFlags(trace_id % SAMPLE_EVERY == 0)
    try:
        with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(trace_id, 1, True, flags))):
            yield
    finally:
        _sender.reset(token)


def expect_sender(key, work):
    """Journal a violation unless the present context is that of `sending_as(key)`.

    `key` is None for work with no sender, and `work` describes the work for the report. Raising
    would not do, because the library would roll back and retry.
    """
    if (found := _sender.get(None)) != key:
        journal.write(_JOURNAL, "value", work=work, key=key, found=found)
    if key and (found := trace.get_current_span().get_span_context().trace_id) != _trace_id(key):
        journal.write(_JOURNAL, "trace", work=work, key=key, found=f"{found:x}")


def _violations(event):
    for record in journal.read(_JOURNAL, event):
        yield "The {work} sent under {key} found the {event} {found}.".format(**record)


def work_finds_what_its_sender_carried(evidence):
    return _violations("value")


def work_stays_in_its_trace(evidence):
    return _violations("trace")


CHECKS = [work_finds_what_its_sender_carried, work_stays_in_its_trace]
