"""One deadline for a whole conversation with a server.

A socket's own time-out starts again with every byte, so a server that trickles never meets it.
"""

import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

from django_actors.registry import get_channel
from django_actors.timing.backoff import Deadline

T = TypeVar("T")

#: The rest of the channel's time-out is for the verdict to reach the worker, before it gives up.
SHARE_OF_TIMEOUT = 0.75


class Peer(NamedTuple):
    family: socket.AddressFamily
    address: tuple[Any, ...]


class Watchdog:
    """Opens the connections of one send, and cuts them when its time is up."""

    def __init__(self, channel: str) -> None:
        self.deadline = Deadline(get_channel(channel).timeout * SHARE_OF_TIMEOUT)
        self._timer = threading.Timer(self.deadline.seconds, self._cut)
        self._timer.daemon = True
        self._lock = threading.Lock()
        self._sockets: list[socket.socket] = []
        self._fired = False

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
        return self._fired or not self.deadline.remaining

    def remaining(self) -> float:
        """Seconds left. Never zero, which would make a socket non-blocking."""
        seconds = self.deadline.remaining
        if self._fired or not seconds:
            raise TimeoutError
        return seconds

    def wait_for(self, look_up: Callable[[], T]) -> T:
        """The resolver has no time-out and cannot be interrupted, so it gets a thread to hold."""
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
        """Connect to the first that answers. `timeout` limits each step, inside the deadline."""
        step = timeout or self.deadline.seconds
        for index, peer in enumerate(peers[:-1]):
            # An address that drops packets has to leave time for the ones after it.
            share = self.remaining() / min(len(peers) - index, 3)
            with suppress(OSError):
                return self._connect(peer, min(share, step), step)
        return self._connect(peers[-1], min(self.remaining(), step), step)

    def _connect(self, peer: Peer, patience: float, step: float) -> socket.socket:
        sock = socket.socket(peer.family, socket.SOCK_STREAM)
        try:
            sock.settimeout(patience)
            sock.connect(peer.address)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                sock.settimeout(min(self.remaining(), step))
                # TLS takes over the socket's descriptor, but a duplicate still reaches it.
                self._sockets.append(sock.dup())
        except BaseException:
            sock.close()
            raise
        return sock

    def _cut(self) -> None:
        with self._lock:
            self._fired = True
            for sock in self._sockets:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
