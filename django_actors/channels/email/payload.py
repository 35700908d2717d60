"""The payload of a mail: read at enqueue to refuse a bad one, and again to send it."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from email.headerregistry import Address
from typing import Any

from django_actors.channels.email.attachments import Attachment, read_attachments
from django_actors.channels.email.headers import address, addresses, line, refuse, text

MAX_ADDRESSES = 100
MAX_HEADERS = 50

_KEYS = ("subject", "body", "html", "from", "cc", "bcc", "reply_to", "headers", "attachments")
#: What Django's own functions call them.
_SYNONYMS = {"message": "body", "text": "body", "html_message": "html", "from_email": "from"}
_HEADER_NAME = re.compile(r"[!-9;-~]{1,76}")
_RESERVED = {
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


@dataclass(frozen=True, slots=True)
class Mail:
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
    """An optional key that is `None` or empty text counts as absent."""
    _check_keys(payload)
    given = {key: value for key, value in payload.items() if value not in (None, "")}
    return Mail(
        to=address(recipient, "recipient"),
        subject=line(payload["subject"], "payload['subject']"),
        body=text(payload["body"], "payload['body']"),
        html=text(given.get("html", ""), "payload['html']"),
        sender=address(given["from"], "payload['from']") if "from" in given else None,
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
        found += addresses(item, place)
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
        if lower in _RESERVED or lower.startswith("resent-"):
            advice = _RESERVED.get(lower, "Some backends would take the recipients from it.")
            raise refuse(where, f"is reserved. {advice}")
        if lower in map(str.lower, headers):
            raise refuse(where, "is given twice.")
        headers[name] = str(address(content, where)) if lower == "sender" else line(content, where)
    return headers
