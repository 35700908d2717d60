"""Send pickled messages between a parent process and its child, over a pair of sockets.

`multiprocessing.Pipe` makes three system calls for each message that it receives with a time-out,
and blocks on a message that has only partly arrived. This pipe reads all that has arrived at once.
A worker's thread has to win the interpreter lock back after each system call, so that decides how
many quick tasks a worker can run.
"""

import pickle
import select
import socket
import struct
import time
from typing import Any

#: Each message starts with its length in bytes.
_HEADER = struct.Struct("!Q")
_READ_SIZE = 64 * 1024


class MessagePipe:
    """One end of a pipe. One thread may send and one may receive at a time."""

    def __init__(self, end: socket.socket) -> None:
        # The project may have called `socket.setdefaulttimeout`.
        end.setblocking(True)
        self._socket = end
        self._received = bytearray()
        self._readable = select.poll()
        self._readable.register(end, select.POLLIN)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: object) -> None:
        """Send a message, which must not be None. Raise `OSError` if either end is closed."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._socket.sendall(_HEADER.pack(len(data)) + data)

    def receive(self, timeout: float | None = None) -> Any:
        """Return the next message, or None after `timeout` seconds.

        Raise `EOFError` if the other end is closed, and all its messages have been received.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while (data := self._take_message()) is None:
            if deadline and not self._readable.poll(max(deadline - time.monotonic(), 0) * 1000):
                return None
            try:
                chunk = self._socket.recv(_READ_SIZE)
            except OSError as error:
                raise EOFError from error
            if not chunk:
                raise EOFError
            self._received += chunk
        return pickle.loads(data)

    def _take_message(self) -> bytearray | None:
        """Remove and return the first message's bytes, if they have all arrived."""
        received = self._received
        if len(received) < _HEADER.size:
            return None
        end = _HEADER.size + _HEADER.unpack_from(received)[0]
        if len(received) < end:
            return None
        data = received[_HEADER.size : end]
        del received[:end]
        return data
