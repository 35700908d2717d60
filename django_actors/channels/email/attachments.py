"""Check a mail's attachments. Their names and types go into headers, and onto a reader's disk."""

import mimetypes
import re
from base64 import b64decode
from email import message_from_bytes
from typing import NamedTuple

from django_actors.channels.email.headers import line, refuse, text

MAX_ATTACHMENTS = 50
MAX_FILENAME_BYTES = 255

_KEYS = ("filename", "content", "mimetype")
_ANY_BYTES = "application/octet-stream"
_MAIL = "message/rfc822"
#: RFC 6838, section 4.2.
_MIMETYPE = re.compile(r"[a-z0-9][a-z0-9!#$&^_.+-]{0,126}/[a-z0-9][a-z0-9!#$&^_.+-]{0,126}")
#: These are parts of a mail's own structure, and may not be sent as base64.
_CONTAINERS = ("multipart/", "message/")
#: A path; an RFC 2047 word, which readers decode; or a control that shows `fdp.exe` as `exe.pdf`.
_MISLEADING = re.compile(r"[/\\\t\u202a-\u202e\u2066-\u2069]|=\?.*\?=|\A\.*\Z")


class Attachment(NamedTuple):
    filename: str
    content: bytes
    mimetype: str


def read_attachments(value: object, place: str) -> list[Attachment]:
    if not isinstance(value, list | tuple) or len(value) > MAX_ATTACHMENTS:
        raise refuse(place, f"must be a list of at most {MAX_ATTACHMENTS} attachments.")
    return [_attachment(item, f"{place}[{index}]") for index, item in enumerate(value)]


def _attachment(item: object, place: str) -> Attachment:
    keys = "The keys are filename, content and, optionally, mimetype."
    if not isinstance(item, dict):
        raise refuse(place, f"is {type(item).__name__}, expected a dict. {keys}")
    for key in item:
        if key not in _KEYS:
            raise refuse(place, f"has the unknown key {key!r}. {keys}")
    for key in "filename", "content":
        if key not in item:
            raise refuse(place, f"has no {key!r}.")
    filename = _filename(item["filename"], f"{place}['filename']")
    given = item.get("mimetype")
    attachment = Attachment(
        filename,
        _content(item["content"], f"{place}['content']"),
        _guess(filename) if given in (None, "") else _mimetype(given, f"{place}['mimetype']"),
    )
    if attachment.mimetype == _MAIL:
        _check_mail(attachment.content, f"{place}['content']")
    return attachment


def _check_mail(content: bytes, place: str) -> None:
    """Django parses an attached mail and writes it out again, which a malformed one can fail."""
    try:
        message_from_bytes(content).as_bytes()
    except Exception:
        raise refuse(place, f"is not a well-formed mail. Attach it as {_ANY_BYTES!r}.") from None


def _filename(value: object, place: str) -> str:
    name = line(value, place).strip()
    if len(name.encode()) > MAX_FILENAME_BYTES:
        raise refuse(place, f"is over {MAX_FILENAME_BYTES} bytes in UTF-8.")
    if _MISLEADING.search(name):
        raise refuse(
            place,
            f"is {name!r}, expected a plain name such as 'ticket.pdf', with no folder, tab, "
            "encoded word or change of writing direction.",
        )
    return name


def _content(value: object, place: str) -> bytes:
    encoded = "".join(text(value, place).split())
    try:
        return b64decode(encoded, validate=True)
    except ValueError:
        raise refuse(place, "is not base64. Use base64.b64encode(data).decode().") from None


def _mimetype(value: object, place: str) -> str:
    mimetype = line(value, place).strip().lower()
    if not _MIMETYPE.fullmatch(mimetype):
        raise refuse(
            place, f"is {value!r}, expected a type such as 'application/pdf', with no parameters."
        )
    if mimetype.startswith(_CONTAINERS) and mimetype != _MAIL:
        raise refuse(place, f"is {value!r}, which cannot be attached. Use {_ANY_BYTES!r}.")
    return mimetype


def _guess(filename: str) -> str:
    # With the slash, a name such as "data:a,b.pdf" is not read as a URL.
    mimetype, compression = mimetypes.guess_type(f"/{filename}")
    if mimetype is None or compression or mimetype.startswith(_CONTAINERS):
        return _ANY_BYTES
    return mimetype
