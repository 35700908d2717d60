"""Validate a webhook's endpoint, and build the request that `exchange.py` sends.

The request is signed as the Standard Webhooks specification says: an HMAC-SHA256 of the delivery's
id, a timestamp and the body. An endpoint's URL, secrets and header values are confidential, and
errors are stored on the delivery, so no error raised here quotes them.
"""

import hmac
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from urllib3 import HTTPHeaderDict
from urllib3.util import Url, parse_url

from django_actors.records import ClaimedDelivery, Endpoint
from django_actors.timing import clock

MAX_URL_LENGTH = 8_000
MAX_SECRETS = 16
MAX_HEADERS = 50
MAX_HEADER_LENGTH = 8_000

_PORTS = {"http": 80, "https": 443}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]{1,200}", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")
#: Headers that an endpoint may not override.
_RESERVED = {
    "connection",
    "content-encoding",
    "content-length",
    "host",
    "transfer-encoding",
    "webhook-id",
    "webhook-signature",
    "webhook-timestamp",
}


class SafeError(Exception):
    """A failed send whose message contains no secret, and so may be stored as it is."""


@dataclass(frozen=True, slots=True, repr=False)
class Request:
    """A request that is ready to send. Its `repr` shows no field, since they hold secrets."""

    tls: bool
    host: str
    port: int
    target: str
    headers: HTTPHeaderDict
    body: bytes


def signed_request(delivery: ClaimedDelivery, endpoint: Endpoint) -> Request:
    """Return the request, or raise `SafeError` if the endpoint is malformed.

    There is one signature for each of the endpoint's secrets, so that a secret can be rotated.
    """
    url = _url(endpoint.url)
    body = json.dumps(delivery.payload, ensure_ascii=False, separators=(",", ":")).encode()
    timestamp = str(int(clock.now().timestamp()))
    content = f"{delivery.delivery_id}.{timestamp}.".encode() + body
    signatures = [hmac.digest(key, content, "sha256") for key in _keys(endpoint.secrets)]
    headers = HTTPHeaderDict(
        {
            "Content-Type": "application/json",
            "User-Agent": "django-actors",
            "Connection": "close",
            "webhook-id": str(delivery.delivery_id),
            "webhook-timestamp": timestamp,
            "webhook-signature": " ".join(f"v1,{b64encode(each).decode()}" for each in signatures),
        }
    )
    if url.auth:
        user, _, password = url.auth.partition(":")
        login = b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
        headers["Authorization"] = f"Basic {login}"
    headers.update(_custom_headers(endpoint.headers))
    port = url.port or _PORTS[str(url.scheme)]
    host = str(url.host).strip("[]")
    return Request(url.scheme == "https", host, port, url.request_uri, headers, body)


def _url(text: object) -> Url:
    if not isinstance(text, str):
        raise SafeError(f"The endpoint's URL is {type(text).__name__}, expected text.")
    if len(text) > MAX_URL_LENGTH:
        raise SafeError(f"The endpoint's URL has over {MAX_URL_LENGTH:,} characters.")
    try:
        url = parse_url(text.strip())
    except ValueError:
        raise SafeError("The endpoint's URL is malformed.") from None
    if url.scheme not in _PORTS or not url.host or url.port == 0:
        raise SafeError("The endpoint's URL must start with https:// or http:// and a host.")
    return url


def _keys(secrets: object) -> list[bytes]:
    if isinstance(secrets, str | bytes):
        secrets = [secrets]
    listed = list(secrets) if isinstance(secrets, Iterable) else []
    if not 1 <= len(listed) <= MAX_SECRETS:
        raise SafeError(f"The endpoint has {len(listed)} secrets, expected 1 to {MAX_SECRETS}.")
    return [_key(secret, number) for number, secret in enumerate(listed, 1)]


def _key(secret: object, number: int) -> bytes:
    """Decode a secret of the form `whsec_<base64>`. The prefix and the padding are optional."""
    text = secret.strip().removeprefix("whsec_").rstrip("=") if isinstance(secret, str) else ""
    if not re.fullmatch(r"[A-Za-z0-9+/]+", text) or len(text) % 4 == 1:
        raise SafeError(f"The endpoint's secret {number} is not text of the form whsec_<base64>.")
    return b64decode(text + "=" * (-len(text) % 4))


def _custom_headers(headers: object) -> Mapping[str, str]:
    if headers is None:
        return {}
    if not isinstance(headers, Mapping) or len(headers) > MAX_HEADERS:
        raise SafeError(f"The endpoint's headers must be a dict of at most {MAX_HEADERS}.")
    for name, value in headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise SafeError("One of the endpoint's headers has a malformed name.")
        if name.lower() in _RESERVED:
            raise SafeError(f"The endpoint's header {name} is reserved: the channel sets it.")
        if not (
            isinstance(value, str)
            and len(value) <= MAX_HEADER_LENGTH
            and _HEADER_VALUE.fullmatch(value)
        ):
            raise SafeError(
                f"The endpoint's header {name} must be one line of ASCII text, "
                f"of at most {MAX_HEADER_LENGTH:,} characters."
            )
    return headers
