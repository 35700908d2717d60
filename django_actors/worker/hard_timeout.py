"""Prints every thread's stack and exits with 1, unless it keeps being postponed.

A turn that never lets go of the interpreter's lock, as in a runaway regular expression, stops the
watchdog too. The timer of `faulthandler` needs no such lock.
"""

import faulthandler
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from django_actors.conf import settings

STDERR = 2


class HardTimeout:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: None unless it is armed.
        self._grace: float | None = None
        self._long_turns: dict[int, float] = {}
        self._set_at = 0.0

    @contextmanager
    def armed(self, grace: float) -> Iterator[None]:
        self._grace = grace
        self._set()
        try:
            yield
        finally:
            with self._lock:
                self._grace = None
                faulthandler.cancel_dump_traceback_later()

    def postpone(self) -> None:
        if time.monotonic() > self._set_at + 1:
            self._set()

    def allow(self, seconds: float) -> None:
        """What this thread starts now may take that long."""
        if seconds and seconds > settings.TURN_TIMEOUT:
            self._long_turns[threading.get_ident()] = seconds
            self._set()
        else:
            self._long_turns.pop(threading.get_ident(), None)

    def _set(self) -> None:
        with self._lock:
            if self._grace is not None:
                self._set_at = time.monotonic()
                longest = max([settings.TURN_TIMEOUT, *self._long_turns.copy().values()])
                faulthandler.dump_traceback_later(longest + self._grace, exit=True, file=STDERR)
