"""From a request's bytes to an operation's typed arguments."""

import codecs
import json
from functools import cache
from typing import Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig, SuspiciousOperation
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest, UnreadablePostError
from django.http.multipartparser import MultiPartParserError

from django_actors.codec import ClientReader
from django_actors.exceptions import InvalidPayload, PayloadTooLarge
from django_actors.registry import Operation

# Python lists these among its text encodings. The first two take quadratic time.
_NOT_CHARSETS = {"punycode", "idna", "unicode-escape", "raw-unicode-escape", "undefined"}


def read_arguments(request: HttpRequest, operation: Operation) -> dict[str, Any]:
    text = _decode(_read(request), (request.content_params or {}).get("charset"))
    return parse_arguments(text, operation)


def parse_arguments(text: str, operation: Operation) -> dict[str, Any]:
    return _reader(operation).read(text) if text.strip(" \t\r\n") else {}


@cache
def _reader(operation: Operation) -> ClientReader:
    hints = {name: operation.hints[name] for name in operation.names}
    return ClientReader(hints, place=f"{operation.label}: argument")


def _read(request: HttpRequest) -> bytes:
    try:
        # The CSRF check may have consumed a multipart body. An empty form is as good as no body.
        is_form = request.content_type == "multipart/form-data"
        has_content = is_form and not _is_empty_form(request)
        body = b"" if is_form else request.body
    except RequestDataTooBig:
        limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        raise PayloadTooLarge(f"The body is over the limit of {limit} bytes.") from None
    except (UnreadablePostError, MultiPartParserError, SuspiciousOperation, ValueError):
        raise InvalidPayload("The body is cut short, or is not what its headers say.") from None
    if has_content:
        raise InvalidPayload("The body is a multipart form, expected a JSON object.")
    if not body and isinstance(request, WSGIRequest) and "Transfer-Encoding" in request.headers:
        # Django reads nothing of such a body, and the operation would run on its defaults.
        raise InvalidPayload("This server cannot read a chunked body. Send a Content-Length.")
    return body


def _is_empty_form(request: HttpRequest) -> bool:
    # Django also finds no fields in a body that is no form at all, so the length has a say.
    boundary = (request.content_params or {}).get("boundary", "")
    longest = len(f"\r\n--{boundary}--\r\n")
    length = int(request.META.get("CONTENT_LENGTH") or 0)
    return length <= longest and not (request.POST or request.FILES)


def _decode(body: bytes, charset: str | None) -> str:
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
