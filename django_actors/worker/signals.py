"""Install a handler for SIGTERM and SIGINT that forked processes do not inherit.

A worker's handler only sets a flag, so that the worker can stop gracefully. The project's code may
fork during a turn or a send, with `multiprocessing` for example. A child that inherited the handler
could not be terminated. So after each fork, the child gets back the handlers that the process had
before. This module is about operating-system signals; Django's are in `django_actors/signals.py`.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT

#: The handlers that `handling_stop_signals` has replaced. Empty outside its block.
_previous_handlers: dict[signal.Signals, Any] = {}
#: During a fork, `mask` is the signal mask that the forking thread had before.
_forking_thread = threading.local()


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
