"""The request headers that an `OperationView` reads."""

import re
from contextlib import suppress

from django.http import HttpRequest

from django_actors.exceptions import InvalidPayload
from django_actors.identifiers import exact_id

# RFC 9651, section 3.3.3, where only a quote and a backslash can be escaped.
_STRING = r'"((?:[^"\\]|\\["\\])*+)"'
_BARE_ITEMS = (
    r"-?[0-9]{1,12}\.[0-9]{1,3}",  # decimal
    r"@?-?[0-9]{1,15}",  # date or integer
    _STRING,
    r"[A-Za-z*][A-Za-z0-9!#$%&'*+.^_`|~:/-]*+",  # token
    r":[A-Za-z0-9+/=]*+:",  # bytes
    r"\?[01]",  # boolean
    r'%"(?:[ !#$&-~]|%[0-9a-f]{2})*+"',  # display string
)
# Section 3.1.2. None is defined for this header, so they are passed over.
_PARAMETERS = rf"(?:; *[a-z*][a-z0-9_.*-]*+(?:=(?:{'|'.join(_BARE_ITEMS)}))?)*"
_STRUCTURED_STRING = re.compile(_STRING + _PARAMETERS)
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"?')


def idempotency_key(request: HttpRequest) -> str | None:
    key = request.headers.get("Idempotency-Key")
    if key is None:
        return None
    # Servers hand over a header's bytes as Latin-1, but a lookup's query string is read as UTF-8.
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
    """RFC 7240: names ignore case, and a quoted value may hold commas."""
    preferences = _QUOTED.sub("", request.headers.get("Prefer", "")).lower().split(",")
    return any(re.split("[;=]", item)[0].strip() == "respond-async" for item in preferences)
