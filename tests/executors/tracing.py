"""OpenTelemetry, set up as in production: spans are exported in batches, and at exit."""

import os
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult


class FileExporter(SpanExporter):
    def __init__(self, path):
        self.path = Path(path)

    def export(self, spans):
        with self.path.open("a") as file:
            for span in spans:
                file.write(f"{span.context.trace_id},{os.getpid()},{span.name}\n")
        return SpanExportResult.SUCCESS


def export_spans(path):
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(FileExporter(path)))
    trace.set_tracer_provider(provider)
