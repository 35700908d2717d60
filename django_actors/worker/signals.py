"""Handlers for SIGTERM and SIGINT, which a process that a turn or a send forks does not inherit."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_NUMBERS = signal.SIGTERM, signal.SIGINT

_previous: dict[signal.Signals, Any] = {}
_forking = threading.local()


@contextmanager
def handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _previous.update({number: signal.signal(number, handler) for number in _NUMBERS})
    try:
        yield
    finally:
        _put_back()


def _put_back() -> None:
    while _previous:
        signal.signal(*_previous.popitem())


def _hold() -> None:
    """A child may be told to end before it has its handlers back, and must still hear that."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _NUMBERS)


def _let_through() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold, after_in_parent=_let_through, after_in_child=_put_back)
    os.register_at_fork(after_in_child=_let_through)
