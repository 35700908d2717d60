"""Validate the payload of an `email` delivery, and turn it into a `Mail`.

`read_mail` runs at enqueue time, so that the caller gets `InvalidPayload` for a bad mail, and again
at send time. A payload may hold a user's input, so nothing in it may add a header or a recipient.
Addresses are normalised to a form that every supported Django version accepts.

The argument `place` names the value in error messages, as in "payload['cc']".
"""

import mimetypes
import re
from base64 import b64decode
from dataclasses import dataclass
from difflib import get_close_matches
from email import message_from_bytes, policy
from email.errors import NonASCIILocalPartDefect, ObsoleteHeaderDefect
from email.headerregistry import Address
from functools import lru_cache
from typing import Any, NamedTuple

import idna
from django.core.exceptions import ValidationError
from django.core.validators import validate_email

from django_actors.exceptions import InvalidPayload

MAX_ADDRESSES = 100
MAX_HEADERS = 50

_KEYS = ("subject", "body", "html", "from", "cc", "bcc", "reply_to", "headers", "attachments")
#: Names that people try, mostly from Django's `send_mail`, and the key to suggest for each.
_SYNONYMS = {"message": "body", "text": "body", "html_message": "html", "from_email": "from"}
_HEADER_NAME = re.compile(r"[!-9;-~]{1,76}")
#: Headers that `payload["headers"]` may not set, with the advice for the error message.
_RESERVED_HEADERS = {
    "to": "Use the recipient.",
    "subject": "Use the payload's 'subject'.",
    "from": "Use the payload's 'from'.",
    "cc": "Use the payload's 'cc'.",
    "bcc": "Use the payload's 'bcc'.",
    "reply-to": "Use the payload's 'reply_to'.",
    "message-id": "It is made from the delivery_id.",
    "date": "Django sets it.",
    "mime-version": "Django sets it.",
    "content-type": "Django sets it.",
    "content-transfer-encoding": "Django sets it.",
    "return-path": "The receiving server sets it.",
}

MAX_HEADER_LENGTH = 4_000
#: A line of mail holds 998 characters, including the header's name, and folds only at a space.
MAX_WORD_LENGTH = 900
MAX_ADDRESS_LENGTH = 254
#: Control characters except the tab, and every other character at which `str.splitlines` breaks.
_CONTROL = re.compile("[\x00-\x08\n-\x1f\x7f-\x9f\u2028\u2029]")
_EXAMPLE = "Write ada@example.com or Ada <ada@example.com>, and quote a name that has a comma."

MAX_ATTACHMENTS = 50
MAX_FILENAME_BYTES = 255
_ATTACHMENT_KEYS = ("filename", "content", "mimetype")
_ANY_BYTES = "application/octet-stream"
_ATTACHED_MAIL = "message/rfc822"
#: The syntax of a media type, from RFC 6838, section 4.2.
_MIMETYPE = re.compile(r"[a-z0-9][a-z0-9!#$&^_.+-]{0,126}/[a-z0-9][a-z0-9!#$&^_.+-]{0,126}")
#: These media types describe a mail's own structure, and may not be sent as base64.
_CONTAINER_TYPES = ("multipart/", "message/")
#: Matches a path, a tab, a name of only dots, an RFC 2047 encoded word (which mail programs
#: decode), or a change of writing direction (which can show `fdp.exe` as `exe.pdf`).
_MISLEADING_FILENAME = re.compile(r"[/\\\t\u202a-\u202e\u2066-\u2069]|=\?.*\?=|\A\.*\Z")


class Attachment(NamedTuple):
    filename: str
    content: bytes
    mimetype: str


@dataclass(frozen=True, slots=True)
class Mail:
    """A validated mail. A `sender` of None stands for `DEFAULT_FROM_EMAIL`."""

    to: Address
    subject: str
    body: str
    html: str
    sender: Address | None
    cc: list[Address]
    bcc: list[Address]
    reply_to: list[Address]
    headers: dict[str, str]
    attachments: list[Attachment]


def read_mail(recipient: str, payload: Any) -> Mail:
    """Return the mail, or raise `InvalidPayload`. An optional key that is None or "" is ignored."""
    _check_keys(payload)
    given = {key: value for key, value in payload.items() if value not in (None, "")}
    return Mail(
        to=read_address(recipient, "recipient"),
        subject=require_line(payload["subject"], "payload['subject']"),
        body=require_text(payload["body"], "payload['body']"),
        html=require_text(given.get("html", ""), "payload['html']"),
        sender=read_address(given["from"], "payload['from']") if "from" in given else None,
        cc=_address_list(given.get("cc", []), "payload['cc']"),
        bcc=_address_list(given.get("bcc", []), "payload['bcc']"),
        reply_to=_address_list(given.get("reply_to", []), "payload['reply_to']"),
        headers=_headers(given.get("headers", {}), "payload['headers']"),
        attachments=read_attachments(given.get("attachments", []), "payload['attachments']"),
    )


def _check_keys(payload: Any) -> None:
    if not isinstance(payload, dict):
        kind = type(payload).__name__
        raise refuse("payload", f"is {kind}, expected a dict with 'subject' and 'body'.")
    for key in payload:
        if key not in _KEYS:
            raise refuse("payload", f"has the unknown key {key!r}. {_advice(key.strip().lower())}")
    for key in "subject", "body":
        if key not in payload:
            raise refuse("payload", f"has no {key!r}.")


def _advice(key: str) -> str:
    """Return a suggestion for the error about an unknown payload key."""
    if key in {"to", "recipient", "recipient_list"}:
        return "Give the address to enqueue() as recipient=."
    if close := get_close_matches(_SYNONYMS.get(key, key), _KEYS, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"The keys are {', '.join(_KEYS)}."


def _address_list(value: object, place: str) -> list[Address]:
    if not isinstance(value, str | list | tuple):
        raise refuse(place, f"is {type(value).__name__}, expected an address or a list of them.")
    found: list[Address] = []
    for item in [value] if isinstance(value, str) else value:
        found += read_addresses(item, place)
        if len(found) > MAX_ADDRESSES:
            raise refuse(place, f"has over {MAX_ADDRESSES} addresses.")
    return found


def _headers(value: object, place: str) -> dict[str, str]:
    if not isinstance(value, dict) or len(value) > MAX_HEADERS:
        raise refuse(place, f"must be a dict of at most {MAX_HEADERS} names and values.")
    headers: dict[str, str] = {}
    for name, content in value.items():
        lower, where = name.lower(), f"{place}[{name!r}]"
        if not _HEADER_NAME.fullmatch(name):
            raise refuse(where, "needs a name of 1 to 76 ASCII characters, with no space or colon.")
        if lower in _RESERVED_HEADERS or lower.startswith("resent-"):
            advice = _RESERVED_HEADERS.get(
                lower, "Some backends would take the recipients from it."
            )
            raise refuse(where, f"is reserved. {advice}")
        if lower in map(str.lower, headers):
            raise refuse(where, "is given twice.")
        headers[name] = (
            str(read_address(content, where)) if lower == "sender" else require_line(content, where)
        )
    return headers


# Headers and addresses


def refuse(place: str, problem: str) -> InvalidPayload:
    return InvalidPayload(f"Channel 'email': {place} {problem}")


def require_text(value: object, place: str) -> str:
    if not isinstance(value, str):
        raise refuse(place, f"is {type(value).__name__}, expected text.")
    return value


def require_line(value: object, place: str) -> str:
    """Return the value if it is text that is safe to put in one header."""
    value = require_text(value, place)
    if len(value) > MAX_HEADER_LENGTH or any(len(word) > MAX_WORD_LENGTH for word in value.split()):
        raise refuse(
            place,
            f"is too long. The limits are {MAX_HEADER_LENGTH:,} characters, "
            f"and {MAX_WORD_LENGTH} without a space.",
        )
    # Django 6 decodes an RFC 2047 word, such as =?utf-8?q?=0A?=, before it writes the header.
    if _CONTROL.search(value) or ("=?" in value and _CONTROL.search(_parse("X", value, place))):
        raise refuse(place, "has a newline or another control character in it.")
    return value


def read_addresses(value: object, place: str) -> list[Address]:
    """Parse and validate the comma-separated addresses in one string."""
    header = _parse("To", require_line(value, place).strip(), place)
    for defect in header.defects:
        if isinstance(defect, NonASCIILocalPartDefect):
            raise refuse(place, f"is {value!r}. Only ASCII can be sent before the @.")
        # Obsolete syntax is allowed, since people type it: a full stop in a name, a trailing comma.
        if not isinstance(defect, ObsoleteHeaderDefect):
            raise _malformed(value, place)
    if any(group.display_name is not None for group in header.groups):
        raise _malformed(value, place)
    try:
        found = [_in_ascii(each) for each in header.addresses]
        for each in found:
            validate_email(each.addr_spec)
    except (ValidationError, ValueError):
        raise _malformed(value, place) from None
    if not all(each.username.isascii() for each in found):
        raise refuse(place, f"is {value!r}. Only ASCII can be sent before the @.")
    if any(len(each.addr_spec) > MAX_ADDRESS_LENGTH for each in found):
        raise refuse(place, f"has an address of over {MAX_ADDRESS_LENGTH} characters.")
    return found


def read_address(value: object, place: str) -> Address:
    found = read_addresses(value, place)
    if len(found) != 1:
        raise refuse(place, f"is {value!r}, expected one address. {_EXAMPLE}")
    return found[0]


@lru_cache(maxsize=1)
def default_sender(value: str) -> Address:
    """Parse `DEFAULT_FROM_EMAIL`, which may be a local address: `webmaster` or `root@mailhost`."""
    place, given = "DEFAULT_FROM_EMAIL", value.strip()
    if local := re.fullmatch(r"([\w.+-]+)(?:@([\w-]+))?", given, re.ASCII):
        return Address(username=local[1], domain=local[2] or "")
    if local := re.fullmatch(r"(.*<[^<>@]+)@([\w-]+)>", given, re.ASCII):
        named = read_address(f"{local[1]}@localhost>", place)
        return Address(named.display_name, named.username, local[2])
    return read_address(given, place)


def _parse(name: str, value: str, place: str) -> Any:
    try:
        return policy.default.header_factory(name, value)
    except Exception:
        # On malformed text the parser raises IndexError, AttributeError, RecursionError and more.
        raise _malformed(value, place) from None


def _in_ascii(given: Address) -> Address:
    """Return the address with an international domain encoded as ASCII."""
    if given.domain.isascii():
        return given
    # Django's `punycode` follows IDNA 2003, which turns straße into strasse, a different domain.
    return Address(
        given.display_name, given.username, idna.encode(given.domain, uts46=True).decode()
    )


def _malformed(value: object, place: str) -> InvalidPayload:
    return refuse(place, f"is {value!r}, which is malformed. {_EXAMPLE}")


# Attachments


def read_attachments(value: object, place: str) -> list[Attachment]:
    """Validate attachments, whose names and types go into headers and onto the reader's disk."""
    if not isinstance(value, list | tuple) or len(value) > MAX_ATTACHMENTS:
        raise refuse(place, f"must be a list of at most {MAX_ATTACHMENTS} attachments.")
    return [_attachment(item, f"{place}[{index}]") for index, item in enumerate(value)]


def _attachment(item: object, place: str) -> Attachment:
    keys = "The keys are filename, content and, optionally, mimetype."
    if not isinstance(item, dict):
        raise refuse(place, f"is {type(item).__name__}, expected a dict. {keys}")
    for key in item:
        if key not in _ATTACHMENT_KEYS:
            raise refuse(place, f"has the unknown key {key!r}. {keys}")
    for key in "filename", "content":
        if key not in item:
            raise refuse(place, f"has no {key!r}.")
    filename = _filename(item["filename"], f"{place}['filename']")
    given = item.get("mimetype")
    attachment = Attachment(
        filename,
        _content(item["content"], f"{place}['content']"),
        _guess_mimetype(filename)
        if given in (None, "")
        else _mimetype(given, f"{place}['mimetype']"),
    )
    if attachment.mimetype == _ATTACHED_MAIL:
        _check_mail(attachment.content, f"{place}['content']")
    return attachment


def _check_mail(content: bytes, place: str) -> None:
    """Refuse a malformed attached mail, on which Django would fail when writing it out again."""
    try:
        message_from_bytes(content).as_bytes()
    except Exception:
        raise refuse(place, f"is not a well-formed mail. Attach it as {_ANY_BYTES!r}.") from None


def _filename(value: object, place: str) -> str:
    name = require_line(value, place).strip()
    if len(name.encode()) > MAX_FILENAME_BYTES:
        raise refuse(place, f"is over {MAX_FILENAME_BYTES} bytes in UTF-8.")
    if _MISLEADING_FILENAME.search(name):
        raise refuse(
            place,
            f"is {name!r}, expected a plain name such as 'ticket.pdf', with no folder, tab, "
            "encoded word or change of writing direction.",
        )
    return name


def _content(value: object, place: str) -> bytes:
    encoded = "".join(require_text(value, place).split())
    try:
        return b64decode(encoded, validate=True)
    except ValueError:
        raise refuse(place, "is not base64. Use base64.b64encode(data).decode().") from None


def _mimetype(value: object, place: str) -> str:
    mimetype = require_line(value, place).strip().lower()
    if not _MIMETYPE.fullmatch(mimetype):
        raise refuse(
            place, f"is {value!r}, expected a type such as 'application/pdf', with no parameters."
        )
    if mimetype.startswith(_CONTAINER_TYPES) and mimetype != _ATTACHED_MAIL:
        raise refuse(place, f"is {value!r}, which cannot be attached. Use {_ANY_BYTES!r}.")
    return mimetype


def _guess_mimetype(filename: str) -> str:
    # The leading slash keeps a name such as "data:a,b.pdf" from being read as a URL.
    mimetype, compression = mimetypes.guess_type(f"/{filename}")
    if mimetype is None or compression or mimetype.startswith(_CONTAINER_TYPES):
        return _ANY_BYTES
    return mimetype
