"""Start child processes for a worker, which reruns in them the messages that may have crashed it.

A process that has threads cannot be forked safely, and a fresh interpreter might lack the worker's
settings. So the worker forks once before it starts any thread. That copy is the *fork server*: it
does nothing but fork a child whenever the worker asks. `isolated_reruns.py` uses the children.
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

#: The function that a child runs. Its argument is the child's end of a pipe to the worker.
ChildMain = Callable[["Connection[Any, Any]"], None]


def can_fork(aliases: Iterable[str]) -> bool:
    """Return whether a worker that serves these databases can use child processes.

    It cannot on Windows, when it was started on a thread other than the main one, or when a
    database is in memory, where a child could not share it.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    any_in_memory = any(database(alias).is_in_memory for alias in aliases)
    return hasattr(os, "fork") and on_main_thread and not any_in_memory


class ForkServer:
    """The worker's handle on the fork server. Create it before the worker starts any thread."""

    def __init__(self, child_main: ChildMain) -> None:
        # The children would inherit open connections and unwritten output, and use them too.
        for connection in connections.all(initialized_only=True):
            if not connection.in_atomic_block:
                connection.close()
                if hasattr(connection, "close_pool"):
                    connection.close_pool()
        _flush_output()
        self._socket, server_socket = socket.socketpair()
        self._pid = os.fork()
        if self._pid == 0:
            self._socket.close()
            _run_and_exit(lambda: _serve_fork_requests(server_socket, child_main))
        server_socket.close()

    def child(self) -> "Connection[Any, Any]":
        """Start a child, and return a pipe to it. Reading raises `EOFError` once the child dies."""
        worker_end, child_end = Pipe()
        with child_end:
            socket.send_fds(self._socket, [b"."], [child_end.fileno()])
        return worker_end

    def close(self) -> None:
        """End the fork server and every child."""
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        os.waitpid(self._pid, 0)


def _serve_fork_requests(requests: socket.socket, child_main: ChildMain) -> None:
    """Be the fork server: fork a child for each end of a pipe that arrives on the socket."""
    # If the garbage collector freed an inherited connection of another thread here, the driver
    # would close that connection for the worker too.
    gc.freeze()
    # With a process group of its own, the fork server can kill all its children with one signal.
    os.setpgid(0, 0)
    # Ignoring SIGCHLD has the kernel reap the children that exit.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with _ignoring_stop_signals():
        while True:
            _, descriptors, _, _ = socket.recv_fds(requests, 1, 1)
            if not descriptors:
                break
            with Connection(descriptors[0]) as pipe:
                if os.fork() == 0:
                    requests.close()
                    os.set_inheritable(pipe.fileno(), False)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    # A fork restores the original handlers (see `signals.py`), so set ours again.
                    with _ignoring_stop_signals():
                        _run_and_exit(lambda: child_main(pipe))
    # The socket has closed, so the worker has stopped or died. No child may outlive the worker.
    os.killpg(0, signal.SIGKILL)


def _ignoring_stop_signals() -> AbstractContextManager[None]:
    """Ignore SIGTERM and SIGINT in a block, so that only the worker decides when a child stops.

    A process manager such as systemd may send these signals to every process of the service.
    """
    return signals.handling_stop_signals(lambda number, frame: None)


def _run_and_exit(main: Callable[[], None]) -> NoReturn:
    """Call `main` in a forked process, and then exit without unwinding the stack.

    The stack is a copy of the worker's. Unwinding it would run the `finally` blocks and exit
    handlers of whatever started the worker.
    """
    try:
        main()
    except BaseException:
        logger.exception("A child process of the worker failed.")
    finally:
        _flush_output()
        os._exit(0)


def _flush_output() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
