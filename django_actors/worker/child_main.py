"""The main loop of every child process: call each function that the parent sends.

`children.py` has the parent's end, and describes the file descriptors that the two share. The
`actors_worker` command calls `serve_parent` in place of its usual work when it finds that it is a
child. Django is set up by then.
"""

import faulthandler
import gc
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.db import connections

from django_actors.timing import clock
from django_actors.worker import signals
from django_actors.worker.children import DESCRIPTORS_VARIABLE, READY
from django_actors.worker.hard_timeout import STDERR
from django_actors.worker.pipes import MessagePipe

#: Seconds for which a child with no call keeps its database connections.
_IDLE_CONNECTION_SECONDS = 1.0


def is_child() -> bool:
    """Return True if a supervisor or a worker process has started this process."""
    return DESCRIPTORS_VARIABLE in os.environ


def serve_parent(load_project: Callable[[], None]) -> None:
    """Be a child process: finish loading the project, and serve calls until asked to exit."""
    # The variable is removed, so that no program which the project starts takes itself for a child.
    parent = Parent(*map(int, os.environ.pop(DESCRIPTORS_VARIABLE).split(",")))
    # A crash in C code then prints the line of Python that it happened in.
    faulthandler.enable(STDERR, all_threads=False)
    with signals.handling_stop_signals(parent.note_stop_signal), clock.in_worker():
        load_project()
        # Freezing spares each full garbage collection a walk through all the imported modules.
        gc.freeze()
        parent.serve_calls()
    connections.close_all()


class Parent:
    """A child's connection to its parent. Each function that the parent sends is given this."""

    def __init__(self, calls: int, notices: int, lifeline: int) -> None:
        for descriptor in calls, notices, lifeline:
            os.set_inheritable(descriptor, False)
        self._calls = MessagePipe(socket.socket(fileno=calls))
        self._notices = MessagePipe(socket.socket(fileno=notices))
        #: The `time.monotonic()` at which SIGTERM or SIGINT last reached this process.
        self.signalled_at = -math.inf
        self._call_count = 0
        #: The number of a call, and the function that takes the notices for that call.
        self._listener: tuple[int, Callable[[Any], None]] | None = None
        # A process that the project forks must not answer in this process's place.
        os.register_at_fork(after_in_child=self._calls.close)
        threading.Thread(target=self._read_notices, name="actors-notices", daemon=True).start()

    @property
    def is_first_call(self) -> bool:
        return self._call_count == 1

    def send(self, message: object) -> None:
        """Send a message, which must not be None. Only one thread may do so at a time."""
        self._calls.send(message)

    def listen(self, on_notice: Callable[[Any], None]) -> None:
        """Have another thread call `on_notice` with each notice for the present call."""
        self._listener = self._call_count, on_notice

    def note_stop_signal(self, number: int, frame: object) -> None:
        """Handle SIGTERM or SIGINT, on which only the supervisor acts.

        Ignoring the signals would not do: the programs that a task starts would inherit that, and
        the task could then not terminate them.
        """
        self.signalled_at = time.monotonic()

    def serve_calls(self) -> None:
        """Call each function that arrives and send its result, until the parent closes the pipe."""
        # The parent may close the pipe at any time, even before it has read the last result.
        with suppress(EOFError, BrokenPipeError):
            self.send(READY)
            while True:
                self.send(self._call(self._next_function()))

    def _next_function(self) -> Callable[["Parent"], object]:
        function: Callable[[Parent], object] | None = self._calls.receive(_IDLE_CONNECTION_SECONDS)
        if function is None:
            # A server or a proxy may drop an idle connection, which would fail the next call.
            connections.close_all()
        return function or self._calls.receive()

    def _call(self, function: Callable[["Parent"], object]) -> object:
        self._call_count += 1
        result = function(self)
        self._listener = None
        # The child may be killed at any time from now on, which would lose buffered output.
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        return result

    def _read_notices(self) -> None:
        with suppress(EOFError):
            while True:
                call_number, notice = self._notices.receive()
                if (listener := self._listener) and listener[0] == call_number:
                    listener[1](notice)
        # The parent has died. On Linux, the kernel has already done this.
        os.killpg(0, signal.SIGKILL)
