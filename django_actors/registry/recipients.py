"""How `outbox.erase(recipient)` decides which deliveries, and reports on them, are a recipient's.

On a channel that sends email, a recipient is matched by its normalised address, so that `Ada
<ADA@example.com>` and `ada@example.com` are one person. On any other channel the text must be
equal. The text that is compared is called the recipient's *erasure form*.
"""

import re
from contextlib import suppress
from email import policy
from email.headerregistry import Address
from uuid import UUID, uuid5

import idna

from django_actors.registry.channels import channels

#: The namespace of `form_digest`. Digests are stored, so it must never change.
_DIGEST_NAMESPACE = UUID("b3a7d1e4-6c52-4f89-8e0d-27c95a41f6b8")
#: An address with no display name or quoting, which needs no run of the slow header parser.
_PLAIN_ADDRESS = re.compile(r"[\w+-]+(\.[\w+-]+)*@[\w-]+(\.[\w-]+)*", re.ASCII)


def is_mail_channel(name: str) -> bool:
    """Whether the channel sends email: it is named `email`, or is a copy of the built-in one."""
    return name == "email" or (name in channels and channels[name].sends_mail)


def erasure_form(channel: str, recipient: str) -> str:
    """Return the text by which `erase` matches a delivery to this recipient on this channel."""
    address = normalised_address(recipient) if is_mail_channel(channel) else None
    return f"mailto:{address}" if address else recipient


def forms_erased_by(recipient: str) -> list[str]:
    """Return every `erasure_form` that `erase(recipient)` matches, on any channel."""
    address = normalised_address(recipient)
    return [recipient, f"mailto:{address}"] if address else [recipient]


def form_digest(form: str) -> UUID:
    """Return a hash of an `erasure_form`.

    Reports and key hashes outlast their delivery. They store this hash in place of the recipient,
    so that an erasure can still find them.
    """
    return uuid5(_DIGEST_NAMESPACE, form)


def normalised_address(text: str) -> str | None:
    """Return the `normalised` email address in the text, or None unless it has exactly one."""
    if _PLAIN_ADDRESS.fullmatch(text):
        return text.lower()
    found = addresses_in(text)
    return normalised(found[0]) if len(found) == 1 else None


def addresses_in(text: str) -> list[Address]:
    """Parse email addresses that are separated by commas. Return none for malformed text."""
    if "@" not in text:
        return []
    try:
        found = policy.default.header_factory("To", text.strip()).addresses
    except Exception:
        # On malformed text the parser raises IndexError, AttributeError, RecursionError and more.
        return []
    return [address for address in found if address.username and address.domain]


def normalised(address: Address) -> str:
    """Return the address in lower case, without its name, and with its domain in ASCII."""
    domain = address.domain
    if not domain.isascii():
        with suppress(UnicodeError):
            domain = idna.encode(domain, uts46=True).decode()
    return f"{address.username}@{domain}".lower()
