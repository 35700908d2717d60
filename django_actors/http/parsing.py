"""Read an operation's arguments, and the headers that `OperationView` honours, from a request.

The arguments are a JSON object, whose values are converted by the operation's type hints. The
headers are `Idempotency-Key` and `Prefer`. All of this comes from an untrusted client, so malformed
input raises `InvalidPayload` or `PayloadTooLarge`, which the views answer with 400 or 413.
"""

import codecs
import json
import re
from contextlib import suppress
from functools import cache
from typing import Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig, SuspiciousOperation
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest, UnreadablePostError
from django.http.multipartparser import MultiPartParserError

from django_actors.codec import ClientReader
from django_actors.exceptions import InvalidPayload, PayloadTooLarge
from django_actors.identifiers import exact_id
from django_actors.registry import Operation

#: Codecs that Python accepts as text encodings, but that a client may not name as its charset. The
#: first two take quadratic time, so a large body could tie up the server.
_NOT_CHARSETS = {"punycode", "idna", "unicode-escape", "raw-unicode-escape", "undefined"}


def read_arguments(request: HttpRequest, operation: Operation) -> dict[str, Any]:
    """Return the operation's arguments from the JSON object in the request's body."""
    text = _decode(_read_body(request), (request.content_params or {}).get("charset"))
    return parse_arguments(text, operation)


def parse_arguments(text: str, operation: Operation) -> dict[str, Any]:
    """Return the operation's arguments from a JSON object. Blank text means no arguments."""
    return _argument_reader(operation).read(text) if text.strip(" \t\r\n") else {}


@cache
def _argument_reader(operation: Operation) -> ClientReader:
    """Return the converter from a client's JSON to the operation's argument types."""
    hints = {name: operation.hints[name] for name in operation.names}
    return ClientReader(hints, place=f"{operation.label}: argument")


def _read_body(request: HttpRequest) -> bytes:
    """Return the request's body, and refuse one that is too large, incomplete or a form."""
    try:
        # The CSRF check may have consumed a multipart body, and `request.body` would then raise.
        # An empty form counts as no body.
        is_form = request.content_type == "multipart/form-data"
        is_filled_form = is_form and not _is_empty_form(request)
        body = b"" if is_form else request.body
    except RequestDataTooBig:
        limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        raise PayloadTooLarge(f"The body is over the limit of {limit} bytes.") from None
    except (UnreadablePostError, MultiPartParserError, SuspiciousOperation, ValueError):
        raise InvalidPayload("The body is cut short, or is not what its headers say.") from None
    if is_filled_form:
        raise InvalidPayload("The body is a multipart form, expected a JSON object.")
    if not body and isinstance(request, WSGIRequest) and "Transfer-Encoding" in request.headers:
        # Under WSGI, Django takes a chunked body for an empty one, so the operation would run with
        # its default arguments.
        raise InvalidPayload("This server cannot read a chunked body. Send a Content-Length.")
    return body


def _is_empty_form(request: HttpRequest) -> bool:
    """Return whether a multipart body holds nothing but its closing boundary.

    Django also finds no fields in a body that is no form at all, so the length is checked too.
    """
    boundary = (request.content_params or {}).get("boundary", "")
    empty_length = len(f"\r\n--{boundary}--\r\n")
    length = int(request.META.get("CONTENT_LENGTH") or 0)
    return length <= empty_length and not (request.POST or request.FILES)


def _decode(body: bytes, charset: str | None) -> str:
    """Return the body as text, by the given charset or else by the Unicode encoding it has."""
    encoding = charset or json.detect_encoding(body)
    try:
        if codecs.lookup(encoding).name not in _NOT_CHARSETS:
            return body.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise InvalidPayload(
            f"The body is not valid {error.encoding}: {error.reason} at byte {error.start}. "
            "Send UTF-8, or name the body's charset in Content-Type."
        ) from None
    except LookupError:
        pass
    raise InvalidPayload(f"The charset {encoding[:40]!r} is not known. Send UTF-8.")


# A quoted Idempotency-Key is a "structured field", whose grammar is in RFC 9651.
#: A string (section 3.3.3), in which only a quote and a backslash can be escaped.
_STRING = r'"((?:[^"\\]|\\["\\])*+)"'
#: The kinds of value that a parameter can have (section 3.3).
_BARE_ITEMS = (
    r"-?[0-9]{1,12}\.[0-9]{1,3}",  # decimal
    r"@?-?[0-9]{1,15}",  # date or integer
    _STRING,
    r"[A-Za-z*][A-Za-z0-9!#$%&'*+.^_`|~:/-]*+",  # token
    r":[A-Za-z0-9+/=]*+:",  # bytes
    r"\?[01]",  # boolean
    r'%"(?:[ !#$&-~]|%[0-9a-f]{2})*+"',  # display string
)
#: Parameters such as `;v=1` (section 3.1.2). None is defined for this header, so all are ignored.
_PARAMETERS = rf"(?:; *[a-z*][a-z0-9_.*-]*+(?:=(?:{'|'.join(_BARE_ITEMS)}))?)*"
_STRUCTURED_STRING = re.compile(_STRING + _PARAMETERS)
#: A quoted value in a Prefer header, even if its closing quote is missing.
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"?')


def idempotency_key(request: HttpRequest) -> str | None:
    """Return the key in the `Idempotency-Key` header, which may be bare or quoted, or None."""
    key = request.headers.get("Idempotency-Key")
    if key is None:
        return None
    # Servers decode a header's bytes as Latin-1. A lookup passes the same key in its query string,
    # which is decoded as UTF-8, and the two must be equal.
    with suppress(UnicodeError):
        key = key.encode("latin-1").decode()
    key = key.strip(" \t")
    if key.startswith('"'):
        quoted = _STRUCTURED_STRING.fullmatch(key)
        if quoted is None:
            raise InvalidPayload(
                "Idempotency-Key starts with a quote, but is not one quoted string in which a "
                "backslash escapes only a quote or a backslash. Only parameters, such as ;v=1, may "
                "follow it."
            )
        key = re.sub(r"\\(.)", r"\1", quoted[1])
    return exact_id(key, "Idempotency-Key")


def prefers_async(request: HttpRequest) -> bool:
    """Return whether the request has `Prefer: respond-async`, and so will not wait for a result."""
    # By RFC 7240, names ignore case. Quoted values are removed first, since they may hold commas.
    preferences = _QUOTED.sub("", request.headers.get("Prefer", "")).lower().split(",")
    return any(re.split("[;=]", item)[0].strip() == "respond-async" for item in preferences)
