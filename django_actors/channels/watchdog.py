"""Enforce one deadline on all the network activity of an email or webhook send.

A socket's own time-out starts again with every byte, so it never ends a send to a server that
replies very slowly. The `Watchdog` opens the sockets itself, and shuts them down from a timer
thread at the deadline. It is unrelated to the watchdog of the worker process.
"""

import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

from django_actors.conf import LONGEST_WAIT
from django_actors.registry import get_channel
from django_actors.timing.backoff import Deadline

T = TypeVar("T")

#: The fraction of the channel's time-out that a send may use. The rest leaves time to return the
#: outcome before the worker gives up on the send.
SHARE_OF_TIMEOUT = 0.75


class Peer(NamedTuple):
    """One address of a server, as `socket.getaddrinfo` returns it."""

    family: socket.AddressFamily
    address: tuple[Any, ...]


class Watchdog:
    """A context manager that opens one send's connections, and shuts them down at the deadline."""

    def __init__(self, channel: str) -> None:
        # A channel may have no time-out, but a timer and a socket need a finite one.
        seconds = min(get_channel(channel).timeout * SHARE_OF_TIMEOUT, LONGEST_WAIT.total_seconds())
        self.deadline = Deadline(seconds)
        self._timer = threading.Timer(self.deadline.seconds, self._shut_down_sockets)
        self._timer.daemon = True
        self._lock = threading.Lock()
        self._sockets: list[socket.socket] = []
        self._has_fired = False

    def __enter__(self) -> Self:
        self._timer.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._timer.cancel()
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()

    @property
    def expired(self) -> bool:
        return self._has_fired or not self.deadline.remaining

    def remaining(self) -> float:
        """Return the seconds left, or raise `TimeoutError`.

        The result is never zero, which as a socket's time-out would make the socket non-blocking.
        """
        seconds = self.deadline.remaining
        if self._has_fired or not seconds:
            raise TimeoutError
        return seconds

    def wait_for(self, look_up: Callable[[], T]) -> T:
        """Run a DNS look-up in a thread, and return its result or raise `TimeoutError`.

        The resolver has no time-out and cannot be interrupted, so a stuck thread is abandoned.
        """
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(look_up())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="django-actors-dns", daemon=True).start()
        return future.result(self.remaining())

    def resolve(self, host: str, port: int) -> list[Peer]:
        found = self.wait_for(lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return [Peer(family, address) for family, _, _, _, address in found]

    def connect(self, peers: Sequence[Peer], timeout: float | None = None) -> socket.socket:
        """Return a socket connected to the first peer that accepts, or raise the last error.

        `timeout` limits each operation on the socket, in seconds. The deadline applies as well.
        """
        read_timeout = timeout or self.deadline.seconds
        for index, peer in enumerate(peers[:-1]):
            # An address that never answers may use only a share of the time, so that the later
            # addresses can still be tried.
            share = self.remaining() / min(len(peers) - index, 3)
            with suppress(OSError):
                return self._connect(peer, min(share, read_timeout), read_timeout)
        return self._connect(peers[-1], min(self.remaining(), read_timeout), read_timeout)

    def _connect(self, peer: Peer, connect_timeout: float, read_timeout: float) -> socket.socket:
        sock = socket.socket(peer.family, socket.SOCK_STREAM)
        try:
            sock.settimeout(connect_timeout)
            sock.connect(peer.address)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                sock.settimeout(min(self.remaining(), read_timeout))
                # Wrapping a socket in TLS detaches its descriptor. A duplicate can still shut the
                # connection down.
                self._sockets.append(sock.dup())
        except BaseException:
            sock.close()
            raise
        return sock

    def _shut_down_sockets(self) -> None:
        with self._lock:
            self._has_fired = True
            for sock in self._sockets:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
