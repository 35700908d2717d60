"""Handle SIGTERM and SIGINT, with a handler that forked processes do not inherit.

A worker's handler only sets a flag, so that the worker can stop gracefully. The project's code may
fork during a turn or a send, with `multiprocessing` for example. A child that inherited the handler
could not be terminated. So after each fork, the child gets back the handlers that the process had
before. This module is about operating-system signals; Django's are in `django_actors/signals.py`.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT
#: Signals within this many seconds of the first count as that one. A wrapper such as `uv run`
#: passes on a signal that the whole process group has already got.
_SAME_SIGNAL_SECONDS = 1.0

#: The handlers that `handling_stop_signals` has replaced. Empty outside its block.
_previous_handlers: dict[signal.Signals, Any] = {}
#: During a fork, `mask` is the signal mask that the forking thread had before.
_forking_thread = threading.local()


class StopSignals:
    """Records a first stop signal, which asks for a graceful stop, and a second, for a quick one.

    `on_second` is called in the signal handler, with the signal's number.
    """

    def __init__(self, on_second: Callable[[int], object] = lambda number: None) -> None:
        self._on_second = on_second
        self._first_at: float | None = None
        #: The number of the second signal, or 0.
        self.second = 0

    @property
    def has_first(self) -> bool:
        return self._first_at is not None

    def handled(self) -> AbstractContextManager[None]:
        return handling_stop_signals(self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._first_at is None:
            self._first_at = time.monotonic()
        elif time.monotonic() > self._first_at + _SAME_SIGNAL_SECONDS:
            self.second = number
            self._on_second(number)


@contextmanager
def handling_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Have `handler` receive SIGTERM and SIGINT during the block. Blocks cannot be nested.

    On any thread but the main one this does nothing, because Python allows no handlers there.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _previous_handlers.update({number: signal.signal(number, handler) for number in _STOP_SIGNALS})
    try:
        yield
    finally:
        _restore_handlers()


def _restore_handlers() -> None:
    while _previous_handlers:
        signal.signal(*_previous_handlers.popitem())


def _block_signals() -> None:
    """Hold the signals back during a fork, until the child has restored the previous handlers.

    A child may be terminated right after the fork, and the inherited handler would swallow that.
    """
    _forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking_thread.mask)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals)
    # In the child, these two run in the order of their registration.
    os.register_at_fork(after_in_child=_restore_handlers)
    os.register_at_fork(after_in_child=_unblock_signals)
