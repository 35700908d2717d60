"""End a worker process in which no Python code can run any more.

Normally the *watchdog*, on the worker's main thread, notices a stuck turn and stops the worker. But
a turn that never releases the global interpreter lock, as in a runaway regular expression, stops
the watchdog too. The timer of `faulthandler` needs no such lock. So the watchdog keeps restarting
that timer, and if the timer ever runs out, it prints every thread's stack and exits with status 1.
"""

import faulthandler
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django_actors.conf import settings

#: The file descriptor of standard error. `sys.stderr` may have been replaced by an object that has
#: no descriptor, and `faulthandler` needs one.
STDERR = 2
#: The fewest seconds between two restarts of the timer by `postpone`.
_POSTPONE_INTERVAL = 0.5


class HardTimeout:
    """The process's `faulthandler` timer. It allows the longest running turn's time, and a margin.

    A turn may take `TURN_TIMEOUT`, unless its operation has a `turn_timeout` of its own.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: Seconds that the timer allows beyond the longest turn. None while the timer is off.
        self._margin: float | None = None
        #: The time-outs, in seconds and by thread id, of the running turns that may take longer
        #: than `TURN_TIMEOUT`.
        self._long_turns: dict[int, float] = {}
        self._restarted_at = 0.0
        self._on_restart: Callable[[float], None] = lambda seconds: None

    @contextmanager
    def armed(self, margin: float, on_restart: Callable[[float], None]) -> Iterator[None]:
        """Run the timer during the block, which must keep calling `postpone`.

        `on_restart` is given the timer's seconds at each start, by one thread at a time.
        """
        self._margin, self._on_restart = margin, on_restart
        self.restart()
        try:
            yield
        finally:
            with self._lock:
                self._margin = None
                faulthandler.cancel_dump_traceback_later()

    def postpone(self) -> None:
        """Restart the timer, unless that was done a moment ago."""
        if time.monotonic() > self._restarted_at + _POSTPONE_INTERVAL:
            self.restart()

    def turn_begins(self, seconds: float) -> None:
        """Make the timer allow for a turn that this thread starts now, and that may take this long.

        The timer is restarted here, because the watchdog may not get to run once the turn does.
        """
        if seconds > settings.TURN_TIMEOUT:
            self._long_turns[threading.get_ident()] = seconds
            self.restart()
        else:
            self.turn_ended()

    def turn_ended(self) -> None:
        """Stop allowing for this thread's turn, if it had one, from the next restart on."""
        self._long_turns.pop(threading.get_ident(), None)

    def restart(self) -> None:
        with self._lock:
            if self._margin is not None:
                self._restarted_at = time.monotonic()
                longest = max([settings.TURN_TIMEOUT, *self._long_turns.copy().values()])
                faulthandler.dump_traceback_later(longest + self._margin, exit=True, file=STDERR)
                self._on_restart(longest + self._margin)
