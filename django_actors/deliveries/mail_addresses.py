"""The addresses of an email delivery: `enqueue` indexes them, and `digests` compares the copies.

`outbox.erase` must find all mail that names an address, however the address was spelled. So the
indexed column `mail_address` holds the recipient's normalised address, if the mail has no other
address to erase. The column holds the marker `UNINDEXED` if the mail also has `cc`, `bcc` or
`reply_to`, if the address is too long for the column, or if a release before 0.3 stored the row. An
erasure must search the recipient and the payload of those rows.
"""

from typing import Any

from django_actors.identifiers import MAX_ID_LENGTH
from django_actors.models.deliveries import UNINDEXED
from django_actors.registry import Channel
from django_actors.registry.recipients import (
    addresses_in,
    is_mail_channel,
    normalised_address,
)

#: The payload's keys that name more readers of the mail.
_COPIES = "cc", "bcc"
#: The payload's keys that an erased address is removed from.
ADDRESS_KEYS = *_COPIES, "reply_to"


def indexed_address(channel: Channel, recipient: str, payload: Any) -> str | None:
    """Return the `mail_address` of a new delivery, or None if it has no email address."""
    if not is_mail_channel(channel.name):
        return None
    if channel.sends_mail and any(payload.get(key) for key in ADDRESS_KEYS):
        return UNINDEXED
    address = normalised_address(recipient)
    return UNINDEXED if address and len(address) > MAX_ID_LENGTH else address


def copied_to(payload: Any) -> set[tuple[str, str]]:
    """Return the user name and domain of each address in a built-in mail's `cc` and `bcc`."""
    # A channel that had this name before may have stored any payload, and a claim must not fail.
    given = [payload.get(key) for key in _COPIES] if isinstance(payload, dict) else []
    items: list[object] = []
    for copies in given:
        items += copies if isinstance(copies, list) else [copies]
    found = (each for item in items if isinstance(item, str) for each in addresses_in(item))
    return {(each.username, each.domain.lower()) for each in found}
