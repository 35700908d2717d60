"""What a send needs to know of the process in which a worker runs it.

A send is one call of a channel's function (`send.py`). All moments are `time.monotonic()`.
"""

import time
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from django_actors.deliveries.send import Send

#: The most seconds that a supervisor's order to stop takes to reach a running send.
_STOP_NEWS_SECONDS = 2.0


class SendHost(Protocol):
    """The worker process, or the worker's child process, in which a send runs."""

    @property
    def is_stopping(self) -> bool: ...

    @property
    def signalled_at(self) -> float:
        """When a stop signal last reached this process and not only its supervisor."""

    def send_starts(self, send: "Send") -> None:
        """Take note that the send's code is loaded, and that its time-out counts from now."""


def is_about_to_stop(host: SendHost) -> bool:
    """Return True if the stop signal that reached this process has reached the supervisor too.

    The news takes a moment to get here. Any other signal came from the send's own programs.
    """
    while not host.is_stopping and time.monotonic() < host.signalled_at + _STOP_NEWS_SECONDS:
        time.sleep(0.02)
    return host.is_stopping
