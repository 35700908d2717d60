"""What carriers and telemetry cost, against the same work without them."""

import io
import time
from contextvars import ContextVar

from django.conf import settings
from django.core.management import call_command
from django.db import transaction
from django.test import override_settings
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

from benchmarks import tables
from benchmarks.app.actors import Counter
from benchmarks.contenders.ours import Actors
from benchmarks.figures import Figure
from benchmarks.parts import rows
from benchmarks.yardsticks import Bracket
from django_actors import carriers

tenant = ContextVar("tenant")
WAYS = {
    "three carriers": {
        "CARRY": [carriers.variable(tenant, isolates=True), carriers.language, carriers.time_zone]
    },
    "telemetry": {"TELEMETRY": True},
}


def _drain(ours, count):
    actors = count // rows.MESSAGES_EACH
    with transaction.atomic():
        for n in range(count):
            Counter.ref(f"a{n % actors}").add.enqueue(n)
    tables.analyze(ours.tables)
    began = time.monotonic()
    call_command("actors_worker", "--burst", "--skip-checks", stdout=io.StringIO())
    took = time.monotonic() - began
    ours.check(count, actors)
    return count / took


WORK = {
    "a call": (rows.call, 1000),
    "an enqueue": (rows.enqueue, 2000),
    "drain, 5 messages for each actor": (_drain, 5000),
}


def carrying(stage):
    trace.set_tracer_provider(TracerProvider())
    metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
    tenant.set("acme")
    ours, figures = Actors(stage), []

    def rate(function, count, **options):
        tables.empty(ours.tables)
        with override_settings(DJANGO_ACTORS=settings.DJANGO_ACTORS | options):
            return function(ours, count)

    for work, (function, size) in WORK.items():
        count = stage.sized(size, least=20)
        ways = {way: Figure(f"{work}, with {way}", "x", items=count) for way in WAYS}
        plain = Bracket(stage, lambda stage, function=function, count=count: rate(function, count))
        for _ in range(stage.repeats):
            for way, figure in ways.items():
                figure.add_ratio(rate(function, count, **WAYS[way]), plain.close())
        figures += ways.values()
    return figures
