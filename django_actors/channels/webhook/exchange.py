"""Send a webhook's request, and turn the reply or the failure into a verdict.

A *verdict* tells the outbox what to do with the delivery: `Success`, `Retry` or `Suppressed`. The
endpoint may be chosen by a project's customer, so the receiver is not trusted:

- The host is resolved once, and the connection goes only to an address that is public or is in
  `WEBHOOK_ALLOWED_NETWORKS`. This prevents server-side request forgery.
- Only numbers are taken from the reply, since any text could echo the request's secrets. The body
  is never read, so its size, speed and compression do not matter.
- No exception from the exchange is raised or quoted, since its text could hold a secret too.
"""

from __future__ import annotations

import os
import re
import socket
import ssl
from contextlib import closing, suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import lru_cache
from http import HTTPStatus
from http.client import HTTPS_PORT, HTTPConnection, HTTPException, HTTPResponse, NotConnected
from io import BufferedReader
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import cast

from urllib3.util import create_urllib3_context

from django_actors.channels.watchdog import Peer, Watchdog
from django_actors.channels.webhook.request import Request, SafeError, signed_request
from django_actors.conf import settings
from django_actors.records import ClaimedDelivery, Endpoint, Retry, Success, Suppressed, Verdict
from django_actors.timing import clock

#: The limit on the reply's status lines and headers together.
MAX_HEAD_BYTES = 64 * 1024
#: A receiver's Retry-After is clamped to this range, in seconds.
SHORTEST_RETRY_AFTER = 1
LONGEST_RETRY_AFTER = 24 * 3600

_GLOBAL_UNICAST = ip_network("2000::/3")
#: IPv6 addresses that a gateway translates to the IPv4 address in their last four bytes.
_NAT64 = ip_network("64:ff9b::/96")
#: Networks that are not public, although `is_global` is true on some supported Python versions.
_RESERVED_NETWORKS = [
    ip_network("168.63.129.16/32"),  # Azure's services for the host
    ip_network("192.0.0.0/24"),  # protocol assignments
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("2001::/23"),  # protocol assignments, Teredo among them
    ip_network("3fff::/20"),  # documentation
]


class _Pinned(HTTPConnection):
    """An HTTP connection that is given its socket, and cannot open one to an unchecked address."""

    def connect(self) -> None:
        raise NotConnected


def post(delivery: ClaimedDelivery, endpoint: Endpoint, watchdog: Watchdog) -> Verdict:
    """Sign and send the delivery before the watchdog's deadline, and return the verdict."""
    # Read the setting outside the `try`, so that a malformed value raises its own clear error.
    settings.WEBHOOK_ALLOWED_NETWORKS  # noqa: B018
    try:
        return _exchange(signed_request(delivery, endpoint), watchdog)
    except Exception as error:
        if watchdog.expired:
            return Retry(f"The receiver had not replied within {watchdog.deadline.seconds:g} s.")
        return Retry(_describe(error))


def _exchange(request: Request, watchdog: Watchdog) -> Verdict:
    found = watchdog.resolve(request.host, request.port)
    peers = [peer for peer in found if is_allowed(peer.address[0])]
    if not peers:
        raise SafeError(
            f"The endpoint's host is at {found[0].address[0]}, which is not a public address. "
            'To send there, add it to DJANGO_ACTORS["WEBHOOK_ALLOWED_NETWORKS"].'
        )
    with closing(_connect(request, peers, watchdog)) as connection:
        # A receiver may answer, and hang up, before it has read a large body.
        with suppress(ConnectionError, ssl.SSLEOFError):
            connection.request("POST", request.target, request.body, dict(request.headers))
        return read_verdict(connection.sock)


def _connect(request: Request, peers: list[Peer], watchdog: Watchdog) -> HTTPConnection:
    """Connect to one of `peers`. The host's name is used only for `Host` and for TLS."""
    connection = _Pinned(request.host, request.port)
    connection.sock = watchdog.connect(peers)
    if request.tls:
        context = _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        connection.default_port = HTTPS_PORT
        name = request.host.partition("%")[0].rstrip(".")
        with connection.sock as plain:
            connection.sock = context.wrap_socket(plain, server_hostname=name)
    return connection


@lru_cache(maxsize=1)
def _tls_context(*trust_settings: str | None) -> ssl.SSLContext:
    """Return the TLS context, which is cached because loading certificates is slow.

    The arguments serve only as the cache's key, so that a change of either variable is noticed.
    """
    context = create_urllib3_context()
    context.load_default_certs()
    return context


def _describe(error: Exception) -> str:
    """Return an error text for the delivery that cannot contain the URL or a secret."""
    if isinstance(error, SafeError):
        return str(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"The receiver's certificate was refused: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {getattr(error, 'reason', None) or type(error).__name__}."
    if isinstance(error, socket.gaierror):
        return f"The endpoint's host was not found: {error.strerror}."
    if isinstance(error, OSError) and error.errno:
        return f"The connection failed: {os.strerror(error.errno)}."
    if isinstance(error, HTTPException):
        return f"The reply is not valid HTTP ({type(error).__name__})."
    return f"The request failed with {type(error).__name__}."


# Reading the reply


class _HeaderReader:
    """Acts as the socket and file of an `HTTPResponse`, and limits the size of the headers."""

    def __init__(self, file: BufferedReader) -> None:
        self.file = file
        self.bytes_left = MAX_HEAD_BYTES

    def makefile(self, mode: str) -> _HeaderReader:
        return self

    def readline(self, limit: int) -> bytes:
        line = self.file.readline(self.bytes_left)
        self.bytes_left -= len(line)
        if line.endswith(b"\n"):
            return line
        # `http.client` would mistake a closed connection for the end of the headers.
        raise SafeError(
            "The receiver closed the connection before it had replied."
            if self.bytes_left
            else f"The headers of the reply are over {MAX_HEAD_BYTES:,} bytes."
        )

    def flush(self) -> None:
        pass

    def close(self) -> None:
        """Leave the file open, since the final reply may follow an interim (1xx) reply."""


def read_verdict(sock: socket.socket) -> Verdict:
    """Read the final reply's status and headers, skipping interim (1xx) replies."""
    with sock.makefile("rb") as file:
        head = cast("socket.socket", _HeaderReader(file))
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
    return Retry(text, after=_retry_after_seconds(str(retry_after).strip()))


def _retry_after_seconds(retry_after: str) -> float | None:
    """Parse a Retry-After header, which is seconds or a date. Return None if it is neither."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        seconds = float(retry_after)
    else:
        try:
            moment = parsedate_to_datetime(retry_after)
            seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - clock.now()).total_seconds()
        except (ValueError, OverflowError):
            return None
    return min(max(seconds, SHORTEST_RETRY_AFTER), LONGEST_RETRY_AFTER)


# Checking the address


def is_allowed(resolved: str) -> bool:
    """Return whether a webhook may connect to an IP address.

    The address comes from the resolver, so an unusual spelling in the URL cannot evade the check.
    """
    address = ip_address(resolved)
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    listed = any(address in network for network in settings.WEBHOOK_ALLOWED_NETWORKS)
    return listed or _is_public(address)


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    """Return whether the address is public. An IPv4 address embedded in IPv6 is judged as IPv4."""
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return _is_public(IPv4Address(address.packed[-4:]))
        if address.sixtofour:
            return _is_public(address.sixtofour)
        if address not in _GLOBAL_UNICAST:
            return False
    special = address.is_multicast or any(address in network for network in _RESERVED_NETWORKS)
    return address.is_global and not special
