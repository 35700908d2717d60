from typing import Any

from django_actors.carried import Carried, capture
from django_actors.telemetry import Work, telemetry


class Sending:
    """Around the send of a message or a delivery. It gives what that is to carry."""

    def __init__(self, work: Work) -> None:
        self._carried, self._span = capture(), telemetry().sending(work)

    def __enter__(self) -> Carried:
        trace = self._span.__enter__()
        return self._carried._replace(trace=trace) if trace else self._carried

    def __exit__(self, *exception: Any) -> None:
        self._span.__exit__(*exception)
