"""Report traces and metrics about messages and deliveries, if the setting `TELEMETRY` is on.

The library calls the methods of `telemetry()` without checking the setting. The base class here
does nothing. `otel.py` has the subclass that records, and is imported only if the setting is on,
since OpenTelemetry is optional. No span or metric ever holds an actor's id or a project's value.

A *trace*, as an argument or a result, is the W3C trace context as text. It is stored on a message
or a delivery, so that the worker's span can continue the sender's trace.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from functools import cache
from importlib import import_module
from uuid import UUID

from django_actors.conf import settings

__all__ = ["Telemetry", "Work", "telemetry"]

#: What a span or a metric is about: `(actor type, operation)`, `(actor type, "")` or `(channel,)`.
Work = tuple[str, str] | tuple[str]
#: Returns the number of due messages or deliveries for each kind of work.
BacklogReader = Callable[[], Iterable[tuple[Work, int]]]
#: Marks the current attempt as failed. Its argument is the kind of error, such as a class's name.
RecordFailure = Callable[[str], None]
_NO_TRACE = nullcontext()
_NO_SPAN: AbstractContextManager[RecordFailure] = nullcontext(lambda kind: None)


class Telemetry:
    """The events that the library reports. This base class ignores them all."""

    is_on = False

    def sending(self, work: Work) -> AbstractContextManager[str | None]:
        """Return a context manager for a call or an enqueue. It yields the trace to store."""
        return _NO_TRACE

    def processing(
        self, work: Work, id_: UUID, attempt: int, trace: str | None, links: Sequence[str | None]
    ) -> AbstractContextManager[RecordFailure]:
        """Return a context manager for one attempt to run a message or send a delivery.

        The span continues `trace`, or starts a new trace if that is None. `links` are further
        traces that the span refers to, such as those of the deliveries in a digest.
        """
        return _NO_SPAN

    def waited(self, work: Work, since: datetime | None) -> None:
        """Record how long the work waited, from being due at `since` until its first attempt."""

    def committed(self, work: Work, status: str) -> None:
        """Count a committed outcome. The status "pending" means that there will be a retry."""

    def report_backlog(self, backlog: BacklogReader) -> None:
        """Make this process report the backlog gauge, by calling `backlog` at each collection."""

    def flush(self) -> None:
        """Export the finished spans now, in a process that may exit without cleaning up."""


_SILENT = Telemetry()


def telemetry() -> Telemetry:
    """Return the object to report to, according to the current value of `TELEMETRY`."""
    return _open_telemetry() if settings.TELEMETRY else _SILENT


@cache
def _open_telemetry() -> Telemetry:
    recording: Telemetry = import_module(f"{__name__}.otel").OpenTelemetry()
    return recording
