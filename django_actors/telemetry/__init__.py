"""Spans and metrics, if `TELEMETRY` is on. Neither ever holds an actor's id or a user's value."""

from functools import cache
from importlib import import_module

from django_actors.conf import settings
from django_actors.telemetry.silent import Telemetry, Work

__all__ = ["Telemetry", "Work", "telemetry"]

_SILENT = Telemetry()


def telemetry() -> Telemetry:
    return _open_telemetry() if settings.TELEMETRY else _SILENT


@cache
def _open_telemetry() -> Telemetry:
    recording: Telemetry = import_module(f"{__name__}.otel").OpenTelemetry()
    return recording
