"""Check what goes into a mail's headers, and bring addresses to a form that every Django takes."""

import re
from email import policy
from email.errors import NonASCIILocalPartDefect, ObsoleteHeaderDefect
from email.headerregistry import Address
from typing import Any

import idna
from django.core.exceptions import ValidationError
from django.core.validators import validate_email

from django_actors.exceptions import InvalidPayload

MAX_HEADER_LENGTH = 4_000
#: A line of mail holds 998 characters with the header's name, and can be folded only at a space.
MAX_WORD_LENGTH = 900
MAX_ADDRESS_LENGTH = 254

#: Controls but for the tab, and all else that `str.splitlines` breaks at.
_CONTROL = re.compile("[\x00-\x08\n-\x1f\x7f-\x9f\u2028\u2029]")
_EXAMPLE = "Write ada@example.com or Ada <ada@example.com>, and quote a name that has a comma."


def refuse(place: str, problem: str) -> InvalidPayload:
    return InvalidPayload(f"Channel 'email': {place} {problem}")


def text(value: object, place: str) -> str:
    if not isinstance(value, str):
        raise refuse(place, f"is {type(value).__name__}, expected text.")
    return value


def line(value: object, place: str) -> str:
    value = text(value, place)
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


def addresses(value: object, place: str) -> list[Address]:
    """The addresses in one text, separated by commas."""
    header = _parse("To", line(value, place).strip(), place)
    for defect in header.defects:
        if isinstance(defect, NonASCIILocalPartDefect):
            raise refuse(place, f"is {value!r}. Only ASCII can be sent before the @.")
        # Obsolete syntax is what people type: a full stop in a name, a trailing comma.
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


def address(value: object, place: str) -> Address:
    found = addresses(value, place)
    if len(found) != 1:
        raise refuse(place, f"is {value!r}, expected one address. {_EXAMPLE}")
    return found[0]


def default_sender(value: object) -> Address:
    """Django lets this one be local to the server, as `webmaster` and `root@mailhost` are."""
    place, given = "DEFAULT_FROM_EMAIL", str(value).strip()
    if local := re.fullmatch(r"([\w.+-]+)(?:@([\w-]+))?", given, re.ASCII):
        return Address(username=local[1], domain=local[2] or "")
    if local := re.fullmatch(r"(.*<[^<>@]+)@([\w-]+)>", given, re.ASCII):
        named = address(f"{local[1]}@localhost>", place)
        return Address(named.display_name, named.username, local[2])
    return address(given, place)


def _parse(name: str, value: str, place: str) -> Any:
    try:
        return policy.default.header_factory(name, value)
    except Exception:
        # On malformed text the parser raises IndexError, AttributeError, RecursionError and more.
        raise _malformed(value, place) from None


def _in_ascii(given: Address) -> Address:
    if given.domain.isascii():
        return given
    # Django's `punycode` is IDNA 2003, which makes straße into strasse: someone else's domain.
    return Address(
        given.display_name, given.username, idna.encode(given.domain, uts46=True).decode()
    )


def _malformed(value: object, place: str) -> InvalidPayload:
    return refuse(place, f"is {value!r}, which is malformed. {_EXAMPLE}")
