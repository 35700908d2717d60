from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from django_actors.carried import NOTHING, Carried, active_carriers, capture
from django_actors.conf import settings
from django_actors.telemetry import Work, telemetry

_PLAIN = nullcontext(NOTHING)


def sending(work: Work) -> AbstractContextManager[Carried]:
    """Around the send of a message or a delivery. It gives what that is to carry."""
    return _carrying(work) if active_carriers() or settings.TELEMETRY else _PLAIN


@contextmanager
def _carrying(work: Work) -> Iterator[Carried]:
    carried = capture()
    with telemetry().sending(work) as trace:
        yield carried._replace(trace=trace)
