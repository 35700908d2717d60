"""POST to an address that has been checked. No exception leaves: it could quote a secret."""

import os
import socket
import ssl
from contextlib import closing, suppress
from functools import lru_cache
from http.client import HTTPS_PORT, HTTPConnection, HTTPException, NotConnected

from urllib3.util import create_urllib3_context

from django_actors.channels.watchdog import Peer, Watchdog
from django_actors.channels.webhook.addresses import is_allowed
from django_actors.channels.webhook.reply import read_verdict
from django_actors.channels.webhook.request import Request, Unsendable, signed_request
from django_actors.conf import settings
from django_actors.records import ClaimedDelivery, Endpoint, Retry, Verdict


class _Pinned(HTTPConnection):
    """It is handed its socket, and never opens one to an address that was not checked."""

    def connect(self) -> None:
        raise NotConnected


def post(delivery: ClaimedDelivery, endpoint: Endpoint, watchdog: Watchdog) -> Verdict:
    # Read out here, a malformed setting is reported in its own words.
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
        raise Unsendable(
            f"The endpoint's host is at {found[0].address[0]}, which is not a public address. "
            'To send there, add it to DJANGO_ACTORS["WEBHOOK_ALLOWED_NETWORKS"].'
        )
    with closing(_connect(request, peers, watchdog)) as connection:
        # A receiver may answer, and hang up, before it has read a large body.
        with suppress(ConnectionError, ssl.SSLEOFError):
            connection.request("POST", request.target, request.body, dict(request.headers))
        return read_verdict(connection.sock)


def _connect(request: Request, peers: list[Peer], watchdog: Watchdog) -> HTTPConnection:
    """It goes to `peers`, and uses the host's name only for `Host` and the certificate."""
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
    """Loading the authorities takes longer than most sends, so it is done once."""
    context = create_urllib3_context()
    context.load_default_certs()
    return context


def _describe(error: Exception) -> str:
    if isinstance(error, Unsendable):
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
