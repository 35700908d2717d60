"""Read a receiver's reply, and make a verdict of it.

Only numbers are taken from it, since any text may be an echo of the request's secrets. The body is
never read, so its size, speed and compression cannot matter.
"""

from __future__ import annotations

import re
import socket
from datetime import UTC
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import HTTPResponse
from io import BufferedReader
from typing import cast

from django_actors.channels.webhook.request import Unsendable
from django_actors.records import Retry, Success, Suppressed, Verdict
from django_actors.timing import clock

MAX_HEAD_BYTES = 64 * 1024
SHORTEST_RETRY_AFTER = 1
LONGEST_RETRY_AFTER = 24 * 3600


class _Head:
    """Stands in for the socket, and gives `http.client` whole lines up to the limit."""

    def __init__(self, file: BufferedReader) -> None:
        self.file = file
        self.room = MAX_HEAD_BYTES

    def makefile(self, mode: str) -> _Head:
        return self

    def readline(self, limit: int) -> bytes:
        line = self.file.readline(self.room)
        self.room -= len(line)
        if line.endswith(b"\n"):
            return line
        # http.client would take a connection that is cut for the end of the headers.
        raise Unsendable(
            "The receiver closed the connection before it had replied."
            if self.room
            else f"The headers of the reply are over {MAX_HEAD_BYTES:,} bytes."
        )

    def flush(self) -> None:
        pass

    def close(self) -> None:
        """The file outlives an interim reply, such as 103 Early Hints."""


def read_verdict(sock: socket.socket) -> Verdict:
    with sock.makefile("rb") as file:
        head = cast("socket.socket", _Head(file))
        while True:
            with HTTPResponse(head, method="POST") as reply:
                reply.begin()
                if reply.status >= HTTPStatus.OK:
                    return _verdict(reply.status, reply.headers.get("Retry-After", ""))


def _verdict(status: int, retry_after: str) -> Verdict:
    if status < HTTPStatus.MULTIPLE_CHOICES:
        return Success({"status": status})
    text = f"The receiver answered HTTP {status}."
    if status == HTTPStatus.GONE:
        return Suppressed(text)
    if status < HTTPStatus.BAD_REQUEST:
        text += " Redirects are not followed."
    return Retry(text, after=_wait(str(retry_after).strip()))


def _wait(retry_after: str) -> float | None:
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        seconds = float(retry_after)
    else:
        try:
            moment = parsedate_to_datetime(retry_after)
            seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - clock.now()).total_seconds()
        except (ValueError, OverflowError):
            return None
    return min(max(seconds, SHORTEST_RETRY_AFTER), LONGEST_RETRY_AFTER)
