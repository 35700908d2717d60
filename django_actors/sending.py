"""Capture what a new message or delivery carries from its sender, and trace the send.

`carried.py` explains carried values. This module adds the trace from `telemetry`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from django_actors.carried import NOTHING, Carried, active_carriers, capture
from django_actors.conf import settings
from django_actors.telemetry import Work, telemetry

_CARRYING_NOTHING = nullcontext(NOTHING)


def sending(work: Work) -> AbstractContextManager[Carried]:
    """Return the context manager to put around the send of a message or a delivery.

    It yields the `Carried` to store with the work, and with telemetry it opens the send's span.
    `work` names the operation or the channel for that span.
    """
    # A generator's context manager is slow, so a project that uses neither feature gets none.
    return (
        _capturing_and_tracing(work)
        if active_carriers() or settings.TELEMETRY
        else _CARRYING_NOTHING
    )


@contextmanager
def _capturing_and_tracing(work: Work) -> Iterator[Carried]:
    carried = capture()
    with telemetry().sending(work) as trace:
        yield carried._replace(trace=trace)
