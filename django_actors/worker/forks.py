"""Child processes for a worker.

A process with threads cannot be forked safely, and a new interpreter might lack its settings. So
the worker forks once before it starts any, and that copy does nothing but fork children on request.
"""

import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from django.db import connections

from django_actors.db import database
from django_actors.logs import worker_logger as logger
from django_actors.worker import signals

Serve = Callable[["Connection[Any, Any]"], None]


def can_fork(aliases: Iterable[str]) -> bool:
    on_main_thread = threading.current_thread() is threading.main_thread()
    is_private = any(database(alias).is_private for alias in aliases)
    return hasattr(os, "fork") and on_main_thread and not is_private


class Forks:
    def __init__(self, serve: Serve) -> None:
        for connection in connections.all(initialized_only=True):
            if not connection.in_atomic_block:
                connection.close()
                getattr(connection, "close_pool", bool)()
        _flush()
        self._requests, theirs = socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            self._requests.close()
            _and_exit(lambda: _fork_on_request(theirs, serve))
        theirs.close()

    def child(self) -> "Connection[Any, Any]":
        """A pipe to a new child. Reading it raises `EOFError` once the child has died."""
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self._requests, [b"."], [theirs.fileno()])
        return ours

    def close(self) -> None:
        """End every child."""
        self._requests.shutdown(socket.SHUT_RDWR)
        self._requests.close()
        os.waitpid(self._pid, 0)


def _fork_on_request(requests: socket.socket, serve: Serve) -> None:
    # Collecting another thread's connection here would close it for the worker too.
    gc.freeze()
    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with _leaving_signals_to_the_worker():
        while descriptors := socket.recv_fds(requests, 1, 1)[1]:
            with Connection(descriptors[0]) as pipe:
                if not os.fork():
                    requests.close()
                    os.set_inheritable(pipe.fileno(), False)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    with _leaving_signals_to_the_worker():
                        _and_exit(lambda: serve(pipe))
    # The worker has ended, however that came about.
    os.killpg(0, signal.SIGKILL)


def _leaving_signals_to_the_worker() -> AbstractContextManager[None]:
    """A supervisor may signal every process. Stopping is the worker's to decide."""
    return signals.handling(lambda number, frame: None)


def _and_exit(work: Callable[[], None]) -> NoReturn:
    """Unwinding would run the clean-up of whatever started the worker."""
    try:
        work()
    except BaseException:
        logger.exception("A child process of the worker failed.")
    finally:
        _flush()
        os._exit(0)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
